"""Callbacks, subclasses and hooks that were written for RecurrentPPO are honoured, or refused at once."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch as th
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.callbacks import BaseCallback, EveryNTimesteps

from sb3_ais import AISPPO, Agent
from sb3_ais.analysis import export_onnx, inspect
from sb3_ais.networks.overrides import CLOSED_METHODS
from sb3_ais.networks.policies import AISPolicy
from tests.toys import ACTION_SPACES, Noise, frozen, small, vec, weights

NAMES = ("actions", "clipped_actions", "values", "log_probs", "obs_tensor", "episode_starts", "rewards", "dones")


class Reader(BaseCallback):
    def _on_training_start(self):
        self.steps = []

    def _on_step(self):
        assert all(name in self.locals for name in NAMES) and self.locals.get("no_such_name") is None
        assert self.locals["lstm_states"].pi[0].shape[:2] == self.locals["lstm_states"].vf[1].shape[:2] == (1, 2)
        self.steps.append({name: self.locals.get(name) for name in NAMES})
        return True


@pytest.mark.parametrize("space", [ACTION_SPACES[0], ACTION_SPACES[2]], ids=str)
def test_a_callback_finds_recurrent_ppos_variables(algo, space):
    ours, theirs = Reader(), Reader()
    RecurrentPPO("MlpLstmPolicy", vec(Noise, 2, action_space=space), n_steps=16, batch_size=32).learn(1, theirs)
    model = small(algo, vec(Noise, 2, action_space=space), normalize_value=False).learn(32)
    buffer = model.learn(32, [EveryNTimesteps(1, ours)]).rollout_buffer
    for name in NAMES:
        found, expected = ours.steps[0][name], theirs.steps[0][name]
        assert (type(found), found.shape, found.dtype) == (type(expected), expected.shape, expected.dtype), name
    stored = {"obs_tensor": buffer.observations} | {
        name: getattr(buffer, name) for name in ("actions", "values", "log_probs", "episode_starts")
    }
    for name, array in stored.items():
        read = np.reshape([np.asarray(step[name]) for step in ours.steps], array.shape)
        np.testing.assert_allclose(read, array, atol=1e-4, err_msg=name)


class Shaping(BaseCallback):
    """Changes the rewards at each step, or all at once when the rollout is over."""

    def __init__(self, at_end):
        super().__init__()
        self.at_end = at_end

    def _on_step(self):
        if not self.at_end:
            self.locals["rewards"] *= 64
        return True

    def _on_rollout_end(self):
        if self.at_end:
            self.model.rollout_buffer.rewards *= 64
            self.model.rollout_buffer.compute_returns_and_advantage(self.locals["values"], self.locals["dones"])


def test_a_callback_can_edit_the_rewards_and_recompute_the_returns(algo):
    early, late = (small(algo, vec(Noise, 2), **frozen(algo)).learn(96, Shaping(at_end)) for at_end in (False, True))
    for name in ("values", "returns", "advantages", "reward_targets"):
        np.testing.assert_allclose(*(getattr(m.rollout_buffer, name) for m in (early, late)), rtol=1e-4, atol=1e-3)
    assert (
        late.policy.value_scale.item() == pytest.approx(early.policy.value_scale.item())
        and late.policy.value_scale > 30
    )


@pytest.mark.parametrize("name", [*CLOSED_METHODS, "step", "unroll"])
def test_an_override_that_training_would_ignore_is_refused(name):
    with pytest.raises(ValueError, match=f"overrides.* {name}"):
        small(AISPPO, Noise(), type("Mine", (AISPolicy,), {name: lambda *_: None}))
    model = small(AISPPO, Noise())
    setattr(model.policy, name, lambda *_: None)
    with pytest.raises(ValueError, match=f"overrides.* {name}"):
        model.learn(16)


def test_an_override_of_predict_is_not_bypassed(tmp_path):
    model = small(AISPPO, Noise(), type("Mine", (AISPolicy,), {"predict": lambda *_: None}))
    for play in (Agent, lambda model: export_onnx(model, tmp_path / "policy.onnx")):
        with pytest.raises(ValueError, match="overrides predict"):
            play(model)


class Always(AISPolicy):
    def __init__(self, *args, action, **kwargs):
        super().__init__(*args, **kwargs)
        self.action = action

    def choose(self, *args, **kwargs):
        return th.full_like(super().choose(*args, **kwargs), self.action)


def test_an_override_of_choose_is_honoured_everywhere(tmp_path):
    env = Noise()
    model = small(AISPPO, env, Always, {"action": 2}).learn(48)
    observation = np.zeros(3)
    others = model.predict(observation)[0], Agent(model).act(observation), inspect(model, observation).action[0]
    export_onnx(model, tmp_path / "policy.onnx")
    inputs = {
        "observation": np.zeros((1, 3), np.float32),
        "state": model.policy.initial_state(1).numpy(),
        "episode_start": [True],
    }
    exported = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, inputs)[0]
    assert {int(action) for action in (*env.taken, *others, *exported)} == {2}


class Doubled(AISPolicy):
    def step(self, observation, state):
        return super().step(2 * observation, state)

    def unroll(self, batch):
        return super().unroll(replace(batch, observations=2 * batch.observations))


def test_an_override_of_step_and_unroll_is_honoured_in_training():
    model = small(AISPPO, vec(Noise, 2), Doubled, **frozen(AISPPO))
    model.policy.action_net.weight.data.normal_()
    assert abs(model.learn(96).logger.name_to_value["train/approx_kl"]) < 1e-8


@pytest.mark.parametrize("name", ["action_net", "mlp_extractor.policy_net", "features_extractor.encoder"])
def test_a_forward_hook_sees_acting_and_training(name):
    model, sizes = small(AISPPO, vec(Noise, 2), batch_size=None).learn(32), set()
    model.policy.get_submodule(name).register_forward_hook(lambda _, __, output: sizes.add(len(output)))
    before = weights(model)
    assert not th.equal(weights(model.learn(32)), before) and {2, 32} <= sizes
