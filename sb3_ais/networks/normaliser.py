"""What the ``VecNormalize`` wrappers of the training env did, kept so that an agent can run without them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize

from sb3_ais.layout import Arrays, Key, parts_of

_NORMALISING = ("normalize_obs", "_normalize_obs")


class Stage(NamedTuple):
    """One wrapper's work on one array: subtract, divide, clip."""

    key: Key
    mean: np.ndarray
    std: np.ndarray
    clip: float


def normalisers_of(venv: VecEnv | None) -> list[VecNormalize]:
    """The ``VecNormalize`` wrappers of ``venv``, innermost first."""
    if not isinstance(venv, VecEnvWrapper):
        return []
    return normalisers_of(venv.venv) + ([venv] if isinstance(venv, VecNormalize) else [])


@dataclass(frozen=True)
class Normaliser:
    """
    A copy of the statistics. The default changes nothing.

    :param stages: What happened to the observation, in order
    :param dtypes: The dtype of each of those arrays before
    :param reward_unit: What the rewards were divided by
    :param count: How many steps the statistics rest on
    :param obstacle: Why the stages cannot be repeated on raw observations, if they cannot
    """

    stages: tuple[Stage, ...] = ()
    dtypes: tuple[tuple[Key, Any], ...] = ()
    reward_unit: float = 1.0
    count: float = 0.0
    obstacle: str | None = None

    @classmethod
    def of(cls, venv: VecEnv | None) -> Normaliser:
        """Copy the present statistics of ``venv``."""
        stages: list[Stage] = []
        dtypes: dict[Key, Any] = {}
        unit, count, obstacle = 1.0, 0.0, None
        for wrapper in normalisers_of(venv):
            assert venv is not None
            count = max(count, wrapper.ret_rms.count)
            if wrapper.norm_reward:
                unit *= float(np.sqrt(wrapper.ret_rms.var + wrapper.epsilon))
            if not wrapper.norm_obs:
                continue
            if any(getattr(type(wrapper), name) is not getattr(VecNormalize, name) for name in _NORMALISING):
                obstacle = f"{type(wrapper).__name__} normalises in a way of its own. Train with a plain VecNormalize"
            statistics: Any = wrapper.obs_rms if isinstance(wrapper.obs_rms, dict) else {None: wrapper.obs_rms}
            for key, running in statistics.items():
                std, count = np.sqrt(running.var + wrapper.epsilon), max(count, running.count)
                stages.append(Stage(key, np.array(running.mean), np.array(std), wrapper.clip_obs))
                dtypes.setdefault(key, parts_of(wrapper.venv.observation_space)[key].dtype)
                if getattr(parts_of(venv.observation_space).get(key), "shape", None) != std.shape:
                    obstacle = (
                        "a wrapper outside its VecNormalize, such as VecFrameStack, reshapes the observation. Train "
                        "with VecNormalize outermost"
                    )
        return cls(tuple(stages), tuple(dtypes.items()), unit, float(count), obstacle)

    def require_raw(self, advice: str = " Or pass raw=False, and apply the training env's wrappers yourself.") -> None:
        """Raise a ``ValueError`` unless the networks can take raw observations."""
        if self.obstacle:
            raise ValueError(f"The networks cannot take raw observations, since {self.obstacle}.{advice}")

    def require_like(self, venv: VecEnv, exactly: bool = False) -> None:
        """Raise a ``ValueError`` unless ``venv`` normalises if this does; if ``exactly``, by these very statistics."""
        live = Normaliser.of(venv)
        if not self.stages:
            self.require_raw("")
        if bool(self.stages) != bool(live.stages):
            raise ValueError(
                f"The networks were trained {'with' if self.stages else 'without'} a VecNormalize on the observations: "
                "wrap the env as it was wrapped then."
            )
        moving = any(wrapper.training and wrapper.norm_obs for wrapper in normalisers_of(venv))
        if exactly and (
            moving or not all(np.allclose(a.mean, b.mean) for a, b in zip(self.stages, live.stages, strict=False))
        ):
            raise ValueError("A frozen AIS needs its own VecNormalize: load that one, and set its training to False.")

    def undo(self, arrays: Arrays) -> Arrays:
        """The raw arrays of a batch of observations, short of what was clipped."""
        arrays, dtypes = dict(arrays), dict(self.dtypes)
        for key, mean, std, _ in reversed(self.stages):
            arrays[key] = (arrays[key] * std + mean).astype(np.result_type(dtypes[key], np.float32))
        return arrays

    def __call__(self, arrays: dict[Key, th.Tensor]) -> dict[Key, th.Tensor]:
        """Normalise the arrays of a batch of observations."""
        arrays = dict(arrays)
        for key, mean, std, clip in self.stages:
            values = arrays[key].double()
            arrays[key] = ((values - values.new_tensor(mean)) / values.new_tensor(std)).clamp(-clip, clip).float()
        return arrays
