"""What the batched VecEnvs share: taking over a ``DummyVecEnv``'s envs, and keeping their monitors' records."""

import time
import warnings
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv


def wrappers_of(env: gym.Env) -> Iterator[gym.Wrapper]:
    """Yield the wrappers round ``env``, outermost first."""
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env


class BatchedVecEnv(DummyVecEnv):
    """
    A ``DummyVecEnv`` whose ``step_wait`` bypasses the wrappers, and so must do their work itself.

    The envs stay alive, so seeding, rendering, ``get_attr`` and ``env_method`` work as usual.

    :param env_fns: Functions that each build one env
    """

    #: Wrappers whose work on a step the subclass does, or that do none once the env has been reset
    honoured: ClassVar[tuple[type, ...]] = (Monitor, OrderEnforcing, PassiveEnvChecker)

    def __init__(self, env_fns: list[Any]):
        super().__init__(env_fns)
        for env in self.envs:
            if obstacle := self.obstacle(env):
                raise ValueError(f"{type(self).__name__} cannot honour {obstacle}: use DummyVecEnv.")
        self._monitors = [[layer for layer in wrappers_of(env) if isinstance(layer, Monitor)] for env in self.envs]

    @classmethod
    def obstacle(cls, env: gym.Env) -> str | None:
        """Name what in ``env`` a batched step would drop, if anything."""
        for layer in wrappers_of(env):
            if type(layer) not in cls.honoured:
                return f"the wrapper {type(layer).__name__}"
        return None

    @classmethod
    def take_over(cls, venv: VecEnv) -> Self | VecEnv:
        """Return the batched equivalent of ``venv`` or, with a warning that says why there is none, ``venv``."""
        if type(venv) is not DummyVecEnv:
            obstacle: str | None = f"a {type(venv).__name__}"
        else:
            obstacle = next(filter(None, map(cls.obstacle, venv.envs)), None)
            if obstacle is None:
                batched = cls([lambda env=env: env for env in venv.envs])
                batched._seeds, batched._options = venv._seeds, venv._options
                return batched
        warnings.warn(f"{cls.__name__} cannot honour {obstacle}, so the envs run at their usual speed.", stacklevel=3)
        return venv

    def finish_episode(self, index: int, info: dict[str, Any], total: float, length: int, terminal: np.ndarray) -> None:
        """
        Record the end of an episode as ``DummyVecEnv`` and ``Monitor`` do.

        :param index: Which env
        :param info: The step's info, completed in place
        :param total: The episode's return
        :param length: Its number of steps
        :param terminal: Its last observation
        """
        info["terminal_observation"] = terminal
        for monitor in reversed(self._monitors[index]):
            elapsed = time.time() - monitor.t_start
            episode = {"r": round(total, 6), "l": length, "t": round(elapsed, 6)}
            episode |= {key: info[key] for key in monitor.info_keywords} | monitor.current_reset_info
            monitor.episode_returns.append(total)
            monitor.episode_lengths.append(length)
            monitor.episode_times.append(elapsed)
            monitor.total_steps += length
            monitor.needs_reset = True
            if monitor.results_writer:
                monitor.results_writer.write_row(episode)
            info["episode"] = episode
