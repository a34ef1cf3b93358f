"""With default settings, the agents learn what needs memory, whatever the units."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_with_masks
from sb3_contrib.common.wrappers import ActionMasker

from sb3_ais import AISPPO
from sb3_ais.analysis import inspect
from sb3_ais.envs import PreviousReward
from tests.toys import SEED, AfterRollout, Cue, logged, recent_return, vec


class Bandit(gym.Env):
    """One of two arms pays, for ten steps. Only the reward says which."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.good, self.time = self.np_random.integers(2), 0
        return 0, {}

    def step(self, action):
        self.time += 1
        return 0, float(action == self.good), self.time == 10, False, {}


class Pattern(gym.Env):
    """Pays nothing, and shows three random symbols over and over, or ever new ones."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(2)

    def __init__(self, period):
        self.period = period

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.symbols, self.time = self.np_random.integers(4, size=self.period), 0
        return self.symbols[0], {}

    def step(self, action):
        self.time += 1
        return self.symbols[self.time % self.period], 0.0, False, self.time == 30, {}


class TwoModes(Pattern):
    """Shows a number near 70, or less often near 130."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.symbols = np.float32(self.np_random.normal(self.np_random.choice([70, 130], (31, 1), p=[0.7, 0.3]), 5))
        return self.symbols[0], {}


def test_a_cue_is_remembered_in_any_units(algo):
    reward, scale = (1e-4, 1e4) if algo is AISPPO else (1e4, 1e-4)
    model = algo("MlpLstmPolicy", vec(Cue, 4, reward=reward, scale=scale), seed=SEED).learn(50_000)
    assert recent_return(model) > 0.8 * reward  # Guessing earns 0.5


def test_the_previous_reward_solves_a_bandit(algo):
    assert recent_return(algo("MlpLstmPolicy", vec(lambda: PreviousReward(Bandit()), 4), seed=SEED).learn(25_000)) > 8


@pytest.mark.parametrize("period", [3, 31])
def test_the_transition_loss_falls_for_a_pattern_and_not_for_noise(algo, period):
    losses = []
    model = algo("MlpLstmPolicy", vec(Pattern, 8, period=period), seed=SEED)
    model.learn(
        30_000 if period == 3 else 10_000,
        AfterRollout(lambda _: losses.append(logged(model, "ais_transition_loss"))),
        None,
    )
    assert losses[-1] < np.log(4) / 2 if period == 3 else np.mean(losses[-5:]) > 0.98 * np.log(4)


@pytest.mark.parametrize("ipm", ["kl", "mmd", "energy"])
def test_each_ipm_learns_both_modes(ipm):
    # A falling step size, so that the law settles and does not follow the latest rollout.
    env = vec(TwoModes, 8, period=31)
    model = AISPPO("MlpLstmPolicy", env, lambda left: 1e-3 * left, 128, 256, 3, ipm=ipm, seed=SEED)
    model.learn(30_000)
    law = {name: part.ravel() for name, part in inspect(model, np.float32([70])).next_observation.items()}
    rng = np.random.default_rng(0)
    component = rng.choice(3, 5000, p=law["weights"])
    draws = rng.normal(law["means"][component], law["stds"][component])
    shares = [np.mean(abs(draws - centre) < 15) for centre in (70, 100, 130)]
    assert shares == pytest.approx([0.7, 0, 0.3], abs=0.1)


def test_sb3_contribs_maskable_evaluation_keeps_the_memory():
    env = vec(lambda: ActionMasker(Cue(), lambda _: np.ones(2, bool)), 4)
    model = AISPPO("MlpLstmPolicy", env, seed=SEED).learn(20_000)
    with warnings.catch_warnings(action="error"):
        assert evaluate_with_masks(model, env, 100)[0] > 0.95


def test_minigrid_word_for_word():
    model = AISPPO("MlpLstmPolicy", gym.make("MiniGrid-Empty-Random-5x5-v0"), seed=SEED).learn(12_000)
    assert recent_return(model) > 0.85  # Random play earns 0.3


def test_the_barrier_keeps_a_useless_action_alive():
    def chance_of_the_worse_action(barrier_coef):
        env = vec(Cue, 4, delay=0)
        model = AISPPO("MlpLstmPolicy", env, barrier_coef=barrier_coef, seed=SEED).learn(8_000)
        return inspect(model, env.reset()).action_probs.min()

    assert chance_of_the_worse_action(0.2) > 2 * chance_of_the_worse_action(0)
