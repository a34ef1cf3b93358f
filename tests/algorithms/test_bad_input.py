import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_ais import AISPPO
from tests.toys import BOX, Noise, small, weights


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ais_lambda": 1.5}, "ais_lambda must be a number between 0 and 1"),
        ({"ais_lambda": np.nan}, "ais_lambda must be"),
        ({"ais_coef": -1}, "ais_coef must be a number of at least 0"),
        ({"ais_coef": "lin_0.1"}, "ais_coef must be a number"),
        ({"ipm": "tv"}, "Unknown ipm 'tv'"),
        ({"ipm": "wasserstein"}, "ipm='kl'"),
        ({"transition_share": 0}, "transition_share must be above 0"),
        ({"normalize_value": "false"}, "True or False"),
        ({"n_steps": 2.5}, "whole number"),
        ({"n_steps": 10**10}, "past the limit"),
        ({"bptt_steps": 32}, "does not fit into n_steps=16"),
        ({"bptt_steps": 16, "batch_size": 8}, "batch_size=8"),
        ({"policy": "MlpPolicy"}, "Name one of MlpLstmPolicy"),
        ({"policy_kwargs": {"memory": "tape"}}, "Unknown memory"),
        ({"policy_kwargs": {"lstm_kwargs": {"bidirectional": True}}}, "no option 'bidirectional'"),
        ({"policy_kwargs": {"memory": "legendre", "n_lstm_layers": 2}}, "no option 'n_lstm_layers'"),
        ({"policy_kwargs": {"n_lstm_layers": 0}}, "positive integer"),
        ({"policy_kwargs": {"shared_lstm": True, "enable_critic_lstm": True}}, "needs enable_critic_lstm=False"),
    ],
    ids=str,
)
def test_bad_arguments(algo, arguments, message):
    with pytest.raises(ValueError, match=message):
        small(algo, Noise(), **arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"observation_space": spaces.Text(5)}, "Unsupported observation space"),
        ({"observation_space": spaces.Dict(a=spaces.Dict(b=BOX))}, "one level of"),
        ({"observation_space": spaces.Discrete(10**12)}, "the limit is"),
        ({"action_space": spaces.Tuple([BOX])}, "Unsupported action space"),
        ({"action_space": spaces.Box(-np.inf, np.inf)}, "unbounded"),
    ],
)
def test_unsupported_spaces(algo, arguments, message):
    with pytest.raises(ValueError, match=message):
        small(algo, Noise(**arguments))


class Faulty(gym.Wrapper):
    def __init__(self, part, value, at_end):
        super().__init__(Noise(spaces.Dict(speed=BOX), lengths=(5, 5)))
        self.part, self.value, self.at_end = part, value, at_end

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        if self.env.left == (0 if self.at_end else 2):
            if self.part == "reward":
                reward = self.value
            else:
                observation["speed"][1] = self.value
        return observation, reward, *rest


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinite")])
@pytest.mark.parametrize("part", ["reward", r"observation\['speed'\]"])
def test_non_finite_data_stops_before_the_weights(algo, part, value, word, at_end):
    model = small(algo, Faulty(part, value, at_end))
    before = weights(model)
    with pytest.raises(ValueError, match=f"The {part} is {word}"):
        model.learn(16)
    assert th.equal(weights(model), before) and all(value.isfinite().all() for value in model.policy.buffers())


def test_the_barrier_needs_discrete_actions(algo):
    with pytest.raises(ValueError, match="for discrete actions"):
        small(algo, Noise(action_space=BOX), barrier_coef=0.1)


def test_learning_needs_an_env(tmp_path):
    small(AISPPO, Noise()).save(tmp_path / "model")
    with pytest.raises(ValueError, match="no env"):
        AISPPO.load(tmp_path / "model").learn()
