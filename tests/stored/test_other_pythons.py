"""Two files that Python 3.11 saved, with a script's own functions in them."""

from pathlib import Path

import gymnasium as gym
import pytest
from torch import nn

from sb3_ais import AISPPO

FOLDER = Path(__file__).parent / "format_1"


def test_an_agent_acts_without_its_schedules_and_learns_once_they_are_given_again():
    env, path = gym.make("CartPole-v1"), FOLDER / "lambda_schedules.zip"
    assert AISPPO.load(path).predict(env.reset()[0])[0] in (0, 1)
    with pytest.raises(ValueError, match=r"load\(path, learning_rate="):
        AISPPO.load(path, env).learn(1)
    with pytest.raises(ValueError, match=r"load\(path, clip_range="):
        AISPPO.load(path, env, "cpu", {"learning_rate": 1e-3}).learn(1)
    model = AISPPO.load(path, env, learning_rate=1e-3, clip_range=0.2).learn(1, reset_num_timesteps=False)
    assert model.num_timesteps == 96


def test_a_scripts_class_must_be_given_again():
    with pytest.raises(ValueError, match=r"Python 3\.11.*custom_objects=\{'policy_kwargs'"):
        AISPPO.load(FOLDER / "class_in_main.zip")
    options = {"lstm_hidden_size": 4, "ais_hidden_size": 4, "net_arch": [4], "activation_fn": nn.ReLU}
    options["features_extractor_kwargs"] = {"features_dim": 4}
    model = AISPPO.load(FOLDER / "class_in_main.zip", custom_objects={"policy_kwargs": options})
    fresh = AISPPO("MlpLstmPolicy", "CartPole-v1", policy_kwargs=options | {"read_changes": False})
    fresh.set_parameters(FOLDER / "class_in_main.zip")
    assert fresh.policy.action_net.weight.equal(model.policy.action_net.weight)
