"""The typical size of a return, which is the critic's unit."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from sb3_ais.data.rollout import discounted_sums
from sb3_ais.networks.moments import FENCE
from sb3_ais.networks.scaling import PAYING_ROLLOUTS, believed_size

#: The unit follows the size of the returns over about this many rollouts that paid something.
MEMORY = 20
#: The least unit whose inverse is still a float32
LEAST = 1e-37


@dataclass(frozen=True)
class ReturnScale:
    """
    The root mean square of the discounted sum of past rewards.

    :param sums: That sum for each env
    :param square: The running mean of its square, with rewards cut to a size that has come repeatedly
    :param full_square: The same with the last rollout's rewards as they were
    :param n_rollouts: How many rollouts the mean holds
    :param largest: See ``believed_size``
    :param memory: See ``MEMORY``
    """

    sums: Any = 0.0
    square: float = 0.0
    full_square: float = 0.0
    n_rollouts: int = 0
    largest: np.ndarray = field(default_factory=lambda: np.zeros(PAYING_ROLLOUTS))
    memory: float = MEMORY

    @property
    def lasting(self) -> float:
        """The unit of the critic's output. A lone huge reward hardly moves it, so what the critic knows stays true."""
        return max(math.sqrt(self.square), LEAST) if self.square else 1.0

    @property
    def present(self) -> float:
        """The unit of the critic's loss. It counts such a reward, whose error would else drown the actor's gradient."""
        return max(math.sqrt(self.full_square), LEAST) if self.full_square else 1.0

    def after(self, rewards: np.ndarray, discounts: np.ndarray) -> Self:
        """The scale after one more rollout. Both arrays are (n_steps, n_envs); a discount of 0 starts an episode."""
        largest = self.largest.copy()
        limit = FENCE * believed_size(largest, rewards)
        cut = rewards.astype(np.float64).clip(-limit, limit)
        sums = discounted_sums(cut, discounts, self.sums)
        if not rewards.any():  # Which says nothing about their size
            return replace(self, sums=sums[-1], full_square=self.square)
        latest = float(np.square(sums).mean())
        if self.square > limit**2:
            fresh = float(np.square(discounted_sums(cut, discounts)).mean())
            if self.square > FENCE**2 * fresh:  # It rests on rewards that did not come again
                return type(self)(largest=self.largest, memory=self.memory).after(rewards, discounts)
        full = latest if (cut == rewards).all() else np.square(discounted_sums(rewards, discounts, self.sums)).mean()
        share = 1 / min(self.n_rollouts + 1, self.memory)
        square, full_square = (self.square + share * (float(new) - self.square) for new in (latest, full))
        return type(self)(sums[-1], square, full_square, self.n_rollouts + 1, largest, self.memory)

    def after_single_terms(self, terms: np.ndarray) -> Self:
        """The same for numbers that are not summed over time, such as advantages."""
        return replace(self.after(terms.reshape(1, -1), np.zeros((1, 1))), sums=0.0)
