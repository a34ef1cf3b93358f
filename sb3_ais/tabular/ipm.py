"""
Integral probability metrics (IPMs) between distributions on finitely many points.

Each distance comes with its Minkowski functional ``rho``, for which ``|p.f - q.f| <= rho(f) * distance(p, q)``.
"""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg, optimize, sparse, spatial


class IPM(ABC):
    """The largest difference in the mean of a function, over a class of functions."""

    #: The number of points, if the metric depends on them
    size: int | None = None

    def distance(self, p: ArrayLike, q: ArrayLike) -> float:
        """The distance between two distributions."""
        p, q = np.asarray(p, dtype=float), np.asarray(q, dtype=float)
        if p.ndim != 1 or p.shape != q.shape or not abs(p.sum() - q.sum()) <= 1e-5:
            raise ValueError("`p` and `q` must be distributions on the same points.")
        return self.largest(sparse.csr_array((p - q)[None]))

    def largest(self, differences: sparse.csr_array) -> float:
        """The largest distance among pairs of distributions, given one difference ``p - q`` per row."""
        self._check(differences.shape[1])
        differences = differences.sorted_indices()
        rows = [
            (differences.indices[first:last], differences.data[first:last])
            for first, last in zip(differences.indptr[:-1], differences.indptr[1:], strict=True)
            if last > first
        ]
        # Most rows are ruled out by a cheap ceiling, which saves their linear programs.
        ceilings, largest = np.array([self._ceiling(*row) for row in rows]), 0.0
        for i in np.argsort(-ceilings):
            if ceilings[i] <= largest * (1 + 1e-12):
                break
            largest = max(largest, self._norm(*rows[i]))
        return float(largest)

    def rho(self, f: ArrayLike) -> float:
        """The Minkowski functional of the values ``f``, after the best shift by a constant."""
        f = np.asarray(f, dtype=float)
        self._check(len(f))
        return float(self._rho(f))

    def _check(self, size: int) -> None:
        if self.size not in (None, size):
            raise ValueError(f"This {type(self).__name__} is defined on {self.size} points, but is used on {size}.")

    def _ceiling(self, points: np.ndarray, difference: np.ndarray) -> float:
        return self._norm(points, difference)

    @abstractmethod
    def _norm(self, points: np.ndarray, difference: np.ndarray) -> float:
        """The distance, given ``p - q`` at the increasing indices ``points`` and 0 elsewhere."""

    @abstractmethod
    def _rho(self, f: np.ndarray) -> float: ...


class TotalVariation(IPM):
    """The L1 norm of ``p - q``, between 0 and 2 (not halved). ``rho`` is half the span."""

    def largest(self, differences: sparse.csr_array) -> float:
        return float(abs(differences).sum(axis=1).max(initial=0))

    def _norm(self, points: np.ndarray, difference: np.ndarray) -> float:
        return np.abs(difference).sum()

    def _rho(self, f: np.ndarray) -> float:
        return np.ptp(f) / 2


class Kolmogorov(IPM):
    """The largest gap between the two CDFs, with points in the order of their indices. ``rho`` is the variation."""

    def _norm(self, points: np.ndarray, difference: np.ndarray) -> float:
        return np.abs(np.cumsum(difference)).max()

    def _rho(self, f: np.ndarray) -> float:
        return np.abs(np.diff(f)).sum()


def _minimum(cost: np.ndarray, **constraints: object) -> float:
    result = optimize.linprog(cost, **constraints)
    if not result.success:
        raise ValueError(f"The linear program of a distance failed: {result.message} Check the ground metric.")
    return result.fun


class Wasserstein(IPM):
    """
    The cost of moving one distribution onto the other (W1). ``rho`` is the Lipschitz constant.

    :param ground: The positions of the points on a line, or the matrix of distances between them
    """

    def __init__(self, ground: ArrayLike):
        self.ground = ground = np.asarray(ground, dtype=float)
        self.size = len(ground)
        if ground.ndim == 1:
            valid = len(np.unique(ground)) == len(ground)
        else:
            valid = ground.shape == (len(ground),) * 2 and np.allclose(ground, ground.T)
            valid = valid and np.array_equal(np.sign(ground), 1 - np.eye(len(ground)))
        if not valid or not np.isfinite(ground).all():
            raise ValueError(
                "`ground` must be distinct positions, or a symmetric matrix, 0 on its diagonal and positive off it."
            )

    def between(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        """The ground distance between the points ``i`` and ``j``, which broadcast."""
        return np.abs(self.ground[i] - self.ground[j]) if self.ground.ndim == 1 else self.ground[i, j]

    def critical_pairs(self) -> tuple[np.ndarray, ...]:
        """The pairs of points that decide a Lipschitz constant: on a line, only neighbours."""
        if self.ground.ndim == 2:
            return np.triu_indices(len(self.ground), 1)
        order = np.argsort(self.ground)
        return order[:-1], order[1:]

    def _transport(self, points: np.ndarray, difference: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        gives, takes = difference > 0, difference < 0
        return difference[gives], -difference[takes], self.between(points[gives, None], points[takes])

    def _ceiling(self, points: np.ndarray, difference: np.ndarray) -> float:
        if self.ground.ndim == 1:
            order = np.argsort(self.ground[points])
            return np.abs(np.cumsum(difference[order])[:-1]) @ np.diff(self.ground[points[order]])
        supply, demand, cost = self._transport(points, difference)
        return supply @ cost @ demand / supply.sum() if cost.size else 0.0

    def _norm(self, points: np.ndarray, difference: np.ndarray) -> float:
        if self.ground.ndim == 1 or min((difference > 0).sum(), (difference < 0).sum()) <= 1:
            return self._ceiling(points, difference)
        supply, demand, cost = self._transport(points, difference)
        n, m = cost.shape
        sums = sparse.vstack([sparse.kron(sparse.eye(n), np.ones((1, m))), sparse.kron(np.ones((1, n)), sparse.eye(m))])
        # Unit mass and cost keep the solver's absolute tolerances relative.
        unit = np.append(supply / supply.sum(), demand / demand.sum())
        return _minimum(cost.ravel() / cost.max(), A_eq=sums, b_eq=unit) * supply.sum() * cost.max()

    def _rho(self, f: np.ndarray) -> float:
        i, j = self.critical_pairs()
        return (np.abs(f[i] - f[j]) / self.between(i, j)).max(initial=0)


class BoundedLipschitz(IPM):
    """
    The IPM of functions whose sup norm and Lipschitz constant sum to at most 1. ``rho`` is that sum.

    :param ground: As for :class:`Wasserstein`
    """

    def __init__(self, ground: ArrayLike):
        self._wasserstein = Wasserstein(ground)
        self.size = self._wasserstein.size

    def _ceiling(self, points: np.ndarray, difference: np.ndarray) -> float:
        # The mean differs by at most u * TV and by at most l * W1, where u + l <= 1.
        variation, transport = np.abs(difference).sum(), self._wasserstein._ceiling(points, difference)
        return variation * transport / (variation + transport) if transport else 0.0

    def _norm(self, points: np.ndarray, difference: np.ndarray) -> float:
        # The unknowns are f at the points and the Lipschitz constant l; the sup norm is then 1 - l.
        n, mass = len(points), np.abs(difference).sum()
        eye, (i, j) = sparse.eye_array(n, format="csr"), np.nonzero(~np.eye(n, dtype=bool))
        slopes = [eye[i] - eye[j], -self._wasserstein.between(points[i], points[j])[:, None]]
        rows = sparse.block_array([[eye, np.ones((n, 1))], [-eye, np.ones((n, 1))], slopes])
        limits = np.append(np.ones(2 * n), np.zeros(len(i)))
        return -mass * _minimum(np.append(-difference / mass, 0), A_ub=rows, b_ub=limits, bounds=(-1, 1))

    def _rho(self, f: np.ndarray) -> float:
        return np.ptp(f) / 2 + self._wasserstein.rho(f)


class MMD(IPM):
    """
    The maximum mean discrepancy of a kernel. ``rho`` is the norm in its Hilbert space, and can be infinite.

    :param gram: The kernel between every two points
    """

    def __init__(self, gram: ArrayLike):
        self.gram = gram = np.asarray(gram, dtype=float)
        self.size = len(gram)
        if gram.shape != (len(gram),) * 2 or not np.isfinite(gram).all() or not np.allclose(gram, gram.T):
            raise ValueError("`gram` must be a symmetric matrix.")
        if self._spectrum[0][0] < -1e-9 * np.abs(gram).max():
            raise ValueError("`gram` must be positive semi-definite, as a kernel's is.")

    @classmethod
    def rbf(cls, points: ArrayLike, length: float = 1.0) -> "MMD":
        """The MMD of the kernel ``exp(-|x - x'|^2 / (2 length^2))``, for one position or vector per point."""
        x = np.asarray(points, dtype=float)
        x = x.reshape(len(x), -1)
        return cls(np.exp(-spatial.distance.cdist(x, x, "sqeuclidean") / (2 * length**2)))

    @cached_property
    def _spectrum(self) -> tuple[np.ndarray, np.ndarray]:
        # Centring the kernel takes the constants out, which performs the best shift.
        centred = self.gram - self.gram.mean(axis=0)
        return linalg.eigh(centred - centred.mean(axis=1, keepdims=True))

    def _norm(self, points: np.ndarray, difference: np.ndarray) -> float:
        return np.sqrt(max(0.0, difference @ self.gram[np.ix_(points, points)] @ difference))

    def _rho(self, f: np.ndarray) -> float:
        eigenvalues, basis = self._spectrum
        coordinates, spanned = (f - f.mean()) @ basis, eigenvalues > 1e-13 * len(f) * np.abs(self.gram).max()
        if np.abs(coordinates[~spanned]).max(initial=0) > 1e-10 * np.abs(f).max():
            return np.inf
        return np.sqrt(coordinates[spanned] ** 2 @ (1 / eigenvalues[spanned]))


TOTAL_VARIATION = TotalVariation()
