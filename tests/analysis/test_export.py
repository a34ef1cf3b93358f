import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ais import AISPPO, Agent
from sb3_ais.analysis import export_onnx
from tests.toys import ACTION_SPACES, BOX, Masked, Noise, lively, small, vec

MIXED = spaces.Dict(image=spaces.Box(0, 255, (1, 36, 36), np.uint8), ids=spaces.MultiDiscrete([3] * 20), numbers=BOX)


@pytest.mark.parametrize(
    ("options", "make_env"),
    [
        ({"n_lstm_layers": 2, "enable_critic_lstm": True}, lambda: Noise(MIXED, ACTION_SPACES[1])),
        ({"memory": "gru"}, lambda: Noise(BOX, ACTION_SPACES[3])),
        ({"memory": "mingru"}, lambda: Noise(BOX, ACTION_SPACES[2])),
        ({"memory": "legendre"}, lambda: Masked(ACTION_SPACES[4])),
    ],
    ids=["lstm", "gru", "mingru", "legendre"],
)
def test_the_exported_policy_acts_like_predict(options, make_env, tmp_path):
    env = vec(make_env, 3)
    model = lively(small(AISPPO, env, policy_kwargs=options).learn(96))
    export_onnx(model, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    observation, starts, state, taken = env.reset(), np.ones(3, bool), None, set()
    exported_state = np.zeros((3, session.get_outputs()[1].shape[1]), np.float32)
    for _ in range(40):
        masks = {"action_masks": np.array(env.env_method("action_masks"))} if env.has_attr("action_masks") else {}
        expected, state = model.predict(observation, state, starts, deterministic=True, **masks)
        parts = model.policy.layout.split(observation)
        inputs = {f"observation.{key}" if key else "observation": value for key, value in parts.items()} | masks
        action, exported_state = session.run(None, inputs | {"state": exported_state, "episode_start": starts})
        np.testing.assert_allclose(action, expected, atol=1e-4)
        np.testing.assert_allclose(exported_state, state[0], atol=1e-3)
        observation, _, starts, _ = env.step(action)
        taken.add(action.tobytes())
    assert len(taken) > 3


@pytest.mark.parametrize(
    ("action_space", "options"),
    [(spaces.Box(0, 150, (2,), np.float64), {}), (ACTION_SPACES[1], {"memory": "gru"})],
    ids=["box", "discrete"],
)
def test_the_file_takes_raw_observations_and_the_executed_action(action_space, options, tmp_path):
    space = spaces.Dict(counts=spaces.Box(500, 900, (2,), np.int64), plain=BOX)
    env = vec(Noise, 3, observation_space=space, action_space=action_space)
    trained = small(AISPPO, VecNormalize(env, norm_obs_keys=["counts"]), policy_kwargs=options).learn(96)
    lively(trained).save(tmp_path / "model")
    export_onnx(AISPPO.load(tmp_path / "model"), tmp_path / "policy.onnx", executed_action=True)
    session, agent = onnxruntime.InferenceSession(tmp_path / "policy.onnx"), Agent(trained)
    observation, starts, taken = env.reset(), np.ones(3, bool), set()
    # A start erases any state.
    state = np.full((3, session.get_outputs()[1].shape[1]), np.nan, np.float32)
    executed = np.array([action_space.sample() for _ in range(3)])
    for _ in range(30):
        inputs = {f"raw_observation.{key}": value for key, value in observation.items()}
        inputs |= {"state": state, "episode_start": starts, "executed_action": executed}
        action, state = session.run(None, inputs)
        np.testing.assert_allclose(action, agent.act(observation, executed_action=executed), atol=0.02)
        assert action.dtype == action_space.dtype and all(map(action_space.contains, action))
        executed = np.array([action_space.sample() for _ in range(3)])
        observation, _, starts, _ = env.step(executed)
        agent.reset(starts)
        taken.add(action.tobytes())
    assert len(taken) > 3


def test_a_file_for_a_program_that_normalises_by_itself(tmp_path):
    env = VecNormalize(vec(Noise, 3, observation_space=spaces.Box(500, 900, (2,), np.int64)))
    model, observation = small(AISPPO, env).learn(96), env.reset()
    export_onnx(model, tmp_path / "policy.onnx", raw=False)
    _, (expected,) = model.predict(observation, deterministic=True)
    inputs = {"observation": observation, "state": expected, "episode_start": np.ones(3, bool)}
    _, state = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, inputs)
    np.testing.assert_allclose(state, expected, atol=1e-4)
