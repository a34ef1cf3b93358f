"""
The running mean and deviation of each entry of a stream, which wild values cannot spoil.

An entry's *reach* is how far from its mean it usually goes. A value beyond ``FENCE`` reaches is left out. So is a code
for "no reading", such as -9999, however common it is. A batch that lies elsewhere, or is far wider or narrower, goes to
a *rival* record. That takes over once more values have backed it, in a row, than back the record in use.
"""

import math

import numpy as np

from sb3_ais._jit import njit

#: A record. ``SUPPORT`` counts the values that back its reach.
COUNT, MEAN, STD, REACH, SUPPORT = range(5)
#: An entry's row holds the record in use, the rival, the last batch's first value, and whether the level ever jumped.
RIVAL, LAST, JUMPED, ROW_SIZE = 5, 10, 11, 12
FENCE = 10.0
#: This many values that vary are no accident: they tell a reach, and their whole batch backs it.
FEW = 16


@njit
def _merge(record: np.ndarray, count: float, mean: float, std: float) -> None:
    """Chan's formula for pooled variances."""
    record[COUNT] += count
    share, shift = count / record[COUNT], mean - record[MEAN]
    before = math.hypot(record[STD], math.sqrt(share) * shift)
    record[STD] = math.hypot(math.sqrt(1 - share) * before, math.sqrt(share) * std)
    record[MEAN] = mean if share == 1 else record[MEAN] + share * shift
    record[REACH] = max(record[REACH], record[STD])


@njit
def pool(record: np.ndarray, values: np.ndarray, centre: float, reach: float) -> None:
    """Take in the values that lie within the fence round ``centre``."""
    unit = reach if reach > 0 else 1.0  # Squares in this unit neither overflow nor vanish
    n, total, square = 0, 0.0, 0.0
    for value in values:
        if abs(value - centre) <= FENCE * reach:
            offset = (value - centre) / unit
            n, total, square = n + 1, total + offset, square + offset * offset
    if n:
        _merge(record, n, centre + unit * total / n, unit * math.sqrt(max(0.0, square / n - (total / n) ** 2)))


@njit
def _survey(values: np.ndarray, centre: float, reach: float) -> tuple[int, int, float]:
    """Of the values within the fence: how many there are, how many vary, and their width without a code at one end."""
    inside = values[np.abs(values - centre) <= FENCE * reach]
    if len(inside) == 0:
        return 0, 0, 0.0
    low, high = inside.min(), inside.max()
    above_low, below_high, next_low, next_high = 0, 0, high, low
    for value in inside:
        if value > low:
            above_low, next_low = above_low + 1, min(next_low, value)
        if value < high:
            below_high, next_high = below_high + 1, max(next_high, value)
    width = high - low
    for count, rest in ((above_low, high - next_low), (below_high, next_high - low)):
        if count >= FEW and rest > 0:
            width = min(width, rest)
    return len(inside), min(above_low, below_high), width


@njit
def _core(values: np.ndarray) -> tuple[float, float, int]:
    """The median of a batch, the reach of two in three of the values that differ from it, and how many back that."""
    values = np.sort(values)
    n, low, high = len(values), (values == values[0]).sum(), (values < values[-1]).sum()
    best = values[0], 0.0, 0
    # One value at either end can be set aside at no loss: clipped, it is still unlike any other.
    for start, stop in ((0, n), (low, n), (0, high), (low, high)):
        if stop - start >= min(n, FEW):
            median = values[(start + stop) // 2]
            distances = np.sort(np.abs(values[start:stop] - median))
            distances = distances[distances > 0]
            reach = distances[2 * (len(distances) - 1) // 3] if len(distances) else 0.0
            if reach > 0 and (best[1] == 0 or FENCE * reach < best[1]):
                best = median, reach, (distances <= FENCE * reach).sum()
    return best


@njit
def _dismiss(record: np.ndarray, rival: np.ndarray) -> None:
    """Drop the rival. If it was only a part of what the record covers, its values back that."""
    if abs(rival[MEAN] - record[MEAN]) <= FENCE * record[REACH] and rival[REACH] < record[REACH]:
        record[SUPPORT] += rival[SUPPORT]
    rival[:] = 0


@njit
def _take_in(row: np.ndarray, values: np.ndarray) -> None:
    record, rival, last = row[:RIVAL], row[RIVAL:LAST], row[LAST] if row[COUNT] else values[0]
    row[LAST] = values[0]
    inside, varied, width = _survey(values, record[MEAN], record[REACH])
    narrow = 0 < FENCE * width < record[REACH]
    if not narrow and len(values) - inside <= varied:  # The usual case, which needs no sorting
        pool(record, values, record[MEAN], record[REACH])
        record[SUPPORT] += len(values) if varied >= FEW else varied
        if varied:
            _dismiss(record, rival)
        return
    # The step from the batch before counts too, or an entry that changes only between episodes would never show one.
    centre, reach, votes = _core(np.append(values, last) if values.min() == values.max() else values)
    fits = record[COUNT] > 0 and max(abs(centre - record[MEAN]), reach) <= FENCE * record[REACH]
    target = record if fits and not narrow else rival
    if narrow:
        pool(record, values, record[MEAN], record[REACH])
    elif not fits and votes > 1 and (2 * inside < len(values) or (votes >= FEW and not varied)):
        record[SUPPORT] /= 2  # What the record covers seems to be gone
    gap = abs(centre - rival[MEAN])
    if (fits and not narrow) or max(gap, reach) > FENCE * rival[REACH] or FENCE * reach < rival[REACH]:
        _dismiss(record, rival)
    target[REACH] = max(target[REACH], reach, abs(centre - target[MEAN]) if target[COUNT] else 0.0)
    pool(target, values, centre, target[REACH])
    target[SUPPORT] += len(values) if votes >= FEW else votes
    if narrow and FENCE * rival[REACH] >= record[REACH]:
        _dismiss(record, rival)
    elif rival[SUPPORT] > record[SUPPORT] or not record[COUNT]:
        jumps = record[STD] > 0 and abs(rival[MEAN] - record[MEAN]) > FENCE * max(record[REACH], rival[REACH])
        if jumps and row[JUMPED]:  # One jump is a new offset. More are what the entry has to say.
            _merge(rival, record[COUNT], record[MEAN], record[STD])
            rival[SUPPORT] = 2 * rival[COUNT]
        record[:], rival[:], row[JUMPED] = rival, 0, row[JUMPED] or jumps


@njit
def take_in(rows: np.ndarray, batch: np.ndarray) -> None:
    """Update the rows, (entries, ``ROW_SIZE``), from a batch, (samples, entries)."""
    for entry in range(len(rows)):
        _take_in(rows[entry], batch[:, entry].copy())


@njit
def standardise(batch: np.ndarray, mean: np.ndarray, gain: np.ndarray, clip: float) -> np.ndarray:
    """``(batch - mean) * gain``, clipped, as float32."""
    out = np.empty(batch.shape, np.float32)
    for sample in range(len(batch)):
        for entry in range(len(mean)):
            out[sample, entry] = min(max((batch[sample, entry] - mean[entry]) * gain[entry], -clip), clip)
    return out
