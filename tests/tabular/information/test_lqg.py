"""The steady state of LQG is the limit of long horizons, which need not make the state die out."""

import numpy as np
import pytest
from pytest import approx
from scipy import linalg

from sb3_ais import tabular as tb


def backward_induction(a, b, q, r):
    cost = np.zeros_like(q)
    for _ in range(600):
        gain = np.linalg.solve(r + 0.9 * b.T @ cost @ b + 1e-300 * np.eye(len(r)), 0.9 * b.T @ cost @ a)
        cost = q + gain.T @ r @ gain + 0.9 * (a - b @ gain).T @ cost @ (a - b @ gain)
    return cost, gain


@pytest.mark.parametrize("b", [1, 0])
def test_lqg_leaves_alone_what_costs_nothing(b):
    lqg = tb.LQG(2, b, 1, 0, 1, 1, 1, 0.9)
    assert (lqg.gain.item(), lqg.value(np.ones(1))) == (0, 0)


def test_lqg_with_free_inputs_need_not_stabilise():
    # The input can hold the first state at 0 for ever, while the second one grows.
    lqg = tb.LQG([[0, 1], [0, 0]], [[1], [-2]], np.eye(2), np.diag([1, 0]), 0, np.zeros((2, 2)), np.eye(2), 0.9)
    assert lqg.cost == approx(np.diag([1.0, 0]))
    assert lqg.gain == approx(np.array([[0, 1.0]]))


@pytest.mark.parametrize("seed", [*range(12), 65, 71, 145])
def test_lqg_is_the_limit_of_backward_induction_in_any_basis_and_units(seed):
    rng = np.random.default_rng(seed)
    a, b, weights = rng.normal(size=(3, 3)), rng.normal(size=(3, 2)), rng.normal(size=(3, 2))
    if seed % 3:
        # The last state grows, but neither costs nor moves the others.
        a[:, 2], weights[2] = [0, 0, 2], 0
    q = weights @ weights.T
    cost, gain = backward_induction(a, b, q, np.eye(2))
    turn = np.linalg.qr(rng.normal(size=(3, 3)))[0] if seed % 2 else np.eye(3)
    states, inputs, money = (10.0 ** rng.integers(-9, 10, size) for size in (3, 2, None))
    old, new = turn * states, turn.T / states[:, None]
    plain = tb.LQG(a, b, np.eye(3), q, np.eye(2), np.eye(3), np.eye(3), 0.9)
    costs = money * old.T @ q @ old, money * np.diag(inputs**2)
    lqg = tb.LQG(new @ a @ old, new @ b * inputs, old, *costs, new @ new.T, np.eye(3), 0.9)
    assert new.T @ lqg.cost @ new / money == approx(cost, rel=1e-6, abs=1e-8)
    for found in (lqg.gain, lqg.gains(200)[0]):
        assert inputs[:, None] * found @ new == approx(gain, rel=1e-6, abs=1e-8)
    assert lqg.value(new @ np.ones(3)) / money == approx(plain.value(np.ones(3)))


@pytest.mark.parametrize("seed", range(6))
def test_lqg_tells_free_modes_from_faint_ones_among_many(seed):
    rng = np.random.default_rng(seed)
    a, b, weights = rng.normal(size=(24, 24)) / 5, rng.normal(size=(24, 3)), rng.normal(size=24)
    if seed % 2:
        # Half of the states are free, and some of those grow.
        a[:12, 12:], a[12:, 12:], weights[12:] = 0, 3 * a[12:, 12:], 0
    else:
        # After a short time step every mode looks much like the others, yet each has a cost.
        a = linalg.expm(a / 100)
    q, eye, turn = np.outer(weights, weights), np.eye(24), np.linalg.qr(rng.normal(size=(24, 24)))[0]
    cost, _ = backward_induction(a, b, q, np.eye(3))
    lqg = tb.LQG(turn.T @ a @ turn, turn.T @ b, eye, turn.T @ q @ turn, np.eye(3), eye, eye, 0.9)
    assert turn @ lqg.cost @ turn.T == approx(cost, abs=1e-6 * cost.max())


@pytest.mark.parametrize("seed", range(8))
def test_lqg_spends_a_free_input_on_the_cost_alone(seed):
    rng = np.random.default_rng(seed)
    a, b, weights = rng.normal(size=(4, 4)), rng.normal(size=(4, 2)), rng.normal(size=(4, 1 + seed % 2))
    q, eye, r = weights @ weights.T, np.eye(4), np.diag([0, 1])
    # The free input cancels one weighted sum of the next state, but not two.
    cost = backward_induction(a, b, q, r)[0] if seed % 2 else q
    assert tb.LQG(a, b, eye, q, r, eye, eye, 0.9).cost == approx(cost, abs=1e-6 * cost.max())
