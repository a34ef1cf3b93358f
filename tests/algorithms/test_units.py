"""Learning does not depend on units, offsets or dtypes, and one wild value does it no lasting harm."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given, settings, strategies as st

from sb3_ais import AISPPO, Agent, AISActorCritic
from tests.toys import SEED, AfterRollout, Cue, Noise, lively, recent_return, small, vec, weights


class Dial(gym.Env):
    """Shows two small whole numbers, and pays for turning a dial to the first, all in units of the caller's choice."""

    def __init__(self, observation=(1, 0, np.float32), action=(1, 0, np.float32), reward=1):
        self.shown, (self.radius, self.centre, dtype), self.reward = observation, action, reward
        self.observation_space = spaces.Box(*self._show(np.array([[0, 0], [4, 4]])), dtype=observation[2])
        self.action_space = spaces.Box(self.centre - self.radius, self.centre + self.radius, (1,), dtype)

    def _show(self, numbers):
        scale, offset, dtype = self.shown
        return (scale * (offset + numbers)).astype(dtype)

    def _draw(self):
        self.numbers = self.np_random.integers(5, size=2)
        return self._show(self.numbers)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._draw(), {}

    def step(self, action):
        assert self.action_space.contains(action) and action.dtype == self.action_space.dtype
        miss = (float(action[0]) - self.centre) / self.radius - (self.numbers[0] / 2 - 1)
        ends = self.np_random.random(2) < 0.1
        return self._draw(), self.reward * (1 - miss**2), bool(ends[0]), bool(ends[1]), {}


powers = st.integers(-20, 20).map(lambda power: 10.0**power)
observation_units = st.one_of(
    st.tuples(powers, st.sampled_from([0, -9, 1e9]), st.just(np.float64)),
    st.tuples(powers, st.sampled_from([0, 3]), st.just(np.float32)),
    st.tuples(st.just(1), st.just(1e6), st.just(np.float32)),
    st.tuples(st.integers(1, 9), st.integers(0, 20), st.sampled_from([np.uint8, np.int16, np.float16])),
    st.tuples(st.just(1), st.just(10**12), st.just(np.int64)),
)
action_units = st.one_of(
    st.builds(lambda radius, place: (radius, place * radius, np.float64), powers, st.sampled_from([0, 1, -1e6])),
    st.sampled_from([(75, 75, np.float32), (0.1, 0, np.float32)]),
)


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.sampled_from([AISPPO, AISActorCritic]), observation_units, action_units, powers)
def test_the_same_weights_are_learnt_in_any_units(algo, observation, action, reward):
    def change(**units):
        # Plain gradient descent, under which rounding errors stay small
        model = small(algo, vec(Dial, 4, **units), policy_kwargs={"optimizer_class": th.optim.SGD})
        before = weights(model)
        return weights(model.learn(256)) - before

    plain, other = change(), change(observation=observation, action=action, reward=reward)
    assert plain.norm() > 1e-4 and (plain - other).norm() < 0.02 * plain.norm()


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-0.1, 0.1, (1,), np.float64),
        spaces.Box(0.1, 0.7, (2,), np.float32),
        spaces.Box(0.1, 0.7, (2,), np.float16),
        spaces.Box(-3, 9, (2,), np.int32),
        spaces.Box(np.float32([0, 5]), np.float32([1, 5])),
        spaces.Box(-3.4e38, 3.4e38, (1,), np.float32),
        spaces.MultiDiscrete([2, 3], np.int8),
        spaces.MultiBinary(2),
    ],
    ids=str,
)
def test_every_action_is_in_the_space_and_has_its_dtype(space):
    env = Noise(action_space=space)
    model = lively(small(AISPPO, env)).learn(64)
    agent = Agent(model, deterministic=False)
    actions = env.taken + [agent.act(env.observation_space.sample()) for _ in range(30)]
    assert all(space.contains(action) and action.dtype == space.dtype for action in actions)
    assert len({action.tobytes() for action in actions}) > 3


@pytest.mark.parametrize(("options", "mean", "std"), [({}, 500, 750), ({"log_std_init": np.log(3)}, 0, 3)])
def test_where_a_policy_starts(options, mean, std):
    env = Noise(action_space=spaces.Box(-1000, 2000, (1,), np.float32))
    model = small(AISPPO, env, policy_kwargs=options, n_steps=800, learning_rate=0).learn(1)
    drawn = model.rollout_buffer.actions[:, 0]
    assert drawn.std() == pytest.approx(std, rel=0.15) and drawn.mean() == pytest.approx(mean, abs=0.2 * std)
    assert model.logger.name_to_value["train/std"] == pytest.approx(std, rel=1e-4)
    np.testing.assert_allclose(drawn.clip(-1000, 2000), env.taken, atol=1e-3)


class Glitch(gym.Wrapper):
    """Replaces the observation or the reward on the first env's fifth episode."""

    def __init__(self, env, observation=None, reward=None):
        super().__init__(env)
        self.observation, self.reward, self.episodes = observation, reward, 0

    def reset(self, **kwargs):
        observation, info = self.env.reset(**kwargs)
        self.episodes += 1
        return np.float32([self.observation]) if self.observation and self.episodes == 5 else observation, info

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, self.reward if self.reward and self.episodes == 5 else reward, *rest


@pytest.mark.parametrize(
    "wild", [{"observation": -9999}, {"observation": 1e30}, {"reward": 1e6}, {"reward": -1e30}], ids=str
)
def test_one_wild_value_does_no_lasting_harm(algo, wild):
    env = vec(Cue, 8, delay=0)
    env.envs[0] = Glitch(env.envs[0], **wild)
    assert recent_return(algo("MlpLstmPolicy", env, seed=SEED).learn(10_000)) > 0.85


def test_a_sensor_that_often_gives_no_reading():
    def make():
        env, rng = Cue(delay=0), np.random.default_rng(SEED)
        return gym.wrappers.TransformObservation(env, lambda seen: np.where(rng.random() < 0.3, -9999, seen), None)

    # Half of the blind guesses are right, so 0.85 is the best.
    assert recent_return(AISPPO("MlpLstmPolicy", vec(make, 8), seed=SEED, stats_window_size=1000).learn(12_000)) > 0.75


class Gamble(Cue):
    """The second action mostly pays less than the first, but once in 200 tries it pays ``prize``."""

    def __init__(self, prize, tries):
        super().__init__(delay=0)
        self.prize, self.tries = prize, tries  # One count for all envs, so that meeting the prize takes no luck

    def step(self, action):
        usual = -np.sign(self.prize) * action
        return self._show(0), self.prize if action and next(self.tries) % 200 == 0 else usual, True, False, {}


@pytest.mark.parametrize("prize", [10_000, -10_000])
def test_a_rare_large_reward_decides_the_policy(algo, prize):
    shares, model = [], algo("MlpLstmPolicy", vec(Gamble, 8, prize=prize, tries=itertools.count(100)), seed=SEED)
    model.learn(24_000, AfterRollout(lambda _: shares.append((model.rollout_buffer.actions == (prize > 0)).mean())))
    # Between two prizes the policy drifts the other way, so no single moment tells.
    assert np.mean(shares[len(shares) // 2 :]) > 0.6


def test_a_drought_after_one_reward(algo):
    env = vec(Cue, 1, delay=0, reward=0)
    env.envs[0] = Glitch(env.envs[0], reward=1)
    model = small(algo, env, n_steps=8).learn(8)
    unit = model.policy.value_scale.item()
    assert model.learn(800, reset_num_timesteps=False).policy.value_scale.item() == unit > 0.1


def test_training_in_pieces_equals_training_at_once(algo, tmp_path):
    whole, env = small(algo, vec(Noise, 2)).learn(128), vec(Noise, 2)
    model = small(algo, env).learn(32)
    env.seed = lambda _: None  # ``load`` would seed it again
    for _ in range(3):
        model.save(tmp_path / "model")
        model = algo.load(tmp_path / "model", env, force_reset=False).learn(32, reset_num_timesteps=False)
    th.testing.assert_close(model.policy.state_dict(), whole.policy.state_dict(), rtol=0, atol=0)
    assert model.policy.features_extractor.encoder.standardiser.records[0, 0] == 128
