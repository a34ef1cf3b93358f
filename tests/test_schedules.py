import pytest
from stable_baselines3.common.callbacks import CheckpointCallback

from sb3_ais import AISPPO, AISActorCritic
from sb3_ais.schedules import EntropyDecay
from tests.toys import AfterRollout, Noise, small


def test_the_entropy_weight_falls_linearly_and_is_restored(algo):
    seen, model = [], small(algo, Noise(), ent_coef=0.4)
    model.learn(64, [EntropyDecay(), AfterRollout(lambda _: seen.append(round(model.ent_coef, 6)))])
    assert seen == [0.4, 0.3, 0.2, 0.1] and model.ent_coef == 0.4


def test_the_decay_goes_on_from_a_checkpoint(algo, tmp_path):
    model = small(algo, Noise(), ent_coef=0.4)
    model.learn(64, [EntropyDecay(), CheckpointCallback(32, tmp_path, "model")])
    seen, model = [], algo.load(tmp_path / "model_32_steps", Noise())
    callbacks = [EntropyDecay(), AfterRollout(lambda _: seen.append(round(model.ent_coef, 6)))]
    model.learn(32, callbacks, reset_num_timesteps=False)
    assert seen == [0.2, 0.1] and model.ent_coef == 0.4
    model = algo.load(tmp_path / "model_32_steps", Noise(), ent_coef=0.8)
    model.learn(32, callbacks, reset_num_timesteps=False)
    assert seen[2:] == [0.4, 0.2]


@pytest.mark.parametrize(
    ("algo", "name", "value"),
    [
        (AISPPO, "lr_schedule", lambda _: 0.0),
        (AISActorCritic, "lr_schedule", lambda _: 0.0),
        (AISActorCritic, "learning_rate", 0.0),
    ],
)
def test_the_step_size_can_be_changed_on_the_way(algo, name, value):
    model = small(algo, Noise()).learn(16)
    setattr(model, name, value)
    before = model.policy.action_net.weight.clone()
    assert model.learn(16).policy.action_net.weight.equal(before)
