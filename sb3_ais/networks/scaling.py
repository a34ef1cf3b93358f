"""Running statistics, which make the defaults independent of the units of observations and rewards."""

import torch as th
from torch import nn


class Standardiser(nn.Module):
    """
    Shift and scale each entry by the mean and deviation of all the data seen so far.

    :param size: Number of entries
    :param clip: Largest size of an output
    """

    count: th.Tensor
    mean: th.Tensor
    variance: th.Tensor
    gain: th.Tensor

    def __init__(self, size: int, clip: float = 10.0):
        super().__init__()
        self.clip = clip
        self.register_buffer("count", th.zeros(()))
        self.register_buffer("mean", th.zeros(size))
        self.register_buffer("variance", th.zeros(size))
        self.register_buffer("gain", th.ones(size))

    def forward(self, values: th.Tensor) -> th.Tensor:
        return ((values - self.mean) * self.gain).clamp(-self.clip, self.clip)

    def restore(self, standard: th.Tensor) -> th.Tensor:
        """Map back to the data's units."""
        return standard / self.gain + self.mean

    def update(self, values: th.Tensor) -> None:
        """Take in more data, (batch, size), by Chan's formula for pooled variances."""
        mean = values.mean(0)
        variance = (values - mean).square().mean(0)
        self.count += len(values)
        share = len(values) / self.count
        shift = mean - self.mean
        self.variance.copy_((1 - share) * (self.variance + share * shift.square()) + share * variance)
        self.mean += share * shift
        # What an entry that never varied shows is rounding error, which must not be blown up.
        std = self.variance.sqrt()
        size = th.where(std > 1e-6 * self.mean.abs(), std, self.mean.abs())
        self.gain.copy_(th.where(size > 1e-30, 1 / size, 1.0))


class RewardStandardiser(Standardiser):
    """Give the rewards that do occur unit size. The plain deviation would turn a rare reward into a spike."""

    paid: th.Tensor

    def __init__(self) -> None:
        super().__init__(1)
        self.register_buffer("paid", th.zeros(()))

    def update(self, values: th.Tensor) -> None:
        super().update(values)
        self.paid += values.count_nonzero()
        if self.paid > 0:
            self.gain *= (self.paid / self.count).sqrt()
