"""A guarantee holds at any scale of the rewards, the discount or the metric, and still holds once it is printed."""

import itertools
import re
from fractions import Fraction
from unittest.mock import Mock

import numpy as np
import pytest
from pytest import approx
from scipy import sparse, spatial

from sb3_ais import tabular as tb
from sb3_ais.tabular import dynamic_programming
from sb3_ais.tabular.printed_bounds import at_least, at_most, decimals, span
from tests.tabular import exact
from tests.tabular.random_models import dense, random_mdp, rows

MACHINE = tb.MDP([[[0.9, 0.1], [0, 1]], [[1, 0], [1, 0]]], [[1, 0], [-1, -1]], 0.9, start=[1, 0])


def seeds(count):
    return pytest.mark.parametrize("seed", range(count))


def wild_ipms(rng, size):
    unit = 10.0 ** rng.choice([-100, -12, 0, 0, 12, 100])
    points = rng.normal(size=(size, 2)) * 10.0 ** rng.choice([0, 0, 9], size=(size, 1))
    ground, features = unit * spatial.distance.cdist(points, points), rng.normal(size=(size, rng.integers(1, size + 1)))
    features *= 10.0 ** rng.choice([0, 0, -6], size=features.shape[1])
    return [
        tb.TotalVariation(),
        tb.Kolmogorov(),
        *(kind(where) for kind in (tb.Wasserstein, tb.BoundedLipschitz) for where in (ground, unit * points[:, 0])),
        tb.MMD(unit * (features @ features.T + rng.choice([0, 1e8]))),
        tb.MMD.rbf(unit * points, unit * 10.0 ** rng.integers(-3, 7)),
    ]


@pytest.mark.parametrize("unit", [1e-12, 1, 1e12])
def test_a_kernel_that_is_blind_to_the_error_does_not_cancel_the_bound(unit):
    def model(row):
        return tb.MDP([[row, [0, 1, 0], [0, 0, 1]], np.eye(3)], [[0, 1, 0], [0.8, 1, 0]], 0.9)

    x = unit * np.arange(3)
    result = tb.model_mismatch(model([0.5, 0, 0.5]), model([0, 1, 0]), tb.MMD(np.outer(x, x)))
    assert result.loss == approx((8, 8))
    assert 8 <= result.bound < np.inf


def test_a_kernel_that_spans_the_values_keeps_its_sharp_bound():
    def model(row):
        return tb.MDP([[[1, 0, 0], row, [0, 0, 1]]], [[10, 11, 12]], 0.9)

    assert (
        tb.model_mismatch(model([0.5, 0, 0.5]), model([0, 1, 0]), tb.MMD(np.outer([0, 1, 2], [0, 1, 2]))).bound < 1e-9
    )


@pytest.mark.parametrize("penalty", [1e9, 1e30])
def test_a_forbidden_action_does_not_hide_a_small_gain(penalty):
    # Staying pays 0.5 a step. Moving costs about 5 and then pays 0.01 more, so it takes 500 steps to pay off.
    moves, reward = [np.eye(2), [[0, 1], [0, 1]], np.eye(2)], [[0.5, 0.51], [-4.79, 0.51], [-penalty] * 2]
    model = tb.POMDP(moves, np.ones((3, 2, 1)), reward, 0.999, start=[1, 0])
    assert tb.solve_mdp(model).value == approx(504.70)
    for bound in (tb.qmdp_bound, tb.informed_bound):
        assert 504.6999999 <= (bound(model) @ model.start).max() <= 504.7001
    solution = tb.solve(model)
    assert (solution.lower, solution.upper) == approx((504.70, 504.70), abs=1e-3)


@pytest.mark.parametrize("mixes", [True, False])
def test_a_huge_value_does_not_disturb_states_that_cannot_reach_it(mixes):
    rng = np.random.default_rng(0)
    part, reward = rows(rng, 300, 300) if mixes else np.roll(np.eye(300), 1, axis=1), rng.normal(size=300)
    moves = sparse.csr_array(np.kron([[1, 0], [0.5, 0.5]], part))
    values = dynamic_programming.chain_values(moves, np.append(reward, 1e20 * reward), 0.99)
    assert values[:300] == approx(np.linalg.solve(np.eye(300) - 0.99 * part, reward), abs=1e-9)


def test_rounding_does_not_keep_policy_iteration_going(monkeypatch):
    solves = Mock(wraps=dynamic_programming.evaluate_policy)
    monkeypatch.setattr(dynamic_programming, "evaluate_policy", solves)
    # Along a ring with one reward the values fade, until both directions tie within rounding.
    moves = [0.2 * np.eye(2000) + 0.8 * np.roll(np.eye(2000), step, axis=1) for step in (1, -1)]
    plan = tb.solve_mdp(tb.MDP(moves, np.eye(2000)[[0, 0]], 0.95))
    assert plan.policy[1:300].all() and not plan.policy[-300:].any()
    assert solves.call_count <= 10


@pytest.mark.parametrize("time_limit", [0, 0.2])
def test_a_discount_near_one_keeps_the_value_of_listening_for_ever(time_limit):
    solution = tb.solve(tb.tiger().with_discount(0.99999), time_limit=time_limit)
    assert solution.lower >= -1e5 - 1e-3
    assert solution.upper >= 108_000


def test_the_search_gains_early_with_a_discount_near_one():
    steps = []

    def stop_after_two(progress):
        steps.append(progress)
        if len(steps) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tb.solve(tb.tiger().with_discount(0.99999), time_limit=None, progress=stop_after_two)
    assert steps[-1].lower > -1e5 + 1


@seeds(30)
def test_mdp_plans_and_upper_bounds_against_exact_arithmetic(seed):
    rng = np.random.default_rng(seed)
    mdp = exact.wild_mdp(rng)
    model = tb.POMDP(mdp.transition, [np.eye(4)] * 3, mdp.reward, mdp.discount)
    q, plan = exact.mdp_q(model), tb.solve_mdp(model)
    # Rounding may cost a state a share of the rewards that its own optimal plan meets, and of no others.
    size = exact.policy_values(tb.MDP(model.transition, np.abs(model.reward), model.discount), q.argmax(axis=0))
    slack, best = size.astype(float) * 1e-13 / (1 - model.discount), q.max(axis=0)
    assert (np.abs(plan.values - best) <= slack).all()
    assert (best - exact.policy_values(model, plan.policy) <= slack).all()
    assert (tb.qmdp_bound(mdp).max(axis=0) - best <= slack).all()
    for bound in (tb.qmdp_bound(model), tb.informed_bound(model), tb.informed_bound(model, time_limit=0)):
        assert (exact.fractions(bound) >= q).all()


@seeds(25)
def test_every_interval_of_the_search_against_exact_arithmetic(seed):
    model, value = exact.finite_pomdp(np.random.default_rng(seed))
    steps = [tb.solve(model, 0, time_limit=0)]
    tb.solve(model, 0, time_limit=0.1, progress=steps.append)
    assert all(Fraction(step.lower) <= value <= Fraction(step.upper) for step in steps)


@seeds(10)
def test_rho_times_distance_at_any_scale(seed):
    rng = np.random.default_rng(seed)
    p, q = rows(rng, 2, 5) if seed % 2 else np.tile(rows(rng, 5), (2, 1))
    q = (q + 10.0 ** rng.integers(-12, 0) * rows(rng, 5)) if seed % 3 else np.roll(q, 1)
    q /= q.sum()
    for ipm in wild_ipms(rng, 5):
        distance = ipm.distance(p, q)
        # The distances to a point, and the kernel's own witness, come nearest to equality.
        ground = getattr(ipm, "_wasserstein", ipm)
        tight = [ground.between(i, np.arange(5)) for i in range(5)] if isinstance(ground, tb.Wasserstein) else []
        tight += [ipm.gram @ (p - q)] if isinstance(ipm, tb.MMD) else []
        for f in [*tight, np.sign(p - q), exact.wild_rewards(rng, 5)]:
            gap, rho = abs((exact.laws(p) - exact.laws(q)) @ exact.fractions(f)), ipm.rho(f)
            assert rho == np.inf or gap <= rho * distance * (1 + 1e-12) + 2e-15 * np.abs(f).max()


def test_transport_counts_a_tiny_mass_that_goes_far():
    x = np.array([0, 1, 2, 3, 1e15])
    p, q = [0.5, 0, 0.5 - 1e-12, 0, 1e-12], [0, 0.5, 0, 0.5, 0]
    assert tb.Wasserstein(np.abs(x - x[:, None])).distance(p, q) == approx(1001, rel=1e-3)


@pytest.mark.parametrize("unit", [1e-20, 1e-10, 1e10, 1e20])
def test_bounded_lipschitz_lies_between_transport_and_variation_in_any_unit(unit):
    distance = tb.BoundedLipschitz(unit * np.arange(4)).distance([0.5, 0, 0.5, 0], [0, 0.5, 0, 0.5])
    assert distance == approx(2 * unit / (2 + unit), rel=1e-9, abs=0)


@seeds(8)
def test_mdp_approximations_against_exact_arithmetic(seed):
    rng = np.random.default_rng(seed)
    model, change = exact.wild_mdp(rng), rng.choice([0, 1e-12, 1e-6, 0.1])
    moves = (1 - change) * dense(model.transition) + change * exact.wild_rows(rng, 3, 4, 4)
    simulator, best = tb.MDP(moves, model.reward, model.discount), exact.mdp_q(model).max(axis=0)
    results = [tb.model_mismatch(model, simulator, ipm) for ipm in wild_ipms(rng, 4)]
    results += [tb.quantise_actions(model, [0, 2, 2], ipm) for ipm in wild_ipms(rng, 4)]
    results += [tb.abstract_features(model, [0, 1, 2, 2], None, ipm) for ipm in wild_ipms(rng, 3)]
    policies = {tuple(result.policy) for result in results}
    losses = {policy: (best - exact.policy_values(model, np.array(policy))).max() for policy in policies}
    for result in results:
        loss = losses[tuple(result.policy)]
        assert Fraction(result.loss.low) <= loss <= Fraction(result.loss.high)
        assert loss <= min(result.bound, result.trivial_bound)


@seeds(6)
def test_pomdp_approximations_against_exact_arithmetic(seed):
    rng = np.random.default_rng(seed)
    model, value = exact.finite_pomdp(rng)
    optimum = tb.solve(model, 0, time_limit=0.05)
    results = [tb.quantise_beliefs(model, 2, optimum)]
    results += [
        tb.compress_history(model, tb.Memory.window(model, 1), ipm, optimum) for ipm in wild_ipms(rng, 3)[seed % 4 :: 4]
    ]
    for result in results:
        loss = value - exact.controller_value(model, result.policy)
        assert Fraction(result.loss.low) <= loss <= min(result.loss.high, result.bound, result.trivial_bound)
    coarse = tb.compress_observations(model, [0, 0, 1], optimum, precision=0, time_limit=0.05)
    assert value - Fraction(coarse.predicted_value) <= min(coarse.loss.high, coarse.bound)


def test_a_slow_drift_is_not_taken_for_the_last_history():
    model = tb.POMDP([[[1 - 1e-12, 1e-12], [0, 1]]], np.ones((1, 2, 1)), [[0, 1]], 0.9)
    _, high = tb.history_errors(model, tb.Memory([[[0]]]), [[0.5]], [[[1]]], max_histories=10)
    assert high.epsilon == approx(0.5)


@pytest.mark.parametrize(("max_age", "value"), [(0, 5.263158), (2, 5.263158), (5, 6.055840), (8, 6.297006)])
def test_a_capped_machine_is_worth_no_more_than_the_optimum(max_age, value):
    assert tb.machine_maintenance(MACHINE, max_age).solve().value == approx(value)


@seeds(6)
def test_a_maintenance_plan_earns_its_value(seed):
    rng, max_age = np.random.default_rng(seed), seed % 3
    model = random_mdp(rng, n_states=3, n_actions=2, discount=0.9)
    state = tb.machine_maintenance(model, max_age)
    plan, nodes = state.solve(), list(itertools.product(range(3), range(max_age + 1)))
    successor = [
        [[nodes.index((s, min(age + 1, max_age)))] * 3, [nodes.index((y, 0)) for y in range(3)]] for s, age in nodes
    ]
    policy = [plan.policy[state.index[node]] for node in nodes]
    hidden = tb.POMDP(
        model.transition, [np.eye(3)[[0, 0, 0]], np.eye(3)], model.reward, 0.9, start_observation=np.eye(3)
    )
    assert tb.Controller(tb.Memory(successor, successor[0][1]), policy).value(hidden) == approx(plan.value)


def test_printed_bounds_are_rounded_outwards():
    rng = np.random.default_rng(0)
    values = rng.integers(-999, 1000, 300) * 10.0 ** rng.integers(-9, 20, 300)
    for value in [*(values * (1 + rng.choice([0, 1e-15, -1e-15, 1e-3], 300))), 1e300, 1e-300, 0.0, np.inf]:
        low, high = map(float, span(value, value, decimals(abs(value), 3) + 9 * int(value > 1e299)).split(" to "))
        assert low <= value <= high
        assert float(at_least(value, 2)) <= value <= float(at_most(value, 2))
    assert (span(-1e-9, 0.3, 2), span(-0.0, -1e-9, 1)) == ("-0.01 to 0.30", "0.0 to 0.0")
    assert (at_least(1.2399, 3), at_most(1.2301, 3)) == ("1.23", "1.24")


def test_the_text_of_a_result_is_a_guarantee_too():
    solution = tb.Solution(0.123456789, 0.123456801, None, "time", 0, 0)
    assert re.findall(r"\d\.\d+", repr(solution)) == ["0.12345678", "0.12345681"]
    result = tb.Approximation(
        MACHINE, None, 0, tb.AISErrors(1.00001, 0), 2.00001, np.inf, tb.Interval(0.99999, 1.00001)
    )
    assert repr(result) == "Approximation(loss=0.9999 to 1.001, bound=2.001, trivial_bound=inf, epsilon=1.001, delta=0)"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tb.Wasserstein([[0, 1e-10], [1e-12, 0]]), "symmetric"),
        (lambda: tb.MMD([[2e-10, 1e-10], [0, 2e-10]]), "symmetric"),
        (lambda: tb.LQG(1, 1, 1, -1e-12, 1, 1, 1, 0.9), "`Q` must be symmetric and positive"),
        (lambda: tb.LQG(1, 1, 0, 1, 1, 1, 1, 0.9).covariance, "cannot be observed"),
        (lambda: tb.solve_mdp(MACHINE.with_discount(1 - 1e-16)), "within 1e-13 of 1"),
        (lambda: tb.solve_mdp(tb.MDP([[[1]]], [[1e308]], 0.9)), "too large"),
        (lambda: tb.AISErrors(0, 1).alpha(np.nan, 0.5), "`rho`"),
        (lambda: tb.quantise_beliefs(tb.tiger(), 2.5), "whole number"),
    ],
)
def test_input_that_would_void_a_guarantee_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
