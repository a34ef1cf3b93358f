import gymnasium as gym
import numpy as np
import pytest
from minigrid.core.world_object import Lava
from minigrid.envs import EmptyEnv
from minigrid.utils.baby_ai_bot import BabyAIBot
from minigrid.wrappers import FullyObsWrapper, ImgObsWrapper, RGBImgPartialObsWrapper
from sb3_contrib import RecurrentPPO
from stable_baselines3 import A2C
from stable_baselines3.common.monitor import load_results

from sb3_ais.envs import MiniGridVecEnv, MiniGridWrapper, PreviousReward, make_minigrid_vec_env, minigrid_vec
from tests.envs.twins import ALL_IDS, EVERY_TASK, both, step_both

SOME_IDS = [
    "MiniGrid-Dynamic-Obstacles-6x6-v0",
    "MiniGrid-MemoryS7-v0",
    "MiniGrid-ObstructedMaze-1Dlhb-v0",
    "MiniGrid-KeyCorridorS3R2-v0",
    "MiniGrid-PutNear-6x6-N2-v1",
    "BabyAI-PutNextS5N2Carrying-v1",
    *np.random.default_rng(0).choice([name for name in ALL_IDS if name.startswith("Mini") and "WFC" not in name], 10),
]
EMPTY = "MiniGrid-Empty-Random-6x6-v0"


@pytest.mark.parametrize("env_id", ALL_IDS if EVERY_TASK else list(map(str, SOME_IDS)))
def test_it_equals_minigrid_step_for_step(env_id, monkeypatch):
    try:
        gym.make(env_id).reset(seed=0)
    except FileNotFoundError:
        pytest.skip("MiniGrid's wheel lacks this task's pattern files")
    fast, plain = both(env_id, 4)
    rng, episodes = np.random.default_rng(0), 0
    write_views, left_to_minigrid = minigrid_vec.write_views, []

    def counting(games, first, last, *rest):
        stop = write_views(games, first, last, *rest)
        left_to_minigrid.append(stop < last)
        return stop

    monkeypatch.setattr(minigrid_vec, "write_views", counting)
    for step in range(400):
        if step % 150 == 149:
            for env in (fast, plain):
                env.envs[step // 150].unwrapped.step_count = 10**6
        actions = rng.choice(7, 4, p=[0.14, 0.14, 0.32, 0.14, 0.08, 0.16, 0.02]) % fast.action_space.n
        episodes += step_both(fast, plain, actions)[2].sum()
    assert episodes >= 2
    assert len(left_to_minigrid) == 400 + episodes and not any(left_to_minigrid)


@pytest.mark.parametrize(
    "env_id", ["BabyAI-KeyCorridorS3R3-v0", "BabyAI-BlockedUnlockPickup-v0", "BabyAI-UnlockLocal-v0"]
)
def test_it_equals_minigrid_on_solutions_that_unlock_and_carry(env_id):
    fast, plain = both(env_id, 1)
    for _ in range(3):
        bot, done, taken = BabyAIBot(plain.envs[0]), False, set()
        while not done:
            taken.add(action := int(bot.replan()))
            _, (reward,), (done,), _ = step_both(fast, plain, [action])
        assert reward > 0 and {3, 5} <= taken


def test_it_equals_minigrid_when_boxes_are_opened():
    fast, plain = both("MiniGrid-ObstructedMaze-1Dlh-v0", 8)
    rng, keys_carried = np.random.default_rng(1), 0
    for _ in range(400):
        observation, *_ = step_both(fast, plain, rng.choice([0, 1, 2, 2, 3, 4, 5, 5], 8))
        keys_carried += (observation[:, :147].reshape(8, 7, 7, 3)[:, 3, 6, 0] == 5).sum()
    assert keys_carried > 0


@pytest.mark.parametrize("view", [3, 5, 11])
def test_env_kwargs(view):
    fast, plain = both("MiniGrid-FourRooms-v0", 2, env_kwargs={"agent_view_size": view, "max_steps": 9})
    for actions in np.random.default_rng(0).integers(3, size=(30, 2)):
        assert step_both(fast, plain, actions)[0].shape == (2, 3 * view * view + 1)


def test_it_is_a_full_vec_env(tmp_path):
    fast, plain = both(EMPTY, 2)
    step_both(fast, plain, [2, 1])
    np.testing.assert_array_equal(fast.render(), plain.render())
    np.testing.assert_equal(fast.env_method("gen_obs"), plain.env_method("gen_obs"))
    assert fast.get_attr("step_count") == [1, 1]
    for env in (fast, plain):
        env.env_method("reset", seed=9, indices=0)
        env.env_method("put_obj", Lava(), 2, 2)
    for actions in np.random.default_rng(0).integers(3, size=(200, 2)):
        step_both(fast, plain, actions)
    assert fast.env_method("get_episode_rewards") == plain.env_method("get_episode_rewards")
    for env in (fast, plain):
        env.seed(11)
    np.testing.assert_array_equal(fast.reset(), plain.reset())
    step_both(fast, plain, [2, 2])

    env = make_minigrid_vec_env(EMPTY, 2, 0, monitor_dir=str(tmp_path), env_kwargs={"max_steps": 5})
    with pytest.raises(RuntimeError, match="reset"):
        env.step(np.zeros(2, int))
    model = A2C("MlpPolicy", env).learn(40)
    assert len(load_results(tmp_path)) == len(model.ep_info_buffer) >= 8


def test_recurrent_ppo_takes_it_with_its_own_policy(tmp_path):
    env = make_minigrid_vec_env(EMPTY, 2)
    RecurrentPPO("MlpLstmPolicy", env, n_steps=4, n_epochs=1).learn(8).save(tmp_path / "model")
    assert RecurrentPPO.load(tmp_path / "model", env).predict(env.reset())[0].shape == (2,)
    assert type(env.observation_space.sample()) is np.ndarray


def test_what_it_cannot_honour_is_kept():
    class Custom(EmptyEnv):
        pass

    with pytest.warns(UserWarning, match="the wrapper PreviousReward"):
        assert "previous_reward" in make_minigrid_vec_env(EMPTY, wrapper_class=PreviousReward).reset()
    with pytest.warns(UserWarning, match="the wrapper .*TimeLimit"):
        env = make_minigrid_vec_env(EMPTY, env_kwargs={"max_episode_steps": 1})
    env.reset()
    assert env.step(np.zeros(1, int))[2].all()
    with pytest.warns(UserWarning, match="not one of MiniGrid's own"):
        assert not isinstance(make_minigrid_vec_env(Custom), MiniGridVecEnv)
    with pytest.raises(ValueError, match="cannot honour an env without MiniGridWrapper"):
        MiniGridVecEnv([lambda: ImgObsWrapper(gym.make(EMPTY))])


@pytest.mark.parametrize("env_id", ["MiniGrid-Fetch-5x5-N2-v0", "MiniGrid-PutNear-6x6-N2-v1", "BabyAI-GoToLocal-v0"])
def test_missions_that_vary_become_tokens(env_id):
    env, raw, pairs = MiniGridWrapper(gym.make(env_id)), gym.make(env_id), set()
    for seed in range(30):
        (flat, _), (original, _) = env.reset(seed=seed), raw.reset(seed=seed)
        assert env.observation_space.contains(flat)
        assert flat[:148].tolist() == [*original["image"].ravel(), original["direction"]]
        pairs.add((original["mission"], flat[148:].tobytes()))
    assert len(pairs) == len({mission for mission, _ in pairs}) == len({tokens for _, tokens in pairs}) > 5
    assert MiniGridWrapper(raw, mission=False).observation_space.shape == (148,)
    with pytest.raises(ValueError, match="not in the env's mission space"):
        env.observation(original | {"mission": "sing"})


def test_the_wrapper_takes_ids_and_refuses_pixels():
    full = MiniGridWrapper(FullyObsWrapper(gym.make(EMPTY)))
    assert all(full.observation_space.contains(full.reset(seed=seed)[0]) for seed in range(10))
    for wrapper in (RGBImgPartialObsWrapper, ImgObsWrapper):
        with pytest.raises(ValueError, match="needs MiniGrid's own image"):
            MiniGridWrapper(wrapper(gym.make(EMPTY)))
