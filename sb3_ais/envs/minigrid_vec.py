"""A VecEnv that keeps MiniGrid's level generators and rules, and computes all views in one compiled call."""

import itertools
from collections.abc import Callable
from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np
from minigrid.core.actions import Actions
from minigrid.core.constants import DIR_TO_VEC
from minigrid.core.grid import Grid
from minigrid.envs.babyai.core.roomgrid_level import RoomGridLevel
from minigrid.minigrid_env import MiniGridEnv
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_ais.envs.batched import Batch, BatchedVecEnv, wrappers_of
from sb3_ais.envs.minigrid import MiniGridWrapper
from sb3_ais.envs.minigrid_view import ADDRESSES, OBJECTS, write_views

#: A batch does call ``step``, but a patch of it could change the view that it returns.
_ENV_METHODS = ("step", "gen_obs", "gen_obs_grid", "get_view_exts", "front_pos", "dir_vec")
_ACTIONS = frozenset(map(int, Actions))
_AHEAD = [tuple(vector.tolist()) for vector in DIR_TO_VEC]
_PLAIN = frozenset([type(None), *OBJECTS])


class _LazyView:
    """What ``gen_obs``, nine tenths of a step, returns during a batched one. A custom object may still read it."""

    def __init__(self, game: MiniGridEnv):
        self.game = game

    def __getitem__(self, key: str) -> Any:
        return MiniGridEnv.gen_obs(self.game)[key]


@cache
def _lean(cls: type) -> type:
    """The subclass that an env wears while it takes a batched step."""

    def front_pos(game: Any) -> Any:
        # Working with MiniGrid's array takes most of the remaining tenth. Only a custom object could need it.
        (x, y), (ahead_x, ahead_y) = game.agent_pos, _AHEAD[game.agent_dir]
        x, y = int(x) + ahead_x, int(y) + ahead_y
        return (x, y) if type(game.grid.get(x, y)) in _PLAIN else game.agent_pos + game.dir_vec

    return type(cls.__name__, (cls,), {"gen_obs": lambda game: _LazyView(game), "front_pos": property(front_pos)})


class _MiniGridBatch(Batch):
    """The unwrapped envs take their own steps and hold the only copy of each level, so only wrappers are watched."""

    honoured = (*Batch.honoured, MiniGridWrapper)
    shared_methods = frozenset(
        [
            *itertools.product([Grid], ["get", "set", "slice", "rotate_left", "process_vis", "encode"]),
            *itertools.product(OBJECTS, ["encode", "see_behind"]),
            *itertools.product([MiniGridEnv, RoomGridLevel], ["step"]),
        ]
    )

    def __init__(self, envs: list[gym.Env]):
        super().__init__(envs)
        self._spaces = [self._attributes(env, MiniGridWrapper)[0]["_space"] for env in envs]
        space = self._spaces[0]
        self._counts, self._size = np.min([space.nvec[:3] for space in self._spaces], 0), space.view_shape[0]
        self._addresses = np.array([id(game) for game in self.games], np.uintp)
        self._lean = [_lean(game.__class__) for game in self.games]
        self._obs, self._left = np.zeros((len(envs), *space.shape), space.dtype), np.zeros(len(envs), np.int64)
        self._missions: list[str | None] = [None] * len(envs)
        self._outline = self._outline_games()
        self.watch([layer for env in envs for layer in wrappers_of(env)])

    @classmethod
    def bypassed(cls, env: gym.Env) -> list[tuple[Any, tuple[str, ...]]]:
        ours = [(layer, ("observation",)) for layer in wrappers_of(env) if isinstance(layer, MiniGridWrapper)]
        return [*super().bypassed(env), *ours, (env.unwrapped, _ENV_METHODS)]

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
        n_left = write_views(
            self._addresses[first:last], ADDRESSES, self._counts, self._size, obs[first:last], self._left
        )
        if n_left:
            for index in first + self._left[:n_left]:
                obs[index] = self._spaces[index].encode(games[index].gen_obs())

    def step(self, actions: np.ndarray, reset_infos: list[dict[str, Any]]) -> VecEnvStepReturn | None:
        chosen = actions.tolist()
        if not _ACTIONS.issuperset(chosen):
            return None
        firsts: dict[int, Any] = {}
        infos: list[dict[str, Any]] = []
        rewards, dones = np.zeros(len(chosen), np.float32), np.zeros(len(chosen), bool)
        for game, lean, action, history in zip(self.games, self._lean, chosen, self.rewards, strict=True):
            cls, game.__class__ = type(game), lean
            try:
                _, reward, terminated, truncated, info = game.step(action)
            finally:
                game.__class__ = cls
            history.append(float(reward) if reward else 0.0)
            info["TimeLimit.truncated"] = truncated and not terminated
            if reward or terminated or truncated:
                index = len(infos)
                rewards[index] = reward
                if terminated or truncated:
                    dones[index] = True
                    self._observe(index, index + 1)
                    self.finish_episode(index, info, self._obs[index].copy())
                    firsts[index], reset_infos[index] = game.reset()
            infos.append(info)
        self._observe(0, len(chosen))
        obs = self._obs.copy()
        for index, first in firsts.items():
            obs[index] = self._spaces[index].encode(first)
        return obs, rewards, dones, infos


class MiniGridVecEnv(BatchedVecEnv):
    """
    Step for step the same as a ``DummyVecEnv`` over ``MiniGridWrapper``, and about ten times as fast.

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
