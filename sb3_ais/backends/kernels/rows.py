"""Compiled loops over the rows of a batch: sums from a table, and LayerNorm."""

import numpy as np

from sb3_ais._jit import njit


@njit
def sum_rows(
    table: np.ndarray,
    ids: np.ndarray,
    first: np.ndarray,
    counts: np.ndarray,
    starts: np.ndarray,
    skipped: int,
    out: np.ndarray,
) -> int:
    """Add to each row of ``out`` the table's rows for that row of ``ids``. Return an entry out of range, or -1."""
    for sample in range(ids.shape[0]):
        total = out[sample]
        for entry in range(ids.shape[1]):
            category = ids[sample, entry] - first[entry]
            if category < 0 or category >= counts[entry]:
                return entry
            if category != skipped:
                row = table[starts[entry] + category]
                for column in range(len(total)):
                    total[column] += row[column]
    return -1


@njit
def spread_rows(
    grad: np.ndarray, ids: np.ndarray, first: np.ndarray, starts: np.ndarray, skipped: int, table: np.ndarray
) -> None:
    """The transpose of ``sum_rows``, for ids that it has checked."""
    for sample in range(ids.shape[0]):
        source = grad[sample]
        for entry in range(ids.shape[1]):
            category = ids[sample, entry] - first[entry]
            if category != skipped:
                row = table[starts[entry] + category]
                for column in range(len(source)):
                    row[column] += source[column]


@njit(inline="always")
def _mean_and_gain(row: np.ndarray, epsilon: float) -> tuple[np.float32, np.float32]:
    total = square = np.float32(0)
    for column in range(len(row)):
        total += row[column]
    mean = np.float32(total / len(row))
    for column in range(len(row)):
        square += (row[column] - mean) ** 2
    return mean, np.float32(1 / np.sqrt(square / len(row) + epsilon))


@njit(fastmath={"contract", "reassoc"})
def normalise(rows: np.ndarray, epsilon: float) -> None:
    """LayerNorm with no weights, in place."""
    for index in range(len(rows)):
        row = rows[index]
        mean, gain = _mean_and_gain(row, epsilon)
        for column in range(len(row)):
            row[column] = (row[column] - mean) * gain


@njit(fastmath={"contract", "reassoc"})
def norm_relu(rows: np.ndarray, weight: np.ndarray, bias: np.ndarray, epsilon: float) -> None:
    """LayerNorm, then ReLU, in place."""
    for index in range(len(rows)):
        row = rows[index]
        mean, gain = _mean_and_gain(row, epsilon)
        for column in range(len(row)):
            row[column] = max((row[column] - mean) * gain * weight[column] + bias[column], np.float32(0))
