"""Many envs of a finite model, stepped in one NumPy call."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from sb3_ais.envs.batched import BatchedVecEnv, wrappers_of
from sb3_ais.envs.finite import FiniteEnv
from sb3_ais.envs.wrappers import PreviousReward
from sb3_ais.layout import PREVIOUS_REWARD
from sb3_ais.tabular.simulator import simulator_of

_BLOCK = 512
# Importing the zoo swaps Gymnasium's TimeLimit for a subclass that ends the same episodes. This is the original.
TimeLimit: Any = next(cls for cls in gym.wrappers.TimeLimit.__mro__ if cls.__module__.startswith("gymnasium."))


class _Uniforms:
    """Each env's own random numbers, drawn a block at a time. A step or a reset uses one pair."""

    def __init__(self, generators: list[np.random.Generator]):
        self._generators = generators
        self._saved: list[Any] = [None] * len(generators)
        self._pairs, self._used = np.empty((len(generators), _BLOCK, 2)), np.zeros(len(generators), np.int64)
        for index in range(len(generators)):
            self._refill(index)

    def _refill(self, index: int) -> None:
        self._saved[index], self._used[index] = self._generators[index].bit_generator.state, 0
        self._generators[index].random(out=self._pairs[index])

    def take(self, envs: np.ndarray) -> np.ndarray:
        used = self._used[envs]
        pairs = self._pairs[envs, used]
        self._used[envs] = used + 1
        for index in envs[used == _BLOCK - 1]:
            self._refill(index)
        return pairs.T

    def give_back(self) -> None:
        """Leave each generator as if only the numbers that were used had been drawn."""
        for generator, saved, used in zip(self._generators, self._saved, self._used, strict=True):
            generator.bit_generator.state = saved
            generator.random(2 * used)


class FiniteVecEnv(BatchedVecEnv):
    """
    Step for step the same as a ``DummyVecEnv`` over ``FiniteEnv``, for the same seed, and much faster.

    :param env_fns: Functions that each build a ``FiniteEnv``, perhaps in ``TimeLimit`` and ``PreviousReward``
    """

    honoured = (*BatchedVecEnv.honoured, TimeLimit, PreviousReward)

    def __init__(self, env_fns: list[Callable[[], gym.Env]]):
        # While this is set, the arrays below hold the episodes and the envs themselves are out of date.
        self._uniforms: _Uniforms | None = None
        super().__init__(env_fns)
        self._games: list[Any] = [env.unwrapped for env in self.envs]
        self._clocks: list[list[Any]] = [
            [layer for layer in wrappers_of(env) if isinstance(layer, TimeLimit)] for env in self.envs
        ]
        self._states, self._lengths = np.zeros((2, self.num_envs), np.int64)
        self._returns = np.zeros(self.num_envs)

    @classmethod
    def obstacle(cls, env: gym.Env) -> str | None:
        if type(env.unwrapped) is not FiniteEnv:
            return f"{type(env.unwrapped).__name__}, which is not FiniteEnv"
        is_monitor = [
            isinstance(layer, Monitor) for layer in wrappers_of(env) if isinstance(layer, Monitor | TimeLimit)
        ]
        if is_monitor != sorted(is_monitor, reverse=True):
            return "a TimeLimit outside a Monitor"
        known = (*cls.honoured, gym.wrappers.TimeLimit)
        return next((f"the wrapper {type(w).__name__}" for w in wrappers_of(env) if type(w) not in known), None)

    def _take_episodes(self) -> _Uniforms:
        if any(game.state is None for game in self._games):
            raise RuntimeError("Call reset() before step().")
        self._states[:] = [game.state for game in self._games]
        self._limits = np.array(
            [min((c._max_episode_steps for c in clocks), default=np.inf) for clocks in self._clocks]
        )
        # Envs that each read the same file hold equal models, and step together too.
        groups: dict[bytes, list[int]] = {}
        for index, game in enumerate(self._games):
            groups.setdefault(simulator_of(game.model).fingerprint, []).append(index)
        self._groups = [(simulator_of(self._games[envs[0]].model), np.array(envs)) for envs in groups.values()]
        return _Uniforms([game.np_random for game in self._games])

    def _return_episodes(self) -> None:
        if self._uniforms is not None:
            self._uniforms.give_back()
            self._uniforms = None
            for index, game in enumerate(self._games):
                game.state = int(self._states[index])
                for clock in self._clocks[index]:
                    clock._elapsed_steps = int(self._lengths[index])

    def reset(self) -> Any:
        self._return_episodes()
        self._returns[:] = self._lengths[:] = 0
        return super().reset()

    def _observation(self, obs: Any, reward: Any) -> Any:
        if self.keys == [None]:
            return obs
        return {"observation": obs, PREVIOUS_REWARD: np.array(reward, np.float32)[..., None]}

    def step_wait(self) -> VecEnvStepReturn:
        uniforms = self._uniforms = self._uniforms or self._take_episodes()
        given = np.reshape(self.actions, self.num_envs)
        actions = given.astype(np.int64)
        if (bad := (actions != given) | (actions < 0) | (actions >= self._games[0].model.n_actions)).any():
            self._games[0].check_action(given[bad][0])
        obs, rewards = np.empty(self.num_envs, np.int64), np.empty(self.num_envs)
        terminated = np.empty(self.num_envs, bool)
        for simulator, envs in self._groups:
            states, obs[envs], rewards[envs] = simulator.step(self._states[envs], actions[envs], *uniforms.take(envs))
            self._states[envs], terminated[envs] = states, simulator.is_terminal[states]
        self._returns += rewards
        self._lengths += 1
        dones = terminated | (self._lengths >= self._limits)
        infos: list[dict[str, Any]] = [{"TimeLimit.truncated": False} for _ in range(self.num_envs)]
        if dones.any():
            for index in np.flatnonzero(dones).tolist():
                infos[index]["TimeLimit.truncated"] = not terminated[index]
                total, length = float(self._returns[index]), int(self._lengths[index])
                self.finish_episode(index, infos[index], total, length, self._observation(obs[index], rewards[index]))
            self._returns[dones] = self._lengths[dones] = 0
            for simulator, envs in self._groups:
                ended = envs[dones[envs]]
                self._states[ended], obs[ended] = simulator.reset(*uniforms.take(ended))
        return self._observation(obs, np.where(dones, 0, rewards)), rewards.astype(np.float32), dones, infos

    def _get_target_envs(self, indices: VecEnvIndices) -> list[gym.Env]:
        # ``get_attr``, ``set_attr`` and ``env_method`` all come through here, and their caller sees the envs.
        self._return_episodes()
        return super()._get_target_envs(indices)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        results = super().env_method(method_name, *args, indices=indices, **kwargs)
        if method_name == "reset":
            chosen = list(self._get_indices(indices))
            self._returns[chosen] = self._lengths[chosen] = 0
        return results


def batch_finite(venv: VecEnv) -> VecEnv:
    """
    Swap a ``DummyVecEnv`` over ``FiniteEnv`` for the fast VecEnv. This is the zoo's ``vec_env_wrapper``.

    If that would drop a wrapper or a subclass's behaviour, ``venv`` is returned, with a warning.
    """
    return FiniteVecEnv.take_over(venv)
