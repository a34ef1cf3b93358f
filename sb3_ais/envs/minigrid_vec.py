"""A VecEnv that keeps MiniGrid's level generators and rules, and computes all views in one compiled call."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from minigrid.core.actions import Actions
from minigrid.core.grid import Grid
from minigrid.minigrid_env import MiniGridEnv
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from sb3_ais.envs.batched import BatchedVecEnv, wrappers_of
from sb3_ais.envs.minigrid import MiniGridWrapper
from sb3_ais.envs.minigrid_view import EMPTY, write_views

NOTHING = (EMPTY, 0, 0)


class _SkippedView:
    """Stands in for an env's ``gen_obs``, nine tenths of its step, while a batched step runs."""

    def __init__(self, env: MiniGridEnv, stepping: list[bool]):
        self.env, self.stepping = env, stepping

    def gen_obs(self) -> Any:
        return None if self.stepping[0] else type(self.env).gen_obs(self.env)


class _Mirror:
    """Keeps an encoded copy of a ``Grid`` up to date, by standing in for its ``set``."""

    def __init__(self, grid: Grid, cells: np.ndarray):
        self.grid, self.cells = grid, cells
        codes = bytes([code for cell in grid.grid for code in (cell.encode() if cell else NOTHING)])
        cells[: len(grid.grid)] = np.frombuffer(codes, np.uint8).reshape(-1, 3)

    def set(self, x: int, y: int, cell: Any) -> None:
        Grid.set(self.grid, x, y, cell)
        self.cells[y * self.grid.width + x] = cell.encode() if cell else NOTHING


class MiniGridVecEnv(BatchedVecEnv):
    """
    Step for step the same as a ``DummyVecEnv`` over ``MiniGridWrapper``, and about ten times as fast.

    :param env_fns: Functions that each build one of MiniGrid's own envs, wrapped in ``MiniGridWrapper``
    """

    honoured = (*BatchedVecEnv.honoured, MiniGridWrapper)

    def __init__(self, env_fns: list[Callable[[], gym.Env]]):
        self._stale = True
        super().__init__(env_fns)
        self._games: list[Any] = [env.unwrapped for env in self.envs]
        self._stepping = [False]
        for game in self._games:
            game.gen_obs = _SkippedView(game, self._stepping).gen_obs
        (self._obs,) = self.buf_obs.values()
        self._grids = np.zeros((self.num_envs, 0, 3), np.uint8)
        self._shapes = np.zeros((self.num_envs, 3), np.int64)
        self._carried = np.zeros((self.num_envs, 3), np.uint8)
        self._returns = [0.0] * self.num_envs
        self._lengths = np.zeros(self.num_envs, np.int64)

    @classmethod
    def obstacle(cls, env: gym.Env) -> str | None:
        # Other people's envs may change objects in place, or read the view, at any point of a step.
        if not type(env.unwrapped).__module__.startswith("minigrid.envs."):
            return f"{type(env.unwrapped).__name__}, which is not one of MiniGrid's own envs"
        if not any(isinstance(layer, MiniGridWrapper) for layer in wrappers_of(env)):
            return "an env without MiniGridWrapper"
        return super().obstacle(env)

    def reset(self) -> Any:
        self._stale = True
        self._returns = [0.0] * self.num_envs
        self._lengths[:] = 0
        return super().reset()

    def step_wait(self) -> VecEnvStepReturn:
        if self._stale:
            self._mirror_all()
        rewards = np.zeros(self.num_envs, np.float32)
        agents: list[int] = []
        infos, ended = [], []
        handling = {int(Actions.pickup), int(Actions.drop), int(Actions.toggle)}
        actions = np.reshape(self.actions, self.num_envs).tolist()
        self._stepping[0] = True
        try:
            for index, (game, action) in enumerate(zip(self._games, actions, strict=True)):
                held = game.carrying
                _, reward, terminated, truncated, info = game.step(action)
                x, y = game.agent_pos
                direction = game.agent_dir
                agents += (x, y, direction)
                if action in handling:
                    if game.carrying is not held:
                        self._carried[index] = game.carrying.encode() if game.carrying else NOTHING
                    else:
                        # A door opens in place, with no call of ``set``. The Memory tasks toggle on "pickup".
                        x, y = int(x) + (1, 0, -1, 0)[direction], int(y) + (0, 1, 0, -1)[direction]
                        cell = game.grid.grid[y * game.grid.width + x]
                        if cell and cell.type == "door":
                            game.grid.set(x, y, cell)
                if reward:
                    rewards[index] = reward
                    self._returns[index] += reward
                info["TimeLimit.truncated"] = truncated and not terminated
                infos.append(info)
                if terminated or truncated:
                    ended.append(index)
        finally:
            self._stepping[0] = False
        poses = np.array(agents, np.int64).reshape(-1, 3)
        write_views(self._grids, self._shapes, poses, self._carried, self._games[0].agent_view_size, self._obs)
        self._lengths += 1
        dones = np.zeros(self.num_envs, bool)
        for index in ended:
            dones[index] = True
            length = int(self._lengths[index])
            self.finish_episode(index, infos[index], self._returns[index], length, self._obs[index].copy())
            self._returns[index], self._lengths[index] = 0.0, 0
            self._obs[index], self.reset_infos[index] = self.envs[index].reset()
            self._mirror(index)
        return self._obs.copy(), rewards, dones, infos

    def _mirror(self, index: int) -> None:
        game = self._games[index]
        if len(game.grid.grid) > self._grids.shape[1]:
            self._stale = True
            return
        game.grid.set = _Mirror(game.grid, self._grids[index]).set
        self._shapes[index] = game.grid.width, game.grid.height, game.see_through_walls
        self._carried[index] = game.carrying.encode() if game.carrying else NOTHING

    def _mirror_all(self) -> None:
        if any(game.agent_pos is None for game in self._games):
            raise RuntimeError("Call reset() before step().")
        self._grids = np.zeros((self.num_envs, max(len(game.grid.grid) for game in self._games), 3), np.uint8)
        for index in range(self.num_envs):
            self._mirror(index)
        self._stale = False

    def _get_target_envs(self, indices: VecEnvIndices) -> list[gym.Env]:
        # ``get_attr``, ``set_attr`` and ``env_method`` all come through here, and their caller may change a level.
        self._stale = True
        return super()._get_target_envs(indices)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        results = super().env_method(method_name, *args, indices=indices, **kwargs)
        if method_name == "reset":
            for index, (observation, _) in zip(self._get_indices(indices), results, strict=True):
                self._obs[index], self._returns[index], self._lengths[index] = observation, 0.0, 0
        return results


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
