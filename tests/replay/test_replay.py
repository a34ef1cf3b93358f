"""What a replay holds and serves, and its file."""

import pickle

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ais import AISDQN, AISSAC
from sb3_ais.data.replay import Draw
from tests.toys import BOX, Counter, Cue, Noise, replaying, stored, vec, weights


class Diary(BaseCallback):
    """Notes each env's raw observations, actions and rewards, and adds a bonus of 2."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def _on_step(self):
        self.steps.append((self.model._last_obs.copy(), self.locals["actions"], self.locals["rewards"].copy()))
        self.locals["rewards"] += 2
        return True


def test_it_holds_the_latest_steps_once(pair):
    algo, space = pair
    model, diary = replaying(algo, vec(Noise, 3, action_space=space), buffer_size=300), Diary()
    batch = stored(model.learn(900, diary))
    assert 300 <= batch.rewards.numel() < 300 + 3 * 64 and model.replay_buffer.size() == batch.extras["acted"].sum()
    for env, acted in enumerate(batch.extras["acted"].T):
        seen, actions, rewards = (np.array(part)[-acted.sum() :, env] for part in zip(*diary.steps, strict=True))
        np.testing.assert_array_equal(batch.observations[acted, env], seen)
        np.testing.assert_array_equal(model.policy.actions.to_env(batch.actions[acted, env]), actions)
        np.testing.assert_array_equal(batch.reward_targets[acted, env], rewards)
        np.testing.assert_allclose(batch.rewards[acted, env], rewards + 2, atol=1e-5)


@pytest.mark.parametrize("memory", ["lstm", "lookup"])
def test_burning_in_gives_the_state_that_the_actor_had(pair, memory):
    algo, space = pair
    env = vec(Noise, 2, action_space=space, lengths=(20, 90))
    model = replaying(algo, env, {"memory": memory}, buffer_size=300, gradient_steps=0, burn_in=20).learn(800)
    whole, oldest, targets = stored(model), model.replay_buffer.oldest, model.make_targets()
    draw = model.replay_buffer.draw(50, 8, np.random.default_rng(0))
    with th.no_grad():
        expected = model.policy.unroll(whole).z.unflatten(0, whole.rewards.shape)
        found = model.policy.unroll(targets.reader.sequences(draw.firsts, draw.envs, 1, targets._burnt_in(draw))).z
    th.testing.assert_close(found, expected[draw.firsts - oldest[draw.envs], draw.envs], atol=1e-4, rtol=1e-4)
    leads = draw.firsts - model.replay_buffer.state_before(draw, 20)[1]
    assert (leads >= np.minimum(20, draw.firsts - oldest[draw.envs])).all() and len(set(leads)) > 3


def test_draws_are_even_or_follow_the_priorities():
    rng, options = np.random.default_rng(0), {"priority": 0.5, "correction": 1}
    model = replaying(AISDQN, vec(Counter, 2), buffer_size=128, gradient_steps=0, replay_buffer_kwargs=options)
    replay = model.learn(700).replay_buffer
    slots = [(env, row) for env in range(2) for row in range(replay.oldest[env], replay.heads[env], 8)]
    envs, firsts = np.array(slots).T
    errors = np.where(np.arange(len(slots)) == 3, 100.0, 1.0)
    replay.set_errors(Draw(envs, firsts, None), np.tile(errors, (8, 1)))
    for priority, sizes in ((0.5, errors**0.5), (0, np.ones(len(slots)))):
        replay.priority = priority
        draw = replay.draw(40_000, 8, rng)
        hits = (draw.envs == envs[:, None]) & (draw.firsts == firsts[:, None])
        assert hits.any(0).all() and hits.mean(1) == pytest.approx(sizes / sizes.sum(), rel=0.2)
        assert (hits * draw.weights).mean(1) == pytest.approx(1 / len(slots), rel=0.2)


def test_old_steps_are_normalised_by_the_present_statistics():
    env = VecNormalize(vec(Cue, 2, delay=2, reward=50, scale=100))
    batch = stored(replaying(AISDQN, env).learn(400))
    raw = env.unnormalize_obs(batch.observations.numpy())[batch.extras["acted"].numpy()]
    assert set(raw.round(1).ravel()) == {400, 500, 600} and set(batch.reward_targets.ravel().tolist()) == {0, 50}
    assert batch.rewards.max() == pytest.approx(50 / np.sqrt(env.ret_rms.var))


def test_a_row_takes_little_more_than_its_data():
    model = replaying(AISSAC, Noise(BOX, spaces.Box(-1, 1, (2,))), buffer_size=100_000)
    size = sum(array.nbytes for array in model.replay_buffer.arrays.values())
    assert size < 100_000 * (12 + 8 + 4 + 2 + 4 * sum(model.policy.state_sizes) / 32)


def test_one_that_cannot_fit_is_refused():
    with pytest.raises(ValueError, match="lower buffer_size"):
        replaying(AISDQN, Noise(), buffer_size=10**13)
    model = replaying(AISDQN, Noise(spaces.Box(0, 1, (500, 500, 4))), buffer_size="auto")
    assert 0 < model.replay_buffer.buffer_size < 1_000_000


def test_training_goes_on_from_files_as_if_it_had_never_stopped(pair, tmp_path):
    algo, space = pair
    options = {"buffer_size": 200, "replay_buffer_kwargs": {"priority": 0.6}}
    model = replaying(algo, vec(Noise, 2, action_space=space), **options).learn(320)
    model.save(tmp_path / "model"), model.save_replay_buffer(tmp_path / "replay")
    twin = algo.load(tmp_path / "model", pickle.loads(pickle.dumps(model.env)), force_reset=False)
    twin.load_replay_buffer(tmp_path / "replay")
    before = weights(model)
    for each in (model, twin):
        each.learn(96, reset_num_timesteps=False)
    assert th.equal(weights(model), weights(twin)) and not th.equal(weights(model), before)


def test_a_new_episode_cuts_the_unfinished_one_short():
    batch = stored(replaying(AISDQN, Counter(), train_freq=3).learn(3).learn(3))
    assert batch.observations[:, 0].tolist() == [0, 1, 2, 3] * 2 and not batch.terminated.any()
    assert batch.extras["acted"][:, 0].tolist() == [1, 1, 1, 0] * 2 and batch.starts[:, 0].tolist() == [1, 0, 0, 0] * 2


def test_an_interrupted_save_keeps_the_old_file(tmp_path, monkeypatch):
    model, path = replaying(AISDQN, Noise()).learn(40), tmp_path / "replay.pkl"
    model.save_replay_buffer(path)
    before = path.read_bytes()

    def interrupt(_, file, **__):
        file.write(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(pickle, "dump", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.save_replay_buffer(path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path] and len(before) < 10_000


def test_a_file_that_does_not_fit_is_refused(tmp_path):
    model = replaying(AISDQN, Noise()).learn(40)
    others = {
        "number of envs": replaying(AISDQN, vec(Noise, 2)),
        "observation space": replaying(AISDQN, Cue()),
        "size of state": replaying(AISDQN, Noise(), {"memory": "gru"}),
        "holds a ReplayBuffer": DQN("MlpPolicy", Noise(), buffer_size=10),
    }
    for message, other in others.items():
        other.save_replay_buffer(tmp_path / "other")
        with pytest.raises(ValueError, match=message):
            model.load_replay_buffer(tmp_path / "other")
    assert model.replay_buffer.size() == 40
