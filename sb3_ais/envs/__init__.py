"""Wrappers and fast VecEnvs."""

from typing import TYPE_CHECKING

from sb3_ais._lazy import lazy_names

if TYPE_CHECKING:
    from sb3_ais.envs.finite import FiniteEnv
    from sb3_ais.envs.finite_vec import FiniteVecEnv, batch_finite
    from sb3_ais.envs.minigrid import MiniGridWrapper
    from sb3_ais.envs.minigrid_vec import MiniGridVecEnv, batch_minigrid, make_minigrid_vec_env
    from sb3_ais.envs.wrappers import MaskInObservation, PreviousReward, adapt

__all__ = [
    "FiniteEnv",
    "FiniteVecEnv",
    "MaskInObservation",
    "MiniGridVecEnv",
    "MiniGridWrapper",
    "PreviousReward",
    "adapt",
    "batch_finite",
    "batch_minigrid",
    "make_minigrid_vec_env",
]
__getattr__ = lazy_names(
    __name__,
    {
        "FiniteEnv": "finite",
        "FiniteVecEnv": "finite_vec",
        "batch_finite": "finite_vec",
        "MiniGridWrapper": "minigrid",
        "MiniGridVecEnv": "minigrid_vec",
        "batch_minigrid": "minigrid_vec",
        "make_minigrid_vec_env": "minigrid_vec",
        "MaskInObservation": "wrappers",
        "PreviousReward": "wrappers",
        "adapt": "wrappers",
    },
)
