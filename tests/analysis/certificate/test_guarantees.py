"""The certificate's intervals against exact values."""

import re
from decimal import Decimal

import numpy as np
import pytest
import torch as th
from pytest import approx
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO

from sb3_ais import AISPPO, tabular as tb
from sb3_ais.analysis import certify
from sb3_ais.analysis.certificate.agent import Agent
from sb3_ais.analysis.certificate.confidence import mean_interval
from sb3_ais.analysis.certificate.walk import Walker
from sb3_ais.envs import FiniteEnv
from sb3_ais.networks.policies import AISPolicy
from sb3_ais.tabular.information.belief import Belief
from tests.analysis.certificate.test_certify import SMALL, sharpened
from tests.tabular.random_models import dense, dense_controller_value, random_pomdp, rows, tree_value


def table_agent(model, logits):
    """An agent with these ``logits[y, a]``, and its exact value."""
    agent = PPO("MlpPolicy", FiniteEnv(model), policy_kwargs={"net_arch": []})
    weight = th.tensor(logits, dtype=th.float32)
    agent.policy.action_net.weight.data = weight.T.contiguous()
    return agent, dense_controller_value(model, tb.Controller(tb.Memory.window(model, 1), weight.double().softmax(1)))


def trap_model(start, slip, discount=0.5):
    """Action 0 pays 1 in states 0 and 1, which alternate at random, and -1000 in state 2, which is never left."""
    moves = np.array([[1 - slip, 1 - slip, 2 * slip]] * 2 + [[0, 0, 2]]) / 2
    return tb.POMDP(
        [moves] * 2,
        [np.eye(3)] * 2,
        [[1, 1, -1000], [0, 0, 0]],
        discount,
        start=[1 - start, 0, start],
        start_observation=np.eye(3),
    )


def wild_case(seed):
    """A model with rare outcomes and one huge cost, in odd units, and an agent that is nearly deterministic."""
    rng = np.random.default_rng(seed)

    def law(*shape):
        weights = rows(rng, *shape) + (rng.random(shape) < 0.3) * 10 ** rng.uniform(-7, -1, shape)
        return weights / weights.sum(axis=-1, keepdims=True)

    reward = rng.normal(size=(2, 4)) + rng.choice([0, 0, 1e3])
    reward[rng.integers(2), rng.integers(4)] -= 10 ** rng.uniform(0, 7)
    model = tb.POMDP(
        law(2, 4, 4),
        law(2, 4, 3),
        reward * 10 ** rng.uniform(-20, 15),
        rng.choice([0, 0.3, 0.6, 0.9]),
        start=[*law(3), 0],
        start_observation=law(4, 3),
        terminal=[3] * (seed % 2),
    )
    return model, *table_agent(model, rng.normal(size=(3, 2)) * rng.choice([1, 5, 20]))


def printed(certificate, label):
    """The numbers in one line of the report."""
    line = next(line for line in str(certificate).splitlines() if line.strip().startswith(label))
    return [Decimal(number) for number in re.findall(r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?", line.replace(label, ""))]


def test_a_rare_start_is_counted():
    model = trap_model(5e-4, 0, discount=0)
    agent, exact = table_agent(model, [[50, 0]] * 3)
    assert exact == approx(0.4995)
    for seed in range(5):
        value = certify(agent, episodes=1000, seed=seed).value
        assert exact - 0.01 < value.low <= exact <= value.high < exact + 0.01


@pytest.mark.parametrize(("start", "slip"), [(1e-5, 0), (0, 1e-5), (0, 3e-3)])
def test_the_interval_leaves_room_for_a_trap_that_no_episode_meets(start, slip):
    agent, exact = table_agent(trap_model(start, slip, 0.8), [[50, 0]] * 3)
    values = [certify(agent, episodes=50, max_nodes=3, seed=seed).value for seed in range(20)]
    assert sum(value.low <= exact <= value.high for value in values) >= 19


def test_the_estimate_is_unbiased_and_narrows():
    agent, exact = table_agent(random_pomdp(3, 0.9), [[1, 0], [0, 2]])
    means = [certify(agent, episodes=30, max_nodes=2, seed=seed).value.mean for seed in range(30)]
    assert np.mean(means) == approx(exact, abs=4 * np.std(means) / 30**0.5)
    few, many = (certify(agent, episodes=episodes, max_nodes=2).value for episodes in (100, 10_000))
    assert many.high - many.low < (few.high - few.low) / 10


@pytest.mark.parametrize(("chance", "size"), [(0.5, 2), (0.5, 200), (0.02, 100), (0.004, 500), (0.97, 100)])
def test_a_mean_is_covered_whatever_its_law(chance, size):
    samples = 3.0 + 4 * (np.random.default_rng(0).random((400, size)) < chance)
    low, high = np.transpose([mean_interval(sample, 3, 7) for sample in samples])
    assert np.mean((low <= 3 + 4 * chance) & (3 + 4 * chance <= high)) >= 0.95
    assert np.mean(high - low) < 4 * (6 * (chance * (1 - chance) / size) ** 0.5 + 8 / size)


@pytest.mark.parametrize("seed", range(8))
def test_no_belief_gains_outside_the_range(seed):
    model, rng = random_pomdp(seed, 0.9), np.random.default_rng(seed)
    # The range must hold for any baseline, however poor.
    baseline = tb.AlphaPolicy(rng.normal(size=(1 + seed % 4, 4)) * 10, np.zeros(1 + seed % 4, int))
    walker = Walker(Agent(table_agent(model, np.eye(2))[0], model, [], False), baseline, 0)
    beliefs = np.pad(rows(rng, 200, 4 - seed % 2), [(0, 0), (0, seed % 2)])
    gains = np.array([walker.look(Belief.from_dense(belief)).gains for belief in beliefs])
    least, most = walker.gain_range()
    assert least - 1e-9 <= gains.min() < gains.max() <= most + 1e-9


def check_wild_case(seed):
    """Check every guarantee as it is printed, and return whether the agent's intervals hold."""
    model, agent, exact = wild_case(seed)
    size = np.abs(model.reward).max() / (1 - model.discount)
    certificate = certify(agent, episodes=(2, 20, 200)[seed % 3], precision=1e-2 * size, max_nodes=5, seed=seed)
    best, error = tree_value(model, 6), size * (model.discount**6 + 1e-14)
    controller = dense_controller_value(model, certificate.controller)

    def holds(label, truth, error):
        low, high = printed(certificate, label)[:2]
        return low <= truth + error and truth - error <= high

    assert holds("Optimal value", best, error)
    assert holds("Controller's value", controller, 0)
    assert certificate.controller_bounds.low <= controller <= certificate.controller_bounds.high
    assert holds("Controller's loss", best - controller, error)
    assert printed(certificate, "Any policy's loss")[0] >= model.trivial_bound * (1 - 1e-14)
    covered = certificate.value.low <= exact <= certificate.value.high
    return covered and holds("Agent's value", exact, 0) and holds("Agent's loss", best - exact, error)


def test_the_report_is_true_in_any_units():
    assert sum(map(check_wild_case, range(40))) >= 38


class Twisted(AISPolicy):
    def step(self, observation, state):
        return super().step(observation, -3 * state)

    def unroll(self, batch):
        raise AssertionError("The test does not train.")


@pytest.mark.parametrize(
    ("algorithm", "policy", "options"),
    [
        (AISPPO, "MlpLstmPolicy", {}),
        (AISPPO, Twisted, {"enable_critic_lstm": True}),
        (RecurrentPPO, "MlpLstmPolicy", {}),
    ],
)
def test_a_recurrent_agent_is_worth_what_all_its_histories_pay(algorithm, policy, options):
    model = random_pomdp(6, 0.25)
    agent = sharpened(algorithm(policy, FiniteEnv(model), policy_kwargs=SMALL | options, seed=1))
    transition, observation = dense(model.transition), dense(model.observation)
    joint, state, exact = model.start * model.start_observation.toarray().T, None, 0
    for step in range(10):
        action, state = agent.predict(np.arange(len(joint)) % 2, state, np.full(len(joint), step == 0), True)
        exact += model.discount**step * (joint * model.reward[action]).sum()
        joint = np.einsum("hs,hst,hty->hyt", joint, transition[action], observation[action]).reshape(-1, 4)
        state = tuple(part.repeat(2, axis=-2) for part in state)
    value = certify(agent, deterministic=True, max_nodes=2).value
    assert (value.low, value.high) == approx((exact, exact), abs=1e-3)
