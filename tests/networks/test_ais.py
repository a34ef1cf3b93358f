"""The AIS alone, and agents that start from one."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_ais import AIS, AISPPO, AISFeaturesExtractor, Learner, Sequences
from sb3_ais.analysis import inspect
from sb3_ais.networks.memory import Memory
from tests.toys import ACTION_SPACES, BOX, Counter, Noise, logged, small, vec, weights

pytestmark = pytest.mark.usefixtures("seeded")
SMALL = {"lstm_hidden_size": 16, "ais_hidden_size": 32}


def noise(time=6, size=3, **fields):
    seen = th.randn(time + 1, size, 3)
    return Sequences(seen[:-1], th.randint(3, (time, size)), th.randn(time, size), seen[1:], **fields)


def walks(size):
    """A position in odd units. Action 1 moves it and pays 50, and action 0 terminates with a chance of 0.3."""
    actions = th.randint(2, (6, size))
    seen = 1e4 + 100 * th.cat([th.zeros(1, size), actions.cumsum(0)])[..., None]
    return Sequences(seen[:-1], actions, 50.0 * actions, seen[1:], terminated=(actions == 0) & (th.rand(6, size) < 0.3))


def test_it_learns_with_any_optimiser_and_predicts_in_the_envs_units(tmp_path):
    ais = AIS(spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2), **SMALL)
    z, _ = ais.step(th.full((2, 1), 1e4), ais.initial_state(2))
    assert ais.predict(z, th.tensor([0, 1])) == (None, None, None, None)
    optimizer = th.optim.Adam(ais.parameters(), 0.01)
    for step in range(300):
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - step / 300)
        optimizer.zero_grad()
        ais.loss(walks(64)).backward()
        optimizer.step()
    ais.save(tmp_path / "ais")
    ais = AIS.load(tmp_path / "ais")
    with th.no_grad():
        z, _ = ais.step(th.full((2, 1), 1e4), ais.initial_state(2))
        reward, termination, law, _ = ais.predict(z, th.tensor([0, 1]))
    assert reward.tolist() == pytest.approx([0, 50], abs=5) and termination.tolist() == pytest.approx(
        [0.3, 0], abs=0.12
    )
    assert (law["weights"] * law["means"]).sum(2).ravel().tolist() == pytest.approx([1e4, 1e4 + 100], abs=30)


def test_steps_equal_an_unrolled_sequence():
    ais, batch = AIS(BOX, ACTION_SPACES[0], **SMALL), noise(starts=th.rand(6, 3) < 0.3)
    state, zs = ais.initial_state(3), []
    for observation, actions, starts in zip(batch.observations, batch.actions, batch.starts, strict=True):
        z, state = ais.step(observation, state * ~starts[:, None])
        state, zs = ais.remember(state, actions), [*zs, z]
    th.testing.assert_close(ais.unroll(batch), th.cat(zs), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("target", ["observation", "z"])
@th.no_grad()
def test_padding_counts_for_nothing(target):
    ais, batch = AIS(BOX, ACTION_SPACES[0], ais_target=target, **SMALL), noise()
    fields = ("observations", "actions", "rewards", "next_observations")
    short = Sequences(*(getattr(batch, name)[:4] for name in fields))
    padded = replace(batch, valid=(th.arange(6) < 4)[:, None].expand(6, 3))
    assert ais.loss(padded).item() == pytest.approx(ais.loss(short).item(), rel=1e-5)
    assert ais.loss(batch).item() != pytest.approx(ais.loss(short).item(), rel=1e-3)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"rewards": th.zeros(6)}, r"expected \(time, batch\)"),
        ({"actions": th.zeros(5, 3)}, r"actions has shape \(5, 3\)"),
        ({"observations": {"a": np.zeros((6, 3))}}, "observations must hold tensors"),
    ],
)
def test_bad_sequences_are_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        replace(noise(), **fields)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"reward_targets": th.full((6, 3), th.inf)}, "reward is infinite in reward_targets"),
        ({"next_observations": th.full((6, 3, 3), th.nan)}, "NaN in next_observations"),
        ({"observations": th.zeros(6, 3, 4)}, r"expected \(3,\)"),
        ({"actions": th.full((6, 3), 3)}, "outside the action space"),
        ({"actions": th.full((6, 3), 0.7)}, "outside the action space"),
        ({"valid": th.zeros(6, 3, dtype=th.bool)}, "False everywhere"),
    ],
)
def test_bad_data_is_refused_before_it_reaches_the_statistics(fields, message):
    policy = small(AISPPO, Noise()).policy
    before = copy.deepcopy(policy.state_dict())
    for train in (lambda batch: Learner(policy).train([noise(), batch]), policy.ais.loss):
        with pytest.raises(ValueError, match=message):
            train(replace(noise(), **fields))
    th.testing.assert_close(policy.state_dict(), before, rtol=0, atol=0)


def test_box_actions_in_the_envs_units_are_refused():
    with pytest.raises(ValueError, match="from -1 to 1"):
        AIS(BOX, spaces.Box(0, 100, (1,)), **SMALL).loss(replace(noise(), actions=100 * th.rand(6, 3, 1)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ais_coef": 0}, "nothing to learn"),
        ({"ipm": "KL"}, "Unknown ipm"),
        ({"ais_lambda": 2}, "ais_lambda must be"),
        ({"transition_share": 0}, "must be above 0"),
        ({"objective": lambda summary, _: {"size": summary.z.mean()}}, "'size' would not be trained"),
    ],
)
def test_a_learner_checks_its_settings(arguments, message):
    with pytest.raises(ValueError, match=message):
        Learner(small(AISPPO, Noise()).policy, **arguments).train([noise()])


def test_a_frozen_ais_keeps_its_vec_normalize():
    source = small(AISPPO, VecNormalize(vec(Noise, 2))).learn(32)
    options = {"ais": source.ais, "freeze_ais": True, "n_steps": 8}
    for env in (source.env, VecNormalize(vec(Noise, 2), training=False)):
        with pytest.raises(ValueError, match="needs its own VecNormalize"):
            AISPPO("MlpLstmPolicy", env, **options).learn(16)
    source.env.training = False
    assert AISPPO("MlpLstmPolicy", source.env, **options).learn(16).num_timesteps == 16
    assert (
        AISPPO("MlpLstmPolicy", source.env, ais=AIS(BOX, ACTION_SPACES[0]), n_steps=8).learn(16).ais.normaliser.stages
    )


def test_an_agent_predicts_termination_and_not_time_outs():
    for terminated in (True, False):
        model, state = small(AISPPO, Counter(terminated), learning_rate=0.01).learn(800), None
        chances = []
        for observation in range(5):
            seen = inspect(model, observation, state)
            state, chances = seen.state, [*chances, seen.termination[0]]
        assert chances == pytest.approx([0, 0, 0, 0, float(terminated)], abs=0.2)


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("options", [{}, {"ais_target": "z", "memory": "gru"}])
def test_an_agent_starts_from_a_copy(algo, freeze, options, tmp_path):
    source = small(AISPPO, Noise(), policy_kwargs=options).learn(48).ais
    source.save(tmp_path / "ais")
    model = algo(
        "MlpLstmPolicy", Noise(), n_steps=16, ais=tmp_path / "ais.zip" if freeze else source, freeze_ais=freeze
    )
    th.testing.assert_close(model.ais.state_dict(), source.state_dict(), rtol=0, atol=0)
    before = weights(model)
    model.learn(48).save(tmp_path / "model")
    with pytest.raises(ValueError, match="holds an AIS alone"):
        algo.load(tmp_path / "ais")
    model = algo.load(tmp_path / "model", Noise()).learn(48)
    th.testing.assert_close(AIS.load(tmp_path / "ais").state_dict(), source.state_dict(), rtol=0, atol=0)
    same = [th.equal(value, source.state_dict()[name]) for name, value in model.ais.state_dict().items()]
    assert all(same) == freeze and not th.equal(weights(model), before)
    assert (logged(model, "ais_reward_loss") is None) == freeze


def test_an_agent_without_an_env_takes_one_later(algo, tmp_path):
    image = spaces.Box(0, 255, (36, 36, 3), np.uint8)
    model = algo("CnnLstmPolicy", ais=AIS(image, BOX, features_extractor_kwargs={"features_dim": 8}, **SMALL))
    assert BOX.contains(model.predict(image.sample())[0])
    model.save(tmp_path / "model")
    model = algo.load(tmp_path / "model", n_steps=4)
    model.set_env(vec(Noise, 3, observation_space=image, action_space=BOX))
    assert model.learn(1).num_timesteps == 12


def test_an_ais_that_does_not_fit_is_refused(tmp_path):
    ais = small(AISPPO, Noise()).learn(16).ais
    small(AISPPO, Noise()).save(tmp_path / "model")
    for arguments, message in [
        ({"env": Counter(), "ais": ais}, "spaces do not match"),
        ({"env": VecNormalize(vec(Noise, 1)), "ais": ais}, "trained without a VecNormalize"),
        ({"ais": ais, "policy_kwargs": {"lstm_hidden_size": 8}}, "lstm_hidden_size=16"),
        ({"ais": tmp_path / "model.zip"}, r"AISPPO\.load\(path\)\.ais"),
        ({"env": Noise(), "freeze_ais": True}, "needs an AIS"),
        ({}, "needs an AIS"),
    ]:
        with pytest.raises(ValueError, match=message):
            AISPPO("MlpLstmPolicy", **arguments)
    with pytest.raises(ValueError, match="its own AIS"):
        AISPPO.load(tmp_path / "model", ais=ais)


@pytest.mark.parametrize("algorithm", [PPO, SAC])
@pytest.mark.parametrize("arguments", [{}, {"action_space": BOX}])
def test_the_extractor_in_a_stock_algorithm_points_to_the_wrapper(algorithm, arguments):
    options = {"features_extractor_class": AISFeaturesExtractor, "features_extractor_kwargs": arguments}
    with pytest.raises(ValueError, match="VecAIS"):
        algorithm("MlpPolicy", Noise(action_space=BOX), policy_kwargs=options).predict(np.zeros(3))


class Trace(Memory):
    def __init__(self, input_dim, hidden_size, decay=0.5, label="plain"):
        super().__init__()
        self.state_dim, self.output_dim, self.decay = hidden_size, 2 * hidden_size, decay
        self.write = nn.Linear(input_dim, hidden_size)
        nn.init.eye_(self.write.weight)
        self.output_dim += label == "wrong"

    def step(self, inputs, state):
        new = self.write(inputs).tanh()
        state = self.decay * state + new
        return th.cat([state, new], 1), state


def test_a_memory_of_ones_own_trains_and_survives_every_kind_of_file(algo, tmp_path):
    options = {"memory": Trace, "lstm_kwargs": {"decay": 0.9, "label": "slow"}}
    model = small(algo, vec(Noise, 2), policy_kwargs=options)
    before = model.ais.generator.memory.write.weight.clone()
    assert th.equal(before, th.eye(*before.shape))
    assert not th.equal(model.learn(64).ais.generator.memory.write.weight, before)
    for saved in (model, model.policy, model.ais):
        saved.save(tmp_path / "file.zip")
        loaded = type(saved).load(tmp_path / "file.zip")
        ais, batch = getattr(loaded, "ais", loaded), noise()
        assert ais.generator.memory.decay == 0.9 and th.equal(ais.unroll(batch), model.ais.unroll(batch))
    with pytest.raises(ValueError, match="Trace has no option 'rate'"):
        small(algo, Noise(), policy_kwargs={"memory": Trace, "lstm_kwargs": {"rate": 1}})
    with pytest.raises(ValueError, match="of its output_dim and state_dim"):
        small(algo, Noise(), policy_kwargs={"memory": Trace, "lstm_kwargs": {"label": "wrong"}})


@pytest.mark.parametrize("shape", [(1, 40, 40), (3, 37, 50), (1, 44, 44)])
def test_the_cnn_reads_every_pixel_and_a_dark_image_is_not_faint(shape):
    encoder = AIS(spaces.Box(0, 255, shape, np.uint8), spaces.Discrete(2)).generator.encoder
    images = (255 * th.rand(8, *shape)).requires_grad_()
    encoder(images)[:, :50].sum().backward()
    assert images.grad.abs().sum(0).all()
    dark = th.zeros(1, *shape, dtype=th.uint8)
    dark[..., -3:, -3:] = 255
    assert encoder(dark).std() > 0.5
