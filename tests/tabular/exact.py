"""Models at extreme scales, and their values in rational arithmetic, which has no rounding to hide behind."""

import itertools
from fractions import Fraction

import numpy as np

from sb3_ais import tabular as tb
from tests.tabular.random_models import dense, rows

fractions = np.vectorize(Fraction, otypes=[object])


def wild_rows(rng, *shape):
    """Distributions that are spread out or certain, in some models with very rare outcomes."""
    plain = rows(rng, *shape) if rng.random() < 0.5 else np.eye(shape[-1])[rng.integers(shape[-1], size=shape[:-1])]
    plain = plain + rng.choice([0, 0, 1e-6, 1e-12]) * rows(rng, *shape)
    return plain / plain.sum(axis=-1, keepdims=True)


def wild_rewards(rng, *shape):
    """Rewards in any unit, in some models with a large offset, or with one that dwarfs the rest."""
    reward = rng.normal(size=shape) + rng.choice([0, 0, 0, 1e6, -1e6])
    reward.flat[rng.integers(reward.size)] -= rng.choice([0, 0, 1e9, 1e18, -1e9])
    return reward * 10.0 ** rng.choice([-30, -9, 0, 0, 9, 30])


def wild_discount(rng):
    return rng.choice([0, 1e-6, 0.3, 0.9, 0.999, 0.99999, 1 - 1e-7, 1 - 1e-10])


def wild_mdp(rng, n_states=4, n_actions=3):
    return tb.MDP(
        wild_rows(rng, n_actions, n_states, n_states), wild_rewards(rng, n_actions, n_states), wild_discount(rng)
    )


def laws(array):
    array = fractions(array)
    return array / array.sum(axis=-1, keepdims=True)


def chain_values(moves, reward, discount):
    table = np.column_stack([np.eye(len(reward), dtype=object) - Fraction(discount) * moves, reward])
    for i, j in itertools.product(range(len(reward)), repeat=2):
        if i != j and table[j, i]:
            table[j] -= table[j, i] / table[i, i] * table[i]
    return table[:, -1] / table.diagonal()


def policy_values(model, policy):
    chosen = policy, np.arange(model.n_states)
    return chain_values(laws(dense(model.transition)[chosen]), fractions(model.reward[chosen]), model.discount)


def optimal_q(moves, reward, discount):
    policy, states = np.zeros(reward.shape[1], int), np.arange(reward.shape[1])
    while True:
        values = chain_values(moves[policy, states], reward[policy, states], discount)
        q = reward + Fraction(discount) * (moves @ values)
        if (q <= values).all():
            return q
        policy = q.argmax(axis=0)


def mdp_q(model):
    return optimal_q(laws(dense(model.transition)), fractions(model.reward), model.discount)


def finite_pomdp(rng):
    """A POMDP with few beliefs: each step either is certain or shows the state. Also return its optimal value."""
    moves, sights = np.eye(3)[rng.integers(3, size=(3, 3))], np.eye(3)[rng.integers(2, size=(3, 3))]
    moves[0], sights[0] = wild_rows(rng, 3, 3), np.eye(3)
    model = tb.POMDP(moves, sights, wild_rewards(rng, 3, 3), wild_discount(rng), start=wild_rows(rng, 3))
    moves, sights, beliefs, edges = laws(dense(model.transition)), laws(sights), [tuple(laws(model.start))], []
    for b, belief in enumerate(beliefs):
        for a, y in np.ndindex(3, 3):
            joint = (np.array(belief) @ moves[a]) * sights[a, :, y]
            if joint.any():
                after = tuple(joint / joint.sum())
                beliefs += [after] * (after not in beliefs)
                edges.append(((a, b, beliefs.index(after)), joint.sum()))
    graph = np.zeros((3, len(beliefs), len(beliefs)), dtype=object)
    for cell, probability in edges:
        graph[cell] += probability
    return model, optimal_q(graph, fractions(model.reward) @ np.array(beliefs).T, model.discount)[:, 0].max()


def controller_value(model, controller):
    successor, size = np.eye(controller.n_nodes, dtype=int)[controller.memory.successor], model.n_states
    moves, sights, action = (
        laws(dense(model.transition)),
        laws(dense(model.observation)),
        controller.policy.argmax(axis=1),
    )
    graph = np.vstack(
        [
            (moves[a][:, None, :] * (sights[a] @ successor[n, a].astype(object)).T).reshape(size, -1)
            for n, a in enumerate(action)
        ]
    )
    values = chain_values(graph, fractions(model.reward[action]).ravel(), model.discount)
    return laws(model.start) @ values.reshape(-1, size)[controller.memory.start[0]]
