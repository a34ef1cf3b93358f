"""Any finite model as a Gymnasium env."""

import os
from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from PIL import Image, ImageDraw

from sb3_ais.tabular.files.pomdp_format import read_pomdp
from sb3_ais.tabular.models.mdp import MDP, POMDP
from sb3_ais.tabular.models.simulator import simulator_of
from sb3_ais.tabular.models.tasks import TASKS


class FiniteEnv(gym.Env[np.int64, np.int64]):
    """
    Simulates a finite model. Of an MDP, the observation is the state.

    An episode ends only in a terminal state, so wrap a model that has none in ``gymnasium.wrappers.TimeLimit``.

    :param model: A model, or the path of a ``.POMDP`` file
    :param render_mode: A frame names the last action and reward, the observation and the hidden state. ``"human"``
        prints it as a line, ``"ansi"`` returns that line, and ``"rgb_array"`` returns a picture of it.
    """

    metadata = {"render_modes": ["human", "ansi", "rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(self, model: MDP | str | os.PathLike, render_mode: str | None = None):
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise ValueError(f"There is no render mode {render_mode!r}: use one of {self.metadata['render_modes']}.")
        self.render_mode = render_mode
        self.model = model if isinstance(model, MDP) else read_pomdp(model)
        size = self.model.n_observations if isinstance(self.model, POMDP) else self.model.n_states
        self.observation_space = spaces.Discrete(size)
        self.action_space = spaces.Discrete(self.model.n_actions)
        self.state = None

    @property
    def state(self) -> int | None:
        """The hidden state."""
        return self._state

    @state.setter
    def state(self, state: int | None) -> None:
        # How a state that is set from outside came about is unknown, so its frame must not show an earlier step.
        self._state, self._printed = state, False
        self._arrival: tuple[Any, Any, Any] = (None, None, None)

    def _arrive(self, state: Any, obs: Any, action: int | None = None, reward: float | None = None) -> None:
        self._state, self._printed, self._arrival = int(state), False, (action, reward, obs)
        if self.render_mode == "human":
            self.render()

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.int64, dict[str, Any]]:
        super().reset(seed=seed)
        state, obs = simulator_of(self.model).reset(*self.np_random.random(2))
        self._arrive(state, obs)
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
        self._arrive(state, obs, int(action), reward)
        return np.int64(obs), float(reward), bool(self.model.is_terminal[state]), False, {}

    def render(self) -> Any:
        if self.state is None:
            raise gym.error.ResetNeeded("Call `reset` before `render`.")
        action, reward, obs = self._arrival
        facts = [] if action is None else [f"action: {self.model.actions[action]}", f"reward: {reward:g}"]
        if obs is not None and isinstance(self.model, POMDP):
            facts.append(f"observation: {self.model.observations[obs]}")
        facts.append(f"state: {self.model.states[self.state]}")
        if self.render_mode == "rgb_array":
            picture = Image.new("RGB", (384, 96), "white")
            ImageDraw.Draw(picture).text((8, 88), "\n".join(facts), "black", anchor="ld", font_size=16)
            return np.array(picture)
        if self.render_mode == "human" and not self._printed:
            # Steps show themselves, and the zoo's ``enjoy`` then asks for the same frame again.
            print(", ".join(facts))
            self._printed = True
        return ", ".join(facts) if self.render_mode == "ansi" else None


@cache
def _task(name: str) -> POMDP:
    if name not in TASKS:
        raise ValueError(f"There is no task {name!r}; the tasks are {', '.join(TASKS)}.")
    return TASKS[name]()


def make_task(name: str, render_mode: str | None = None) -> FiniteEnv:
    """Build one of the five registered tasks. Its envs share one model."""
    return FiniteEnv(_task(name), render_mode)


# ``gym.make`` reads the modes off the entry point, to offer ``"rgb_array_list"`` and its like.
make_task.metadata = FiniteEnv.metadata  # type: ignore[attr-defined]
