"""Wrappers that put into the observation what ``predict`` has no argument for."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_ais.envs.minigrid import wrap_if_raw
from sb3_ais.layout import ACTION_MASK, PREVIOUS_REWARD, parts_of


class _ExtraKey(gym.Wrapper):
    """Add one key to the observation. An observation that is not a dict moves to the key ``"observation"``."""

    def __init__(self, env: gym.Env, key: str, space: spaces.Space):
        super().__init__(wrap_if_raw(env))
        self._key = key
        parts = parts_of(self.env.observation_space)
        if key in parts:
            raise ValueError(f"The observation already has the key {key!r}: apply {type(self).__name__} once.")
        self._names = {part: "observation" if part is None else str(part) for part in parts}
        self.observation_space = spaces.Dict({self._names[part]: parts[part] for part in parts} | {key: space})

    def _extend(self, observation: Any, extra: np.ndarray) -> dict[str, Any]:
        parts = {name: observation if part is None else observation[part] for part, name in self._names.items()}
        return parts | {self._key: extra}


class PreviousReward(_ExtraKey):
    """
    Show the agent its last reward, under the key ``"previous_reward"``; it is 0 when an episode starts.

    :param env: Any env
    """

    def __init__(self, env: gym.Env):
        super().__init__(env, PREVIOUS_REWARD, spaces.Box(-np.inf, np.inf, (1,), np.float32))

    def reset(self, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        observation, info = self.env.reset(**kwargs)
        return self._extend(observation, np.zeros(1, np.float32)), info

    def step(self, action: Any) -> tuple[dict[str, Any], SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._extend(observation, np.array([reward], np.float32)), reward, terminated, truncated, info


class MaskInObservation(_ExtraKey):
    """
    Put the env's ``action_masks()`` under the key ``"action_mask"``, where the policy obeys it.

    Then callers that pass no masks to ``predict``, such as ``EvalCallback`` and the zoo, are masked too.

    :param env: An env with a discrete action space and ``action_masks``, a method or an array
    """

    #: Tells training that it need not ask for them
    masks_in_observation = True

    def __init__(self, env: gym.Env):
        if not env.has_wrapper_attr("action_masks"):
            raise ValueError(f"MaskInObservation needs an env with an action_masks() method, and {env} has none.")
        per_entry = 2 if isinstance(env.action_space, spaces.MultiBinary) else 1
        self._width = per_entry * int(spaces.flatdim(env.action_space))
        super().__init__(env, ACTION_MASK, spaces.MultiBinary(self._width))

    def _mask(self) -> np.ndarray:
        masks = self.env.get_wrapper_attr("action_masks")
        masks = masks() if callable(masks) else masks
        if masks is None:
            return np.ones(self._width, np.int8)
        return np.asarray(masks, dtype=bool).astype(np.int8).ravel()

    def reset(self, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        observation, info = self.env.reset(**kwargs)
        return self._extend(observation, self._mask()), info

    def step(self, action: Any) -> tuple[dict[str, Any], SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._extend(observation, self._mask()), reward, terminated, truncated, info


def adapt(env: gym.Env) -> gym.Env:
    """Apply what the zoo needs for an env with no entry: ``MaskInObservation`` and ``MiniGridWrapper``, if they fit."""
    masked = env.has_wrapper_attr("action_masks") and not isinstance(env.action_space, spaces.Box)
    shown = ACTION_MASK in parts_of(env.observation_space)
    return MaskInObservation(env) if masked and not shown else wrap_if_raw(env)
