import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

from sb3_ais import AISPPO
from sb3_ais.analysis import export_onnx
from tests.toys import ACTION_SPACES, BOX, Masked, Noise, small, vec

MIXED = spaces.Dict(image=spaces.Box(0, 255, (1, 36, 36), np.uint8), ids=spaces.MultiDiscrete([3] * 20), numbers=BOX)


@pytest.mark.parametrize(
    ("options", "make_env"),
    [
        ({"n_lstm_layers": 2, "enable_critic_lstm": True}, lambda: Noise(MIXED, ACTION_SPACES[1])),
        ({"memory": "gru"}, lambda: Noise(BOX, ACTION_SPACES[3])),
        ({"memory": "legendre"}, lambda: Masked(ACTION_SPACES[4])),
    ],
    ids=["lstm", "gru", "legendre"],
)
def test_the_exported_policy_acts_like_predict(options, make_env, tmp_path):
    env = vec(make_env, 3)
    model = small(AISPPO, env, policy_kwargs=options).learn(96)
    # Weights under which the likeliest action changes often
    model.policy.mlp_extractor.policy_net[0].weight.data.normal_(0, 1)
    model.policy.action_net.weight.data.normal_(0, 0.3)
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
