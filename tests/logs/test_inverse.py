"""A reward from demonstrations."""

import numpy as np
import pytest

from sb3_ais import AIS, record, recover_reward
from sb3_ais.envs import VecAISReward
from sb3_ais.logs import inverse
from tests.logs.test_learning import SIZES
from tests.toys import SEED, Cue, vec


class Quit(Cue):
    """Action 1 ends the episode at once."""

    def step(self, action):
        seen, _, late, *_ = super().step(action)
        return seen, 0.0, bool(action), late and not action, {}


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(inverse, "ROUNDS", 1)
    monkeypatch.setattr(inverse, "FIT_STEPS", 150)


def paid(reward, venv, player):
    episodes = record(player, VecAISReward(venv, reward), n_episodes=40)
    return np.mean([episode["rewards"].sum() for episode in episodes])


def test_it_pays_for_remembering_and_ignores_the_envs_reward():
    venv = vec(Cue, 1, delay=2, reward=-5)
    env = venv.envs[0].unwrapped

    def answering(right):
        return lambda _: int(env.time == 2 and (env.cue == 1) == right)

    reward = recover_reward(record(answering(True), venv, n_episodes=200), venv, 1000, policy_kwargs=SIZES, seed=SEED)
    assert paid(reward, venv, answering(True)) > paid(reward, venv, answering(False)) + 0.3


@pytest.mark.parametrize("wanted", [0, 1])
def test_ending_pays_only_if_the_experts_did(wanted):
    venv = vec(Quit, 2)
    reward = recover_reward(record(lambda _: wanted, venv, n_episodes=20), venv, 600, policy_kwargs=SIZES, seed=SEED)
    assert paid(reward, venv, lambda _: wanted) > paid(reward, venv, lambda _: 1 - wanted) + 0.3


def test_an_untrained_ais_pays_nothing():
    with pytest.raises(ValueError, match="predicts no reward"):
        VecAISReward(vec(Cue, 1), AIS(Cue().observation_space, Cue.action_space))
