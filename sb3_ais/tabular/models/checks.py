"""The limits on a model's size, and the checks of the arrays that users pass."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

MAX_ITEMS = 1_000_000  # states, actions or observations
MAX_ROWS = 5_000_000  # states x actions
MAX_ENTRIES = 25_000_000  # non-zero probabilities in one table
# The tolerance of the .POMDP format, widened just enough that 3 x 0.33333 passes in floating point.
ROW_TOLERANCE = 1.0001e-5


class RowError(ValueError):
    """A row is not a distribution. ``table`` and ``row`` let a file reader add the line."""

    def __init__(self, message: str, table: str, row: int):
        super().__init__(message)
        self.table, self.row = table, row


def check_size(count: int, limit: int, what: str) -> None:
    """Refuse a size before anything of that size is allocated."""
    if count > limit:
        raise ValueError(f"The model is too large: {count:,} {what}, and the limit is {limit:,}.")


def check_counts(n_states: int, n_actions: int, n_observations: int = 1) -> None:
    """Refuse a model that has no states, actions or observations, or too many."""
    for count, what in ((n_states, "states"), (n_actions, "actions"), (n_observations, "observations")):
        if count < 1:
            raise ValueError(f"A model cannot have {count} {what}.")
        check_size(count, MAX_ITEMS, what)
    check_size(n_states * n_actions, MAX_ROWS, "pairs of a state and an action")


def stack(matrices: Any, what: str) -> tuple[sparse.csr_array, int]:
    """
    Put the matrices of all actions in one table, whose row ``a * n_states + s`` is ``matrices[a][s]``.

    :param matrices: One dense or sparse matrix per action, or a sparse table that is stacked already
    :param what: The argument's name, for errors
    :return: The table, and the rows per action (0 if it came stacked)
    """
    if sparse.issparse(matrices) and matrices.ndim == 2:
        check_size(matrices.nnz, MAX_ENTRIES, f"non-zero {what} probabilities")
        return sparse.csr_array(matrices, dtype=float, copy=True), 0
    blocks: list[Any] = [block if sparse.issparse(block) else np.asarray(block, dtype=float) for block in matrices]
    shapes = {block.shape for block in blocks}
    if len(shapes) != 1 or blocks[0].ndim != 2:
        raise ValueError(f"`{what}` must hold one matrix per action, all of one shape, but holds {sorted(shapes)}.")
    check_counts(blocks[0].shape[0], len(blocks), blocks[0].shape[1])
    entries = sum(block.nnz if sparse.issparse(block) else np.count_nonzero(block) for block in blocks)
    check_size(int(entries), MAX_ENTRIES, f"non-zero {what} probabilities")
    return sparse.vstack([sparse.csr_array(block, dtype=float) for block in blocks], format="csr"), blocks[0].shape[0]


def normalise(table: sparse.csr_array, what: str, describe: Callable[[int], str] = lambda row: "") -> sparse.csr_array:
    """
    Check that every row is a distribution, and rescale it in place to sum to 1 exactly.

    :param table: The rows
    :param what: The table's name, for errors
    :param describe: Names a row, for errors
    """
    table.sum_duplicates()
    table.eliminate_zeros()
    bad = np.flatnonzero(~(table.data > 0))
    if bad.size:
        row = int(np.searchsorted(table.indptr, bad[0], side="right")) - 1
        raise RowError(f"The {what} probabilities{describe(row)} include {table.data[bad[0]]:g}.", what, row)
    sums = table.sum(axis=1)
    # A long row that was printed with six decimals, as most programs do, can be further off.
    counts = np.diff(table.indptr)
    bad = np.flatnonzero(~(np.abs(sums - 1) <= np.clip(5.0001e-7 * counts, ROW_TOLERANCE, 1e-3)))
    if bad.size:
        row = int(bad[0])
        others = f" ({bad.size - 1:,} more rows are wrong too)" if bad.size > 1 else ""
        raise RowError(f"The {what} probabilities{describe(row)} sum to {sums[row]:.8g}, not 1{others}.", what, row)
    table.data /= np.repeat(sums, counts)
    return table


def distribution(values: Any, size: int, what: str) -> np.ndarray:
    """Check one distribution over ``size`` items, and return it rescaled."""
    values = np.asarray(values, dtype=float)
    if values.shape != (size,):
        raise ValueError(f"`{what}` must have shape ({size},), not {values.shape}.")
    return normalise(sparse.csr_array(values[None]), what).toarray()[0]


def indices(values: Any, shape: tuple[int, ...], what: str, size: int = MAX_ITEMS) -> np.ndarray:
    """Check an array of indices below ``size``."""
    values = np.asarray(values)
    if values.shape != shape:
        raise ValueError(f"`{what}` must have shape {shape}, not {values.shape}.")
    if values.dtype.kind not in "iu" or (values.size and not 0 <= values.min() <= values.max() < size):
        raise ValueError(f"`{what}` must hold integers from 0 to {size - 1}.")
    return values.astype(np.int64)


def is_symmetric(matrix: np.ndarray) -> bool:
    """Whether a matrix is square, finite and symmetric but for rounding, in whatever units its rows are."""
    if matrix.ndim != 2 or len(matrix) != matrix.shape[1] or not np.isfinite(matrix).all():
        return False
    root = np.sqrt(np.abs(matrix.diagonal()))
    return bool((np.abs(matrix - matrix.T) <= 1e-5 * (np.abs(matrix) + np.outer(root, root))).all())


def names(given: Sequence[str] | None, count: int, what: str) -> tuple[str, ...]:
    """Check a list of names; without one, items are named by their index."""
    if given is not None and len(given) != count:
        raise ValueError(f"There are {count} {what} but {len(given)} names for them.")
    return tuple(map(str, range(count) if given is None else given))
