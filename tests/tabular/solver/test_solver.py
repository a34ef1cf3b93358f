import numpy as np
import pytest
from pytest import approx

from sb3_ais import tabular as tb
from sb3_ais.tabular.information.belief import Belief, Filter
from tests.tabular.random_models import dense, random_pomdp, tree_value


@pytest.mark.parametrize("seed", range(24))
def test_every_interval_on_the_way_holds_the_exact_value(seed):
    model = random_pomdp(seed, discount=0.3)
    exact, tail = tree_value(model, 9), 0.3**9 * 2 / 0.7
    steps = []
    solution = tb.solve(model, 1e-4, progress=steps.append)
    assert (solution.stopped_by, solution.gap <= 1e-4) == ("precision", True)
    for bounds in [*steps, tb.solve(model, time_limit=0)]:
        assert bounds.lower - tail <= exact <= bounds.upper + tail


@pytest.mark.parametrize("seed", range(8))
def test_with_a_long_horizon_the_interval_holds_the_belief_mdps_value(seed):
    # Sights that never err and moves that never branch keep the beliefs finite, so the exact value is at hand.
    rng = np.random.default_rng(seed)
    model = tb.POMDP(
        np.eye(7)[rng.integers(7, size=(3, 7))], np.eye(2)[rng.integers(2, size=(3, 7))], rng.normal(size=(3, 7)), 0.97
    )
    exact, steps = tb.belief_mdp(model).solve().value, []
    assert tb.solve(model, 1e-6, progress=steps.append).gap <= 1e-6
    assert all(step.lower - 1e-9 <= exact <= step.upper + 1e-9 for step in steps)


@pytest.mark.parametrize(
    ("task", "precision"), [(tb.tiger, 30), (tb.tiger, 1e-3), (tb.voicemail, 1), (tb.cheese_maze, 0.05)]
)
def test_the_policy_earns_the_lower_bound(task, precision):
    model = task()
    solution, beliefs = tb.solve(model, precision), Filter(model)

    def step(belief):
        action, children = solution.policy(belief.dense(model.n_states)), beliefs.branch(belief)
        law = [(children.belief(c), children.probability[c]) for c in np.flatnonzero(children.action == action)]
        return [(beliefs.reward(belief)[action], law)]

    first = beliefs.start()
    start = [(first.belief(c), p) for c, p in enumerate(first.probability)]
    followed = tb.unfold(start, step, model.discount, horizon=40)
    # What the policy promises must hold one step at a time, wherever it goes.
    for belief in list(followed.index)[:300]:
        ((reward, law),) = step(belief)
        future = sum(p * solution.policy.value(after.dense(model.n_states)) for after, p in law)
        assert reward + model.discount * future >= solution.policy.value(belief.dense(model.n_states)) - 1e-9
    assert sum(p * solution.policy.value(b.dense(model.n_states)) for b, p in start) == approx(solution.lower)


@pytest.mark.parametrize("seed", range(6))
def test_the_compiled_filter_is_the_plain_one(seed):
    model = random_pomdp(seed, n_states=7, n_actions=3, n_obs=5)
    children = Filter(model).branch(Belief.from_dense(model.start))
    joint = np.einsum("s,ast,aty->ay", model.start, dense(model.transition), dense(model.observation))
    assert np.array_equal([children.action, children.obs], joint.nonzero())
    assert children.probability == approx(joint[joint > 0])
    for child, (action, obs) in enumerate(zip(children.action, children.obs, strict=True)):
        assert children.belief(child).dense(7) == approx(tb.update_belief(model, model.start, action, obs))


@pytest.mark.parametrize("seed", range(4))
def test_the_informed_bound_solves_its_equation(seed):
    model = random_pomdp(seed, 0.9, n_states=6, n_obs=3)
    q = tb.informed_bound(model)
    future = np.einsum("ast,aty,bt->asyb", dense(model.transition), dense(model.observation), q).max(axis=3).sum(axis=2)
    assert q == approx(model.reward + 0.9 * future, abs=1e-7)
    assert (tb.informed_bound(model, time_limit=0) >= q - 1e-8).all()


@pytest.mark.parametrize(
    ("limits", "reason"),
    [
        ({"time_limit": 0}, "time"),
        ({"precision": 0, "memory_limit": 5e3}, "memory"),
        ({"precision": 0, "time_limit": None}, "rounding"),
    ],
)
def test_it_says_why_it_stopped(limits, reason):
    solution = tb.solve(tb.tiger().with_discount(0.75), **limits)
    assert solution.stopped_by == reason
    assert (solution.gap < 1e-8) == (reason == "rounding")
    assert solution.lower - 1e-6 <= 1.933439 <= solution.upper + 1e-6


def test_a_discount_of_zero_is_one_step():
    solution = tb.solve(tb.tiger().with_discount(0))
    assert -1 - 1e-12 < solution.lower <= -1 <= solution.upper < -1 + 1e-12


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tb.solve(tb.tiger().with_discount(1)), "discount is 1.*with_discount"),
        (lambda: tb.solve(tb.tiger(), precision=float("nan")), "precision"),
        (lambda: tb.solve(tb.tiger(), time_limit=-1), "time limit"),
        (lambda: tb.solve("tiger.POMDP"), "read_pomdp"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
