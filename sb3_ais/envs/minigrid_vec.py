"""A VecEnv that keeps each MiniGrid task's level generator and rules, and takes shortcuts in what they share."""

import itertools
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from minigrid.core.grid import Grid
from minigrid.core.roomgrid import RoomGrid
from minigrid.envs.babyai.core.roomgrid_level import RoomGridLevel
from minigrid.minigrid_env import MiniGridEnv
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_ais.envs.batched import Batch, BatchedVecEnv, is_patched, wrappers_of
from sb3_ais.envs.minigrid import MiniGridWrapper
from sb3_ais.envs.minigrid_babyai import BABYAI_ORIGINALS, BabyAILevels, BabyAISteps
from sb3_ais.envs.minigrid_kernels import ADDRESSES, OBJECTS, write_views
from sb3_ais.envs.minigrid_levels import LEVEL_METHODS, LEVEL_NAMES, LEVEL_ORIGINALS, LeanRooms, level_stand_ins
from sb3_ais.envs.minigrid_steps import (
    ACTIONS,
    ALWAYS_RULED,
    STEP_ORIGINALS,
    LeanSteps,
    NoViews,
    compiled_step,
    lineage,
    ruled_steps,
)

#: A patch of ``step`` could change the view that it returns.
_ENV_METHODS = ("step", "gen_obs", "gen_obs_grid", "get_view_exts", "front_pos", "dir_vec")
#: The same for ``reset``, and a patch of ``_gen_grid`` may look closely at what it builds on.
_RESET_METHODS = ("reset", "_gen_grid")


@cache
def _dressed(task: type, stand_ins: type) -> type:
    """A class for an env to wear. The task's own methods come first, and reach the stand-ins through ``super``."""
    return type(task.__name__, (task, stand_ins), {})


def _reset_methods(task: type) -> list[tuple[type, str]]:
    return list(itertools.product(lineage(task), _RESET_METHODS))


class _Plan(NamedTuple):
    """
    The shortcuts that leave an env's behaviour as it is.

    :param ruled: The steps that the task must see, as ``leaves_step`` takes them
    :param stepping: The class to wear for those
    :param resetting: The class to wear for a reset; None if the env must make its first observation itself
    """

    ruled: int
    stepping: type
    resetting: type | None


def _plan(task: type, has_own_methods: bool) -> _Plan:
    """Choose the shortcuts for a task, as MiniGrid's classes are now, and an env that may have methods of its own."""
    lean = STEP_ORIGINALS.intact()
    ruled, steps = (ruled_steps(task), LeanSteps) if lean else (ALWAYS_RULED, NoViews)
    if has_own_methods or any(is_patched(*method) for method in _reset_methods(task)):
        return _Plan(ruled, _dressed(task, steps), None)
    stepping, resetting = (lean and level_stand_ins(task)) or (steps, steps)
    if resetting is LeanRooms and issubclass(task, RoomGridLevel) and BABYAI_ORIGINALS.intact():
        stepping, resetting = BabyAISteps, BabyAILevels
    return _Plan(ruled, _dressed(task, stepping), _dressed(task, resetting))


class _MiniGridBatch(Batch):
    """The unwrapped envs hold the only copy of each level, so only wrappers are watched."""

    honoured = (*Batch.honoured, MiniGridWrapper)
    shared_methods = frozenset(
        [
            *itertools.product([Grid], ["get", "set", "slice", "rotate_left", "process_vis", "encode"]),
            *itertools.product(OBJECTS, ["encode", "see_behind"]),
            *itertools.product([MiniGridEnv, RoomGrid, RoomGridLevel], ["step"]),
        ]
    )

    def __init__(self, envs: list[gym.Env]):
        super().__init__(envs)
        self._spaces = [self._attributes(env, MiniGridWrapper)[0]["_space"] for env in envs]
        space = self._spaces[0]
        self._shape = space.view_shape[0], *np.min([space.nvec[:3] for space in self._spaces], 0).tolist()
        self._ids = list(map(id, self.games))
        self._addresses = np.array(self._ids, np.uintp)
        plan, names = cache(_plan), (*_RESET_METHODS, *LEVEL_METHODS)
        self._plans = [plan(game.__class__, bool(vars(game).keys() & names)) for game in self.games]
        self._ruled = [plan.ruled for plan in self._plans]
        self._obs = np.zeros((len(envs), *space.shape), space.dtype)
        self._missions: list[str | None] = [None] * len(envs)
        self._outline = self._outline_games()
        self.watch([layer for env in envs for layer in wrappers_of(env)])

    @classmethod
    def bypassed(cls, env: gym.Env) -> list[tuple[Any, tuple[str, ...]]]:
        ours = [(layer, ("observation",)) for layer in wrappers_of(env) if isinstance(layer, MiniGridWrapper)]
        return [*super().bypassed(env), *ours, (env.unwrapped, _ENV_METHODS)]

    def relied_on(self) -> set[tuple[Any, str]]:
        names: set[tuple[Any, str]] = {*STEP_ORIGINALS.pairs(), *LEVEL_ORIGINALS.pairs(), *LEVEL_NAMES}
        for task in set(map(type, self.games)):
            names.update(_reset_methods(task), itertools.product([task], LEVEL_METHODS))
            names.update(BABYAI_ORIGINALS.pairs() if issubclass(task, RoomGridLevel) else ())
        return {name for name in names if hasattr(*name)}

    @classmethod
    def obstacle(cls, env: gym.Env) -> str | None:
        # Other people's envs may change the view that a step returns.
        if not type(env.unwrapped).__module__.startswith("minigrid.envs."):
            return f"{type(env.unwrapped).__name__}, which is not one of MiniGrid's own envs"
        if not any(isinstance(layer, MiniGridWrapper) for layer in wrappers_of(env)):
            return "an env without MiniGridWrapper"
        return super().obstacle(env)

    def _outline_games(self) -> list[Any]:
        """What changes when a method is replaced on an unwrapped env: its class, or the number of its attributes."""
        return [*map(type, self.games), *map(len, map(vars, self.games))]

    def still_holds(self, envs: list[gym.Env]) -> bool:
        return super().still_holds(envs) and self._outline_games() == self._outline

    def _observe(self, first: int, last: int) -> None:
        """Bring these rows of the observations up to date."""
        obs, games = self._obs, self.games
        if self._spaces[0].tokens:
            for index in range(first, last):
                if games[index].mission is not self._missions[index]:
                    space, mission = self._spaces[index], games[index].mission
                    obs[index, -space.n_constant :], self._missions[index] = space.tokens(mission), mission
        while (index := write_views(self._addresses, first, last, ADDRESSES, self._shape, obs)) < last:
            obs[index], first = self._spaces[index].encode(games[index].gen_obs()), index + 1

    def _reset(self, index: int, firsts: dict[int, Any]) -> dict[str, Any]:
        """Start an episode and return its info. If the env makes the first observation, that goes into ``firsts``."""
        game, dressed = self.games[index], self._plans[index].resetting
        if dressed is None:
            firsts[index], info = game.reset()
            return info
        cls, game.__class__ = type(game), dressed
        try:
            return game.reset()[1]
        finally:
            game.__class__ = cls

    def step(self, actions: np.ndarray, reset_infos: list[dict[str, Any]]) -> VecEnvStepReturn | None:
        chosen, n_envs = actions.tolist(), len(actions)
        if not ACTIONS.issuperset(chosen):
            return None
        firsts: dict[int, Any] = {}
        infos: list[dict[str, Any]] = [{"TimeLimit.truncated": False} for _ in chosen]
        rewards, dones = np.zeros(n_envs, np.float32), np.zeros(n_envs, bool)
        # ``map`` is lazy, so the envs take their steps in order, whoever takes them.
        left = map(compiled_step(), self._ids, chosen, self._ruled, map(id, self.rewards), itertools.repeat(ADDRESSES))
        for index in itertools.compress(range(n_envs), left):
            game = self.games[index]
            cls, game.__class__ = type(game), self._plans[index].stepping
            try:
                _, reward, terminated, truncated, info = game.step(chosen[index])
            finally:
                game.__class__ = cls
            self.rewards[index].append(float(reward))
            info["TimeLimit.truncated"], infos[index] = truncated and not terminated, info
            if reward:
                rewards[index] = reward
            if terminated or truncated:
                dones[index] = True
                self._observe(index, index + 1)
                self.finish_episode(index, info, self._obs[index].copy())
                reset_infos[index] = self._reset(index, firsts)
        self._observe(0, n_envs)
        obs = self._obs.copy()
        for index, first in firsts.items():
            obs[index] = self._spaces[index].encode(first)
        return obs, rewards, dones, infos


class MiniGridVecEnv(BatchedVecEnv):
    """
    Step for step the same as a ``DummyVecEnv`` over ``MiniGridWrapper``, and many times as fast.

    :param env_fns: Functions that each build one of MiniGrid's own envs, wrapped in ``MiniGridWrapper``
    """

    batch_class = _MiniGridBatch


def batch_minigrid(venv: VecEnv) -> VecEnv:
    """
    Swap a ``DummyVecEnv`` over ``MiniGridWrapper`` for the fast VecEnv. This is the zoo's ``vec_env_wrapper``.

    If that would drop a wrapper or a custom env's behaviour, ``venv`` is returned, with a warning.
    """
    return MiniGridVecEnv.take_over(venv)


def make_minigrid_vec_env(
    env_id: str | Callable[..., gym.Env],
    n_envs: int = 1,
    seed: int | None = None,
    *,
    mission: bool = True,
    wrapper_class: Callable[..., gym.Env] | None = None,
    **kwargs: Any,
) -> VecEnv:
    """
    Make a fast VecEnv of a MiniGrid or BabyAI task.

    :param env_id: The task
    :param n_envs: Number of envs
    :param seed: Env ``i`` starts from ``seed + i``
    :param mission: Append the mission as tokens, if it varies between episodes
    :param wrapper_class: A wrapper to apply after ``MiniGridWrapper``. It is honoured, at the usual speed.
    :param kwargs: Other arguments of SB3's ``make_vec_env``, such as ``env_kwargs`` and ``monitor_dir``
    """
    if n_envs < 1:
        raise ValueError(f"n_envs must be at least 1, not {n_envs}.")

    def wrap(env: gym.Env, **wrapper_kwargs: Any) -> gym.Env:
        env = MiniGridWrapper(env, mission)
        return wrapper_class(env, **wrapper_kwargs) if wrapper_class else env

    return batch_minigrid(make_vec_env(env_id, n_envs, seed, wrapper_class=wrap, **kwargs))
