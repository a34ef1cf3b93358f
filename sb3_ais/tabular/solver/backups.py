"""
The compiled loops of the point-based solver. Beliefs need not sum to 1, since every bound is homogeneous.

They use plain loops and few array functions, which keeps compilation to a few seconds.
"""

import numpy as np

from sb3_ais._jit import njit
from sb3_ais.tabular.information.belief import Array, Table


@njit
def raise_to_vectors(
    beliefs: Table, vectors: Array, labels: Array, begin: int, end: int, value: Array, best: Array
) -> None:
    """Raise each ``value`` to its best product with ``vectors[:, begin:end]``, and note that vector's label."""
    pointers, states, mass = beliefs
    products = np.empty(end - begin, np.float64)
    for b in range(len(value)):
        for j in range(end - begin):
            products[j] = 0.0
        for k in range(pointers[b], pointers[b + 1]):
            row, weight = vectors[states[k]][begin:end], mass[k]
            for j in range(end - begin):
                products[j] += weight * row[j]
        top = value[b]
        for j in range(end - begin):
            # A tie goes to the newer vector, so a dominated one is never kept.
            if products[j] >= top:
                top, best[b] = products[j], labels[begin + j]
        value[b] = top


def best_products(beliefs: Table, vectors: Array) -> Array:
    """The best product of each belief with a column of ``vectors``."""
    value, labels = np.full(len(beliefs[0]) - 1, -np.inf), np.arange(vectors.shape[1])
    raise_to_vectors(beliefs, vectors, labels, 0, len(labels), value, np.empty(len(value), np.int64))
    return value


@njit
def best_action(
    reward: Array, discount: float, action: Array, values: Array, size: Array, rate: float
) -> tuple[int, float]:
    """
    The best action and its value, given the ``values`` of the children, which are sorted by ``action``.

    Each value ``q`` is first raised by ``rate * (2 * size + |q|)``.
    """
    best, top, child = 0, -np.inf, 0
    for a in range(len(reward)):
        future = 0.0
        while child < len(action) and action[child] == a:
            future += values[child]
            child += 1
        q = reward[a] + discount * future
        q += rate * (2 * size[a] + abs(q))
        if q > top:
            best, top = a, q
    return best, top


@njit
def plan_vector(
    action: int, follow: Array, vectors: Array, moves: Table, sights: Table, reward: Array, discount: float
) -> Array:
    """The value in each state of taking ``action`` and then following ``vectors[:, follow[y]]``."""
    move_start, move_to, move_p = moves
    sight_start, sight_of, sight_p = sights
    n_states = len(reward)
    after, vector = np.empty(n_states, np.float64), np.empty(n_states, np.float64)
    for s in range(n_states):
        total = 0.0
        for k in range(sight_start[action * n_states + s], sight_start[action * n_states + s + 1]):
            total += sight_p[k] * vectors[s, follow[sight_of[k]]]
        after[s] = total
    for s in range(n_states):
        total = 0.0
        for k in range(move_start[action * n_states + s], move_start[action * n_states + s + 1]):
            total += move_p[k] * after[move_to[k]]
        vector[s] = reward[s] + discount * total
    return vector


@njit
def retire_dominated(vector: Array, vectors: Array, alive: Array, count: int, order: Array) -> int:
    """Clear ``alive`` for the vectors that ``vector`` equals or beats in every state, and count them."""
    suspects = np.empty(count, np.int64)
    n = 0
    for j in range(count):
        suspects[n] = j
        n += alive[j]
    for s in order:
        kept = 0
        for i in range(n):
            suspects[kept] = suspects[i]
            kept += vectors[s, suspects[i]] <= vector[s]
        n = kept
        if n == 0:
            break
    for i in range(n):
        alive[suspects[i]] = False
    return n


@njit
def lower_to_sawtooth(
    beliefs: Table, points: Table, drops: Array, begin: int, end: int, corners: Array, value: Array
) -> None:
    """
    Lower each ``value`` to the sawtooth bound (Hauskrecht 2000) of the points ``begin:end``.

    A belief that holds ``share`` times a point lies at least ``share * drop`` below the plane through the corners.
    The points come with the inverse of their mass.
    """
    pointers, states, mass = beliefs
    point_start, point_states, inverse = points
    dense = np.zeros(len(corners), np.float64)
    for b in range(len(value)):
        plane = total = 0.0
        for k in range(pointers[b], pointers[b + 1]):
            dense[states[k]] = mass[k]
            plane += mass[k] * corners[states[k]]
            total += mass[k]
        deepest = max(0.0, plane - value[b])
        # New points are the likeliest to be deep, and a deep one lets the others stop early.
        for j in range(end - 1, begin - 1, -1):
            depth = total * drops[j]
            for k in range(point_start[j], point_start[j + 1]):
                if depth <= deepest:
                    break
                depth = min(depth, dense[point_states[k]] * inverse[k] * drops[j])
            deepest = max(deepest, depth)
        value[b] = min(value[b], plane - deepest)
        for k in range(pointers[b], pointers[b + 1]):
            dense[states[k]] = 0.0


@njit
def informed_future(q: Array, moves: Table, sights: Table, n_observations: int) -> Array:
    """The sum over ``y`` of the best ``sum_s' T O q[s', a']``, for each row ``a * n_states + s``."""
    move_start, move_to, move_p = moves
    sight_start, sight_of, sight_p = sights
    n_states, n_actions = q.shape
    future = np.zeros(n_actions * n_states, np.float64)
    sums, seen = np.empty(n_observations * n_actions, np.float64), np.empty(n_observations, np.int64)
    last_row = np.full(n_observations, -1, np.int64)
    for row in range(n_actions * n_states):
        n = 0
        for k in range(move_start[row], move_start[row + 1]):
            after = row - row % n_states + move_to[k]
            for j in range(sight_start[after], sight_start[after + 1]):
                y = sight_of[j]
                if last_row[y] != row:
                    last_row[y], seen[n] = row, y
                    n += 1
                    for a in range(n_actions):
                        sums[y * n_actions + a] = 0.0
                for a in range(n_actions):
                    sums[y * n_actions + a] += move_p[k] * sight_p[j] * q[move_to[k], a]
        for i in range(n):
            top = -np.inf
            for a in range(n_actions):
                top = max(top, sums[seen[i] * n_actions + a])
            future[row] += top
    return future
