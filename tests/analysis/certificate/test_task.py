"""A certificate is about the task as it is played, or there is none."""

from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit, TransformAction, TransformReward
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common.distributions import CategoricalDistribution
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor, VecNormalize

from sb3_ais import AISPPO, tabular as tb
from sb3_ais.analysis import certify
from sb3_ais.analysis.certificate.task import find_model
from sb3_ais.envs import FiniteEnv, MaskInObservation
from sb3_ais.networks.policies import AISPolicy

MODEL = tb.POMDP(np.ones((2, 1, 1)), np.ones((2, 1, 1)), [[1], [0]], 0.5)


def plain():
    return FiniteEnv(MODEL)


def flipped(env=None):
    env = env or plain()
    return TransformAction(env, lambda action: 1 - action, env.action_space)


def patched():
    env = TimeLimit(plain(), 50)
    env.step = lambda action: env.env.step(1 - action)
    return env


class Flipping(FiniteEnv):
    def step(self, action):
        return super().step(1 - action)


class Masked(FiniteEnv):
    def action_masks(self):
        return np.array([False, True])


class FlippingVecEnv(DummyVecEnv):
    def step_async(self, actions):
        super().step_async(1 - actions)


def normalised(venv):
    return VecNormalize(venv, norm_obs=False)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: TimeLimit(Monitor(flipped()), 50), "TransformAction"),
        (lambda: flipped(TimeLimit(Monitor(plain()), 50)), "TransformAction"),
        (lambda: TransformReward(Masked(MODEL), abs), "TransformReward"),
        (lambda: Monitor(Masked(MODEL)), "action_masks"),
        (patched, "TimeLimit"),
        (lambda: Flipping(MODEL), "Flipping's own step"),
        (lambda: DummyVecEnv([plain, flipped]), "TransformAction"),
        (lambda: DummyVecEnv([plain, lambda: FiniteEnv(MODEL.with_discount(0.9))]), "different models"),
        (lambda: FlippingVecEnv([plain]), "FlippingVecEnv"),
    ],
)
def test_what_may_change_the_task_is_refused(make, message):
    agent = PPO("MlpPolicy", make())
    with pytest.raises(ValueError, match=message):
        certify(agent)
    assert certify(agent, MODEL, episodes=10).optimum == pytest.approx((2, 2), abs=1e-3)


def test_what_leaves_the_task_alone_is_accepted():
    assert find_model(TimeLimit(Monitor(RecordEpisodeStatistics(plain())), 50)) is MODEL
    assert find_model(normalised(VecMonitor(DummyVecEnv([plain, plain])))) is MODEL


def holding_a_lambda():
    env = Flipping(MODEL)
    env.hook = lambda: None
    return env


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Monitor(flipped()), "TransformAction"),
        (lambda: type("Monitor", (gym.Wrapper,), {})(plain()), "the wrapper Monitor"),
        (holding_a_lambda, "Flipping in another process"),
    ],
)
def test_envs_are_judged_in_other_processes_and_survive_it(make, message):
    with closing(SubprocVecEnv([plain, make], "fork")) as venv:
        with pytest.raises(ValueError, match=message):
            find_model(venv)
        assert venv.reset().tolist() == [0, 0]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_plain_env_in_another_process_is_accepted():
    with closing(SubprocVecEnv([lambda: Monitor(gym.make("sb3_ais/Tiger-v0"))], "fork")) as venv:
        assert find_model(venv).actions == tb.tiger().actions


@pytest.mark.parametrize(
    ("algorithm", "policy", "wrap"),
    [
        (AISPPO, "MlpLstmPolicy", Monitor),
        (AISPPO, "MlpLstmPolicy", MaskInObservation),
        (MaskablePPO, "MlpPolicy", Monitor),
    ],
)
def test_an_agent_trained_with_masks_is_refused(algorithm, policy, wrap, tmp_path):
    agent = algorithm(policy, wrap(Masked(MODEL)), n_steps=16, batch_size=16).learn(16)
    agent.save(tmp_path / "agent")
    for each in (agent, algorithm.load(tmp_path / "agent")):
        with pytest.raises(ValueError, match="action masks"):
            certify(each, MODEL)


class Contrary(ActorCriticPolicy):
    def _predict(self, observation, deterministic=False):
        return 1 - super()._predict(observation, deterministic)


class Choosy(AISPolicy):
    def choose(self, *args, **kwargs):
        return 1 - super().choose(*args, **kwargs)


class Greedy(ActorCriticPolicy):
    class Law(CategoricalDistribution):
        def sample(self):
            return self.mode()

    def _build(self, lr_schedule):
        self.action_dist = self.Law(2)
        super()._build(lr_schedule)


class Noisy(ActorCriticPolicy):
    def _get_action_dist_from_latent(self, latent_pi):
        return super()._get_action_dist_from_latent(latent_pi + th.randn_like(latent_pi))


@pytest.mark.parametrize(
    ("algorithm", "policy", "message"),
    [
        (PPO, Contrary, "Contrary has its own _predict"),
        (AISPPO, Choosy, "Choosy has its own choose"),
        (PPO, Greedy, "its Law picks actions"),
        (PPO, Noisy, "noise of their own"),
    ],
)
def test_an_agent_that_picks_its_own_actions_is_refused(algorithm, policy, message):
    with pytest.raises(ValueError, match=message):
        certify(algorithm(policy, plain(), seed=0))


def test_an_agent_that_has_diverged_is_refused():
    agent = AISPPO("MlpLstmPolicy", plain())
    agent.policy.action_net.bias.data[:] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        certify(agent)
