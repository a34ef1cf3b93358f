"""
The change of each number since the step before, as one more array of the observation.

Next to a position's spread its change in one step is tiny. A memory is slow to find it, and a head that predicts the
position has no need to. Standardised on its own it is a velocity, to be read and to be predicted.
"""

import copy
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_ais.data.sequences import Sequences
from sb3_ais.layout import CHANGES, Arrays, Layout, Leaf

_LARGEST = float(np.finfo(np.float32).max)


def has_changes(leaf: Leaf) -> bool:
    """Whether an array holds numbers that tell of the world."""
    return leaf.kind == "vector" and leaf.n_changing > 0


class Changes:
    """
    Adds the array, which is 0 when an episode starts, to batches of observations.

    Its share of a state, the *memo*, is the last numbers as sums of two float32s, and a 1 if there were any.

    :param layout: The observation's layout
    :param on: If False, or if the observation has no numbers but those of images, nothing is added
    """

    def __init__(self, layout: Layout, on: bool):
        self.plain, self.layout = layout, copy.copy(layout)
        self.leaves = [leaf for leaf in layout.leaves if on and has_changes(leaf)]
        self.size = sum(leaf.size for leaf in self.leaves)
        self.state_dim = 2 * self.size + 1 if self.size else 0
        if self.size:
            space, none = spaces.Box(-np.inf, np.inf, (self.size,), np.float64), np.zeros(0, np.int64)
            self.layout.leaves = [*layout.leaves, Leaf(CHANGES, space, "vector", none, none, self.size)]

    def _numbers(self, observation: Any) -> th.Tensor:
        parts = [leaf.of(observation).reshape(-1, leaf.size).double() for leaf in self.leaves]
        return parts[0] if len(parts) == 1 else th.cat(parts, 1)

    def _with(self, observation: Any, changes: th.Tensor) -> Any:
        return self.plain.split(observation) | {CHANGES: changes}

    def _recall(self, memo: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        high, low, known = memo.double().split([self.size, self.size, 1], 1)
        return high + low, known

    def step(self, observation: Any, memo: th.Tensor) -> tuple[Any, th.Tensor]:
        """Extend one observation per env. Also return the next memo."""
        if not self.size:
            return observation, memo
        numbers, (before, known) = self._numbers(observation).clamp(-_LARGEST, _LARGEST), self._recall(memo)
        high = numbers.float()
        memo = th.cat([high, (numbers - high).float(), th.ones_like(memo[:, :1])], 1)
        return self._with(observation, (numbers - before) * known), memo

    def step_arrays(self, arrays: Arrays, memo: np.ndarray, goes_on: Any) -> tuple[Arrays, np.ndarray]:
        """The same in NumPy, which takes a third of the time. ``goes_on`` is a column that is 0 to ignore the memo."""
        size = self.size
        numbers = np.concatenate([arrays[leaf.key].reshape(len(memo), -1) for leaf in self.leaves], 1, dtype=float)
        numbers, after = np.minimum(np.maximum(numbers, -_LARGEST), _LARGEST), np.ones(memo.shape, np.float32)
        after[:, :size] = numbers
        after[:, size:-1] = numbers - after[:, :size]
        changes = np.where(goes_on, (numbers - memo[:, :size] - memo[:, size:-1]) * memo[:, -1:], 0.0)
        return arrays | {CHANGES: changes}, after

    def along(self, batch: Sequences, memo: th.Tensor) -> Any:
        """Extend a batch's observations, as (time * batch, ...). The memo is from before its first step."""
        observation = batch.all_rows(batch.observations)
        if not self.size:
            return observation
        numbers, (first, known) = self._numbers(observation).clamp(-_LARGEST, _LARGEST), self._recall(memo)
        changes = th.cat([(numbers[: len(memo)] - first) * known, numbers[len(memo) :] - numbers[: -len(memo)]])
        return self._with(observation, changes.masked_fill(batch.starts.bool().reshape(-1, 1), 0.0))

    def after(self, batch: Sequences, start: bool = False) -> Any:
        """
        Extend the next observations of a batch, as (time, batch, ...). Where one is not known the change is 0.

        :param start: Put those changes beside the observations that they start from, which is as good for statistics
        """
        observation = batch.observations if start else batch.next_observations
        if not self.size:
            return observation
        changes = (self._numbers(batch.next_observations) - self._numbers(batch.observations)).unflatten(
            0, batch.rewards.shape
        )
        known = batch.followed
        return self._with(observation, changes if known is None else changes.masked_fill(known[..., None] == 0, 0.0))
