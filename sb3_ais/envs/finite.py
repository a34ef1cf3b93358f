"""Any finite model as a Gymnasium env."""

import os
from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_ais.tabular.model import MDP, POMDP
from sb3_ais.tabular.reader import read_pomdp
from sb3_ais.tabular.simulator import simulator_of
from sb3_ais.tabular.tasks import TASKS


class FiniteEnv(gym.Env[np.int64, np.int64]):
    """
    Simulates a finite model. Of an MDP, the observation is the state.

    An episode ends only in a terminal state, so wrap a model that has none in ``gymnasium.wrappers.TimeLimit``.

    :param model: A model, or the path of a ``.POMDP`` file
    """

    def __init__(self, model: MDP | str | os.PathLike):
        self.model = model if isinstance(model, MDP) else read_pomdp(model)
        size = self.model.n_observations if isinstance(self.model, POMDP) else self.model.n_states
        self.observation_space = spaces.Discrete(size)
        self.action_space = spaces.Discrete(self.model.n_actions)
        #: The hidden state
        self.state: int | None = None

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.int64, dict[str, Any]]:
        super().reset(seed=seed)
        state, obs = simulator_of(self.model).reset(*self.np_random.random(2))
        self.state = int(state)
        return np.int64(obs), {}

    def check_action(self, action: Any) -> None:
        """Refuse an action that the model does not have."""
        if not 0 <= action < self.model.n_actions or action % 1:
            raise ValueError(f"There is no action {action}: they are numbered 0 to {self.model.n_actions - 1}.")

    def step(self, action: np.int64) -> tuple[np.int64, float, bool, bool, dict[str, Any]]:
        if self.state is None:
            raise gym.error.ResetNeeded("Call `reset` before `step`.")
        self.check_action(action)
        state, obs, reward = simulator_of(self.model).step(self.state, int(action), *self.np_random.random(2))
        self.state = int(state)
        return np.int64(obs), float(reward), bool(self.model.is_terminal[state]), False, {}


@cache
def _task(name: str) -> POMDP:
    if name not in TASKS:
        raise ValueError(f"There is no task {name!r}; the tasks are {', '.join(TASKS)}.")
    return TASKS[name]()


def make_task(name: str) -> FiniteEnv:
    """Build one of the five registered tasks. Its envs share one model."""
    return FiniteEnv(_task(name))
