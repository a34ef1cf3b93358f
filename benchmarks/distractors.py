"""An env wrapper for `sb3-ais benchmark` that adds numbers which have nothing to do with the task."""

import gymnasium as gym
import numpy as np


class Distractors(gym.ObservationWrapper):
    """
    Append signals of unit variance to a flattened observation.

    :param count: How many
    :param persistence: The correlation of each with its last value: 0 is white noise, and near 1 is easy to predict
    """

    def __init__(self, env: gym.Env, count: int = 16, persistence: float = 0.0):
        super().__init__(env)
        self.persistence, self.signals = persistence, np.zeros(count)
        size = gym.spaces.flatdim(env.observation_space) + count
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,), np.float32)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        noise = self.np_random.standard_normal(len(self.signals))
        self.signals = self.persistence * self.signals + (1 - self.persistence**2) ** 0.5 * noise
        return np.append(gym.spaces.flatten(self.env.observation_space, observation), self.signals).astype(np.float32)
