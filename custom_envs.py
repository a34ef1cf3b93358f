import sb3_ais.zoo.register  # noqa: F401
