"""Many envs of a finite model, stepped in one NumPy call."""

import ctypes
from collections import deque
from typing import Any

import gymnasium as gym
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_ais._jit import njit
from sb3_ais.envs.batched import Batch, BatchedVecEnv, wrappers_of
from sb3_ais.envs.finite import FiniteEnv
from sb3_ais.envs.wrappers import PreviousReward
from sb3_ais.layout import PREVIOUS_REWARD
from sb3_ais.tabular.models.simulator import simulator_of

# Importing the zoo swaps Gymnasium's TimeLimit for a subclass that ends the same episodes. This is the original.
TimeLimit: Any = next(cls for cls in gym.wrappers.TimeLimit.__mro__ if cls.__module__.startswith("gymnasium."))


@intrinsic
def _next_double(_: Any, function: Any, state: Any) -> Any:
    """Call a NumPy bit generator's ``next_double``, from its address and that of the state."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        pointer = ir.IntType(8).as_pointer()
        function = builder.inttoptr(args[0], ir.FunctionType(ir.DoubleType(), [pointer]).as_pointer())
        return builder.call(function, [builder.inttoptr(args[1], pointer)])

    return types.float64(types.uintp, types.uintp), generate


@njit
def _draw_pairs(generators: np.ndarray, envs: np.ndarray) -> np.ndarray:
    """``random(2)`` of each of these envs' own generators, (2, envs). Drawing ahead would show in ``np_random``."""
    pairs = np.empty((2, len(envs)))
    for column in range(len(envs)):
        for row in range(2):
            pairs[row, column] = _next_double(generators[envs[column], 0], generators[envs[column], 1])
    return pairs


class _FiniteBatch(Batch):
    """The episodes are held in arrays, so the unwrapped envs are watched as well as their wrappers."""

    honoured = (*Batch.honoured, TimeLimit, PreviousReward)

    def __init__(self, envs: list[gym.Env]):
        super().__init__(envs)
        self._clocks = [self._attributes(env, TimeLimit) for env in envs]
        self._limits = np.array([min((c["_max_episode_steps"] for c in cs), default=np.inf) for cs in self._clocks])
        self._lengths = np.array([clocks[0]["_elapsed_steps"] if clocks else 0 for clocks in self._clocks])
        self._states = np.array([game.state for game in self.games], np.int64)
        self._shows_reward = bool(self._attributes(envs[0], PreviousReward))
        self._n_actions = min(game.model.n_actions for game in self.games)
        self._owners = [game.np_random.bit_generator for game in self.games]  # Of the memory at these addresses
        interfaces = [owner.ctypes for owner in self._owners]
        self._generators = np.array(
            [(ctypes.cast(c.next_double, ctypes.c_void_p).value, c.state_address) for c in interfaces], np.uintp
        )
        # Envs that each read the same file hold equal models, and step together too.
        groups: dict[bytes, list[int]] = {}
        for index, game in enumerate(self.games):
            groups.setdefault(simulator_of(game.model).fingerprint, []).append(index)
        self._groups = [(simulator_of(self.games[group[0]].model), np.array(group)) for group in groups.values()]
        self._last_step: tuple[np.ndarray, ...] = ()
        self.watch([layer for env in envs for layer in (*wrappers_of(env), env.unwrapped)])

    @classmethod
    def bypassed(cls, env: gym.Env) -> list[tuple[Any, tuple[str, ...]]]:
        return [*super().bypassed(env), (env.unwrapped, ("step", "reset"))]

    @classmethod
    def honours(cls, wrapper: gym.Wrapper) -> bool:
        return super().honours(wrapper) or type(wrapper) is gym.wrappers.TimeLimit

    @classmethod
    def obstacle(cls, env: gym.Env) -> str | None:
        if type(env.unwrapped) is not FiniteEnv:
            return f"{type(env.unwrapped).__name__}, which is not FiniteEnv"
        is_monitor = [
            isinstance(layer, Monitor) for layer in wrappers_of(env) if isinstance(layer, Monitor | TimeLimit)
        ]
        if is_monitor != sorted(is_monitor, reverse=True):
            return "a TimeLimit outside a Monitor"
        return super().obstacle(env)

    @classmethod
    def is_ready(cls, env: gym.Env) -> bool:
        game: Any = env.unwrapped
        elapsed = {clock["_elapsed_steps"] for clock in cls._attributes(env, TimeLimit)}
        in_episode = game.state is not None and len(elapsed) <= 1 and None not in elapsed
        return in_episode and game.render_mode != "human" and super().is_ready(env)

    @classmethod
    def can_take(cls, envs: list[gym.Env]) -> bool:
        # A batch draws for all steps and then for all resets, which is another order if envs share a generator.
        own = {id(rng.bit_generator) for env in envs if type(rng := env.np_random) is np.random.Generator}
        return len(own) == len(envs) and super().can_take(envs)

    def _observation(self, obs: Any, reward: Any) -> Any:
        if not self._shows_reward:
            return obs
        return {"observation": obs, PREVIOUS_REWARD: np.array(reward, np.float32)[..., None]}

    def step(self, actions: np.ndarray, reset_infos: list[dict[str, Any]]) -> VecEnvStepReturn | None:
        given, actions, n_envs = actions, actions.astype(np.int64), len(actions)
        if ((actions != given) | (actions < 0) | (actions >= self._n_actions)).any():
            return None
        obs, rewards, terminated = np.empty(n_envs, np.int64), np.empty(n_envs), np.empty(n_envs, bool)
        for simulator, envs in self._groups:
            pairs = _draw_pairs(self._generators, envs)
            states, obs[envs], rewards[envs] = simulator.step(self._states[envs], actions[envs], pairs[0], pairs[1])
            self._states[envs], terminated[envs] = states, simulator.is_terminal[states]
        deque(map(list.append, self.rewards, rewards.tolist(), strict=False), maxlen=0)
        self._lengths += 1
        dones = terminated | (self._lengths >= self._limits)
        infos: list[dict[str, Any]] = [{"TimeLimit.truncated": False} for _ in range(n_envs)]
        if dones.any():
            for index in np.flatnonzero(dones).tolist():
                infos[index]["TimeLimit.truncated"], reset_infos[index] = not terminated[index], {}
                self.finish_episode(index, infos[index], self._observation(obs[index], rewards[index]))
            self._lengths[dones] = 0
            for simulator, envs in self._groups:
                ended = envs[dones[envs]]
                self._states[ended], obs[ended] = simulator.reset(*_draw_pairs(self._generators, ended))
        self._last_step = obs, actions, rewards
        shown = self._observation(obs.copy(), np.where(dones, 0, rewards) if self._shows_reward else None)
        return shown, rewards.astype(np.float32), dones, infos

    def write_back(self) -> None:
        super().write_back()
        # Before the first step there is nothing to write.
        for index, (obs, action, reward) in enumerate(zip(*self._last_step, strict=True)):
            length = int(self._lengths[index])
            self.games[index]._arrive(self._states[index], obs, *((int(action), reward) if length else ()))
            for clock in self._clocks[index]:
                clock["_elapsed_steps"] = length


class FiniteVecEnv(BatchedVecEnv):
    """
    Step for step the same as a ``DummyVecEnv`` over ``FiniteEnv``, for the same seed, and much faster.

    :param env_fns: Functions that each build a ``FiniteEnv``, perhaps in ``TimeLimit`` and ``PreviousReward``
    """

    batch_class = _FiniteBatch
    #: Wrappers that leave the task as the model states it
    honoured = _FiniteBatch.honoured


def batch_finite(venv: VecEnv) -> VecEnv:
    """
    Swap a ``DummyVecEnv`` over ``FiniteEnv`` for the fast VecEnv. This is the zoo's ``vec_env_wrapper``.

    If that would drop a wrapper or a subclass's behaviour, ``venv`` is returned, with a warning.
    """
    return FiniteVecEnv.take_over(venv)
