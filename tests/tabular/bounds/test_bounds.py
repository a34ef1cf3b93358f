"""On random models, no true loss exceeds its bound. The errors are small, so that the bounds are not vacuous."""

import numpy as np
import pytest
from pytest import approx
from scipy import optimize, sparse, spatial, stats

from sb3_ais import tabular as tb
from tests.tabular.random_models import IPMS, dense, random_mdp, random_pomdp, rows

every_ipm = pytest.mark.parametrize("make_ipm", IPMS.values(), ids=IPMS)


def line(rng, size):
    return np.cumsum(0.5 + rng.random(size))


def nudged(rng, transition, reward, size=0.05):
    return (1 - size) * transition + size * rows(rng, *transition.shape), reward + size * rng.normal(size=reward.shape)


def check(results):
    assert all(result.loss.low <= result.bound + 1e-9 for result in results)
    assert any(result.loss.low > 1e-8 for result in results), "no case lost anything"
    assert any(result.bound < result.trivial_bound for result in results), "every bound was vacuous"


def close_call(rng):
    """A model whose actions are nearly tied, so that a small error changes the policy."""
    model = random_mdp(rng, n_actions=1)
    return tb.MDP(*nudged(rng, dense(model.transition).repeat(3, 0), model.reward.repeat(3, 0)), 0.7)


@every_ipm
def test_rho_times_distance_bounds_the_difference_of_means(make_ipm):
    rng = np.random.default_rng(0)
    ratios = []
    for size in (2, 3, 6) * 10:
        ipm, (p, q), f = make_ipm(line(rng, size)), rng.dirichlet(np.ones(size), 2), rng.normal(size=size)
        ratios.append(abs((p - q) @ f) / (ipm.rho(f) * ipm.distance(p, q)))
        assert ipm.rho(f + 5) == approx(ipm.rho(f))
    assert max(ratios) == approx(1)


@pytest.mark.parametrize("kind", [tb.Wasserstein, tb.BoundedLipschitz])
def test_linear_programs_agree_with_plain_ones(kind):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(6, 2))
    ground, (p, q) = spatial.distance.cdist(points, points), rows(rng, 2, 12, 6)
    slopes = [np.r_[np.eye(6)[i] - np.eye(6)[j], -ground[i, j]] for i in range(6) for j in range(6)]
    heights = [np.r_[sign * np.eye(6)[i], 1] for i in range(6) for sign in (1, -1)] * (kind is tb.BoundedLipschitz)
    limits, ranges = [0] * 36 + [1] * len(heights), [(None, None)] * 6 + [(0, 1)]
    plain = [-optimize.linprog(np.r_[-row, 0], slopes + heights, limits, bounds=ranges).fun for row in p - q]
    assert list(map(kind(ground).distance, p, q, strict=True)) == approx(plain)
    assert kind(ground).largest(sparse.csr_array(p - q)) == approx(max(plain))


def test_wasserstein_on_an_unsorted_line():
    rng = np.random.default_rng(0)
    points, (p, q) = rng.normal(size=9), rows(rng, 2, 9)
    assert tb.Wasserstein(points).distance(p, q) == approx(stats.wasserstein_distance(points, points, p, q))


def test_mmd_rho_is_infinite_outside_the_kernels_span():
    linear = tb.MMD(np.outer([0, 1, 2], [0, 1, 2]))
    assert (linear.rho([5, 8, 11]), linear.rho([0, 1, 0])) == approx((3, np.inf))
    assert linear.rho(np.array([0, 1, 0]) + 1e12) == np.inf
    assert (tb.AISErrors(0.1, 0.0).alpha(np.inf, 0.5), tb.AISErrors(0.1, 0.0).alpha(np.inf, 0)) == (np.inf, 0.1)


@every_ipm
def test_model_mismatch(make_ipm):
    results = []
    for rng in map(np.random.default_rng, range(10)):
        model, ipm = close_call(rng), make_ipm(line(rng, 6))
        simulator = tb.MDP(*nudged(rng, dense(model.transition), model.reward), 0.7)
        results.append(tb.model_mismatch(model, simulator, ipm))
        assert np.abs(tb.solve_mdp(model).q - tb.solve_mdp(simulator).q).max() <= results[-1].bound / 2

        errors, true, guess = results[-1].errors, tb.solve_mdp(model, 6), tb.solve_mdp(simulator, 6)
        assert (
            np.abs(true.q - guess.q).max(axis=(1, 2)) <= errors.finite_horizon_alpha(ipm, guess.values, 0.7) + 1e-12
        ).all()

        plan, actor = tb.solve_mdp(simulator), rows(rng, 6, 3)
        eta = (plan.values - (actor * plan.q.T).sum(axis=1)).max()
        loss = (tb.solve_mdp(model).values - tb.evaluate_policy(model, actor)).max()
        assert loss <= errors.loss_bound(ipm.rho(plan.values), 0.7, eta)
    check(results)


@every_ipm
def test_feature_abstraction(make_ipm):
    results, features = [], np.arange(12) // 2
    for rng in map(np.random.default_rng, range(8)):
        coarse = close_call(rng)
        transition = dense(coarse.transition)[:, features][:, :, features] / 2
        model = tb.MDP(*nudged(rng, transition, coarse.reward[:, features]), 0.7)
        results.append(tb.abstract_features(model, features, rng.random(12), make_ipm(line(rng, 6))))
        assert (results[-1].policy[::2] == results[-1].policy[1::2]).all()
    check(results)


@every_ipm
def test_action_quantisation(make_ipm):
    results = []
    for rng in map(np.random.default_rng, range(8)):
        coarse = random_mdp(rng, n_actions=2)
        model = tb.MDP(*nudged(rng, dense(coarse.transition).repeat(2, 0), coarse.reward.repeat(2, 0)), 0.7)
        results.append(tb.quantise_actions(model, [1, 1, 2, 2], make_ipm(line(rng, 6))))
        assert set(results[-1].policy) <= {1, 2}
    check(results)


def test_an_exact_abstraction_loses_nothing():
    result = tb.abstract_features(random_mdp(np.random.default_rng(0)), [5, 4, 3, 2, 1, 0])
    assert (result.bound, result.loss.high) == approx((0, 0), abs=1e-12)


def test_belief_quantisation():
    results = []
    for model in map(random_pomdp, range(12)):
        optimum = tb.solve(model, 1e-5)
        for resolution in (1, 3, 20):
            results.append(tb.quantise_beliefs(model, resolution, optimum))
            assert results[-1].errors.delta <= model.n_states / (2 * resolution)
    check(results)


def test_observation_compression():
    results = []
    for rng in map(np.random.default_rng, range(12)):
        # The two observations of each code say nearly the same.
        sights = 0.9 * rows(rng, 3, 3, 2).repeat(2, axis=2) / 2 + 0.1 * rows(rng, 3, 3, 4)
        model = tb.POMDP(
            0.8 * np.eye(3) + 0.2 * rows(rng, 2, 3, 3),
            sights[:2],
            rng.normal(size=(2, 3)),
            0.4,
            start_observation=sights[2],
        )
        results.append(tb.compress_observations(model, [0, 0, 1, 1], tb.solve(model, 1e-4), precision=1e-4))
    check(results)


def test_the_observation_at_reset_counts_towards_the_bound():
    model = tb.POMDP([np.eye(2)] * 2, np.full((2, 2, 2), 0.5), np.eye(2), 0.5, start_observation=np.eye(2))
    result = tb.compress_observations(model, [0, 0])
    assert (result.errors.delta, result.loss.low, result.bound) == approx((0, 1, 1), abs=1e-2)


@every_ipm
def test_history_compression(make_ipm):
    results = []
    for rng in map(np.random.default_rng, range(4)):
        # Rewards and sights hang on the state only a little beyond what an observation reveals of it.
        coarse = close_call(rng)
        features = np.arange(12) // 2
        transition, reward = nudged(
            rng, dense(coarse.transition)[:, features][:, :, features] / 2, coarse.reward[:, features]
        )
        view = np.eye(6)[features]
        model = tb.POMDP(transition, [view] * 3, reward, 0.4, start_observation=view)
        results.append(tb.compress_history(model, tb.Memory.window(model, 1), make_ipm(line(rng, 6))))
    for model in map(random_pomdp, range(8)):
        results.append(tb.compress_history(model, tb.Memory.window(model, 2), make_ipm([0, 1]), tb.solve(model, 1e-6)))
    check(results)


def test_history_errors_bracket_a_known_answer():
    # A memory of one node, predicting as at the start: a belief near certainty is off by 55 and by 0.7.
    model, forget = tb.tiger(), tb.Memory(np.zeros((1, 3, 2), int))
    arguments = model, forget, [[-1], [-45], [-45]], np.full((3, 1, 2), 0.5)
    low, high = tb.history_errors(*arguments, max_histories=2)
    assert (low.epsilon, low.delta, high.epsilon, high.delta) == approx((38.5, 0.49, 55, 0.7))
    low, high = tb.history_errors(*arguments, max_histories=100)
    assert (low.epsilon, low.delta) == approx((55, 0.7))


def test_a_window_remembers_the_last_observations():
    window = tb.Memory.window(tb.cheese_maze(), 2)
    assert window.start[3] == 3 * 7 + 3
    assert window.successor[window.successor[window.start[3], 0, 5], 1, 2] == 5 * 7 + 2


MODEL = random_mdp(np.random.default_rng(0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tb.Wasserstein([0, 0, 1]), "distinct"),
        (lambda: tb.Wasserstein([[0, 1], [2, 0]]), "symmetric"),
        (lambda: tb.MMD([[0, 1], [1, 0]]), "positive semi-definite"),
        (lambda: tb.TotalVariation().distance([1, 0], [1, 1]), "distributions"),
        (lambda: tb.model_mismatch(MODEL, MODEL, tb.Wasserstein([0, 1])), "defined on 2 points"),
        (lambda: tb.model_mismatch(MODEL, MODEL.with_discount(0.5)), "one discount"),
        (lambda: tb.model_mismatch(tb.tiger(), tb.tiger()), "takes an MDP"),
        (lambda: tb.abstract_features(MODEL, [0, 0, 0, 2, 2, 2]), "feature 1"),
        (lambda: tb.quantise_actions(MODEL, [1, 2, 2]), "Action 1 is kept"),
        (lambda: tb.quantise_beliefs(tb.tiger(), 1000, max_states=3), "more than 3 values"),
        (lambda: tb.Memory.window(tb.tiger(), 40), "too large"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
