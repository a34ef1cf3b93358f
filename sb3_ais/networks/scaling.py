"""Running statistics, which make the defaults independent of the units of observations and rewards."""

import math

import numpy as np
import torch as th
from torch import nn

from sb3_ais.networks.moments import COUNT, FENCE, MEAN, REACH, ROW_SIZE, STD, pool, take_in

#: A size of reward is believed once this many of the last ``PAYING_ROLLOUTS`` rollouts that paid have reached it.
WITNESSES, PAYING_ROLLOUTS = 3, 50


def believed_size(largest: np.ndarray, rewards: np.ndarray) -> float:
    """
    Tell how large rewards really get, so that statistics can pass over a glitch. The rewards themselves are never cut.

    :param largest: The largest size in each of the last rollouts that paid, or 0; updated in place
    :param rewards: Those of one more rollout
    """
    if size := np.abs(rewards).max():
        largest[1:], largest[0] = largest[:-1], size
    return min(filter(None, sorted(largest.tolist())[-WITNESSES:]), default=0.0)


def _store(buffer: th.Tensor, edited: np.ndarray) -> None:
    """Finish an edit of a buffer in NumPy, which takes a fraction of torch's time. On the CPU that was in place."""
    if not buffer.is_cpu:
        buffer.copy_(th.from_numpy(edited))


def _doubles(values: th.Tensor) -> np.ndarray:
    return np.ascontiguousarray(values.numpy(force=True), np.float64)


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
        return not np.count_nonzero(self.records.numpy(force=True)[:, COUNT])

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
        records = self.records.numpy(force=True)
        take_in(records, _doubles(values))
        _store(self.records, records)

    def wild(self, entries: np.ndarray, values: th.Tensor, others: th.Tensor) -> th.Tensor:
        """Where either of two batches of some entries would be left out, once the first had been gathered."""
        records = self.records.numpy(force=True)[entries]
        take_in(records, _doubles(values))
        mean, reach = values.new_tensor(records[:, [MEAN, REACH]].T)
        return th.maximum((values - mean).abs(), (others - mean).abs()) > FENCE * reach

    def _gain(self, records: np.ndarray) -> np.ndarray:
        std = records[:, STD]
        return 1 / np.where(std > 1e-300, std, np.inf)

    def settle(self) -> None:
        """Use what has been gathered. An entry that never varied gives 0: nothing says what a change would mean."""
        records = self.records.numpy(force=True)
        self.mean.copy_(th.from_numpy(records[:, MEAN]))
        self.gain.copy_(th.from_numpy(self._gain(records)))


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
        rewards, largest = _doubles(values).reshape(-1, 1), self.largest.numpy(force=True)
        size = believed_size(largest, rewards)
        records, paid = self.records.numpy(force=True), self.paid.item()
        if records[0, STD] > 2 * size:  # It rests on rewards that did not come again
            records[:], paid = 0, 0
        rewards = rewards.clip(-FENCE * size, FENCE * size)
        pool(records, rewards, rewards[0], FENCE * size)
        _store(self.records, records)
        _store(self.largest, largest)
        self.paid.fill_(paid + int(np.count_nonzero(rewards != 0)))

    def _gain(self, records: np.ndarray) -> np.ndarray:
        return super()._gain(records) * math.sqrt(self.paid.item() / max(1, records[0, COUNT]))
