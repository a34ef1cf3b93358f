"""Thirteen small cases whose answers were worked out independently."""

import numpy as np
import pytest
import torch as th
from pytest import approx

from sb3_ais import tabular as tb
from sb3_ais.objectives.scores import categorical_score, mixture_score
from tests.tabular.random_models import IPMS

POINTS, P, Q = [0, 1, 3], np.array([0.5, 0.3, 0.2]), np.array([0.2, 0.2, 0.6])


def test_1_distances():
    assert [make(POINTS).distance(P, Q) for make in IPMS.values()] == approx([0.8, 0.4, 1.1, 0.44, 0.531882], abs=1e-6)


def test_2_minkowski_functionals():
    assert [make(POINTS).rho([0, 2, 1]) for make in IPMS.values()] == approx([1, 3, 2, 3, 2.268011], abs=1e-6)


def test_3_mean_scores():
    logits = th.tensor(Q).log().expand(3, 3)
    log, brier = (P @ categorical_score(ipm, logits, th.arange(3)).numpy() for ipm in ("kl", "mmd"))
    # The energy score on a line, of a mixture whose components are nearly points.
    points = th.tensor(POINTS, dtype=th.float64)
    energy = P @ mixture_score("energy", logits, points.expand(3, 3), th.full((3, 3), 1e-9), points).numpy()
    # The package adds k(y, y) = 1 to a kernel score, so that a perfect prediction scores 0.
    assert (log, brier - 1, energy) == approx((1.389715, -0.12, 1.96))


def test_4_mixture_mmd_score():
    weights, means, variances = th.tensor([[[0.3, 0.7]], [[-1, 1]], [[0.25, 1]]], dtype=th.float64)
    assert mixture_score("mmd", weights.log(), means, variances.sqrt(), th.tensor([0.5])).item() - 1 == approx(
        -0.676662
    )


def test_5_model_mismatch():
    def model(success):
        return tb.MDP([np.eye(2), [[1 - success, success], [0, 1]]], [[0.7, 1], [0, 1]], 0.9)

    result = tb.model_mismatch(model(0.2), model(0.4))
    assert tb.solve_mdp(model(0.2)).values == approx([7, 10])
    assert tb.solve_mdp(model(0.4)).values == approx([7.826087, 10])
    assert (result.errors.epsilon, result.errors.delta) == approx((0, 0.4))
    assert result.bound == approx(2 * 3.913043)
    assert result.loss == approx((0.571429, 0.571429))


def test_6_wasserstein_needs_the_simulators_constants():
    states = np.arange(31)
    reward, drift = [states, states + 80], np.eye(31)[np.minimum(states + 1, 30)]
    real = tb.MDP([np.eye(31)] * 2, reward, 0.9)
    simulator = tb.MDP([drift, np.vstack([np.eye(31)[0], drift[1:]])], reward, 0.9)
    ipm = tb.Wasserstein(states)
    result = tb.model_mismatch(real, simulator, ipm)
    assert (result.errors.delta, result.loss.high, result.bound) == approx((1, 800, 1612.3696))
    assert tb.lipschitz_constants(simulator, ipm) == approx((1, 2))
    lr, lp = tb.lipschitz_constants(real, ipm)
    assert result.errors.loss_bound(lr / (1 - 0.9 * lp), 0.9) == approx(180)


@pytest.mark.parametrize(("delay", "value"), [(0, 10), (1, 9), (2, 8.2)])
def test_7_delayed_state(delay, value):
    state = tb.delayed_mdp(tb.MDP([[[0.9, 0.1], [0.1, 0.9]]] * 2, np.eye(2), 0.9), delay)
    assert state.solve().values[state.index[0, (1,) * delay]] == approx(value)


def test_8_lqg():
    lqg = tb.LQG(1, 1, 1, 1, 1, 1, 1, 0.9)
    assert (lqg.covariance.item(), lqg.cost.item(), lqg.gain.item()) == approx((0.618034, 1.588403, 0.588403))


def test_9_machine_maintenance():
    machine = tb.MDP([[[0.9, 0.1], [0, 1]], [[1, 0], [1, 0]]], [[1, 0], [-1, -1]], 0.9, start=[1, 0])
    state = tb.machine_maintenance(machine, max_age=40)
    plan = state.solve()
    assert plan.value == approx(6.297006)
    assert [plan.policy[state.index[0, age]] for age in range(9)] == [0] * 8 + [1]


def test_10_tiger_beliefs():
    once = tb.update_belief(tb.tiger(), [0.5, 0.5], 0, 0)
    assert (once[0], tb.update_belief(tb.tiger(), once, 0, 0)[0]) == approx((0.85, 0.969799))


@pytest.mark.parametrize(("lead", "value"), [(1, -73.589744), (2, 19.371368), (3, 16.258951)])
def test_11_tiger_controllers(lead, value):
    # Node `lead + k`: left leads by k.
    successor = np.full((2 * lead + 1, 3, 2), lead)
    successor[1:-1, 0] = np.arange(1, 2 * lead)[:, None] + [1, -1]
    controller = tb.Controller(tb.Memory(successor, lead), [1, *[0] * (2 * lead - 1), 2])
    assert controller.value(tb.tiger()) == approx(value)


def test_12_tiger_upper_bounds():
    model = tb.tiger()
    assert [(bound(model) @ model.start).max() for bound in (tb.qmdp_bound, tb.informed_bound)] == approx(
        [189, 87.179487]
    )


@pytest.mark.parametrize(
    ("resolution", "predicted", "true"),
    [(8, 37.386432, 19.371368), (20, 18.121297, 16.304501), (100, 19.484940, 19.371368)],
)
def test_13_tiger_quantised_filter(resolution, predicted, true):
    result = tb.quantise_beliefs(tb.tiger(), resolution)
    assert (result.predicted_value, result.policy.value(tb.tiger())) == approx((predicted, true))
    assert result.loss.low - 1e-6 <= 19.371368 - true <= result.loss.high + 1e-6
