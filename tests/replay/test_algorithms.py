"""AISSAC and AISDQN as SB3's users know such algorithms."""

import inspect

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN, SAC, HerReplayBuffer
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_ais import AISDQN, AISPPO, AISSAC, Agent, NoveltyBonus
from sb3_ais.analysis import export_onnx
from sb3_ais.networks.replay_policies import QPolicy
from tests.backends.test_tapes import IDS, IMAGE, MIXED, assert_same_gradient
from tests.toys import ACTION_SPACES, BOX, SEED, Aim, Cue, Masked, Noise, replaying, stored, vec, weights


@pytest.mark.parametrize(("ours", "theirs"), [(AISSAC, SAC), (AISDQN, DQN)])
def test_they_take_sb3s_arguments_and_log_its_keys(ours, theirs):
    names = list(inspect.signature(theirs).parameters)
    assert list(inspect.signature(ours).parameters)[: len(names)] == names

    class Keys(KVWriter, set):
        def write(self, values, *_):
            self.update(values)

    def keys(model):
        model.set_logger(Logger(None, [written := Keys()]))
        model.learn(80)
        return written

    env = Noise(action_space=ACTION_SPACES[2 if ours is AISSAC else 0])
    assert keys(theirs("MlpPolicy", env, learning_starts=20, batch_size=8, train_freq=8)) < keys(replaying(ours, env))


CASES = {
    "sac": (AISSAC, {"action_space": ACTION_SPACES[2]}, {"replay_buffer_kwargs": {"priority": 1}}),
    "sac on ids": (AISSAC, {"observation_space": IDS, "action_space": ACTION_SPACES[3]}, {"ent_coef": 0}),
    "three critics": (AISSAC, {"observation_space": MIXED, "action_space": spaces.Box(0, 9, (1,))}, {"ais_coef": 0}),
    "dqn": (AISDQN, {}, {"replay_buffer_kwargs": {"priority": 1}}),
    "several choices": (AISDQN, {"observation_space": MIXED, "action_space": ACTION_SPACES[4]}, {}),
    "image": (AISDQN, {"observation_space": IMAGE}, {}),
    "switches": (AISDQN, {"observation_space": spaces.Tuple([BOX, IDS]), "action_space": ACTION_SPACES[5]}, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_kernels_give_the_references_gradient(case, seeded, exact):
    algo, spaces, options = CASES[case]
    networks = {"n_critics": 3, "net_arch": [20, 9]} if case == "three critics" else {}
    model = replaying(algo, vec(Noise, 3, **spaces), networks, **options).learn(96)
    with th.no_grad():
        for parameter in model.policy.parameters():
            parameter += 0.05 * th.randn_like(parameter)
    block, _ = model.make_targets().block(model._objective(), 3, 4, np.random.default_rng(0))
    assert_same_gradient(model, block, fused=case != "switches")


def test_the_actor_trains_neither_the_memory_nor_the_critics():
    model = replaying(AISSAC, Noise(action_space=BOX), backend="reference").learn(40)
    batch = model.make_targets().block(model._objective(), 1, 4, np.random.default_rng(0))[0].sequences
    terms, named = model.objective(model.policy.unroll(batch), batch), dict(model.policy.named_parameters())
    for term, expected in {"actor_loss": {"mlp_extractor", "action_net"}, "critic_loss": {"ais", "critics"}}.items():
        grads = th.autograd.grad(terms[term].value, list(named.values()), allow_unused=True)
        assert {name.split(".")[0] for name, grad in zip(named, grads, strict=True) if grad is not None} == expected


@pytest.mark.parametrize(("algo", "task"), [(AISSAC, Aim), (AISDQN, Cue)])
def test_they_learn_to_remember_in_any_units(algo, task):
    env = vec(task, 4, delay=2, reward=1e-4, scale=1e5)
    model = replaying(algo, env, gradient_steps=16, batch_size=64, learning_rate=0.003, gamma=0.9).learn(1600)
    assert evaluate_policy(model, env, 40)[0] > 0.9e-4


@pytest.mark.parametrize("space", [ACTION_SPACES[index] for index in (0, 4, 5)], ids=str)
def test_masks_are_obeyed(space):
    env = vec(Masked, 2, action_space=space)
    model = replaying(AISDQN, env, exploration_final_eps=0.5).learn(100)
    evaluate_policy(model, env, 4, deterministic=False), evaluate_policy(model, env, 4)
    assert env.get_attr("violations") == [0, 0]


def test_a_saved_model_its_policy_and_its_export_act_the_same(pair, tmp_path):
    import onnxruntime

    algo, space = pair
    env = VecNormalize(VecFrameStack(vec(Noise, 2, action_space=space), 2))
    model, raw = replaying(algo, env, learning_rate=0.01).learn(100), np.random.default_rng(0).normal(size=(9, 6))
    expected = model.predict(env.normalize_obs(raw), deterministic=True)[0]
    model.save(tmp_path / "model"), model.policy.save(tmp_path / "policy"), export_onnx(model, tmp_path / "onnx")
    for twin in (algo.load(tmp_path / "model"), type(model.policy).load(tmp_path / "policy")):
        np.testing.assert_allclose(Agent(twin).act(raw), expected, atol=1e-5)
    inputs = {"raw_observation": raw.astype(np.float32), "state": model.policy.initial_state(9).numpy()}
    found = onnxruntime.InferenceSession(tmp_path / "onnx").run(None, inputs | {"episode_start": np.ones(9, bool)})
    np.testing.assert_allclose(found[0], expected, atol=1e-4)


def test_a_frozen_ais_stays_as_it_is(pair):
    algo, space = pair
    env = Noise(action_space=space)
    ais = replaying(algo, env).learn(40).ais
    model = algo("MlpLstmPolicy", env, ais=ais, freeze_ais=True, learning_starts=20, train_freq=30, gradient_steps=2)
    before = weights(model)
    th.testing.assert_close(model.learn(60).ais.state_dict(), ais.state_dict(), atol=0, rtol=0)
    th.testing.assert_close(model.target_policy.ais.state_dict(), ais.state_dict())
    assert not th.equal(weights(model), before)


def test_the_slow_copy_follows_as_in_sb3():
    model = replaying(AISDQN, Noise(), target_update_interval=48).learn(48)
    slow = th.nn.utils.parameters_to_vector(model.target_policy.parameters())
    twin = replaying(AISDQN, Noise(), target_update_interval=48).learn(
        48, lambda state, _: state["self"].num_timesteps < 48
    )
    assert th.equal(slow, weights(twin)) and not th.equal(slow, weights(model))
    model = replaying(AISSAC, Noise(action_space=BOX), tau=0.25, target_update_interval=2, learning_starts=8)
    before = weights(model)
    slow = th.nn.utils.parameters_to_vector(model.learn(16).target_policy.parameters())
    th.testing.assert_close(slow, before.lerp(weights(model), 0.25))


def test_exploration():
    model = replaying(AISDQN, Noise(), exploration_fraction=1, exploration_final_eps=0.2)
    assert model.learn(80, lambda state, _: state["self"].num_timesteps < 40).exploration_rate == pytest.approx(0.6)
    noise, env = NormalActionNoise(np.full(3, 9.0), np.zeros(3)), vec(Noise, 2, action_space=BOX)
    replaying(AISSAC, env, action_noise=noise).learn(64)
    assert (np.array(env.get_attr("taken")) == 1).all()
    model = replaying(AISSAC, Noise(action_space=BOX), use_sde=True, use_sde_at_warmup=True, sde_sample_freq=4)
    before = model.policy.log_std.clone()
    assert not th.equal(model.learn(64, log_interval=1).policy.log_std, before)


def test_updates_by_episode_and_the_bonus():
    env = gym.make("MiniGrid-Empty-5x5-v0", max_steps=7)
    model = replaying(AISDQN, env, train_freq=(2, "episode"), gradient_steps=-1, learning_starts=0, seed=SEED)
    batch = stored(model.learn(10, NoveltyBonus()))
    assert model._episode_num == 2 and model._n_updates == model.num_timesteps
    assert (batch.rewards != batch.reward_targets).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replay_buffer_class": HerReplayBuffer}, "trains on sequences"),
        ({"replay_buffer_kwargs": {"alpha": 1}}, "no option 'alpha'"),
        ({"replay_buffer_kwargs": {"priority": -1}}, "priority must be"),
        ({"bptt_steps": 12}, "multiple of 8"),
        ({"train_freq": (1, "epoch")}, "unit of train_freq"),
        ({"n_steps": 0}, "n_steps must be"),
        ({"tau": 2}, "tau must be"),
        ({"policy_kwargs": {"enable_critic_lstm": True}}, "remove enable_critic_lstm"),
        ({"policy_kwargs": {"net_arch": {"q": [8]}}}, "no part 'q'"),
    ],
)
def test_bad_arguments_are_refused(pair, options, message):
    with pytest.raises(ValueError, match=message):
        replaying(pair[0], Noise(action_space=pair[1]), **options)


def test_the_wrong_algorithm_is_named():
    for algo, space, message in ((AISSAC, ACTION_SPACES[0], "use AISDQN"), (AISDQN, BOX, "use AISSAC")):
        with pytest.raises(ValueError, match=message):
            replaying(algo, Noise(action_space=space))
    with pytest.raises(ValueError, match="cannot use the policy 'QPolicy'"):
        AISPPO(QPolicy, Noise())


def test_only_an_untrained_model_warms_up_at_random():
    env = Noise(action_space=spaces.Box(-1, 1, (1,)))
    model = replaying(AISSAC, env)
    model.policy.action_net.bias.data[:] = th.tensor([9.0, -9.0])
    for lowest in (-1, 0.9):
        env.taken.clear()
        model.learn(64)
        assert lowest < np.min(env.taken[:12]) < lowest + 1


def test_the_default_step_size_falls_with_the_gradient_steps_and_survives_loading(pair, tmp_path):
    algo, actions = pair
    model = replaying(algo, Noise(action_space=actions))
    model._n_updates = 12_000
    model.save(tmp_path / "model")
    model = algo.load(tmp_path / "model", model.env).learn(24)
    assert model.policy.optimizer.param_groups[0]["lr"] == pytest.approx(algo.first_rate / 2)


def test_weights_from_a_file_keep_the_unit_of_their_values(pair, tmp_path):
    def paying(factor):
        env = gym.wrappers.TransformReward(Noise(action_space=actions), lambda reward: factor * reward)
        return replaying(algo, env, learning_rate=0)

    def weights_in_rewards(model):
        return model.policy.value_layers()[0].weight * model.policy.value_scale

    algo, actions = pair
    source, model = paying(1000).learn(40), paying(1)
    source.save(tmp_path / "source")
    model.set_parameters(tmp_path / "source")
    th.testing.assert_close(weights_in_rewards(model.learn(40)), weights_in_rewards(source), rtol=1e-4, atol=0)


def test_given_gradient_steps_keep_their_ratio_to_the_transitions():
    assert AISDQN("MlpLstmPolicy", Noise(), gradient_steps=1, buffer_size=99).train_freq.frequency == 4
    assert AISDQN("MlpLstmPolicy", vec(Noise, 2), gradient_steps=8, buffer_size=99).train_freq.frequency == 16
