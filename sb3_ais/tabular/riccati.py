"""The Riccati equation of ``s' = a s + b u`` with cost ``s.q.s + u.r.u``, in whatever units its variables are."""

import numpy as np
from scipy import linalg

from sb3_ais.tabular import tables


def _unit_diagonal(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    root = np.sqrt(np.abs(matrix.diagonal()))
    root[root == 0] = root.max() or np.abs(matrix).max() or 1.0
    return matrix / root / root[:, None], root[:, None]


def is_semidefinite(matrix: np.ndarray) -> bool:
    """Whether a matrix is symmetric and positive semi-definite, but for rounding."""
    return tables.is_symmetric(matrix) and linalg.eigvalsh(_unit_diagonal(matrix)[0])[0] >= -1e-10


def best_gain(a: np.ndarray, b: np.ndarray, r: np.ndarray, cost: np.ndarray) -> np.ndarray:
    """The ``k`` for which ``u = -k s`` minimises ``u.r.u + s'.cost.s'``. An input that changes nothing is not used."""
    curvature, root = _unit_diagonal(r + b.T @ cost @ b)
    return np.linalg.lstsq(curvature, b.T @ cost @ a / root, rcond=None)[0] / root


def _echelon(rows: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The reduced row echelon form and its pivots. An entry is 0 if it is tiny beside the ``sizes`` of its terms."""
    rows, sizes = rows.copy(), sizes.copy()
    pivots: dict[int, int] = {}
    for column in range(rows.shape[1]):
        rows[np.abs(rows) <= 1e-12 * sizes] = 0
        # The entry that has suffered the least cancellation is the most accurate.
        quality = np.abs(rows[:, column]) / np.where(rows[:, column], sizes[:, column], 1)
        quality[list(pivots)] = 0
        if quality.any():
            row = int(quality.argmax())
            pivots[row], pivot = column, rows[row, column]
            rows[row], sizes[row] = rows[row] / pivot, sizes[row] / abs(pivot)
            factors = rows[:, column] * (np.arange(len(rows)) != row)
            rows -= np.outer(factors, rows[row])
            sizes = np.maximum(sizes, np.outer(np.abs(factors), sizes[row]))
    return rows[list(pivots)], np.array(list(pivots.values()), dtype=int)


def costly_part(a: np.ndarray, b: np.ndarray, q: np.ndarray, r: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """
    Split off the states from which some inputs keep the cost at 0 for ever.

    :return: A matrix whose null space they are, and the columns in which it is the identity
    """
    n_inputs, step, view = len(r), np.hstack([b, a]), np.empty((0, len(a)))
    while True:
        # The conditions on (u, s) for no cost now and none later. Those without u are conditions on the state alone.
        now = linalg.block_diag(r, q)
        rows, pivots = _echelon(np.vstack([now, view @ step]), np.vstack([np.abs(now), np.abs(view) @ np.abs(step)]))
        known, view = len(view), rows[pivots >= n_inputs, n_inputs:]
        if len(view) <= known:
            return view, pivots[pivots >= n_inputs] - n_inputs


def _total_cost(closed: np.ndarray, cost: np.ndarray) -> np.ndarray | None:
    """The cost of ``s' = closed s`` for ever, by doubling the horizon; None if the state does not die out."""
    with np.errstate(over="ignore", invalid="ignore"):
        for _ in range(64):
            cost, closed = cost + closed.T @ cost @ closed, closed @ closed
            if not closed.any():
                return cost
    return None


def stabilising(a: np.ndarray, b: np.ndarray, q: np.ndarray, r: np.ndarray, verb: str) -> np.ndarray:
    """The least cost among the gains that make the state die out, by policy iteration (Hewer 1971)."""
    cost = _total_cost(a, q)
    if cost is None:
        # Any stabilising gain will do for a start, so take one from a well scaled problem.
        units = linalg.matrix_balance(a, permute=False, separate=True)[1][0][:, None]
        reach = np.abs(b / units).max(axis=1, keepdims=True)
        for scale in (units, np.where(reach > 0, reach, 1) * units):
            inputs = np.abs(b / scale).max(axis=0) + ~b.any(axis=0)
            system = a / scale * scale.T, b / scale / inputs
            try:
                plain = linalg.solve_discrete_are(*system, np.eye(len(a)), np.eye(len(r)))
            except ValueError:
                continue
            gain = best_gain(*system, np.eye(len(r)), plain) / scale.T / inputs[:, None]
            if (cost := _total_cost(a - b @ gain, q + gain.T @ r @ gain)) is not None:
                break
    if cost is None:
        raise ValueError(f"There is no steady state: an unstable mode of `A` cannot be {verb}.")
    while len(a):
        gain = best_gain(a, b, r, cost)
        better = _total_cost(a - b @ gain, q + gain.T @ r @ gain)
        if better is None:
            break
        # Each step lowers the cost of every state, until only rounding is left.
        gained, lost = (sign * (cost - better).diagonal() / np.abs(cost.diagonal()).clip(1e-300) for sign in (1, -1))
        cost = better
        if gained.max() <= max(1e-13, 2 * lost.max()):
            break
    return cost
