"""
Integral probability metrics (IPMs) between distributions on finitely many points.

Each distance comes with its Minkowski functional ``rho``, for which ``|p.f - q.f| <= rho(f) * distance(p, q)``.
Where a distance cannot be computed exactly, it errs upwards.
"""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg, optimize, sparse, spatial

from sb3_ais.tabular.models import checks

_EPS = np.finfo(float).eps


class IPM(ABC):
    """The largest difference in the mean of a function, over a class of functions."""

    #: The number of points, if the metric depends on them
    size: int | None = None

    def distance(self, p: ArrayLike, q: ArrayLike) -> float:
        """The distance between two distributions."""
        p, q = np.asarray(p, dtype=float), np.asarray(q, dtype=float)
        if p.ndim != 1 or p.shape != q.shape or not all(abs(x.sum() - 1) <= checks.ROW_TOLERANCE for x in (p, q)):
            raise ValueError("`p` and `q` must be distributions on the same points.")
        return self.largest(sparse.csr_array((p / p.sum() - q / q.sum())[None]))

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
                return float(max(largest, ceilings[i]))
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


def _cheapest_plan(supply: np.ndarray, demand: np.ndarray, cost: np.ndarray) -> np.ndarray:
    """The mass to move from each point of ``supply`` to each of ``demand``. It moves all of it, however little."""
    (n, m), mass = cost.shape, supply.sum()
    # Unit mass and cost keep the solver's absolute tolerances relative.
    supply, demand = supply / mass, demand / demand.sum()
    if min(n, m) == 1:
        return mass * np.outer(supply, demand)
    cells = np.arange(n * m)
    sums = sparse.csr_array((np.ones(2 * n * m), (np.append(cells // m, n + cells % m), np.tile(cells, 2))))
    options = {"presolve": False, "primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}
    result = optimize.linprog(cost.ravel() / cost.max(), A_eq=sums, b_eq=np.append(supply, demand), options=options)
    if not result.success:
        raise ValueError(f"The linear program of a distance failed: {result.message} Check the ground metric.")
    # The solver overlooks masses below its tolerance, which can be the costly ones. So take back what it moved in
    # excess, and move what it left behind (Altschuler, Weed and Rigollet 2017).
    plan = result.x.reshape(n, m).clip(min=0)
    plan *= (supply / np.maximum(plan.sum(axis=1), supply))[:, None]
    plan *= demand / np.maximum(plan.sum(axis=0), demand)
    left, lacking = (supply - plan.sum(axis=1)).clip(min=0), (demand - plan.sum(axis=0)).clip(min=0)
    if left.any() and lacking.any():
        plan += np.outer(left, lacking / min(left.sum(), lacking.sum()))
    return mass * plan


class Wasserstein(IPM):
    """
    The cost of moving one distribution onto the other (W1). ``rho`` is the Lipschitz constant.

    :param ground: The positions of the points on a line, or the matrix of distances between them
    """

    def __init__(self, ground: ArrayLike):
        ground = np.asarray(ground, dtype=float)
        self.size = len(ground)
        if ground.ndim == 1:
            valid = len(np.unique(ground)) == len(ground)
        else:
            valid = checks.is_symmetric(ground) and np.array_equal(np.sign(ground), 1 - np.eye(len(ground)))
        if not valid or not np.isfinite(ground).all():
            raise ValueError(
                "`ground` must be distinct positions, or a symmetric matrix, 0 on its diagonal and positive off it."
            )
        self.ground = ground if ground.ndim == 1 else np.maximum(ground, ground.T)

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
        return supply @ cost @ (demand / demand.sum()) if cost.size else 0.0

    def _norm(self, points: np.ndarray, difference: np.ndarray) -> float:
        if self.ground.ndim == 1 or min((difference > 0).sum(), (difference < 0).sum()) <= 1:
            return self._ceiling(points, difference)
        supply, demand, cost = self._transport(points, difference)
        return np.vdot(_cheapest_plan(supply, demand, cost), cost)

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
        supply, demand, cost = self._wasserstein._transport(points, difference)
        if not cost.size:
            return 0.0
        # Moving some mass at a cost c, and leaving t in total variation, shows that the mean differs by at most
        # l * c + u * t. Two such lines (c, t) cross above the distance, and the best plan at the crossing replaces one
        # of them. Unlike one linear program for f, this does not depend on the units of the ground metric.
        little = np.array([0.0, np.abs(difference).sum()])
        much = np.array([self._wasserstein._ceiling(points, difference), 0.0])
        distance = np.inf
        while True:
            weights = np.array([little[1] - much[1], much[0] - little[0]])
            if not (weights > 0).all():
                return min(distance, little.max(), much.max())
            weights /= weights.sum()
            if weights @ little >= distance:
                return distance
            distance, reach = weights @ little, 2 * weights[1] / weights[0]
            plan = _cheapest_plan(supply, demand, np.minimum(cost, reach))
            line = np.array([plan[cost < reach] @ cost[cost < reach], 2 * plan[cost >= reach].sum()])
            if weights @ line >= distance * (1 - 1e-12):
                return distance
            little, much = (little, line) if line[0] > line[1] else (line, much)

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
        if not checks.is_symmetric(gram):
            raise ValueError("`gram` must be a symmetric matrix.")
        # Working among the vectors that sum to 0 takes the constants out, which performs the best shift.
        zero_sum, scale = linalg.helmert(len(gram)), np.abs(gram).max() or 1.0
        eigenvalues, basis = np.linalg.eigh(zero_sum @ (gram / scale) @ zero_sum.T)
        if eigenvalues.min(initial=0) < -1e-9:
            raise ValueError("`gram` must be positive semi-definite, as a kernel's is.")
        # The distance and rho share these axes, so their product is a bound even where the axes are inaccurate.
        spanned, basis = eigenvalues > 1e-13 * len(gram), zero_sum.T @ basis
        self._seen, self._unseen = basis[:, spanned], basis[:, ~spanned]
        self._lengths = np.sqrt(eigenvalues[spanned]) * np.sqrt(scale)
        # How much of a function of norm 1 rounding can tilt out of the span
        self._tilt = _EPS * len(gram) * scale / self._lengths.min(initial=np.inf)

    @classmethod
    def rbf(cls, points: ArrayLike, length: float = 1.0) -> MMD:
        """The MMD of the kernel ``exp(-|x - x'|^2 / (2 length^2))``, for one position or vector per point."""
        x = np.asarray(points, dtype=float)
        if not length > 0:
            raise ValueError(f"`length` must be positive, not {length}.")
        x = (x - x[0]).reshape(len(x), -1) / length
        return cls(np.exp(-spatial.distance.cdist(x, x, "sqeuclidean") / 2))

    def _norm(self, points: np.ndarray, difference: np.ndarray) -> float:
        seen, unseen = difference @ self._seen[points], difference @ self._unseen[points]
        plain = np.sqrt(max(0.0, difference @ self.gram[np.ix_(points, points)] @ difference))
        return max(plain, linalg.norm(seen * self._lengths) + self._tilt * linalg.norm(unseen))

    def _rho(self, f: np.ndarray) -> float:
        norm, unseen = linalg.norm((f - f[0]) @ self._seen / self._lengths), linalg.norm((f - f[0]) @ self._unseen)
        return norm if unseen <= self._tilt * norm + _EPS * len(f) * np.abs(f).max() else np.inf


TOTAL_VARIATION = TotalVariation()
