import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ais import AIS, AISPPO
from sb3_ais.analysis import inspect
from sb3_ais.envs import MiniGridWrapper, VecAIS
from tests.toys import ACTION_SPACES, BOX, SEED, Counter, Cue, Noise, recent_return, small, vec

IMAGE = spaces.Box(0, 255, (36, 36, 3), np.uint8)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Noise(BOX, ACTION_SPACES[3]),
        lambda: Noise(spaces.Dict(image=IMAGE, ids=spaces.MultiDiscrete([30, 40, 50])), ACTION_SPACES[1]),
        lambda: Noise(spaces.Tuple([spaces.Discrete(3), BOX]), ACTION_SPACES[5]),
        lambda: MiniGridWrapper(gym.make("MiniGrid-Fetch-5x5-N2-v0", max_steps=7)),
    ],
)
def test_its_observations_are_the_agents_z_to_the_end_of_each_episode(make):
    model = small(AISPPO, make()).learn(32)
    wrapped, plain = VecAIS(vec(make, 1), model.ais), vec(make, 1)
    z, observation, state, endings = wrapped.reset(), plain.reset(), None, 0
    for _ in range(30):
        action = np.array([plain.action_space.sample()])
        seen = inspect(model, observation, state, action=action)
        np.testing.assert_allclose(z, seen.z, atol=1e-4)
        (z, *_, (info,)), (observation, _, done, (expected,)) = wrapped.step(action), plain.step(action)
        state, endings = None if done[0] else seen.state, endings + done[0]
        if done[0]:
            last = inspect(model, expected["terminal_observation"], seen.state).z[0]
            np.testing.assert_allclose(info["terminal_observation"], last, atol=1e-4)
    assert endings > 1 and z.dtype == np.float32


def test_it_repeats_the_vec_normalize_of_training(tmp_path):
    def make():
        return vec(Noise, 2, observation_space=spaces.Box(500, 900, (3,)))

    model = small(AISPPO, VecNormalize(make())).learn(64)
    model.ais.save(tmp_path / "ais")
    normalised = model.env.normalize_obs(make().reset())
    np.testing.assert_allclose(VecAIS(make(), tmp_path / "ais").reset(), inspect(model, normalised).z, atol=1e-4)


def test_a_last_observation_outside_the_space_is_replaced():
    def make():
        env = Counter(terminated=True)
        env.observation_space = spaces.Discrete(5)
        return env

    env = VecAIS(vec(make, 2), AIS(spaces.Discrete(5), spaces.Discrete(2)))
    env.reset()
    *_, (z, *_), (*_, infos) = (env.step(np.zeros(2, int)) for _ in range(5))
    np.testing.assert_array_equal([info["terminal_observation"] for info in infos], z)


@pytest.mark.parametrize(
    ("algorithm", "space", "options"),
    [(A2C, ACTION_SPACES[4], {}), (DQN, ACTION_SPACES[0], {"buffer_size": 200}), (SAC, BOX, {"buffer_size": 200})],
)
def test_stock_algorithms_train_on_it(algorithm, space, options):
    model = algorithm("MlpPolicy", VecAIS(vec(Noise, 2, action_space=space), AIS(BOX, space)), **options)
    before = model.policy.parameters_to_vector()
    assert 0 < abs(model.learn(120).policy.parameters_to_vector() - before).max() < 1


def test_it_gives_stock_ppo_a_memory():
    ais = AISPPO("MlpLstmPolicy", vec(Cue, 8, delay=2), seed=SEED).learn(15_000).ais
    model = PPO("MlpPolicy", VecAIS(vec(Cue, 8, delay=2), ais), n_steps=64, batch_size=256, seed=SEED)
    assert recent_return(model.learn(6000)) > 0.8


def test_what_does_not_fit_is_refused():
    ais = AIS(BOX, ACTION_SPACES[0])
    with pytest.raises(TypeError, match="make_vec_env"):
        VecAIS(Noise(), ais)
    with pytest.raises(TypeError, match=r"model\.ais"):
        VecAIS(vec(Noise, 1), small(AISPPO, Noise()))
    with pytest.raises(ValueError, match="Wrap it as it was"):
        VecAIS(vec(Counter, 1), ais)
    with pytest.raises(ValueError, match="outside the VecAIS"):
        VecAIS(VecNormalize(vec(Noise, 1)), ais)
