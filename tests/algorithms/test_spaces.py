"""Every ordinary space and every option of RecurrentPPO trains, and the update sees what the rollout saw."""

import inspect

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from minigrid.wrappers import ImgObsWrapper
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_ais import AISPPO, AISActorCritic
from sb3_ais.envs import MiniGridWrapper
from tests.toys import ACTION_SPACES, BOX, Noise, frozen, logged, small, vec, weights, whole_loss

IMAGE = spaces.Box(0, 255, (40, 44, 3), np.uint8)
OBSERVATION_SPACES = [
    spaces.Box(-1, 1, (2, 3), np.float64),
    spaces.Box(-5, 5, (), np.int64),
    spaces.Discrete(4, start=3),
    spaces.MultiDiscrete([3, 4]),
    spaces.MultiDiscrete([[3, 4], [2, 2]]),
    spaces.MultiBinary([2, 3]),
    IMAGE,
    spaces.Box(0, 255, (10, 10, 1), np.uint8),
    spaces.Dict(image=IMAGE, numbers=BOX, id=spaces.Discrete(3)),
    spaces.Tuple([spaces.Discrete(3), BOX]),
]


def trains_and_acts(model, env):
    before = weights(model)
    model.learn(64)
    assert weights(model).isfinite().all() and not th.equal(weights(model), before)
    action, _ = model.predict(env.reset(seed=0)[0])
    assert env.action_space.contains(action)
    return model


@pytest.mark.parametrize("space", OBSERVATION_SPACES, ids=str)
@pytest.mark.parametrize("ipm", ["kl", "mmd", "energy"])
def test_observation_spaces(algo, space, ipm):
    model = trains_and_acts(small(algo, Noise(space), ipm=ipm), Noise(space))
    assert logged(model, "ais_transition_loss") > 0 and logged(model, "ais_reward_loss") > 0
    stored = model.policy.layout.split(model.rollout_buffer.observations)
    assert all(stored[leaf.key].dtype == leaf.space.dtype for leaf in model.policy.layout.leaves)


@pytest.mark.parametrize("space", ACTION_SPACES, ids=str)
def test_action_spaces(algo, space):
    trains_and_acts(small(algo, Noise(action_space=space)), Noise(action_space=space))


@pytest.mark.parametrize(
    ("space", "extractor"),
    [(spaces.MultiDiscrete([3, 4]), FlattenExtractor), (IMAGE, NatureCNN), (OBSERVATION_SPACES[8], CombinedExtractor)],
)
def test_any_sb3_extractor(algo, space, extractor):
    model = small(algo, Noise(space), policy_kwargs={"features_extractor_class": extractor})
    assert isinstance(trains_and_acts(model, Noise(space)).policy.features_extractor.encoder.extractor, extractor)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n_lstm_layers": 2},
        {"n_lstm_layers": 2, "enable_critic_lstm": True},
        {"shared_lstm": True, "enable_critic_lstm": False},
        {"enable_critic_lstm": False},
        {"share_features_extractor": False},
        {"lstm_kwargs": {"bias": False}, "activation_fn": th.nn.ELU, "net_arch": [8, 8]},
        {"memory": "gru", "n_lstm_layers": 2, "optimizer_class": th.optim.RMSprop},
        {"memory": "legendre", "net_arch": []},
    ],
    ids=str,
)
def test_the_update_reproduces_the_rollout(algo, options):
    model = small(algo, vec(Noise, 3), policy_kwargs=options, n_steps=19, batch_size=20, bptt_steps=8, **frozen(algo))
    model.policy.action_net.weight.data.normal_(0, 1)
    model.learn(3 * 19 * 3)
    assert abs(logged(model, "approx_kl")) < 1e-8
    # Padding changes no figure: the mean over one minibatch of all sequences is the mean over the rollout.
    buffer = model.rollout_buffer
    _, logs = whole_loss(model)
    if algo is AISPPO:
        assert logs["value_loss"] == pytest.approx(np.square(buffer.returns - buffer.values).mean(), rel=1e-4)


@pytest.mark.parametrize(
    ("options", "trains_ais", "remembers"),
    [
        ({}, True, True),
        ({"shared_lstm": True, "enable_critic_lstm": False}, False, True),
        ({"shared_lstm": False}, False, True),
        ({"enable_critic_lstm": False}, False, False),
    ],
)
def test_the_critic_options_mean_what_they_do_in_recurrent_ppo(options, trains_ais, remembers):
    policy = small(AISPPO, Noise(), policy_kwargs=options).policy
    state = policy.initial_state(2)
    state[:, : sum(policy.state_sizes[:2])].normal_()
    values = policy.predict_values(th.ones(2, 3), state, th.zeros(2))
    assert (not th.allclose(values[0], values[1])) == remembers
    values.sum().backward()
    assert (policy.features_extractor.memory.layers[0].weight.grad is not None) == trains_ais


def test_arguments_and_logger_keys_are_recurrent_ppos():
    ours, theirs = (list(inspect.signature(cls).parameters) for cls in (AISPPO, RecurrentPPO))
    assert ours[: len(theirs)] == theirs
    arguments = {"n_steps": 8, "batch_size": 8, "n_epochs": 2, "clip_range_vf": 0.3, "seed": 0}
    ours, theirs = (cls("MlpLstmPolicy", "Pendulum-v1", **arguments).learn(8) for cls in (AISPPO, RecurrentPPO))
    extra = {"train/ais_reward_loss", "train/ais_termination_loss", "train/ais_transition_loss"}
    assert set(ours.logger.name_to_value) == set(theirs.logger.name_to_value) | extra
    assert logged(ours, "n_updates") == logged(theirs, "n_updates")


def test_a_linear_schedule_never_turns_negative(algo):
    assert logged(small(algo, Noise(), learning_rate=lambda progress: progress).learn(20), "learning_rate") == 0


def test_target_kl_stops_an_update():
    assert logged(small(AISPPO, Noise(), n_epochs=50, learning_rate=0.05, target_kl=1e-4).learn(16), "n_updates") < 5


@pytest.mark.parametrize("squash", [False, True])
def test_state_dependent_noise(algo, squash):
    env = Noise(action_space=spaces.Box(10, 20, (1,), np.float32))
    model = small(algo, env, use_sde=True, sde_sample_freq=1, policy_kwargs={"squash_output": squash}, **frozen(algo))
    trained = model.learn(96, progress_bar=True)
    assert abs(logged(trained, "approx_kl")) < 1e-6
    assert not squash or (min(env.taken) < 12 and max(env.taken) > 18)


def gradient_steps(model, total_timesteps):
    before = weights(model)
    model.learn(total_timesteps)
    assert weights(model).isfinite().all() and not th.equal(weights(model), before)
    return int(model.policy.optimizer.state[model.policy.action_net.weight]["step"])


@pytest.mark.parametrize(("n_envs", "n_steps", "minibatches"), [(1, 512, 8), (3, 160, 8), (7, 64, 7), (100, 32, 8)])
def test_default_batches_suit_any_number_of_envs(n_envs, n_steps, minibatches):
    model = AISPPO("MlpLstmPolicy", vec(Noise, n_envs))
    assert gradient_steps(model, 1) == 10 * minibatches and model.num_timesteps == n_steps * n_envs


@pytest.mark.parametrize(("n_envs", "n_steps", "minibatches"), [(1, 64, 1), (3, 32, 2), (100, 32, 13)])
def test_the_actor_critics_default_batches(n_envs, n_steps, minibatches):
    model = AISActorCritic("MlpLstmPolicy", vec(Noise, n_envs))
    assert gradient_steps(model, 1) == minibatches and model.num_timesteps == n_steps * n_envs


@pytest.mark.parametrize(("n_steps", "batch_size", "steps"), [(17, 16, 6), (1, 1, 40), (5, None, 8), (8, 1000, 5)])
def test_awkward_batches(algo, n_steps, batch_size, steps):
    model = small(algo, Noise(), n_steps=n_steps, batch_size=batch_size)
    assert gradient_steps(model, 40) == steps * model.n_epochs


@pytest.mark.parametrize("space", [BOX, spaces.Box(0, 9, (3,), np.int64), spaces.Box(0, 255, (3,), np.uint8)], ids=str)
def test_vec_normalize(algo, space):
    env, shown = VecNormalize(vec(Noise, 2, observation_space=space)), []
    model = small(algo, env).learn(32, lambda variables, _: shown.append(variables["new_obs"]) or True)
    np.testing.assert_array_equal(model.rollout_buffer.observations[1:], shown[:-1])
    np.testing.assert_array_equal(model.rollout_buffer.reward_targets[-1], env.get_original_reward().astype(np.float32))
    assert gradient_steps(model, 32) > 0 and (np.array(shown) % 1).any()


def has_cnn(model):
    return any(isinstance(module, th.nn.Conv2d) for module in model.policy.modules())


@pytest.mark.parametrize("shape", [(3, 40, 44), (40, 44, 3), (1, 36, 36)])
@pytest.mark.parametrize("source", ["VecNormalize", "floats", "normalized_image", "normalize_images"])
def test_an_image_gets_a_cnn_whatever_its_dtype(shape, source):
    space = spaces.Box(0, 255, shape, np.uint8) if source == "VecNormalize" else spaces.Box(0, 1, shape)
    env = vec(Noise, 2, observation_space=space)
    options = {
        "normalized_image": {"features_extractor_kwargs": {"normalized_image": True}},
        "normalize_images": {"normalize_images": False},
    }.get(source)
    model = small(AISPPO, VecNormalize(env) if source == "VecNormalize" else env, "CnnLstmPolicy", options)
    assert has_cnn(model) and gradient_steps(model, 32) > 0


def test_minigrid_views_under_vec_normalize_are_numbers():
    env = VecNormalize(make_vec_env("MiniGrid-Empty-5x5-v0", 2, wrapper_class=ImgObsWrapper))
    model = small(AISPPO, env)
    assert gradient_steps(model, 64) > 0 and model.policy.layout.leaves[0].kind != "categorical"


@pytest.mark.parametrize("env_id", ["MiniGrid-Empty-5x5-v0", "MiniGrid-Fetch-5x5-N2-v0", "BabyAI-GoToLocal-v0"])
def test_raw_minigrid(algo, env_id, tmp_path):
    env = gym.make(env_id)
    model = trains_and_acts(small(algo, gym.make(env_id)), env)
    model.save(tmp_path / "model")
    raw, flat = env.reset(seed=1)[0], MiniGridWrapper(env).reset(seed=1)[0]
    for loaded in (algo.load(tmp_path / "model"), algo.load(tmp_path / "model", env)):
        states = (m.predict(o, None, [True], deterministic=True)[1] for m, o in ((loaded, raw), (model, flat)))
        np.testing.assert_array_equal(*states)
    assert loaded.learn(16).num_timesteps == 16


@pytest.mark.parametrize("view", [3, 7])
@pytest.mark.parametrize("policy", ["MlpLstmPolicy", "CnnLstmPolicy"])
def test_minigrid_views_declared_as_images_are_categories(algo, view, policy, tmp_path):
    def make():
        return ImgObsWrapper(gym.make("MiniGrid-DoorKey-5x5-v0", agent_view_size=view))

    model = trains_and_acts(small(algo, make(), policy), make())
    (leaf,) = model.policy.layout.leaves
    channels = np.moveaxis(leaf.counts.reshape(leaf.shape), 2 if view == 3 else 0, 0)
    assert [set(channel.ravel()) for channel in channels] == [{11}, {6}, {4}]
    model.save(tmp_path / "model")
    model.env.seed(5)
    in_training, in_enjoy = model.env.reset(), make().reset(seed=5)[0]
    states = (
        model.predict(in_training, deterministic=True)[1],
        algo.load(tmp_path / "model").predict(in_enjoy, deterministic=True)[1],
    )
    np.testing.assert_array_equal(*states)


def test_stacked_and_filtered_minigrid_views_are_categories():
    stacked = VecFrameStack(make_vec_env("MiniGrid-Empty-5x5-v0", wrapper_class=ImgObsWrapper), 2)
    filtered = gym.wrappers.FilterObservation(gym.make("MiniGrid-Empty-5x5-v0"), ["image", "direction"])
    for env in (stacked, filtered):
        assert {leaf.kind for leaf in small(AISPPO, env).learn(32).policy.layout.leaves} == {"categorical"}
