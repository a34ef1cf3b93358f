"""
The running mean and deviation of each entry of a stream, which wild values cannot spoil.

An entry's *reach* is how far from its mean it has lately been. A value beyond ``FENCE`` reaches is left out. If such
values are common and differ from each other, the range has really grown, and the reach follows. A code for "no
reading", such as -9999, is always the same value, so it never gets in.
"""

import math

import numpy as np

from sb3_ais._jit import njit

#: An entry's record. ``SUPPORT`` counts the values that back its reach, and ``LAST`` is the last batch's median.
COUNT, MEAN, STD, REACH, SUPPORT, LAST = range(6)
RECORD_SIZE = 6
FENCE = 10.0
#: The support from which a reach is taken for a fact
TRUSTED = 32
#: Values that are rarer than this lie ten deviations out, where they are clipped whether they count or not.
COMMON = 0.01
#: What is left of the reach after a batch that stays well within it
SHRINK = 0.9


@njit
def pool(record: np.ndarray, values: np.ndarray, centre: float, reach: float) -> tuple[float, bool]:
    """
    Take in the values that lie within the fence round ``centre``, by Chan's formula for pooled variances.

    :return: The largest distance among them, and whether the others are common and differ from each other
    """
    unit = reach if reach > 0 else 1.0  # Squares in this unit neither overflow nor vanish
    n, total, square, farthest, low, high = 0, 0.0, 0.0, 0.0, math.inf, -math.inf
    for value in values:
        distance = abs(value - centre)
        if distance <= FENCE * reach:
            offset = (value - centre) / unit
            n, total, square, farthest = n + 1, total + offset, square + offset * offset, max(farthest, distance)
        else:
            low, high = min(low, value), max(high, value)
    if n:
        record[COUNT] += n
        share, mean = n / record[COUNT], total / n
        std = unit * math.sqrt(max(0.0, square / n - mean * mean))
        shift = (centre - record[MEAN]) + unit * mean
        before = math.hypot(record[STD], math.sqrt(share) * shift)
        record[STD] = math.hypot(math.sqrt(1 - share) * before, math.sqrt(share) * std)
        record[MEAN] = centre + unit * mean if share == 1 else record[MEAN] + share * shift
    return farthest, low < high and len(values) - n > COMMON * len(values)


@njit
def _vote(record: np.ndarray, values: np.ndarray) -> None:
    """Take in a batch while the reach may still rest on a wild value. If the two disagree, the majority wins."""
    median = np.sort(values)[len(values) // 2]
    # The step from the batch before counts too, or an entry that changes only between episodes would never show one.
    distances = np.abs(np.append(values, record[LAST] if record[COUNT] else median) - median)
    distances = np.sort(distances[distances > 0])
    reach = distances[3 * (len(distances) - 1) // 4] if len(distances) else 0.0
    votes = np.searchsorted(distances, FENCE * reach, side="right")
    gap, record[LAST] = abs(median - record[MEAN]) if record[COUNT] else 0.0, median
    span = max(gap, reach, record[REACH])
    if 0 < reach < span / FENCE or 0 < record[REACH] < span / FENCE:
        record[SUPPORT] -= votes
        if record[SUPPORT] > 0:
            return
        record[:LAST], span = 0, reach
    pool(record, values, median, reach)
    record[REACH] = span
    record[SUPPORT] += votes


@njit
def take_in(records: np.ndarray, batch: np.ndarray) -> None:
    """Update the records, (entries, ``RECORD_SIZE``), from a batch, (samples, entries)."""
    for entry in range(len(records)):
        record, values = records[entry], batch[:, entry].copy()
        varies = values.min() < values.max()
        if record[SUPPORT] >= TRUSTED:
            farthest, outgrown = pool(record, values, record[MEAN], record[REACH])
            if outgrown:
                record[REACH] *= FENCE
            elif varies:
                record[REACH] = max(farthest, SHRINK * record[REACH], record[STD])
        elif varies or values[0] != record[LAST] or not record[COUNT]:
            _vote(record, values)
        elif abs(values[0] - record[MEAN]) <= FENCE * record[REACH]:
            pool(record, values, values[0], 0.0)


@njit
def standardise(batch: np.ndarray, mean: np.ndarray, gain: np.ndarray, clip: float) -> np.ndarray:
    """``(batch - mean) * gain``, clipped, as float32."""
    out = np.empty(batch.shape, np.float32)
    for sample in range(len(batch)):
        for entry in range(len(mean)):
            out[sample, entry] = min(max((batch[sample, entry] - mean[entry]) * gain[entry], -clip), clip)
    return out
