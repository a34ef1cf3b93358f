"""Random models, and plain dense versions of the computations that the package does fast."""

import numpy as np

from sb3_ais.tabular import MDP, MMD, POMDP, BoundedLipschitz, Kolmogorov, TotalVariation, Wasserstein

IPMS = {
    "variation": lambda points: TotalVariation(),
    "kolmogorov": lambda points: Kolmogorov(),
    "wasserstein": Wasserstein,
    "bounded-lipschitz": BoundedLipschitz,
    "mmd": MMD.rbf,
}


def rows(rng, *shape):
    """Distributions along the last axis, about a third of whose entries are zero."""
    weights = rng.random(shape) ** 3
    weights *= (rng.random(shape) < 0.6) | (weights == weights.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def random_mdp(rng, n_states=6, n_actions=3, discount=0.7):
    return MDP(rows(rng, n_actions, n_states, n_states), rng.normal(size=(n_actions, n_states)), discount)


def random_pomdp(seed, discount=0.5, n_states=4, n_actions=2, n_obs=2):
    """The seed also decides whether there is a terminal state, an observation at reset and rewards by outcome."""
    rng = np.random.default_rng(seed)
    terminal = [n_states - 1] if seed % 2 else []
    start = np.append(rows(rng, n_states - len(terminal)), [0] * len(terminal))
    return POMDP(
        rows(rng, n_actions, n_states, n_states),
        rows(rng, n_actions, n_states, n_obs),
        rng.integers(-2, 3, size=(n_actions, n_states, n_states, n_obs)[: 2 + seed % 3]),
        discount,
        start=start,
        start_observation=rows(rng, n_states, n_obs) if seed % 4 > 1 else None,
        terminal=terminal,
    )


def dense(matrices):
    return np.array([matrix.toarray() for matrix in matrices])


def tree_value(model, horizon):
    """The optimal value over a finite horizon, by expanding every history."""
    transition, observation = dense(model.transition), dense(model.observation)

    def values(beliefs, steps):
        q = beliefs @ model.reward.T
        if steps > 1:
            after = np.einsum("bs,ast,aty->bayt", beliefs, transition, observation)
            future = values(after.reshape(-1, model.n_states), steps - 1)
            q = q + model.discount * future.reshape(*q.shape, -1).sum(axis=2)
        return q.max(axis=1)

    return values((model.start[:, None] * model.start_observation.toarray()).T, horizon).sum()


def dense_controller_value(model, controller):
    """One linear system over every pair of a node and a state."""
    successor = np.eye(controller.n_nodes)[controller.memory.successor]
    moves = np.einsum(
        "na,ast,aty,naym->nsmt", controller.policy, dense(model.transition), dense(model.observation), successor
    )
    size = controller.n_nodes * model.n_states
    w = np.linalg.solve(
        np.eye(size) - model.discount * moves.reshape(size, size), (controller.policy @ model.reward).ravel()
    )
    return np.einsum(
        "s,sy,ys",
        model.start,
        model.start_observation.toarray(),
        w.reshape(-1, model.n_states)[controller.memory.start],
    )
