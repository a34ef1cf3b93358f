"""Wrappers that make a task partially observed: sensors that are missing, that fail, or that lag."""

import copy
from collections import deque
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs
from gymnasium.wrappers.utils import create_zero_array

from sb3_ais._checks import flag
from sb3_ais.envs.minigrid import wrap_if_raw
from sb3_ais.layout import ACTION_MASK


def _with_mask_of(present: Any, shown: Any) -> Any:
    """A copy of what shows. An action mask is a rule and no sensor, so it is always the present one."""
    shown = copy.deepcopy(shown)
    return (
        {**shown, ACTION_MASK: present[ACTION_MASK]} if isinstance(present, dict) and ACTION_MASK in present else shown
    )


class HideEntries(gym.ObservationWrapper, RecordConstructorArgs):
    """
    Remove entries, such as velocities, from a flat ``Box`` observation.

    :param env: The env
    :param entries: Their indices; a negative one counts from the end
    """

    def __init__(self, env: gym.Env, entries: Iterable[int]):
        space = env.observation_space
        if not (isinstance(space, spaces.Box) and len(space.shape) == 1):
            raise ValueError(f"HideEntries needs a flat Box, not {space}: apply FlattenObservation first.")
        size, hidden = (
            space.shape[0],
            np.array(entries if isinstance(entries, np.ndarray | Integral) else list(entries), ndmin=1),
        )
        if hidden.size and (hidden.dtype.kind not in "iu" or not ((-size <= hidden) & (hidden < size)).all()):
            raise ValueError(f"entries must be indices into the observation's {size} entries, not {hidden.tolist()}.")
        self._kept = np.delete(np.arange(size), hidden.astype(int))
        if not self._kept.size:
            raise ValueError("That would hide every entry: leave one at least.")
        RecordConstructorArgs.__init__(self, entries=hidden.tolist())
        gym.ObservationWrapper.__init__(self, env)
        self.observation_space = spaces.Box(space.low[self._kept], space.high[self._kept], dtype=space.dtype)  # type: ignore[arg-type]

    def observation(self, observation: Any) -> np.ndarray:
        return np.asarray(observation)[self._kept]


class DropFrames(gym.ObservationWrapper, RecordConstructorArgs):
    """
    Lose observations at random, though never an episode's first. The env's own random numbers stay as they were.

    :param env: Any env
    :param probability: The chance of losing each
    :param hold: Show the last one that arrived in its place. By default zeros show, or an id's first category.
    """

    def __init__(self, env: gym.Env, probability: float, hold: bool = False):
        if not (isinstance(probability, Real) and 0 <= float(probability) <= 1):
            raise ValueError(f"probability must be a number between 0 and 1, not {probability!r}.")
        flag("hold", hold)
        RecordConstructorArgs.__init__(self, probability=probability, hold=hold)
        gym.ObservationWrapper.__init__(self, wrap_if_raw(env))
        self.probability: float = probability
        self.hold: bool = hold
        self._rng: np.random.Generator = np.random.default_rng()
        self._stand_in: Any = None if hold else create_zero_array(self.observation_space)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._rng = np.random.default_rng(seed).spawn(1)[0]
        observation, info = self.env.reset(seed=seed, options=options)
        return self._arrive(observation), info

    def _arrive(self, observation: Any) -> Any:
        if self.hold:  # An env may write its next observation into the same array
            self._stand_in = copy.deepcopy(observation)
        return observation

    def observation(self, observation: Any) -> Any:
        lost = self._rng.random() < self.probability
        return _with_mask_of(observation, self._stand_in) if lost else self._arrive(observation)


class DelayFrames(gym.ObservationWrapper, RecordConstructorArgs):
    """
    Show each observation some steps late. An episode's first shows until the second arrives. Rewards are not delayed.

    :param env: Any env
    :param steps: The delay
    """

    def __init__(self, env: gym.Env, steps: int):
        if not (isinstance(steps, Integral) and steps >= 0):
            raise ValueError(f"steps must be a whole number of at least 0, not {steps!r}.")
        RecordConstructorArgs.__init__(self, steps=steps)
        gym.ObservationWrapper.__init__(self, wrap_if_raw(env))
        self._on_the_way: deque[Any] = deque(maxlen=int(steps) + 1)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._on_the_way.clear()
        return super().reset(seed=seed, options=options)

    def observation(self, observation: Any) -> Any:
        self._on_the_way.append(copy.deepcopy(observation))
        return _with_mask_of(observation, self._on_the_way[0])
