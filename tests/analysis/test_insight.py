import gymnasium as gym
import numpy as np
import pytest
from minigrid.core.constants import OBJECT_TO_IDX
from minigrid.core.world_object import Goal
from PIL import Image
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ais import AISPPO
from sb3_ais.analysis import draw_predictions, inspect, record_gif
from sb3_ais.envs import PreviousReward
from tests.toys import ACTION_SPACES, Counter, Cue, Noise, small, vec


def test_predictions_are_in_the_envs_units():
    env = PreviousReward(gym.wrappers.TransformReward(Counter(), lambda reward: 70 * reward))
    model = small(AISPPO, env, learning_rate=lambda left: 0.01 * left, transition_share=1).learn(800)
    seen = inspect(model, env.reset()[0])
    assert seen.reward[0] == pytest.approx(70, rel=0.05)
    assert (
        list(seen.next_observation) == ["observation"] and seen.next_observation["observation"]["probs"][0, 0, 1] > 0.8
    )


@pytest.mark.parametrize("space", ACTION_SPACES, ids=str)
def test_it_takes_the_step_that_predict_takes(space):
    model = small(AISPPO, Noise(action_space=space), ais_coef=0)
    action, state = model.predict(np.ones((2, 3)))
    seen = inspect(model, np.ones((2, 3)), action=action)
    np.testing.assert_allclose(seen.state, state, atol=1e-6)
    np.testing.assert_array_equal(seen.action, action)
    assert seen.reward is None and seen.next_observation is None


@pytest.mark.parametrize(
    ("options", "steps", "reward", "observation"),
    [({}, 16, True, True), ({"ais_lambda": 1}, 16, True, False), ({"ais_lambda": 0}, 16, False, True), ({}, 0, 0, 0)],
)
def test_a_head_that_was_not_trained_predicts_nothing(algo, options, steps, reward, observation, tmp_path):
    env = gym.make("MiniGrid-Empty-5x5-v0")
    small(algo, env, **options).learn(steps).save(tmp_path / "model")
    model = algo.load(tmp_path / "model", ais_lambda=0.5)  # What counts is the training, and not the setting
    seen = inspect(model, env.reset()[0])
    assert (seen.reward is not None, seen.next_observation is not None) == (reward, observation)
    if not observation:
        with pytest.raises(ValueError, match="not trained to predict views"):
            draw_predictions(model, env, tmp_path / "steps.png")


def test_rewards_and_values_are_in_the_envs_units_under_vec_normalize():
    env = VecNormalize(vec(Cue, 4, delay=0, reward=70), gamma=0.5)
    model = small(AISPPO, env, learning_rate=0.003).learn(4000)
    seen = inspect(model, env.reset())
    assert seen.reward == pytest.approx(70, rel=0.25) and seen.value == pytest.approx(70, rel=0.25)


def test_an_action_outside_the_space_is_refused():
    with pytest.raises(ValueError, match="outside the action space"):
        inspect(small(AISPPO, Noise()), np.ones(3), action=3)


def test_pictures_show_objects_that_minigrid_does_not_know(tmp_path, monkeypatch):
    monkeypatch.setitem(OBJECT_TO_IDX, "sand", 11)
    monkeypatch.setattr(Goal, "encode", lambda _: (11, 1, 0))
    env = gym.make("MiniGrid-Empty-5x5-v0", max_steps=12)
    assert 11 in env.reset()[0]["image"]
    draw_predictions(small(AISPPO, env).learn(16), env, tmp_path / "steps.png")
    assert (tmp_path / "steps.png").stat().st_size > 5000


def test_pictures_of_an_episode(tmp_path):
    env = gym.make("MiniGrid-DoorKey-5x5-v0", max_steps=12)
    model = small(AISPPO, env).learn(16)
    draw_predictions(model, env, tmp_path / "steps.png")
    record_gif(model, env, tmp_path / "episodes.gif")
    with Image.open(tmp_path / "steps.png") as steps, Image.open(tmp_path / "episodes.gif") as episodes:
        assert steps.width > 2 * steps.height and episodes.n_frames > 3
    with pytest.raises(ValueError, match="MiniGridWrapper"):
        draw_predictions(small(AISPPO, Noise()).learn(16), env, tmp_path / "steps.png")
