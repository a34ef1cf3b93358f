"""What the learners aim at, against hand calculations and exact values."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnvWrapper

from sb3_ais import AISDQN, AISSAC
from sb3_ais.analysis import certify, inspect
from sb3_ais.objectives.values import n_step_returns
from sb3_ais.tabular import MDP, solve_mdp
from tests.toys import SEED, Counter, Masked, Noise, replaying, vec


def test_n_step_returns_by_hand():
    # Two steps and a time-out, the last observation, a step that terminates, its last observation, and two more steps
    rewards = th.tensor([1.0, 2, 9, 4, 9, 8, 16, 9, 9])[:, None]
    values = th.tensor([10.0, 20, 30, 40, 50, 60, 70, 80, 90])[:, None]
    goes_on, terminated = th.tensor([1, 1, 0, 1, 0, 1, 1, 0, 0]).bool()[:, None], (th.arange(9) == 3)[:, None]
    one, two = (n_step_returns(rewards, values, goes_on, terminated, 0.5, n)[:, 0] for n in (1, 2))
    assert one[goes_on[:8, 0]].tolist() == [1 + 10, 2 + 15, 4, 8 + 35, 16 + 40]
    assert two[goes_on[:7, 0]].tolist() == [1 + 1 + 7.5, 2 + 15, 4, 8 + 8 + 20, 16 + 40]


class Unseen(VecEnvWrapper):
    """Drops the last observations."""

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        *results, infos = self.venv.step_wait()
        return *results, [{k: v for k, v in info.items() if k != "terminal_observation"} for info in infos]


class Tenfold:
    """An objective for which each observation is worth ten times its number."""

    def __init__(self, policy):
        self.scale = policy.value_scale

    def values(self, z, target, slow_z, batch):
        return 10.0 * batch.steps(batch.observations) / self.scale, {}


@pytest.mark.parametrize(
    ("ending", "wrapper", "expected"),
    [
        ({}, None, [1.5 + 5, 1.5 + 7.5, 1.5 + 10, 1.5 + 12.5, 1 + 25]),
        ({"terminated": True}, None, [1.5 + 5, 1.5 + 7.5, 1.5 + 10, 1.5, 1]),
        ({"terminated": True}, Unseen, [1.5 + 5, 1.5 + 7.5, 1.5 + 10, 1.5, 1]),
        ({}, Unseen, [1.5 + 5, 1.5 + 7.5, 1.5 + 10, 1 + 20, None]),
    ],
)
def test_returns_at_time_outs_and_across_the_seam(ending, wrapper, expected):
    env = vec(Counter, 3, **ending)
    model = replaying(AISDQN, wrapper(env) if wrapper else env, buffer_size=200, gamma=0.5, n_steps=2, train_freq=5)
    replay = model.learn(1500).replay_buffer
    assert replay.heads.min() > 4 * replay.capacity
    batch = model.make_targets().block(Tenfold(model.policy), 1, 300, np.random.default_rng(0))[0].sequences
    seen, returns, weights = map(batch.steps, (batch.observations, batch.extras["returns"], batch.extras["weights"]))
    assert set(seen.tolist()) == {0, 1, 2, 3, 4}
    for number, value in enumerate(expected):
        assert (weights[seen == number] == (value is not None)).all()
        if value is not None:
            assert (returns[seen == number] * model.policy.value_scale).numpy() == pytest.approx(value)
    followed = batch.steps(batch.followed)
    assert (batch.steps(batch.next_observations) == seen + 1)[followed].all() and followed.all() == (wrapper is None)


def test_double_q_takes_the_best_allowed_action_from_the_policy_and_its_value_from_the_copy():
    model = replaying(AISDQN, Masked(), gamma=0.5, n_steps=1).learn(200)
    for policy, advantages in ((model.policy, [3.0, 2, 1]), (model.target_policy, [10.0, 20, 40])):
        for layer in policy.value_layers():
            layer.weight.data.zero_()
        policy.action_net.bias.data[:], policy.value_net.bias.data[:] = th.tensor(advantages), 5
    batch = model.make_targets().block(model._objective(), 1, 40, np.random.default_rng(0))[0].sequences
    following = 5 + th.tensor([10.0, 20, 40])[batch.action_masks[1:].long().argmax(2)]
    expected = batch.rewards[:-1] / model.policy.value_scale + 0.5 * following * ~batch.terminated[:-1]
    counted = batch.extras["weights"][:-1] > 0
    th.testing.assert_close(batch.extras["returns"][:-1][counted], expected[counted])
    assert th.equal(counted, batch.valid[:-1])


def test_with_masks_a_time_out_keeps_its_reward_and_borrows_a_mask():
    model = replaying(AISDQN, gym.wrappers.TimeLimit(Masked(), 2), gamma=0).learn(60)
    batch = model.make_targets().block(model._objective(), 1, 10, np.random.default_rng(0))[0].sequences
    cut = batch.valid[:-1] & ~batch.valid[1:] & ~batch.terminated[:-1]
    assert cut.any() and batch.extras["weights"][:-1][cut].all()
    th.testing.assert_close(batch.extras["returns"][:-1][cut], batch.rewards[:-1][cut] / model.policy.value_scale)
    assert th.equal(batch.action_masks[1:][cut], batch.action_masks[:-1][cut])


@pytest.mark.parametrize(("n_large", "expected"), [(2, 10), (3, 1000)])
def test_a_large_reward_is_cut_until_it_has_come_three_times(n_large, expected):
    rewards = iter([1000.0] * n_large + [1.0] * 99)
    model = replaying(AISDQN, gym.wrappers.TransformReward(Noise(), lambda _: next(rewards)), gamma=0).learn(40)
    batch = model.make_targets().block(model._objective(), 1, 100, np.random.default_rng(0))[0].sequences
    largest = batch.extras["returns"][batch.valid].max() * model.policy.value_scale
    assert batch.rewards.max() == 1000 and largest.item() == pytest.approx(expected)
    assert model.policy.value_scale < expected


def test_soft_returns_take_the_lesser_critic_and_the_entropy():
    model = replaying(AISSAC, Noise(action_space=spaces.Box(-3, 1, (2,))), gamma=0.5, n_steps=1, ent_coef=0.3).learn(99)
    for layer, value in zip(model.target_policy.value_layers(), (7, 4), strict=True):
        layer.weight.data.zero_(), layer.bias.data.fill_(value)
    model.policy.action_net.weight.data.zero_()
    model.policy.action_net.bias.data[:] = th.tensor([0.5, 0.5, 0, 0])
    batch = model.make_targets().block(model._objective(), 1, 9, np.random.default_rng(0))[0].sequences
    law, scale = th.distributions.Normal(0.5, np.exp(-1.5)), model.policy.value_scale
    drawn = law.loc + law.scale * batch.extras["noise"][1:]
    log_probs = (law.log_prob(drawn) - (1 - drawn.tanh() ** 2).log()).sum(2)
    expected = batch.rewards[:-1] + 0.5 * (4 * scale - 0.3 * log_probs) * ~batch.terminated[:-1]
    valid = batch.valid[:-1]
    th.testing.assert_close(scale * batch.extras["returns"][:-1][valid], expected[valid], atol=1e-4, rtol=1e-4)


NEXT, REWARDS = np.array([[0, 1], [0, 2], [1, 0]]), np.array([[10.0, -20], [0, -10], [30, 90]])


class Loop(gym.Env):
    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.time = self.np_random.integers(3), 0
        return self.state, {}

    def step(self, action):
        reward, self.state, self.time = REWARDS[self.state, action], NEXT[self.state, action], self.time + 1
        return self.state, reward, False, self.time == 4, {}


def test_q_values_reach_the_exact_ones():
    plan = solve_mdp(MDP(np.eye(3)[NEXT.T], REWARDS.T, discount=0.8))
    options = {"n_steps": 1, "exploration_final_eps": 1, "learning_rate": lambda left: 0.01 * left, "tau": 0.1}
    model = replaying(AISDQN, vec(Loop, 8), gamma=0.8, gradient_steps=16, batch_size=64, **options).learn(3000)
    seen = inspect(model, np.arange(3))
    with th.no_grad():
        learnt = [model.policy.appraise(th.tensor(seen.z), th.full((3,), action))[1] for action in range(2)]
    assert np.abs(th.stack(learnt).numpy() - plan.q).max() < 0.05 * plan.q.max()
    assert seen.value == pytest.approx(plan.values, rel=0.05)


def test_certify_knows_the_chance_of_a_random_action():
    model = replaying(AISDQN, "sb3_ais/Tiger-v0", seed=SEED)
    model.policy.action_net.weight.data.zero_()
    model.policy.action_net.bias.data[0], model.exploration_rate = 1, 0.3
    assert inspect(model, 0).action_probs[0] == pytest.approx([0.8, 0.1, 0.1])
    for deterministic, reward in ((True, -1), (False, -0.8 - 0.2 * 45)):
        certificate = certify(model, episodes=300, deterministic=deterministic, max_nodes=2, precision=1)
        assert certificate.to_dict()["estimates"]["value"]["mean"] == pytest.approx(20 * reward, rel=0.1)
