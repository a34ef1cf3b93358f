"""RL Zoo configurations, installed as ``sb3_ais.hyperparams``."""
