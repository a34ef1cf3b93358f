"""Bounds on the optimal value that need no search. They hold whenever their iteration stops, rounding included."""

import itertools
import time
from collections.abc import Callable

import numpy as np
from scipy import sparse

from sb3_ais.tabular.dynamic_programming import chain_values, finest_reward, rounding_rate, solve_mdp
from sb3_ais.tabular.information.belief import Filter
from sb3_ais.tabular.models import checks
from sb3_ais.tabular.models.mdp import MDP, POMDP, entry_rows, one_hot
from sb3_ais.tabular.solver import backups

# Sweeps take about 1 / (1 - discount) steps to settle, so after so many a linear solve jumps ahead.
_SWEEPS, _MAX_JUMPS = 200, 50
# A linear solve cannot be interrupted, so under a time limit it is kept to so many unknowns.
_MAX_TIMED_JUMP = 20_000


def model_rounding(model: MDP) -> float:
    """The rounding rate of any step of a model."""
    return float(rounding_rate(model.n_states + getattr(model, "n_observations", 0)))


def _above(
    future: Callable[[np.ndarray], np.ndarray],
    chain: Callable[[np.ndarray], sparse.csr_array] | None,
    reward: np.ndarray,
    q: np.ndarray,
    model: MDP,
    tolerance: float,
    deadline: float,
    axis: int | None = None,
) -> np.ndarray:
    """
    An array above the solution of ``q = reward + discount * future(q)``, by the bound of MacQueen (1966).

    :param future: For each ``[a, s]``, the mean of the entries of ``q`` that are chosen next
    :param chain: The matrix of those choices, if it is small enough to build
    :param q: A first guess
    :param axis: 1 if the actions do not depend on each other
    """
    discount, scale = model.discount, model.discount / (1 - model.discount)
    rate = model_rounding(model)
    ceiling = reward.max(axis, keepdims=True) / (1 - discount)
    ceiling += rate * np.abs(ceiling)
    chain = chain if q.size <= _MAX_TIMED_JUMP or deadline == np.inf else None
    for sweep in itertools.count(1):
        # Every step is raised by twice its rounding. So rounding alone, even of a huge entry, calls for no shift.
        ahead, gains = future(q), np.maximum(q.max(axis=0), 0) if axis is None else np.maximum(q, 0)
        # The terms of `ahead` add up in size to twice the positive ones, less their sum.
        positive = future(gains) if axis else (model.transition_rows @ gains).reshape(q.shape)
        noise = rate * (np.abs(reward) + discount * (2 * positive - ahead))
        old, q = q, reward + discount * ahead + 2 * noise
        low, high = (q - old + noise).min(axis, keepdims=True), (q - old - noise).max(axis, keepdims=True)
        settled = ((high - low) * scale <= tolerance).all() or (chain and sweep > _SWEEPS * _MAX_JUMPS)
        if settled or time.perf_counter() >= deadline:
            break
        if chain and sweep % _SWEEPS == 0:
            q = chain_values(chain(q), (reward + 2 * noise).ravel(), discount).reshape(q.shape)
        # Very near a discount of 1, the raised steps could grow without end.
        q = np.minimum(q, 2 * np.abs(ceiling))
    return np.minimum(q + scale * (high + rate * np.abs(high)), ceiling)


def _seen_bound(model: MDP, q: np.ndarray, tolerance: float, deadline: float) -> np.ndarray:
    def future(q: np.ndarray) -> np.ndarray:
        return (model.transition_rows @ q.max(axis=0)).reshape(q.shape)

    def chain(q: np.ndarray) -> sparse.csr_array:
        best = q.argmax(axis=0) * model.n_states + np.arange(model.n_states)
        return model.transition_rows @ one_hot(best, q.size)

    return _above(future, chain, model.reward, q, model, tolerance, deadline)


def qmdp_bound(model: MDP) -> np.ndarray:
    """``q[a, s]`` if the state were revealed after one step. ``(q @ belief).max()`` is above the optimal value."""
    q = solve_mdp(model).q
    return _seen_bound(model, q, 4 * model_rounding(model) * finest_reward(model.reward) / (1 - model.discount), np.inf)


def informed_bound(model: POMDP, tolerance: float = 1e-9, time_limit: float = np.inf) -> np.ndarray:
    """
    The fast informed bound (Hauskrecht 2000): like :func:`qmdp_bound`, but each state is revealed one step late.

    :param model: The model
    :param tolerance: How far above the exact bound the result may lie, besides rounding
    :param time_limit: Seconds after which a looser bound is returned
    """
    model.require_discount()
    began, beliefs = time.perf_counter(), Filter(model)

    def future(q: np.ndarray) -> np.ndarray:
        return backups.informed_future(q.T.copy(), beliefs.moves, beliefs.sights, model.n_observations).reshape(q.shape)

    def chain(q: np.ndarray) -> sparse.csr_array:
        row, probability, state, obs = model.outcomes(np.arange(q.size))
        _, case = np.unique(row * model.n_observations + obs, return_inverse=True)
        action = (sparse.csr_array((probability, (case, state)), (case.max() + 1, model.n_states)) @ q.T).argmax(axis=1)
        return sparse.csr_array((probability, (row, action[case] * model.n_states + state)), (q.size, q.size))

    # The sweeps of the MDP are far cheaper, so they give the start and a fallback.
    seen = _seen_bound(model, model.reward, tolerance, began + time_limit / 2)
    # A sweep cannot be interrupted, and takes about a nanosecond per outcome and action.
    work = model.transition_rows.nnz * (model.observation_rows.nnz / model.n_states)
    if work * 1e-9 > time_limit / 2:
        return seen
    jump = chain if work <= checks.MAX_ENTRIES / 10 else None
    return np.minimum(seen, _above(future, jump, model.reward, seen, model, tolerance, began + time_limit))


def blind_bound(model: POMDP, tolerance: float, time_limit: float) -> np.ndarray:
    """``q[a, s]`` just below the value of repeating action ``a`` for ever."""
    moves, size = model.transition_rows, model.reward.size
    rows = entry_rows(moves)
    repeat = sparse.csr_array((moves.data, rows - rows % model.n_states + moves.indices, moves.indptr), (size, size))

    def future(q: np.ndarray) -> np.ndarray:
        return (repeat @ q.ravel()).reshape(q.shape)

    cost = -model.reward
    return -_above(future, lambda q: repeat, cost, cost, model, tolerance, time.perf_counter() + time_limit, axis=1)
