"""
The running mean and deviation of each entry of a stream, which wild values cannot spoil.

An entry's *reach* is how far from its mean it usually goes. A value beyond ``FENCE`` reaches is left out. So is a code
for "no reading", such as -9999, however common it is. A batch that lies elsewhere, or is far wider or narrower, goes to
a *rival* record. That takes over once more values have backed it, in a row, than back the record in use.

Only the pass over the values and the pooling are compiled, as plain loops, since a first run waits for the compiler.
The choices between records are NumPy, on all the entries that need one at once.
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
#: A survey has a count, a mean and a deviation as a record does, and then these.
VARIED, NARROW, UNUSUAL, SURVEY_SIZE = range(3, 7)
#: Unusual entries are sorted in groups of about this many values, which bounds the memory that it takes.
SORTED_AT_ONCE = 32_768


@njit(error_model="numpy")
def _merge(records: np.ndarray, parts: np.ndarray) -> None:
    """Chan's formula for pooled variances, row by row."""
    for entry in range(len(records)):
        if parts[entry, COUNT] > 0:
            count, mean, reach = (
                records[entry, COUNT] + parts[entry, COUNT],
                records[entry, MEAN],
                records[entry, REACH],
            )
            share, shift = parts[entry, COUNT] / count, parts[entry, MEAN] - mean
            before = math.hypot(records[entry, STD], math.sqrt(share) * shift)
            std = math.hypot(math.sqrt(1 - share) * before, math.sqrt(share) * parts[entry, STD])
            records[entry, COUNT] = count
            records[entry, MEAN] = parts[entry, MEAN] if share == 1 else mean + share * shift
            records[entry, STD] = std
            records[entry, REACH] = std if std > reach else reach


@njit(error_model="numpy", fastmath={"reassoc"})
def _scan(batch: np.ndarray, records: np.ndarray, inside: np.ndarray, out: np.ndarray) -> None:
    """Write the rows of ``_survey``. ``inside`` has room for a column."""
    for entry in range(len(out)):
        centre, reach = records[entry, MEAN], records[entry, REACH]
        n, low, high = 0, math.inf, -math.inf
        for sample in range(len(batch)):
            value = batch[sample, entry]
            if abs(value - centre) <= FENCE * reach:
                inside[n] = value
                n, low, high = n + 1, value if value < low else low, value if value > high else high
        unit = reach if reach > 0 else 1.0  # Squares in this unit neither overflow nor vanish
        total, square, above_low, below_high, far_from_high, far_from_low = 0.0, 0.0, 0, 0, 0, 0
        for index in range(n):  # Only sums, which vectorise
            value = inside[index]
            offset = (value - centre) / unit
            total, square = total + offset, square + offset * offset
            above_low, below_high = above_low + (value > low), below_high + (value < high)
            far_from_high += (value > low) & (FENCE * (high - value) >= reach)
            far_from_low += (value < high) & (FENCE * (value - low) >= reach)
        varied = above_low if above_low < below_high else below_high
        bunched = (above_low >= FEW) & (far_from_high == 0) | (below_high >= FEW) & (far_from_low == 0)
        narrow = (high > low) & (FENCE * (high - low) < reach) | bunched & (above_low + below_high > n)
        out[entry, COUNT] = n
        out[entry, VARIED] = varied
        out[entry, NARROW] = narrow
        out[entry, UNUSUAL] = narrow | (len(batch) - n > varied)
        if n:
            out[entry, MEAN] = centre + unit * (total / n)
            out[entry, STD] = unit * math.sqrt(max(0.0, square / n - (total / n) * (total / n)))


def _survey(batch: np.ndarray, records: np.ndarray) -> np.ndarray:
    """
    Describe, for each entry, the values within its record's fence.

    They are narrow if they span a small part of its reach, without a code at one end. The batch is unusual if they
    are, or if more values lie outside than vary inside.
    """
    out = np.zeros((len(records), SURVEY_SIZE))
    _scan(batch, records, np.empty(len(batch)), out)
    return out


def pool(records: np.ndarray, batch: np.ndarray, centre: float | np.ndarray, reach: float | np.ndarray) -> None:
    """Take in the values of a batch, (samples, entries), that lie within the fence round each entry's ``centre``."""
    fences = np.zeros((len(records), RIVAL))
    fences[:, MEAN], fences[:, REACH] = centre, reach
    _merge(records, _survey(batch, fences))


def _core(values: np.ndarray) -> np.ndarray:
    """For each sorted row: its median, the reach of two in three of the values unlike that, and how many back it."""
    n, entries = values.shape[1], np.arange(len(values))
    # One value at either end can be set aside at no loss: clipped, it is still unlike any other.
    kept = np.ones((4, *values.shape), bool)
    kept[1::2] = values > values[:, :1]
    kept[2:] &= values < values[:, -1:]
    sizes = kept.sum(2)
    medians = values[entries, kept.argmax(2) + sizes // 2]
    distances = np.where(kept, np.abs(values - medians[..., None]), 0.0)
    distances.sort()
    unlike = (distances > 0).sum(2)
    reaches = distances[np.arange(4)[:, None], entries, n - unlike + 2 * (unlike - 1) // 3]
    options = np.array([medians, reaches, (distances <= FENCE * reaches[..., None]).sum(2) - (n - unlike)])
    best, valid = options[:, 0], (sizes >= min(n, FEW)) & (reaches > 0)
    for option in range(1, 4):
        best = np.where(valid[option] & (FENCE * reaches[option] < best[1]), options[:, option], best)
    return best


def _cores(batch: np.ndarray, last: np.ndarray) -> np.ndarray:
    """``_core`` of each entry of a batch, as (3, entries)."""
    # Where all is one value the step from the batch before counts, or an entry that changes only between episodes
    # would never show one.
    first = batch[0]
    cores = np.array([first if len(batch) > 1 else np.maximum(first, last), np.abs(first - last), first != last])
    varying, step = (batch != first).any(0).nonzero()[0], max(1, SORTED_AT_ONCE // len(batch))
    for start in range(0, len(varying), step):
        group = varying[start : start + step]
        cores[:, group] = _core(np.sort(batch.T[group]))
    return cores


def _dismiss(record: np.ndarray, rival: np.ndarray, which: np.ndarray) -> None:
    """Drop some rivals. If one was only a part of what its record covers, its values back that."""
    part = (np.abs(rival[MEAN] - record[MEAN]) <= FENCE * record[REACH]) & (rival[REACH] < record[REACH])
    record[SUPPORT] += rival[SUPPORT] * (which & part)
    rival[:, which] = 0


def _take_in_unusual(rows: np.ndarray, batch: np.ndarray, survey: np.ndarray) -> np.ndarray:
    """The rows after a batch that calls for a choice between the record and the rival."""
    record, rival, n, narrow = rows.T[:RIVAL], rows.T[RIVAL:LAST], len(batch), survey[:, NARROW] > 0
    centre, reach, votes = _cores(batch, np.where(record[COUNT] > 0, rows[:, LAST], batch[0]))
    fits = ~narrow & (record[COUNT] > 0) & (np.maximum(np.abs(centre - record[MEAN]), reach) <= FENCE * record[REACH])
    gone = (2 * survey[:, COUNT] < n) | (votes >= FEW) & (survey[:, VARIED] == 0)  # What the record covers
    record[SUPPORT, gone & ~narrow & ~fits & (votes > 1)] /= 2
    survey[~narrow, COUNT] = 0
    _merge(rows, survey)
    beyond = np.maximum(np.abs(centre - rival[MEAN]), reach) > FENCE * rival[REACH]
    _dismiss(record, rival, fits | beyond | (FENCE * reach < rival[REACH]))

    targets = np.where(fits, record, rival).T.copy()
    target = targets.T
    gap = np.where(target[COUNT] > 0, np.abs(centre - target[MEAN]), 0.0)
    target[REACH] = np.maximum(target[REACH], np.maximum(reach, gap))
    pool(targets, batch, centre, target[REACH])
    target[SUPPORT] += np.where(votes >= FEW, n, votes)
    np.copyto(record, target, where=fits)
    np.copyto(rival, target, where=~fits)

    needless = narrow & (FENCE * rival[REACH] >= record[REACH])
    _dismiss(record, rival, needless)
    if (wins := ~needless & ((rival[SUPPORT] > record[SUPPORT]) | (record[COUNT] == 0))).any():
        rows[wins] = _succeeded(rows[wins])
    return rows


def _succeeded(rows: np.ndarray) -> np.ndarray:
    """The rows once their rivals have taken over."""
    record, rival = rows.T[:RIVAL], rows.T[RIVAL:LAST]
    jumps = (record[STD] > 0) & (np.abs(rival[MEAN] - record[MEAN]) > FENCE * np.maximum(record[REACH], rival[REACH]))
    again = jumps & (rows[:, JUMPED] > 0)  # One jump is a new offset. More are what the entry has to say.
    kept = np.where(again[:, None], rows, 0.0)
    record[:], rival[:], rows[jumps, JUMPED] = rival, 0, 1
    _merge(rows, kept)
    record[SUPPORT, again] = 2 * record[COUNT, again]
    return rows


def take_in(rows: np.ndarray, batch: np.ndarray) -> None:
    """Update the rows, (entries, ``ROW_SIZE``), from a batch, (samples, entries)."""
    survey = _survey(batch, rows)
    if len(unusual := survey[:, UNUSUAL].nonzero()[0]):
        with np.errstate(over="ignore"):
            rows[unusual] = _take_in_unusual(rows[unusual], batch.take(unusual, 1), survey[unusual])
        survey[unusual] = 0
    _merge(rows, survey)
    varied = survey[:, VARIED]
    rows[:, SUPPORT] += np.where(varied >= FEW, len(batch), varied)
    rows[:, LAST] = batch[0]
    if np.count_nonzero(contested := rows[:, RIVAL + COUNT] * varied):
        _dismiss(rows.T[:RIVAL], rows.T[RIVAL:LAST], contested > 0)
