"""The bounds of an approximate information state (AIS): Subramanian, Sinha, Seraj and Mahajan, JMLR 2022."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from sb3_ais.tabular.bounds.ipm import IPM, TOTAL_VARIATION, Wasserstein
from sb3_ais.tabular.models import checks
from sb3_ais.tabular.models.mdp import MDP, one_hot


@dataclass(frozen=True)
class AISErrors:
    """
    How far a compression is from an information state, at worst.

    :param epsilon: The error in the expected reward
    :param delta: The distance between the true and the predicted law of what comes next, in some IPM
    """

    epsilon: float
    delta: float

    def _step(self, rho: float, discount: float) -> float:
        if not rho >= 0:
            raise ValueError(f"`rho` must be zero or more, not {rho}.")
        if not discount:
            return self.epsilon
        # An infinite rho means that the metric is blind to the values, so even a delta of 0 says nothing about them.
        return np.inf if np.inf in (rho, self.delta) else self.epsilon + discount * (rho * self.delta)

    def alpha(self, rho: float, discount: float) -> float:
        """
        The most by which the approximate model's values can differ from the optimal ones.

        :param rho: The Minkowski functional of the approximate model's optimal value, for the IPM of ``delta``
        :param discount: The discount, below 1
        """
        if not 0 <= discount < 1:
            raise ValueError(f"The discount must be below 1, not {discount}; see `finite_horizon_alpha`.")
        return self._step(rho, discount) / (1 - discount)

    def loss_bound(self, rho: float, discount: float, eta: float = 0.0) -> float:
        """2 alpha: the most that the model's greedy policy loses. An actor within ``eta`` of greedy loses more."""
        return 2 * self.alpha(rho, discount) + eta / (1 - discount)

    def finite_horizon_alpha(self, ipm: IPM, values: np.ndarray, discount: float) -> np.ndarray:
        """Alpha at each step, given the approximate model's optimal ``values[t, z]``."""
        alpha = np.full(len(values), self.epsilon)
        for t in reversed(range(len(values) - 1)):
            alpha[t] = self._step(ipm.rho(values[t + 1]), discount) + discount * alpha[t + 1]
        return alpha


def ais_errors(
    model: MDP,
    approximate: MDP,
    features: ArrayLike | None = None,
    ipm: IPM = TOTAL_VARIATION,
    actions: ArrayLike | None = None,
) -> AISErrors:
    """
    Measure epsilon and delta exactly, for a compression of an MDP's state or of any finite information state.

    :param model: The true model
    :param approximate: The model on the compressed states
    :param features: The compressed state of each true state; by default the state itself
    :param ipm: The metric on the compressed states
    :param actions: The approximate model's action for each true action; by default the action itself
    """
    if (features is None and model.n_states != approximate.n_states) or (
        actions is None and model.n_actions != approximate.n_actions
    ):
        raise ValueError(
            f"{model} and {approximate} differ in size: say how `features` and `actions` map between them."
        )
    features = np.arange(model.n_states) if features is None else features
    actions = np.arange(model.n_actions) if actions is None else actions
    z = checks.indices(features, (model.n_states,), "features", approximate.n_states)
    a = checks.indices(actions, (model.n_actions,), "actions", approximate.n_actions)
    rows = (a[:, None] * approximate.n_states + z).ravel()
    epsilon = np.abs(model.reward.ravel() - approximate.reward.ravel()[rows]).max()
    true_law = model.transition_rows @ one_hot(z, approximate.n_states)
    return AISErrors(float(epsilon), ipm.largest(true_law - approximate.transition_rows[rows]))


def lipschitz_constants(model: MDP, ipm: Wasserstein) -> tuple[float, float]:
    """
    The Lipschitz constants ``(Lr, Lp)`` of a model's rewards and transitions.

    If ``discount * Lp < 1``, then ``Lr / (1 - discount * Lp)`` bounds ``rho`` of the optimal value without solving.
    The theorem needs the constants of the approximate model, not of the true one.
    """
    reward = max(map(ipm.rho, model.reward))
    i, j = ipm.critical_pairs()
    if not len(i):
        return 0.0, 0.0
    scale = sparse.diags_array(1 / ipm.between(i, j), format="csr")
    return reward, max(ipm.largest(scale @ (moves[i] - moves[j])) for moves in model.transition)
