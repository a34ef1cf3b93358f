"""Wrappers and fast VecEnvs."""

from typing import TYPE_CHECKING

from sb3_ais._lazy import lazy_names

if TYPE_CHECKING:
    from sb3_ais.envs.finite import FiniteEnv
    from sb3_ais.envs.finite_vec import FiniteVecEnv, batch_finite
    from sb3_ais.envs.minigrid import MiniGridWrapper
    from sb3_ais.envs.minigrid_vec import MiniGridVecEnv, batch_minigrid, make_minigrid_vec_env
    from sb3_ais.envs.wrappers import MaskInObservation, PreviousReward, adapt
    from sb3_ais.vec_ais import VecAIS

__all__, __getattr__ = lazy_names(
    __name__,
    {
        "finite": "FiniteEnv",
        "finite_vec": "FiniteVecEnv batch_finite",
        "minigrid": "MiniGridWrapper",
        "minigrid_vec": "MiniGridVecEnv batch_minigrid make_minigrid_vec_env",
        "wrappers": "MaskInObservation PreviousReward adapt",
        ".vec_ais": "VecAIS",
    },
)
