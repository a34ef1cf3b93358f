import gymnasium as gym
import numpy as np
import pytest
from PIL import Image

from sb3_ais import AISPPO
from sb3_ais.analysis import draw_predictions, inspect, record_gif
from sb3_ais.envs import PreviousReward
from tests.toys import ACTION_SPACES, Counter, Noise, small


def test_predictions_are_in_the_envs_units():
    env = PreviousReward(gym.wrappers.TransformReward(Counter(), lambda reward: 70 * reward))
    model = small(AISPPO, env, learning_rate=0.01).learn(480)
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


def test_an_action_outside_the_space_is_refused():
    with pytest.raises(ValueError, match="outside the action space"):
        inspect(small(AISPPO, Noise()), np.ones(3), action=3)


def test_pictures_of_an_episode(tmp_path):
    env = gym.make("MiniGrid-DoorKey-5x5-v0", max_steps=12)
    model = small(AISPPO, env)
    draw_predictions(model, env, tmp_path / "steps.png")
    record_gif(model, env, tmp_path / "episodes.gif")
    with Image.open(tmp_path / "steps.png") as steps, Image.open(tmp_path / "episodes.gif") as episodes:
        assert steps.width > 2 * steps.height and episodes.n_frames > 3
    with pytest.raises(ValueError, match="MiniGridWrapper"):
        draw_predictions(small(AISPPO, Noise()), env, tmp_path / "steps.png")
