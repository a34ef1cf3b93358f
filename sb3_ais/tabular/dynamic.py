"""Dynamic programming on a finite MDP, and so on any finite information state."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse import linalg

from sb3_ais.tabular import tables
from sb3_ais.tabular.model import MDP


@dataclass(frozen=True)
class Plan:
    """
    An optimal plan. With a finite horizon, every array has the step as an extra first axis.

    :param q: Optimal action values ``q[a, s]``
    :param value: The optimal value at the start
    """

    q: np.ndarray
    value: float

    @property
    def values(self) -> np.ndarray:
        """The optimal value of each state."""
        return self.q.max(axis=-2)

    @property
    def policy(self) -> np.ndarray:
        """The best action in each state."""
        return self.q.argmax(axis=-2)


def backup(model: MDP, values: np.ndarray) -> np.ndarray:
    """One Bellman step: ``q[a, s]`` from the values of the next states."""
    return model.reward + model.discount * (model.transition_rows @ values).reshape(model.reward.shape)


def check_horizon(horizon: int) -> None:
    """Refuse a horizon of no steps."""
    if horizon < 1:
        raise ValueError(f"The horizon must be at least 1, not {horizon}.")


def chain_values(
    transition: sparse.sparray, reward: np.ndarray, discount: float, horizon: int | None = None
) -> np.ndarray:
    """Solve ``v = reward + discount * transition @ v``, or sum its first ``horizon`` steps."""
    size = len(reward)
    if horizon is not None:
        check_horizon(horizon)
        values = np.zeros(size)
        for _ in range(horizon):
            values = reward + discount * (transition @ values)
        return values
    if size <= 400:
        return np.linalg.solve(np.eye(size) - discount * transition.toarray(), reward)
    # A chain that mixes fast fills an LU factorisation in but suits a Krylov method, and the reverse holds too.
    system = sparse.eye_array(size, format="csr") - discount * transition
    scale = np.abs(reward).max() or 1.0
    values, _ = linalg.lgmres(system, reward / scale, rtol=1e-13, maxiter=12)
    if np.abs(system @ values - reward / scale).max() <= 1e-12 * max(1.0, np.abs(values).max()):
        return values * scale
    return linalg.spsolve(system.tocsc(), reward)


def evaluate_policy(model: MDP, policy: ArrayLike, horizon: int | None = None) -> np.ndarray:
    """
    The exact value of a stationary policy that sees the state.

    :param model: The model
    :param policy: An action per state, or probabilities ``policy[s, a]``
    :param horizon: The number of steps; by default infinite
    :return: The value of each state
    """
    if horizon is None:
        model.require_discount()
    choice = tables.policy_table(policy, model.n_states, model.n_actions)
    rows = choice.indices * model.n_states + tables.entry_rows(choice)
    mix = sparse.csr_array((choice.data, rows, choice.indptr), shape=(model.n_states, model.reward.size))
    return chain_values(mix @ model.transition_rows, mix @ model.reward.ravel(), model.discount, horizon)


def solve_mdp(model: MDP, horizon: int | None = None) -> Plan:
    """
    Plan for an agent that sees the state: backward induction for a finite horizon, else policy iteration.

    :param model: The model. Of a POMDP, the observations are ignored.
    :param horizon: The number of steps; by default infinite
    """
    values = np.zeros(model.n_states)
    if horizon is not None:
        check_horizon(horizon)
        tables.check_size(horizon * model.reward.size, 4 * tables.MAX_ENTRIES, "action values over the horizon")
        q = np.empty((horizon, *model.reward.shape))
        for step in reversed(range(horizon)):
            q[step] = backup(model, values)
            values = q[step].max(axis=0)
        return Plan(q, float(model.start @ values))

    model.require_discount()
    while True:
        # Cheap sweeps between the linear solves carry news along corridors, which would take one solve per state.
        for _ in range(100):
            values = backup(model, values).max(axis=0)
        values = evaluate_policy(model, backup(model, values).argmax(axis=0))
        q = backup(model, values)
        if (q.max(axis=0) - values).max() <= 1e-11 * np.abs(q).max():
            return Plan(q, float(model.start @ values))
