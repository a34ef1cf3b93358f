"""Experience: ``Sequences``, and the stores that serve them."""
