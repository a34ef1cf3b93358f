"""Probing never fails, and leaves the VecEnv alive."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper, VecMonitor

from sb3_ais.envs.probe import env_has


def cartpole():
    return gym.make("CartPole-v1")


class Adapter(VecEnv):
    """A VecEnv as people write one: it steps something else, and has whatever ``get_attr`` it is given."""

    def __init__(self, inner, get_attr):
        self.inner, self.get_attr, self.num_envs, self.render_mode = inner, get_attr, inner.num_envs, None
        self.observation_space, self.action_space = inner.observation_space, inner.action_space

    def reset(self):
        return self.inner.reset()

    get_attr = set_attr = env_method = env_is_wrapped = step_async = step_wait = close = None


class LikeSuperSuit(VecEnvWrapper):
    """A wrapper round a Gymnasium vector env with neither ``has_attr`` nor ``get_attr``."""

    def __init__(self, observation_space):
        self.venv, self.observation_space = gym.vector.VectorEnv(), observation_space

    def __getattr__(self, name):
        raise AttributeError(name)

    reset = step_wait = None


def failing(error):
    def get_attr(name, indices=None):
        raise error(name)

    return get_attr


@pytest.mark.parametrize(
    "get_attr",
    [*map(failing, (NotImplementedError, KeyError, AttributeError)), lambda *_: None, lambda *_: [None], lambda *_: []],
)
def test_a_vec_env_that_cannot_say_has_nothing(get_attr):
    assert env_has(Adapter(DummyVecEnv([cartpole]), get_attr), "gravity") is False
    assert env_has(LikeSuperSuit(None), "gravity") is False


def test_a_lenient_get_attr_is_believed_only_where_it_gives_a_value():
    inner = DummyVecEnv([cartpole])
    venv = Adapter(inner, lambda name, indices=None: [getattr(inner.envs[0].unwrapped, name, None)])
    assert env_has(venv, "gravity") and not env_has(venv, "action_masks")


def test_a_property_that_needs_a_reset_is_there():
    class Masked(gym.Wrapper):
        action_masks = property(lambda self: np.ones(2) * self.unwrapped.state[0])

    venv = VecMonitor(DummyVecEnv([lambda: Masked(cartpole())]))
    assert env_has(venv, "action_masks") and env_has(venv, "gravity") and not env_has(venv, "gen_obs")


@pytest.mark.parametrize("workers", [SubprocVecEnv, gym.vector.AsyncVectorEnv])
def test_workers_survive_a_probe(workers):
    inner = workers([cartpole], **{"start_method" if workers is SubprocVecEnv else "context": "fork"})
    try:
        adapter = Adapter(inner, lambda name, indices=None: inner.get_attr(name))
        for venv in [adapter, inner, VecMonitor(inner)] if workers is SubprocVecEnv else [adapter]:
            assert env_has(venv, "gravity") and not env_has(venv, "action_masks")
        assert list(inner.get_attr("gravity")) == [9.8]
    finally:
        inner.close()
