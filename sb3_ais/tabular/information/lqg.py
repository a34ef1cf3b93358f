"""Linear dynamics, quadratic cost and Gaussian noise, for which the Kalman mean is an information state."""

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from sb3_ais.tabular.dynamic_programming import check_horizon
from sb3_ais.tabular.information import riccati
from sb3_ais.tabular.models.mdp import check_discount


class LQG:
    """
    The system ``s' = A s + B u + w``, ``y = C s' + v``, with reward ``-(s.Q.s + u.R.u)``. Scalars count as matrices.

    :param W: The covariance of ``w``
    :param N: The covariance of ``v``
    :param discount: The discount
    """

    def __init__(
        self,
        A: ArrayLike,
        B: ArrayLike,
        C: ArrayLike,
        Q: ArrayLike,
        R: ArrayLike,
        W: ArrayLike,
        N: ArrayLike,
        discount: float,
    ):
        matrices = [np.atleast_2d(np.asarray(matrix, dtype=float)) for matrix in (A, B, C, Q, R, W, N)]
        self.A, self.B, self.C, self.Q, self.R, self.W, self.N = matrices
        self.discount = check_discount(discount)
        n, m, k = len(self.A), self.B.shape[1], len(self.C)
        for name, matrix, shape in zip(
            "ABCQRWN", matrices, [(n, n), (n, m), (k, n), (n, n), (m, m), (n, n), (k, k)], strict=True
        ):
            if matrix.shape != shape or not np.isfinite(matrix).all():
                raise ValueError(f"`{name}` must be a finite matrix of shape {shape}; its shape is {matrix.shape}.")
            if name in "QRWN" and not riccati.is_semidefinite(matrix):
                raise ValueError(f"`{name}` must be symmetric and positive semi-definite.")

    def _kalman(self, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The Kalman gain and the posterior covariance, from the predicted covariance."""
        gain = riccati.best_gain(np.eye(len(self.A)), self.C.T, self.N, predicted).T
        # Joseph's form subtracts no covariances, so it stays accurate when one noise dwarfs the other.
        rest = np.eye(len(self.A)) - gain @ self.C
        return gain, rest @ predicted @ rest.T + gain @ self.N @ gain.T

    def _predicted(self, covariance: np.ndarray) -> np.ndarray:
        return self.A @ covariance @ self.A.T + self.W

    def _gain(self, cost: np.ndarray) -> np.ndarray:
        return riccati.best_gain(self.A, self.B, self.R, self.discount * cost)

    @cached_property
    def _costly(self) -> tuple[np.ndarray, np.ndarray]:
        return riccati.costly_part(np.sqrt(self.discount) * self.A, self.B, self.Q, self.R)

    def update(
        self, mean: np.ndarray, covariance: np.ndarray, action: np.ndarray, obs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """One step of the Kalman filter. The covariance ignores the data, so the mean alone is the state."""
        gain, covariance = self._kalman(self._predicted(covariance))
        prior = self.A @ mean + self.B @ action
        return prior + gain @ (obs - self.C @ prior), covariance

    def reward(self, mean: np.ndarray, covariance: np.ndarray, action: np.ndarray) -> float:
        """The expected reward, given the filter's state."""
        return -float(mean @ self.Q @ mean + action @ self.R @ action + np.trace(self.Q @ covariance))

    @cached_property
    def covariance(self) -> np.ndarray:
        """The covariance at which the filter settles."""
        return self._kalman(riccati.stabilising(self.A.T, self.C.T, self.W, self.N, "observed"))[1]

    @cached_property
    def cost(self) -> np.ndarray:
        """The matrix ``X`` of the optimal cost ``mean.X.mean + constant``."""
        # A mode that never costs anything is best left alone, even if it grows.
        (view, kept), root = self._costly, np.sqrt(self.discount)
        a, b, q = root * view @ self.A[:, kept], root * view @ self.B, self.Q[np.ix_(kept, kept)]
        return view.T @ riccati.stabilising(a, b, q, self.R, "controlled") @ view

    @cached_property
    def gain(self) -> np.ndarray:
        """The matrix ``K`` of the optimal action ``-K @ mean``."""
        return self._gain(self.cost)

    def gains(self, horizon: int) -> np.ndarray:
        """The optimal ``K`` at each step of a finite horizon."""
        check_horizon(horizon)
        (view, kept), cost, gains = self._costly, self.Q, [np.zeros(self.B.T.shape)]
        for _ in range(horizon - 1):
            gains.append(self._gain(cost))
            closed = self.A - self.B @ gains[-1]
            cost = self.Q + gains[-1].T @ self.R @ gains[-1] + self.discount * closed.T @ cost @ closed
            # Rounding would otherwise grow along an unstable mode that costs nothing.
            cost = view.T @ cost[np.ix_(kept, kept)] @ view
        return np.array(gains[::-1])

    def value(self, mean: np.ndarray) -> float:
        """The optimal value once the filter has settled."""
        if self.discount == 1:
            raise ValueError("The discount is 1, so the noise makes the value infinite.")
        predicted = self._predicted(self.covariance)
        innovation = self._kalman(predicted)[0] @ self.C @ predicted
        per_step = np.trace(self.Q @ self.covariance) + self.discount * np.trace(self.cost @ innovation)
        mean = np.atleast_1d(mean)
        return 0.0 - float(mean @ self.cost @ mean + per_step / (1 - self.discount))
