"""Dynamic programming on a finite MDP, and so on any finite information state."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg, sparse
from scipy.sparse.linalg import lgmres, splu

from sb3_ais.tabular.models import checks
from sb3_ais.tabular.models.mdp import MDP, entry_rows, one_hot

# The size up to which a dense factorisation is the fastest
_DENSE = 400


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


def rounding_rate(terms: ArrayLike) -> np.ndarray:
    """The most that rounding adds to a step that sums so many terms, as a fraction of their total size."""
    return np.add(terms, 4) * np.finfo(float).eps


def finest_reward(reward: np.ndarray) -> float:
    """The least reward in size, 0 apart. Values that fade along a corridor are resolved only down to its rounding."""
    return float(np.abs(reward[reward != 0]).min()) if reward.any() else 0.0


def step_rounding(transition: sparse.csr_array, reward: np.ndarray, discount: float, values: np.ndarray) -> np.ndarray:
    """
    The most that rounding adds to each entry of ``reward + discount * transition @ values``.

    Each entry has its own, so that one huge reward does not drown the states and actions that never meet it.
    """
    size = np.abs(reward.ravel()).clip(min=finest_reward(reward)) + discount * (transition @ np.abs(values))
    return (rounding_rate(np.diff(transition.indptr)) * size).reshape(reward.shape)


def check_horizon(horizon: int) -> None:
    """Refuse a horizon of no steps."""
    if horizon < 1:
        raise ValueError(f"The horizon must be at least 1, not {horizon}.")


def _factorise(system: sparse.csr_array) -> Callable[[np.ndarray], np.ndarray]:
    # The transpose needs no pivoting, which would mix the values of states that cannot reach each other.
    if system.shape[0] <= _DENSE:
        return partial(linalg.lu_solve, linalg.lu_factor(system.toarray().T), trans=1)
    return partial(splu(system.T).solve, trans="T")


def chain_values(
    transition: sparse.sparray, reward: np.ndarray, discount: float, horizon: int | None = None
) -> np.ndarray:
    """Solve ``v = reward + discount * transition @ v`` to the rounding of each row, or sum ``horizon`` steps."""
    values = np.zeros(len(reward))
    if horizon is not None:
        check_horizon(horizon)
        for _ in range(horizon):
            values = reward + discount * (transition @ values)
        return values
    moves = sparse.csr_array(transition)
    system = sparse.eye_array(len(reward), format="csr") - discount * moves
    if len(reward) > _DENSE:
        # A chain that mixes fast fills an LU factorisation in but suits a Krylov method, and the reverse holds too.
        # The method's tolerance is relative to the largest entry, so each pass corrects the rows that are still wrong.
        for _ in range(30):
            residual = reward + discount * (moves @ values) - values
            residual[np.abs(residual) <= step_rounding(moves, reward, discount, values)] = 0
            if not (scale := np.abs(residual).max()):
                return values
            correction, failed = lgmres(system, residual / scale, rtol=max(1e-10, 1e-14 / (1 - discount)), maxiter=10)
            if failed:
                break
            values += scale * correction
    solve = _factorise(system)
    values = solve(reward)
    return values + solve(reward + discount * (moves @ values) - values)


def value_error(transition: sparse.csr_array, reward: np.ndarray, discount: float, values: np.ndarray) -> float:
    """The most by which ``values`` miss the true ones: a chain's, or given ``reward[a, s]`` the optimal ones."""
    step = (reward.ravel() + discount * (transition @ values)).reshape(-1, len(values)) - values
    noise = step_rounding(transition, reward, discount, values).reshape(step.shape)
    return float(max((step + noise).max(), -(step - noise).max(axis=0).min()) / (1 - discount))


def policy_table(policy: ArrayLike, n_rows: int, n_actions: int) -> sparse.csr_array:
    """Check a policy that gives each row an action, or a distribution over actions, and return the distributions."""
    if np.shape(policy) == (n_rows, n_actions):
        return checks.normalise(sparse.csr_array(np.asarray(policy, dtype=float)), "policy", " in row {}".format)
    return one_hot(checks.indices(policy, (n_rows,), "policy", n_actions), n_actions)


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
    choice = policy_table(policy, model.n_states, model.n_actions)
    rows = choice.indices * model.n_states + entry_rows(choice)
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
        checks.check_size(horizon * model.reward.size, 4 * checks.MAX_ENTRIES, "action values over the horizon")
        q = np.empty((horizon, *model.reward.shape))
        for step in reversed(range(horizon)):
            q[step] = backup(model, values)
            values = q[step].max(axis=0)
        return Plan(q, float(model.start @ values))

    model.require_discount()
    states, policy = np.arange(model.n_states), model.reward.argmax(axis=0)
    sweeps, idle, known = 100, 0, np.full(model.n_states, -np.inf)

    def improve(policy: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Change the action wherever another gains more than its own rounding. Also return the old one's rounding."""
        q, noise = backup(model, values), step_rounding(model.transition_rows, model.reward, model.discount, values)
        best = (q - noise).argmax(axis=0)
        return np.where((q - noise)[best, states] > q[policy, states], best, policy), noise[policy, states]

    while True:
        # Cheap sweeps between the linear solves carry news along corridors, which would take one solve per state.
        for _ in range(sweeps):
            values = backup(model, values).max(axis=0)
        policy, _ = improve(policy, values)
        values = evaluate_policy(model, policy)
        better, noise = improve(policy, values)
        # The rounding of the solve can swap actions that tie for ever, so only a few rounds may gain nothing.
        idle += bool((values - known <= 2 * noise / (1 - model.discount)).all())
        if idle == 3 or (better == policy).all():
            return Plan(backup(model, values), float(model.start @ values))
        policy, sweeps, known = better, min(2 * sweeps, 100 + model.n_states), np.maximum(known, values)
