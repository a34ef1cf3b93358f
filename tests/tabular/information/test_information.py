"""Each information state gives the value that planning on whole histories gives."""

import itertools

import numpy as np
import pytest
from pytest import approx
from scipy import sparse

from sb3_ais import tabular as tb
from sb3_ais.tabular.dynamic_programming import chain_values
from tests.tabular.random_models import dense, random_mdp, random_pomdp, rows, tree_value


def with_delay(model, delay):
    """A plain POMDP whose state carries the observations that are still on their way. Observation 0 is silence."""
    transition, observation = dense(model.transition), dense(model.observation)
    queues = list(itertools.product(range(model.n_observations + 1), repeat=delay + 1))
    size = (model.n_states, len(queues))
    moves, start = np.zeros((model.n_actions, *size, *size)), np.zeros(size)
    for y in range(model.n_observations):
        start[:, queues.index((0,) * delay + (y + 1,))] = model.start * model.start_observation.toarray()[:, y]
        for i, queue in enumerate(queues):
            moves[:, :, i, :, queues.index((*queue[1:], y + 1))] = transition * observation[:, None, :, y]
    view = np.tile(np.eye(model.n_observations + 1)[[queue[0] for queue in queues]], (model.n_states, 1))
    return tb.POMDP(
        moves.reshape(model.n_actions, start.size, start.size),
        [view] * model.n_actions,
        model.reward.repeat(len(queues), axis=1),
        model.discount,
        start=start.ravel(),
        start_observation=view,
    )


@pytest.mark.parametrize("delay", [0, 1, 2])
@pytest.mark.parametrize("seed", range(4))
def test_delayed_pomdp(seed, delay):
    model = random_pomdp(seed, discount=1, n_states=3)
    assert tb.belief_mdp(model, 4, delay).solve().value == approx(tree_value(with_delay(model, delay), 4))


@pytest.mark.parametrize("delay", [0, 1, 2])
@pytest.mark.parametrize("seed", range(3))
def test_delayed_mdp(seed, delay):
    model = random_mdp(np.random.default_rng(seed), n_states=2, n_actions=2)
    seen = tb.POMDP(model.transition, [np.eye(2)] * 2, model.reward, 0.7, start_observation=np.eye(2))
    assert tb.solve_mdp(tb.delayed_mdp(model, delay).mdp, 5).value == approx(tree_value(with_delay(seen, delay), 5))


@pytest.mark.parametrize("seed", range(3))
def test_machine_maintenance(seed):
    model = random_mdp(np.random.default_rng(seed), n_states=3)
    blind = np.eye(3)[[0, 0, 0]]
    hidden = tb.POMDP(model.transition, [blind, np.eye(3), np.eye(3)], model.reward, 0.7, start_observation=np.eye(3))
    assert tb.solve_mdp(tb.machine_maintenance(model, 5).mdp, 5).value == approx(tree_value(hidden, 5))


def test_lqg_filter_and_value_match_a_simulation():
    rng = np.random.default_rng(0)
    lqg = tb.LQG([[1, 0.5], [0, 0.9]], [[0], [1]], [[1, 0]], np.eye(2), 0.5, 0.1 * np.eye(2), 0.2, 0.8)
    first, count = np.array([1.0, -1.0]), 40_000
    state = rng.multivariate_normal(first, lqg.covariance, count).T
    mean, covariance, total = np.tile(first[:, None], count), lqg.covariance, 0
    for step in range(50):
        action = -lqg.gain @ mean
        reward = -(np.square(state).sum(axis=0) + 0.5 * action[0] ** 2).mean()
        if step == 0:
            assert lqg.reward(first, covariance, action[:, 0]) == approx(reward, rel=0.02)
        total += 0.8**step * reward
        state = lqg.A @ state + lqg.B @ action + 0.1**0.5 * rng.normal(size=state.shape)
        mean, covariance = lqg.update(mean, covariance, action, lqg.C @ state + 0.2**0.5 * rng.normal(size=count))
    assert np.cov(state - mean) == approx(lqg.covariance, abs=0.01)
    assert total == approx(lqg.value(first), rel=0.02)
    assert lqg.gains(80)[0] == approx(lqg.gain)
    assert not lqg.gains(80)[-1].any()


def test_policy_iteration_is_the_limit_of_backward_induction():
    model = random_mdp(np.random.default_rng(0), n_states=30, discount=0.9)
    plan = tb.solve_mdp(model)
    assert plan.q == approx(tb.solve_mdp(model, 300).q[0])
    assert tb.evaluate_policy(model, plan.policy) == approx(plan.values)


@pytest.mark.parametrize("mixes", [True, False])
def test_large_chains_are_solved_exactly(mixes):
    rng = np.random.default_rng(0)
    transition, reward = rows(rng, 600, 600) if mixes else np.roll(np.eye(600), 1, axis=1), rng.normal(size=600)
    plain = np.linalg.solve(np.eye(600) - 0.999 * transition, reward)
    assert chain_values(sparse.csr_array(transition), reward, 0.999) == approx(plain, abs=1e-8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tb.delayed_mdp(tb.tiger(), 30), "too large"),
        (lambda: tb.belief_mdp(tb.tiger(), max_states=50), "horizon"),
        (lambda: tb.solve_mdp(tb.tiger(), 0), "horizon"),
        (lambda: tb.solve_mdp(tb.tiger().with_discount(1)), "discount is 1"),
        (lambda: tb.LQG(np.eye(2), 1, 1, 1, 1, 1, 1, 0.9), "`B`"),
        (lambda: tb.LQG(2, 0, 1, 1, 1, 1, 1, 0.9).gain, "cannot be controlled"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
