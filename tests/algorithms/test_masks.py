"""Action masks are obeyed wherever they can be had, and never dropped silently."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_with_masks
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor, VecNormalize

from sb3_ais import AISPPO, Agent
from sb3_ais.analysis import inspect
from sb3_ais.envs import MaskInObservation
from tests.toys import ACTION_SPACES, BOX, Masked, Noise, frozen, lively, logged, small, vec, weights

DISCRETE_SPACES = [ACTION_SPACES[0], *ACTION_SPACES[4:]]


@pytest.mark.parametrize("space", DISCRETE_SPACES, ids=str)
def test_a_masked_action_is_never_taken(algo, space):
    train, test = vec(Masked, 3, action_space=space), vec(Masked, 2, action_space=space)
    callbacks = [cls(test, eval_freq=20, verbose=0) for cls in (MaskableEvalCallback, EvalCallback)]
    model = small(algo, train, barrier_coef=0.1, **frozen(algo)).learn(192, callbacks)
    evaluate_with_masks(model, test, 10, deterministic=False)
    evaluate_policy(model, test, 10, deterministic=False)
    assert train.get_attr("violations") == [0, 0, 0] and test.get_attr("violations") == [0, 0]
    assert abs(logged(model, "approx_kl")) < 1e-8 and 0 < logged(model, "barrier_loss") < 2


def test_acting_without_the_masks_is_refused(tmp_path):
    model = small(AISPPO, Masked()).learn(16)
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy.pt")
    observation = np.zeros(3)
    for act in (
        model.predict,
        AISPPO.load(tmp_path / "model").predict,
        type(model.policy).load(tmp_path / "policy.pt").predict,
        Agent(model).act,
        lambda observation: inspect(model, observation),
        lambda _: model.policy(th.zeros(1, 3), model.policy.initial_state(1), th.ones(1)),
        lambda _: evaluate_policy(model, vec(Noise, 1)),
    ):
        with pytest.raises(ValueError, match="Pass action_masks="):
            act(observation)
    model.set_env(Noise())
    assert not model.learn(16).policy.expects_masks


@pytest.mark.parametrize("space", DISCRETE_SPACES, ids=str)
def test_an_all_true_mask_changes_nothing(algo, space):
    envs = vec(Masked, 2, action_space=space, allow_all=True), vec(Noise, 2, action_space=space)
    assert th.equal(*(weights(small(algo, env).learn(96)) for env in envs))


@pytest.mark.parametrize("space", DISCRETE_SPACES, ids=str)
def test_masks_in_the_observation_need_no_argument(space):
    env = vec(lambda: MaskInObservation(Masked(space)), 2)
    agent, observation = Agent(small(AISPPO, env).learn(96), deterministic=False), env.reset()
    for _ in range(30):
        observation = env.step(agent.act(observation))[0]
    assert env.get_attr("violations") == [0, 0]


class ShownAsNumbers(gym.ObservationWrapper):
    """The masks are in a method, and in some form in a ``Box`` of the observation."""

    observation_space = spaces.Dict(numbers=BOX, action_mask=spaces.Box(-1e9, 1, (3,)))

    def __init__(self, form):
        super().__init__(Masked())
        self.form = form

    def observation(self, observation):
        return {"numbers": observation, "action_mask": np.float32(self.form(self.env.action_masks()))}


FORMS = {"plain": np.float32, "ones": np.ones_like, "inverted": np.logical_not, "additive": lambda mask: -1e9 * ~mask}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("wrap", [lambda env: env, VecNormalize, lambda env: VecNormalize(VecFrameStack(env, 2))])
def test_the_method_is_obeyed_whatever_the_observation_shows(wrap, form):
    env = wrap(vec(ShownAsNumbers, 4, form=FORMS[form]))
    model = small(AISPPO, env).learn(256)
    evaluate_policy(model, env, 10, deterministic=False)
    assert env.get_attr("violations") == [0] * 4 and (form == "plain" or model.policy.expects_masks)


def test_a_key_that_allows_nothing_is_refused():
    with pytest.raises(ValueError, match="must be 1 or True"):
        small(AISPPO, Noise(spaces.Dict(numbers=BOX, action_mask=spaces.Box(-1e9, 0, (3,))))).learn(16)


def test_masks_outlast_a_wrapper_that_flattens_their_key():
    env = vec(lambda: gym.wrappers.FlattenObservation(MaskInObservation(Masked())), 2)
    assert small(AISPPO, env).learn(128).policy.expects_masks and env.get_attr("violations") == [0, 0]


def test_a_vec_env_may_give_the_masks_itself():
    class FirstIsBanned(VecMonitor):
        def action_masks(self):
            return [[False, True, True]] * self.num_envs

    env = FirstIsBanned(DummyVecEnv([Noise]))
    small(AISPPO, env).learn(64)
    assert {int(action) for action in env.get_attr("taken")[0]} == {1, 2}


class MaskArray(Masked):
    """Its ``action_masks`` is an array, or None when everything is allowed."""

    masks = ([True],)

    @property
    def action_masks(self):
        masks = np.concatenate(self.masks)
        return None if masks.all() else masks


@pytest.mark.parametrize("wrap", [lambda env: env, MaskInObservation])
def test_masks_that_are_an_array(wrap):
    env = vec(lambda: wrap(MaskArray()), 2)
    small(AISPPO, env).learn(256)
    assert env.get_attr("violations") == [0, 0] and len({int(a) for a in env.get_attr("taken")[0]}) == 3


def test_masks_mean_nothing_for_continuous_actions():
    env = Noise(action_space=BOX)
    env.action_masks = lambda: [True]
    assert not small(AISPPO, env).learn(16).policy.expects_masks


def test_a_choice_with_no_legal_option_trains_as_in_maskable_ppo():
    env = Noise(action_space=ACTION_SPACES[4])
    env.action_masks = lambda: [False, False, False, True, True, False]
    assert weights(small(AISPPO, env).learn(64)).isfinite().all()
    assert {action[1] for action in env.taken} == {1, 2}


def test_callers_cannot_touch_each_others_memory():
    model = lively(small(AISPPO, Masked()).learn(16))

    def play(between):
        env = vec(Masked, 2)
        evaluate_with_masks(model, env, 6, callback=between)
        return np.concatenate(env.get_attr("taken"))

    def intrude(*_):
        model.predict(np.ones((2, 3)), None, np.ones(2, bool), action_masks=np.ones((2, 3)))
        evaluate_with_masks(model, vec(Masked, 2), 1)

    np.testing.assert_array_equal(play(None), play(intrude))
