import io

import numpy as np
import pytest
import torch as th
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.save_util import load_from_zip_file

from sb3_ais import AISPPO, AISActorCritic
from tests.toys import ACTION_SPACES, Noise, frozen, small, vec, weights


@pytest.mark.parametrize("name", ["MlpLstmPolicy", "CnnLstmPolicy", "MultiInputLstmPolicy"])
def test_a_policy_round_trip(algo, name, tmp_path):
    options = {"lstm_hidden_size": 8, "n_lstm_layers": 2, "share_features_extractor": False}
    policy = small(algo, Noise(action_space=ACTION_SPACES[2]), name, options).learn(48).policy
    policy.save(tmp_path / "policy.pt")
    loaded = type(policy).load(tmp_path / "policy.pt")
    (action, state), (expected, _) = (p.predict(np.ones(3), deterministic=True) for p in (loaded, policy))
    np.testing.assert_array_equal(action, expected)
    assert loaded.memory_state(state)[0].shape == (2, 1, 8)


def test_a_model_round_trip_keeps_weights_statistics_and_optimiser(algo):
    model, file = small(algo, Noise()).learn(48), io.BytesIO()
    model.save(file)
    loaded = algo.load(file)
    th.testing.assert_close(loaded.policy.state_dict(), model.policy.state_dict(), rtol=0, atol=0)
    th.testing.assert_close(*(m.policy.optimizer.state_dict()["state"] for m in (loaded, model)), rtol=0, atol=0)


@pytest.mark.parametrize("force_reset", [False, True])
def test_memory_resets_exactly_when_the_env_does(algo, force_reset, tmp_path):
    env = vec(Noise, 2, lengths=(100, 100))
    model = small(algo, env).learn(32)
    model.save(tmp_path / "model")
    loaded = algo.load(tmp_path / "model", env, force_reset=force_reset).learn(32, reset_num_timesteps=False)
    assert model._last_state.any() and loaded.num_timesteps == 64
    np.testing.assert_array_equal(loaded.rollout_buffer.states[0], 0 if force_reset else model._last_state)
    assert env.get_attr("left") == [100 - (16 if force_reset else 32)] * 2
    assert not loaded.learn(32).rollout_buffer.states[0].any()


def test_arguments_of_load_take_effect(algo, tmp_path):
    small(algo, Noise()).learn(16).save(tmp_path / "model")
    changes = {"n_steps": 32, "bptt_steps": 4, "ais_coef": "5e-1", "ipm": "mmd"}
    model = algo.load(tmp_path / "model", Noise(), **frozen(algo), **changes)
    before = weights(model)
    assert model.learn(1).num_timesteps == 32 and th.equal(weights(model), before)
    assert (model.ais_coef, model.ipm, len(model.rollout_buffer.states)) == (0.5, "mmd", 8)
    with pytest.raises(ValueError, match="ais_lambda must be"):
        algo.load(tmp_path / "model", ais_lambda=2)
    with pytest.raises(ValueError, match="no argument 'ais_lamda'"):
        algo.load(tmp_path / "model", ais_lamda=0.2)


def test_automatic_batches_follow_the_new_number_of_envs(tmp_path):
    AISPPO("MlpLstmPolicy", Noise()).save(tmp_path / "model")
    assert AISPPO.load(tmp_path / "model", vec(Noise, 8)).n_steps == AISPPO("MlpLstmPolicy", vec(Noise, 8)).n_steps


def test_files_of_other_algorithms_and_versions_are_refused(tmp_path):
    RecurrentPPO("MlpLstmPolicy", Noise()).save(tmp_path / "theirs")
    with pytest.raises(ValueError, match="saved by RecurrentPPO"):
        AISPPO.load(tmp_path / "theirs")
    model = small(AISPPO, Noise())
    model._format["version"] += 1
    model.save(tmp_path / "ours")
    with pytest.raises(ValueError, match="saved by AISPPO"):
        AISActorCritic.load(tmp_path / "ours")
    with pytest.raises(ValueError, match="newer sb3_ais"):
        AISPPO.load(tmp_path / "ours")


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failed_save_leaves_the_previous_file(error, tmp_path, monkeypatch):
    def fail(*_):
        raise error

    model, path = small(AISPPO, Noise()), tmp_path / "new" / "model.zip"
    model.save(path)
    before = path.read_bytes()
    monkeypatch.setattr(th, "save", fail)
    with pytest.raises(error):
        model.learn(16).save(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_load_reads_what_sb3s_own_reader_does(algo, tmp_path):
    given = []

    class Mine(algo):
        def set_parameters(self, parameters, *args, **kwargs):
            given.append(parameters)
            super().set_parameters(parameters, *args, **kwargs)

    small(algo, Noise()).learn(32).save(tmp_path / "model")
    expected = load_from_zip_file(tmp_path / "model", device="cpu")[1]
    with open(tmp_path / "model.zip", "rb") as file:
        models = Mine.load(tmp_path / "model"), Mine.load(file)
        assert not file.closed
    for model, parameters in zip(models, given, strict=True):
        th.testing.assert_close(parameters["policy"], expected["policy"], rtol=0, atol=0)
        th.testing.assert_close(model.policy.optimizer.state_dict()["state"], expected["policy.optimizer"]["state"])
        assert not vars(model).keys() & {"set_parameters", "_saved_parameters"}
    (tmp_path / "broken.zip").write_bytes(b"no archive")
    with pytest.raises(ValueError, match="broken wasn't a zip-file"):
        algo.load(tmp_path / "broken")
