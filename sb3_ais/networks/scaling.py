"""Running statistics, which make the defaults independent of the units of observations and rewards."""

import numpy as np
import torch as th
from torch import nn

from sb3_ais.networks.moments import COUNT, FENCE, MEAN, ROW_SIZE, STD, pool, take_in

#: A size of reward is believed once this many of the last ``PAYING_ROLLOUTS`` rollouts that paid have reached it.
WITNESSES, PAYING_ROLLOUTS = 3, 50


def believed_size(largest: np.ndarray, rewards: np.ndarray) -> float:
    """
    Tell how large rewards really get, so that statistics can pass over a glitch. The rewards themselves are never cut.

    :param largest: The largest size in each of the last rollouts that paid, or 0; updated in place
    :param rewards: Those of one more rollout
    """
    if size := np.abs(rewards).max():
        largest[1:], largest[0] = largest[:-1].copy(), size
    sizes = np.sort(largest[largest > 0])[-WITNESSES:]
    return float(sizes[0]) if len(sizes) else 0.0


class Standardiser(nn.Module):
    """
    Shift and scale each entry by the mean and deviation of the data seen so far, wild values aside.

    It works in float64, so that a small change on a large offset survives. ``update`` only gathers, and ``settle`` puts
    what was gathered to use. Until then the output is the input, clipped.

    :param size: Number of entries
    :param clip: Largest size of an output
    """

    records: th.Tensor
    mean: th.Tensor
    gain: th.Tensor

    def __init__(self, size: int, clip: float = 10.0):
        super().__init__()
        self.clip = clip
        self.register_buffer("records", th.zeros(size, ROW_SIZE, dtype=th.float64))
        self.register_buffer("mean", th.zeros(size, dtype=th.float64))
        self.register_buffer("gain", th.ones(size, dtype=th.float64))

    @property
    def blank(self) -> bool:
        """Whether it has seen no data."""
        return not self.records[:, COUNT].any()

    def forward(self, values: th.Tensor) -> th.Tensor:
        return ((values.double() - self.mean) * self.gain).clamp(-self.clip, self.clip).float()

    def restore_width(self, standard: th.Tensor) -> th.Tensor:
        """Map a distance back to the data's units."""
        return th.where(self.gain > 0, standard / self.gain, 0.0)

    def restore(self, standard: th.Tensor) -> th.Tensor:
        """Map a value back to the data's units."""
        return self.restore_width(standard) + self.mean

    def update(self, values: th.Tensor) -> None:
        """Gather more data, (batch, size)."""
        records = self.records.cpu()
        take_in(records.numpy(), values.double().contiguous().numpy(force=True))
        self.records.copy_(records)

    def settle(self) -> None:
        """Use what has been gathered. An entry that never varied gives 0: nothing says what a change would mean."""
        std = self.records[:, STD]
        self.mean.copy_(self.records[:, MEAN])
        self.gain.copy_(th.where(std > 1e-300, 1 / std, 0.0))


class RewardStandardiser(Standardiser):
    """Give the rewards that do occur unit size. The plain deviation would turn a rare reward into a spike."""

    paid: th.Tensor
    largest: th.Tensor

    def __init__(self) -> None:
        super().__init__(1)
        self.register_buffer("paid", th.zeros((), dtype=th.float64))
        self.register_buffer("largest", th.zeros(PAYING_ROLLOUTS, dtype=th.float64))

    def forget(self) -> None:
        """Drop what has been gathered."""
        self.records.zero_()
        self.paid.zero_()

    def stretch(self, factor: float) -> None:
        """Go over to rewards that are ``factor`` times as large."""
        self.records[:, [MEAN, STD]] *= factor
        self.largest *= factor
        self.settle()

    def update(self, values: th.Tensor) -> None:
        """Gather the rewards of one rollout."""
        rewards, largest = values.double().flatten().numpy(force=True), self.largest.cpu()
        size = believed_size(largest.numpy(), rewards)
        if self.records[0, STD] > 2 * size:  # It rests on rewards that did not come again
            self.forget()
        records, rewards = self.records.cpu(), rewards.clip(-FENCE * size, FENCE * size)
        pool(records.numpy()[0], rewards, rewards[0], FENCE * size)
        self.records.copy_(records)
        self.largest.copy_(largest)
        self.paid += int(np.count_nonzero(rewards))

    def settle(self) -> None:
        super().settle()
        self.gain *= (self.paid / self.records[0, COUNT].clamp(min=1)).sqrt()
