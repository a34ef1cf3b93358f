import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

from sb3_ais.envs import DelayFrames, DropFrames, HideEntries, MaskInObservation
from tests.toys import Counter, Masked, Noise


class InPlace(gym.Env):
    """Counts from 1, always in the same array."""

    observation_space, action_space = spaces.Box(0, np.inf, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.count = np.ones(1, np.float32)
        return self.count, {}

    def step(self, action):
        self.count += 1
        return self.count, 0.0, False, False, {}


def shown(env, steps, seed=0):
    return [np.array(env.reset(seed=seed)[0]).item(), *(np.array(env.step(0)[0]).item() for _ in range(steps))]


@pytest.mark.parametrize("entries", [[1, 3], range(1, 4, 2), (-1, 1, 1), np.array([1, 3])])
def test_hidden_entries_are_gone_from_the_observation_and_its_space(entries):
    full, env = gym.make("CartPole-v1"), HideEntries(gym.make("CartPole-v1"), entries)
    assert env.reset(seed=1)[0].tolist() == full.reset(seed=1)[0][::2].tolist()
    assert env.step(1)[0].tolist() == full.step(1)[0][::2].tolist()
    assert env.observation_space.high.tolist() == full.observation_space.high[::2].tolist()


def test_a_delay_shows_the_first_observation_until_the_second_arrives():
    env = DelayFrames(InPlace(), 2)
    assert shown(env, 5) == shown(env, 5) == [1, 1, 1, 2, 3, 4]
    assert shown(DelayFrames(Counter(), 0), 3) == [0, 1, 2, 3]


def test_frames_drop_at_the_given_rate_and_as_the_seed_says():
    env = DropFrames(InPlace(), 0.3)
    blanked = np.array(shown(env, 2000))
    assert np.mean(blanked == 0) == pytest.approx(0.3, abs=0.04)
    assert ((blanked == 0) | (blanked == np.arange(1, 2002))).all()
    assert shown(env, 2000) == blanked.tolist() != shown(env, 2000, seed=1)
    assert shown(DropFrames(InPlace(), 0.3, hold=True), 2000) == np.maximum.accumulate(blanked).tolist()
    assert shown(DropFrames(InPlace(), 1), 2) == [1, 0, 0]


@pytest.mark.parametrize("wrap", [lambda env: DropFrames(env, 0.5), lambda env: DelayFrames(env, 2)])
def test_an_action_mask_is_never_lost_or_late(wrap):
    env = wrap(MaskInObservation(Masked()))
    env.reset(seed=0)
    assert all((env.step(0)[0]["action_mask"] == env.unwrapped.action_masks()).all() for _ in range(20))


def test_dropping_leaves_the_task_as_it_was():
    envs = Noise(lengths=(50, 50)), DropFrames(Noise(lengths=(50, 50)), 0.5)
    for env in envs:
        env.reset(seed=3)
    assert all(envs[0].step(0)[1] == envs[1].step(0)[1] for _ in range(20))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["CartPole-v1", "Blackjack-v1", "MiniGrid-Empty-5x5-v0"])
@pytest.mark.parametrize("wrap", [lambda env: DropFrames(env, 0.5), lambda env: DelayFrames(env, 2)])
def test_any_space_will_do(name, wrap):
    env = wrap(gym.make(name))
    check_env(env, skip_render_check=True, skip_close_check=True)


@pytest.mark.parametrize(
    ("wrapper", "argument", "message"),
    [
        (HideEntries, [4], "4 entries"),
        (HideEntries, [True, False, True, False], "indices"),
        (HideEntries, range(4), "every entry"),
        (DropFrames, 30, "between 0 and 1"),
        (DelayFrames, 1.5, "whole number"),
    ],
)
def test_bad_arguments_are_named(wrapper, argument, message):
    with pytest.raises(ValueError, match=message):
        wrapper(gym.make("CartPole-v1"), argument)
    with pytest.raises(ValueError, match="flat Box"):
        HideEntries(Counter(), [0])
