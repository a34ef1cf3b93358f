import collections

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from minigrid.core.constants import OBJECT_TO_IDX
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecEnvWrapper

from sb3_ais import AISPPO, NoveltyBonus, novelty
from sb3_ais.envs import MiniGridWrapper, PreviousReward
from tests.toys import Counter, Noise, small, vec

SPACE = spaces.MultiDiscrete([3, 2, 4], start=[1, 0, -2])


def plain_bonuses(observations, starts, bonus, penalty):
    """The bonus for arriving at each observation, from its definition."""
    counts, total, novel_steps = collections.Counter(), 0.0, 0.0
    episodes = [[] for _ in observations[0]]
    for step, start in zip(observations, starts, strict=True):
        raw, repeats = [], []
        for episode, observation, begins in zip(episodes, map(tuple, step), start, strict=True):
            if begins:
                episode.clear()
            new = set(enumerate(observation)).difference(*map(enumerate, episode))
            counts.update(new)
            raw.append(0 if begins else sum(1 / counts[feature] for feature in new))
            repeats.append(observation in episode)
            episode.append(observation)
        if any(raw):
            total, novel_steps = novelty.DECAY * total + sum(raw), novelty.DECAY * novel_steps + np.count_nonzero(raw)
        yield bonus * np.minimum(novelty.CAP, np.array(raw) * novel_steps / (total or 1)) - penalty * np.array(repeats)


def test_the_bonus_follows_its_definition(algo):
    model = small(algo, vec(Noise, 3, observation_space=SPACE), n_steps=64).learn(1, NoveltyBonus(0.5, 0.1))
    buffer = model.rollout_buffer
    expected = np.array(list(plain_bonuses(buffer.observations, buffer.episode_starts, 0.5, 0.1)))[1:]
    assert (expected > 0).any() and (expected < 0).any()
    np.testing.assert_allclose((buffer.rewards - buffer.reward_targets)[:-1], expected, atol=1e-5)


def test_it_reaches_only_the_returns():
    model = small(AISPPO, PreviousReward(Counter())).learn(16, NoveltyBonus(1.0))
    buffer = model.rollout_buffer
    assert buffer.rewards.max() > 1 and (buffer.reward_targets == 1).all()
    assert set(buffer.observations["previous_reward"].ravel()) == {0, 1}
    assert {episode["r"] for episode in model.ep_info_buffer} == {5}
    assert len(model.novelty_state["counts"]) == 6


@pytest.mark.parametrize(
    ("cls", "policy"), [(AISPPO, "MlpLstmPolicy"), (RecurrentPPO, "MlpLstmPolicy"), (PPO, "MlpPolicy")]
)
def test_any_algorithm_gets_it_and_its_counts_survive_saving(cls, policy, tmp_path):
    model = cls(policy, Counter(terminated=True), n_steps=20, batch_size=20, n_epochs=1).learn(20, NoveltyBonus(1.0))
    assert model.rollout_buffer.rewards.max() > 1
    model.save(tmp_path / "model")
    resumed = cls.load(tmp_path / "model", Counter(terminated=True)).learn(
        20, NoveltyBonus(), reset_num_timesteps=False
    )
    assert resumed.novelty_state["counts"][1] == 2 * model.novelty_state["counts"][1] == 8


def test_it_resumes_after_new_minigrid_objects_were_registered(tmp_path, monkeypatch):
    model = small(AISPPO, gym.make("MiniGrid-Empty-5x5-v0")).learn(32, NoveltyBonus())
    model.save(tmp_path / "model")
    monkeypatch.setitem(OBJECT_TO_IDX, "sand", 11)
    resumed = AISPPO.load(tmp_path / "model", gym.make("MiniGrid-Empty-5x5-v0")).learn(32, NoveltyBonus())
    before, after = (m.novelty_state["counts"] for m in (model, resumed))
    assert (after >= before).all() and after.sum() > before.sum()


def test_boxes_need_limits():
    buffer = small(AISPPO, Noise()).learn(16, NoveltyBonus()).rollout_buffer
    assert (buffer.rewards > buffer.reward_targets).any()
    with pytest.raises(ValueError, match="finite limits"):
        small(AISPPO, "CartPole-v1").learn(16, NoveltyBonus())
    with pytest.raises(ValueError, match="at least 0"):
        NoveltyBonus(-1)


def test_it_is_not_rounded_into_integer_rewards():
    class Whole(VecEnvWrapper):
        def reset(self):
            return self.venv.reset()

        def step_wait(self):
            observations, rewards, dones, infos = self.venv.step_wait()
            return observations, rewards.astype(int), dones, infos

    with pytest.raises(TypeError, match="return floats"):
        PPO("MlpPolicy", Whole(vec(Counter, 1)), n_steps=64).learn(1, NoveltyBonus())
    found = [small(AISPPO, wrap(vec(Counter, 1))).learn(16, NoveltyBonus()) for wrap in (Whole, lambda venv: venv)]
    np.testing.assert_allclose(*(model.rollout_buffer.rewards for model in found), rtol=1e-6)
    env = MiniGridWrapper(gym.make("MiniGrid-Empty-5x5-v0"))
    env.reset(seed=0)
    assert type(env.step(0)[1]) is float  # Or a ``SubprocVecEnv`` would make an array of integers
