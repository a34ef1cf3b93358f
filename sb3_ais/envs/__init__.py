"""Wrappers and fast VecEnvs."""

from typing import TYPE_CHECKING

from sb3_ais._lazy import lazy_names

if TYPE_CHECKING:
    from sb3_ais.envs.finite import FiniteEnv as FiniteEnv
    from sb3_ais.envs.finite_vec import FiniteVecEnv as FiniteVecEnv, batch_finite as batch_finite
    from sb3_ais.envs.minigrid import MiniGridWrapper as MiniGridWrapper
    from sb3_ais.envs.minigrid_vec import (
        MiniGridVecEnv as MiniGridVecEnv,
        batch_minigrid as batch_minigrid,
        make_minigrid_vec_env as make_minigrid_vec_env,
    )
    from sb3_ais.envs.sensors import DelayFrames as DelayFrames, DropFrames as DropFrames, HideEntries as HideEntries
    from sb3_ais.envs.wrappers import (
        MaskInObservation as MaskInObservation,
        PreviousReward as PreviousReward,
        adapt as adapt,
    )
    from sb3_ais.vec_ais import VecAIS as VecAIS, VecAISReward as VecAISReward

__all__, __getattr__ = lazy_names(
    __name__,
    {
        "finite": "FiniteEnv",
        "finite_vec": "FiniteVecEnv batch_finite",
        "minigrid": "MiniGridWrapper",
        "minigrid_vec": "MiniGridVecEnv batch_minigrid make_minigrid_vec_env",
        "sensors": "DelayFrames DropFrames HideEntries",
        "wrappers": "MaskInObservation PreviousReward adapt",
        ".vec_ais": "VecAIS VecAISReward",
    },
)
