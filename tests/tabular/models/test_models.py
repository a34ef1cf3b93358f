"""Models, the five tasks, controllers, and showing the rewards."""

import subprocess
import sys

import numpy as np
import pytest
from pytest import approx

from sb3_ais import tabular as tb
from tests.tabular.random_models import dense, dense_controller_value, random_pomdp, rows, tree_value

COIN = np.full((1, 2, 2), 0.5)


def test_planning_does_not_import_torch():
    code = (
        "import sys, gymnasium, sb3_ais.cli.planning as cli; gymnasium.make('sb3_ais/Tiger-v0').reset();"
        "cli.solve_command(['Tiger']); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("task", "limit", "random", "low", "high", "places"),
    [
        ("Tiger", 300, -606.67, 19.371, 19.371, (2, 3)),
        ("Voicemail", 300, -83.33, 3.462, 3.462, (2, 3)),
        ("CheeseMaze", 300, 0.0611, 0.4501, 0.4501, (4, 4)),
        ("RockSample", 200, 3.7726, 36.44, 36.84, (4, 2)),
        ("DroneSurveillance", 200, -0.5167, 0.837, 0.919, (4, 3)),
    ],
)
def test_tasks_have_the_published_values(task, limit, random, low, high, places):
    model = tb.TASKS[task]()
    uniform = np.full((model.n_states, model.n_actions), 1 / model.n_actions)
    assert round(model.start @ tb.evaluate_policy(model, uniform, limit), places[0]) == random
    solution = tb.solve(model, 1e-5 if low == high else 1e-3)
    assert low <= round(solution.lower, places[1]) <= round(solution.upper, places[1]) <= high


def test_terminal_states_absorb_and_pay_nothing():
    model = tb.MDP([[[0, 1], [0, 0]]], [[3, 7]], 0.9, terminal=[1])
    assert tb.solve_mdp(model).values == approx([3, 0])
    assert list(model.start) == [1, 0]


def test_the_first_observation_conditions_the_start():
    assert tb.start_belief(tb.cheese_maze(), 1) == approx(np.eye(11)[[1, 3]].mean(axis=0))


@pytest.mark.parametrize("seed", range(8))
def test_controllers_match_the_dense_system_and_survive_minimising(seed):
    model, rng = random_pomdp(seed, 0.9, n_obs=3), np.random.default_rng(seed)
    # Nodes n and n + 4 are twins.
    successor = np.tile(rng.integers(4, size=(4, 2, 3)), (2, 1, 1)) + 4 * rng.integers(2, size=(8, 2, 3))
    controller = tb.Controller(tb.Memory(successor, rng.integers(8, size=3)), np.tile(rows(rng, 4, 2), (2, 1)))
    smaller = controller.minimised(model)
    assert controller.value(model) == approx(dense_controller_value(model, controller))
    assert (smaller.value(model), controller.value(model, 400)) == approx([controller.value(model)] * 2)
    assert smaller.n_nodes <= 4


@pytest.mark.parametrize("seed", range(6))
def test_showing_rewards_is_conditioning_on_them(seed):
    rng, base = np.random.default_rng(seed), random_pomdp(seed)
    reward = rng.integers(2, size=(2, 4, 4, 2)[: 2 + seed % 3]) - 0.25
    model = tb.POMDP(base.transition, base.observation, reward, 0.9, start_observation=base.start_observation)
    paid = np.broadcast_to(reward.reshape(reward.shape + (1,) * (4 - reward.ndim)), (2, 4, 4, 2))
    joint = np.einsum("ast,aty->asty", dense(model.transition), dense(model.observation))

    def plain(belief, steps):
        outcomes = [[belief @ (joint * (paid == r))[a, ..., y] for y in (0, 1) for r in (-0.25, 0.75)] for a in (0, 1)]
        future = [sum(plain(after, steps - 1) for after in afters) if steps > 1 else 0 for afters in outcomes]
        return (model.reward @ belief + 0.9 * np.array(future)).max()

    expected = sum(plain(model.start * column, 3) for column in model.start_observation.toarray().T)
    revealed = tb.reveal_rewards(model)
    assert tree_value(revealed.model, 3) == approx(expected)
    assert not revealed.reward[np.flatnonzero(revealed.model.start @ revealed.model.start_observation)].any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: tb.MDP([[[1, 0], [0.5, 0.4]]], [[0, 0]], 0.9, states="ab", actions=["go"]),
            "'go' and state 'b' sum to 0.9",
        ),
        (lambda: tb.MDP([[[1, 0], [1.5, -0.5]]], [[0, 0]], 0.9), "include -0.5"),
        (lambda: tb.MDP([[[1, 0], [np.nan, 1]]], [[0, 0]], 0.9), "include nan"),
        (lambda: tb.MDP([[[1, 0]]], [[0]], 0.9), "square"),
        (lambda: tb.MDP(np.eye(2), [[0, 0]], 0.9), "one matrix per action"),
        (lambda: tb.MDP(COIN, [[0], [0]], 0.9), "action first"),
        (lambda: tb.MDP(COIN, [[0, np.inf]], 0.9), "is inf"),
        (lambda: tb.MDP(COIN, [[0, 0]], 1.1), "discount"),
        (lambda: tb.MDP(COIN, [[0, 0]], 0.9, start=[0.5, 0.5], terminal=[1]), "terminal state"),
        (lambda: tb.MDP(COIN, [[0, 0]], 0.9, terminal=[False, True]), "integers"),
        (lambda: tb.POMDP(COIN, np.ones((1, 3, 1)), [[0, 0]], 0.9), "2 rows"),
        (lambda: tb.update_belief(tb.cheese_maze(), tb.cheese_maze().start, 0, 6), "cannot follow action 'north'"),
        (lambda: tb.update_belief(tb.tiger(), [0.5, 0.5], -1, 0), "no action -1"),
        (lambda: tb.Controller(tb.Memory(np.zeros((1, 2, 2), int)), [0]).value(tb.tiger()), "unlike"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
