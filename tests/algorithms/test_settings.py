"""Settings that change on the way: by our defaults, or by the user's hand."""

import math

import pytest

from sb3_ais import AIS, AISPPO
from tests.toys import Noise, logged, small


def test_what_is_left_to_us_follows_the_steps_taken_and_the_rest_stays(tmp_path):
    def settings_after(steps, **arguments):
        model = AISPPO("MlpLstmPolicy", Noise(), policy_kwargs={"lstm_hidden_size": 4}, **arguments)
        model.num_timesteps = steps - 512
        model.save(tmp_path / "model")
        model = AISPPO.load(tmp_path / "model", Noise()).learn(1, reset_num_timesteps=False)
        rate = model.policy.optimizer.param_groups[0]["lr"]
        return model.n_epochs, model.batch_size, rate, model.gae_lambda, model.barrier_coef

    assert settings_after(60_000) == pytest.approx((7, 64, 5e-4, 0.94, 0.0138))
    assert settings_after(160_000) == pytest.approx((3, 128, 1e-3 / 3, 0.85, 0.003))
    assert settings_after(10**7) == pytest.approx((3, 256, 1.5e-4, 0.85, 0.003))
    given = {"n_epochs": 10, "batch_size": 64, "learning_rate": 1e-3, "gae_lambda": 0.95, "barrier_coef": 0.015}
    assert settings_after(10**7, **given) == tuple(given.values())


def test_epochs_that_are_set_on_the_way_stay():
    model = small(AISPPO, Noise(), n_epochs="auto").learn(16)
    model.n_epochs, model.num_timesteps = model.n_epochs, 10**6
    assert model.learn(1, reset_num_timesteps=False).n_epochs == 10
    model.n_epochs = model.batch_size = "auto"
    assert model.learn(1, reset_num_timesteps=False).n_epochs == 3 and model.batch_size == 16


def test_a_new_start_has_the_first_settings_from_its_first_rollout_and_logs_them():
    model, traces = small(AISPPO, Noise()), []
    model.num_timesteps = 10**6
    assert logged(model.learn(1, reset_num_timesteps=False), "gae_lambda") == 0.85
    model.learn(1, lambda *_: traces.append(model.gae_lambda) or True)
    assert set(traces) == {0.95} and logged(model, "barrier_coef") == 0.015


def test_the_pull_back_follows_the_normalising_of_advantages_unless_it_was_given(tmp_path):
    for given, expected in [("auto", 0), (0.3, 0.3)]:
        small(AISPPO, Noise(), kl_coef=given).save(tmp_path / "model")
        assert AISPPO.load(tmp_path / "model").kl_coef == 0.3
        assert AISPPO.load(tmp_path / "model", normalize_advantage=False).kl_coef == expected


@pytest.mark.parametrize(("name", "value"), [("kl_coef", -5), ("gae_lambda", math.nan), ("n_epochs", 0)])
def test_what_is_assigned_is_checked_before_any_step(name, value):
    model = small(AISPPO, Noise())
    setattr(model, name, value)
    with pytest.raises(ValueError, match=name):
        model.learn(1)
    assert not model.num_timesteps
    setattr(model, name, "auto")
    assert getattr(model.learn(1), name) == {"kl_coef": 0.3, "gae_lambda": 0.95, "n_epochs": 10}[name]


def test_options_that_the_user_changes_afterwards_do_not_reach_a_file(tmp_path):
    options, env = {"memory": "lookup", "lstm_hidden_size": 4, "lstm_kwargs": {"horizon": 4}}, Noise()
    model, ais = (
        AISPPO("MlpLstmPolicy", env, policy_kwargs=options),
        AIS(env.observation_space, env.action_space, **options),
    )
    options["lstm_kwargs"]["horizon"] = 128
    model.save(tmp_path / "model")
    ais.save(tmp_path / "ais")
    for loaded in (AISPPO.load(tmp_path / "model").ais, AIS.load(tmp_path / "ais")):
        assert loaded.generator.memory.decay == 1 - 1 / 16


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("use_sde", {"use_sde": "false"}),
        ("reward_per_action", {"policy_kwargs": {"reward_per_action": "false"}}),
        ("normalize_memory", {"policy_kwargs": {"normalize_memory": "false"}}),
        ("bias", {"policy_kwargs": {"lstm_kwargs": {"bias": "false"}}}),
    ],
)
def test_a_switch_given_as_text_is_refused(name, arguments):
    with pytest.raises(ValueError, match=f"{name} must be True or False"):
        small(AISPPO, Noise(), **arguments)
