"""The Riccati equation of ``s' = a s + b u`` with cost ``s.q.s + u.r.u``, in whatever units its variables are."""

import numpy as np
from scipy import linalg

from sb3_ais.tabular.models import checks


def _unit_diagonal(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    root = np.sqrt(np.abs(matrix.diagonal()))
    root[root == 0] = root.max() or np.abs(matrix).max() or 1.0
    return matrix / root / root[:, None], root[:, None]


def is_semidefinite(matrix: np.ndarray) -> bool:
    """Whether a matrix is symmetric and positive semi-definite, but for rounding."""
    return checks.is_symmetric(matrix) and linalg.eigvalsh(_unit_diagonal(matrix)[0])[0] >= -1e-10


def best_gain(a: np.ndarray, b: np.ndarray, r: np.ndarray, cost: np.ndarray) -> np.ndarray:
    """The ``k`` for which ``u = -k s`` minimises ``u.r.u + s'.cost.s'``. An input that changes nothing is not used."""
    curvature, root = _unit_diagonal(r + b.T @ cost @ b)
    return np.linalg.lstsq(curvature, b.T @ cost @ a / root, rcond=None)[0] / root


def _null(matrix: np.ndarray, tolerance: float) -> np.ndarray:
    """An orthonormal basis of the vectors that ``matrix`` shrinks to ``tolerance`` or less."""
    _, lengths, axes = np.linalg.svd(matrix)
    return axes[np.count_nonzero(lengths > tolerance) :].T


def _growing_modes(a: np.ndarray) -> np.ndarray:
    """An orthonormal basis of the modes that do not die out, and of some that do so slowly."""
    # A cut through a cluster of eigenvalues would be inaccurate, so cut at the widest gap.
    sizes = np.sort(np.append(np.abs(linalg.eigvals(a)).clip(0.9, 1), [0.9, 1]))
    cut = sizes[np.diff(sizes).argmax() :][:2].mean()
    _, basis, count = linalg.schur(a, sort=lambda real, imaginary: np.hypot(real, imaginary) > cut)
    return basis[:, :count]


def _free_states(a: np.ndarray, pushes: np.ndarray, q: np.ndarray) -> np.ndarray:
    """An orthonormal basis of states that never cost anything, given free ``pushes``. It holds all that grow."""
    # Rounding builds up with each state that is ruled out below, so start from as few as possible.
    basis = np.eye(len(a)) if pushes.any() else _growing_modes(a)
    kept = _null(q @ basis, 1e-14 * len(a) * linalg.norm(q))
    while True:
        basis = basis @ kept
        outside = _null(np.hstack([basis, pushes]).T, 1e-10).T
        kept = _null(outside @ a @ basis, 1e-10 * linalg.norm(a))
        if kept.shape[1] == len(kept):
            return basis


def costly_part(a: np.ndarray, b: np.ndarray, q: np.ndarray, r: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """
    Split off the growing states from which some inputs keep the cost at 0 for ever.

    :return: A matrix whose null space they are, and the columns in which it is the identity
    """
    # Measure each state by the cost that it could cause, which takes the user's units out of every tolerance.
    spread = np.abs(a) / max(1.0, np.abs(linalg.eigvals(np.abs(a))).max())
    units = np.sqrt(np.abs(q.diagonal()))
    for _ in a:
        units = np.maximum(units, (units[:, None] * spread).max(axis=0))
    felt = np.flatnonzero(units)
    if not len(felt):
        return np.empty((0, len(a))), felt
    units, among = units[felt], np.ix_(felt, felt)
    r, root = _unit_diagonal(r)
    b, free_inputs = b[felt] * units[:, None], _null(r, 1e-14 * len(r)) / root
    pushes = b @ free_inputs / (np.abs(b) @ np.abs(free_inputs)).max(axis=0).clip(min=1e-300)
    rows = _null(_free_states(a[among] * units[:, None] / units, pushes, q[among] / units / units[:, None]).T, 0.5).T
    kept = np.sort(linalg.qr(rows, pivoting=True)[2][: len(rows)])
    view = np.zeros((len(kept), len(a)))
    view[:, felt] = np.linalg.solve(rows[:, kept], rows) * units / units[kept, None]
    return view, felt[kept]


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
