import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.wrappers import TimeLimit, TransformReward
from pytest import approx
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_ais import tabular as tb
from sb3_ais.envs import FiniteEnv, FiniteVecEnv, PreviousReward, batch_finite
from tests.tabular.random_models import dense, random_mdp, random_pomdp

IDS = [f"sb3_ais/{task}-v0" for task in tb.TASKS]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("env_id", IDS)
def test_gymnasiums_checker(env_id):
    check_env(gym.make(env_id).unwrapped)


@pytest.mark.parametrize(("env_id", "value"), list(zip(IDS, [-606.67, -83.33, 0.0611, 3.7726, -0.5167], strict=True)))
def test_random_play_earns_the_published_value(env_id, value):
    rng, env, returns = np.random.default_rng(0), batch_finite(make_vec_env(env_id, 100, seed=0)), []
    discount = env.get_attr("model")[0].discount
    for _ in range(8):
        env.reset()
        total, going = np.zeros(100), np.ones(100, bool)
        for step in range(200):
            _, reward, done, _ = env.step(rng.integers(env.action_space.n, size=100))
            total += discount**step * reward * going
            going &= ~done
        returns.extend(total)
    assert np.mean(returns) == approx(value, abs=3.5 * np.std(returns) / 800**0.5)


def test_steps_follow_the_model_and_pay_the_drawn_reward():
    base, reward = random_pomdp(2), np.arange(64).reshape(2, 4, 4, 2)
    model = tb.POMDP(base.transition, base.observation, reward, 0.9, start_observation=base.start_observation)
    env, steps, firsts = FiniteEnv(model), np.zeros(reward.shape), np.zeros((4, 2))
    env.reset(seed=0)
    for action in [0, 1] * 5000:
        obs, state = env.reset()[0], env.state
        firsts[state, obs] += 1
        obs, paid, *_ = env.step(action)
        assert paid == reward[action, state, env.state, obs]
        steps[action, state, env.state, obs] += 1
    expected = np.einsum("ast,aty->asty", dense(model.transition), dense(model.observation))
    assert steps / steps.sum(axis=(2, 3), keepdims=True) == approx(expected, abs=0.05)
    assert not steps[expected == 0].any()
    assert firsts / 2500 == approx(model.start_observation.toarray(), abs=0.07)


def mixed_models():
    seeds = iter([5, 5, 1])
    return lambda: TimeLimit(FiniteEnv(random_pomdp(next(seeds))), 4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("make", "wrapper"),
    [
        (lambda: "sb3_ais/Tiger-v0", None),
        (lambda: "sb3_ais/RockSample-v0", PreviousReward),
        (lambda: "sb3_ais/DroneSurveillance-v0", None),
        (mixed_models, PreviousReward),
        (lambda: lambda: FiniteEnv(random_mdp(np.random.default_rng(0))), None),
    ],
)
def test_the_batched_env_is_the_plain_one_step_for_step(make, wrapper, tmp_path):
    plain, fast = (make_vec_env(make(), 3, 7, monitor_dir=tmp_path / name, wrapper_class=wrapper) for name in "ab")
    fast = batch_finite(fast)
    assert type(fast) is FiniteVecEnv
    rng = np.random.default_rng(0)
    for step in range(950):
        if step in (0, 30):
            np.testing.assert_equal(fast.reset(), plain.reset())
        if step in (10, 900):
            assert fast.get_attr("state") == plain.get_attr("state")
        if step == 910:
            np.testing.assert_equal(*(env.env_method("reset", seed=1, indices=[1]) for env in (fast, plain)))
        actions = rng.integers(plain.action_space.n, size=3)
        results = fast.step(actions), plain.step(actions)
        for info in results[0][3] + results[1][3]:
            info.get("episode", {}).pop("t", None)
        if step % 25 == 0 or results[1][2].any():
            np.testing.assert_equal(*results)
    for env in (plain, fast):
        env.close()
    assert sorted(load_results(tmp_path / "a")[["r", "l"]].values.tolist()) == sorted(
        load_results(tmp_path / "b")[["r", "l"]].values.tolist()
    )


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: TransformReward(gym.make(IDS[0]), abs), "TransformReward"),
        (lambda: TimeLimit(Monitor(gym.make(IDS[0])), 5), "TimeLimit outside a Monitor"),
        (lambda: gym.make("CartPole-v1"), "CartPoleEnv"),
    ],
)
def test_no_wrapper_is_dropped(make, name):
    plain = DummyVecEnv([make])
    with pytest.warns(UserWarning, match=name):
        assert batch_finite(plain) is plain


@pytest.mark.parametrize("action", [-1, 3, 0.5])
def test_bad_actions_are_refused(action):
    env, fast = FiniteEnv(tb.tiger()), batch_finite(make_vec_env(IDS[0], 2))
    for target, argument in ((env, action), (fast, np.array([0, action]))):
        target.reset()
        with pytest.raises(ValueError, match=f"no action {action}"):
            target.step(argument)


def test_the_zoos_time_limit_is_honoured_whichever_is_imported_first():
    from rl_zoo3.gym_patches import PatchedTimeLimit

    for limit in (PatchedTimeLimit, PatchedTimeLimit.__base__):
        env = FiniteVecEnv([lambda limit=limit: limit(FiniteEnv(tb.tiger()), 2)])
        env.reset()
        assert [env.step(np.zeros(1))[2][0] for _ in range(4)] == [False, True, False, True]


@pytest.mark.parametrize("env_id", IDS)
def test_a_frame_names_the_step(env_id):
    env = gym.make(env_id, render_mode="ansi")
    env.reset(seed=0)
    obs, reward, *_ = env.step(1)
    model, state = env.unwrapped.model, env.unwrapped.state
    seen = f"observation: {model.observations[obs]}, state: {model.states[state]}"
    assert env.render() == f"action: {model.actions[1]}, reward: {reward:g}, {seen}"
    env.unwrapped.state = 0
    assert env.render() == f"state: {model.states[0]}"


def test_pictures_differ_where_steps_do():
    env = gym.make(IDS[0], render_mode="rgb_array_list")
    env.reset(seed=0)
    steps = [(*env.step(action)[:2], action, env.unwrapped.state) for action in [0, 1, 2] * 5]
    frames = [frame.tobytes() for frame in env.render()[1:]]
    assert len(set(frames)) == len(set(steps)) == len(set(zip(frames, steps, strict=True))) > 3
