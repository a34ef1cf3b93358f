import gymnasium as gym
import pytest
from gymnasium.utils.env_checker import check_env

from sb3_ais.envs import MaskInObservation, PreviousReward
from sb3_ais.layout import Layout
from tests.toys import Counter, Masked


def test_the_previous_reward_is_shown_and_is_not_a_target():
    env = PreviousReward(Counter())
    assert env.reset()[0] == {"observation": 0, "previous_reward": 0}
    assert env.step(0)[0] == {"observation": 1, "previous_reward": 1}
    assert [leaf.key for leaf in Layout(env.observation_space).leaves if leaf.n_changing] == ["observation"]
    with pytest.raises(ValueError, match="once"):
        PreviousReward(env)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_previous_reward_takes_raw_minigrid():
    env = PreviousReward(gym.make("MiniGrid-Empty-5x5-v0"))
    assert env.observation_space.contains(env.reset()[0])
    check_env(PreviousReward(Counter()), skip_render_check=True)


def test_the_mask_in_the_observation_is_the_envs():
    env = MaskInObservation(Masked())
    assert env.reset(seed=0)[0]["action_mask"].tolist() == env.unwrapped.action_masks().tolist()
    with pytest.raises(ValueError, match="has none"):
        MaskInObservation(Counter())
