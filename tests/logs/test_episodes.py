"""Recording episodes, and reading them in every form."""

import copy

import gymnasium as gym
import minari
import numpy as np
import pandas as pd
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ais import AIS, AISPPO, Agent, Episodes, record
from sb3_ais.data import episodes as reading
from sb3_ais.data.log import Log
from sb3_ais.layout import Layout, with_channels_first
from sb3_ais.networks.actions import make_actions
from tests.toys import ACTION_SPACES, BOX, Counter, Cue, Masked, Noise, lively, small, vec

IMAGE = spaces.Box(0, 255, (36, 40, 3), np.uint8)
SPACES = [
    (BOX, ACTION_SPACES[1]),
    (spaces.Dict(a=BOX, b=spaces.Discrete(3, start=5), c=IMAGE), ACTION_SPACES[3]),
    (spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([3, 5])]), ACTION_SPACES[4]),
    (spaces.Discrete(4), ACTION_SPACES[5]),
]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")


@pytest.fixture(autouse=True)
def own_datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


def read(episodes, like):
    return Log(episodes, Layout(with_channels_first(like.observation_space)), make_actions(like.action_space))


def assert_same(first, second):
    assert first.replay.arrays.keys() == second.replay.arrays.keys()
    for name, array in first.replay.arrays.items():
        np.testing.assert_array_equal(array, second.replay.arrays[name])


@pytest.mark.parametrize("terminated", [False, True])
def test_a_record_holds_the_last_observation_and_how_it_ended(terminated):
    episodes = record(lambda seen: seen % 2, Counter(terminated), 7)
    whole, cut = ({name: values.tolist() for name, values in episode.items()} for episode in episodes)
    ending = {"terminations": [False] * 4 + [terminated], "truncations": [False] * 4 + [not terminated]}
    assert whole == {"observations": [0, 1, 2, 3, 4, 5], "actions": [0, 1, 0, 1, 0], "rewards": [1] * 5} | ending
    assert (cut["observations"], cut["terminations"], cut["truncations"]) == ([0, 1, 2], [False] * 2, [False, True])


def test_many_envs_give_just_what_was_asked():
    assert len(record(None, vec(Noise, 3), n_episodes=7)) == 7
    assert sum(len(episode["actions"]) for episode in record(None, vec(Noise, 3), 50)) == 50
    with pytest.raises(ValueError, match="either n_steps or n_episodes"):
        record(None, Noise())


def test_under_vec_normalize_it_is_raw_and_the_agent_is_fed_rightly():
    env = VecNormalize(vec(Noise, 2, observation_space=spaces.Box(100, 200, (2,))))
    model = lively(small(AISPPO, env).learn(64))
    env.training = False
    for source in (env, env.venv):
        for episode in record(model, source, n_episodes=4, deterministic=True):
            agent = Agent(model)
            assert episode["observations"].min() > 99.9
            assert [agent.act(seen) for seen in episode["observations"][:-1]] == episode["actions"].tolist()
    env = VecNormalize(vec(Counter, 1), norm_obs=False)
    assert record(PPO("MlpPolicy", env), env, n_episodes=1)[0]["rewards"].tolist() == [1] * 5


@pytest.mark.parametrize("space", [ACTION_SPACES[0], *ACTION_SPACES[4:]])
def test_masks_are_obeyed_and_kept(space):
    env = Masked(space)
    episodes = record(None, env, 60, seed=0)
    assert not env.violations and read(episodes, env).replay.arrays["forbidden"].any()
    assert_same(read(episodes, env), read(episodes.to_minari("masked-v0"), env))
    episodes[2]["action_masks"][1] = (
        ~make_actions(space).encode(make_actions(space).read(episodes[2]["actions"][1]))[0].bool()
    )
    with pytest.raises(ValueError, match="Episode 2, 'actions', step 1: its mask"):
        read(episodes, env)


@pytest.mark.parametrize(("seen", "taken"), SPACES)
def test_every_form_gives_the_same_log(seen, taken, monkeypatch):
    env = Noise(seen, taken, lengths=(1, 5))
    episodes = record(None, env, 40, seed=0)
    log = read(episodes, env)
    assert (log.n_steps, len(log.firsts)) == (40, len(episodes))

    def by_step(episode):
        columns, steps = episode["observations"], range(len(episode["actions"]) + 1)
        if isinstance(columns, dict):
            return [{key: part[step] for key, part in columns.items()} for step in steps]
        return list(zip(*columns, strict=True)) if isinstance(columns, tuple) else columns.tolist()

    typed = (
        each | {"observations": by_step(each), "actions": each["actions"].astype(float).tolist()} for each in episodes
    )
    columns = [
        each | {"rewards": pd.Series(each["rewards"]), "terminations": each["terminations"][:, None]}
        for each in episodes
    ]
    for form in (typed, columns, episodes.to_minari("noise/random-v0"), "noise/random-v0"):
        assert_same(log, read(form, env))
    monkeypatch.setattr(reading, "GROUP_STEPS", 3)
    assert_same(log, read(episodes, env))


def test_a_log_holds_each_step_as_it_was():
    env = Noise(BOX, spaces.Box(10, 30, (2,)))
    episodes = record(None, env, 50, seed=0)
    log = read(episodes, env)
    batch = log.replay.sequences(
        np.zeros(1, int), np.zeros(1, int), len(log.rows), lambda arrays: {None: th.from_numpy(arrays[None])}, "cpu"
    )
    parts = (
        batch.observations,
        batch.next_observations,
        20 + 10 * batch.actions,
        batch.rewards,
        batch.terminated,
        batch.starts,
    )
    found = np.column_stack([part[batch.extras["acted"]] for part in parts])
    expected = np.concatenate(
        [
            np.column_stack(
                [
                    e["observations"][:-1],
                    e["observations"][1:],
                    e["actions"],
                    e["rewards"],
                    e["terminations"],
                    np.arange(len(e["actions"])) == 0,
                ]
            )
            for e in episodes
        ]
    )
    np.testing.assert_allclose(found[found[:, 0].argsort()], expected[expected[:, 0].argsort()], atol=1e-5)


@pytest.mark.parametrize(("terminated", "tail"), [(True, 0), (False, 2)])
def test_returns_go_on_at_the_mean_reward_after_a_cut(terminated, tail):
    log = read(record(None, Counter(terminated), 10), Counter())
    expected = [2 + (tail - 2) / 2 ** (5 - step) for step in range(5)]
    np.testing.assert_allclose(log.returns(0.5).reshape(2, 6)[:, :5], [expected] * 2)


def test_a_minari_dataset_of_raw_minigrid_fits_its_agent():
    env = gym.make("BabyAI-GoToLocal-v0")
    seen = [env.reset(seed=0)[0], env.step(2)[0]]
    space = spaces.Dict(
        env.observation_space.spaces | {"mission": spaces.Text(999, charset=" abcdefghijklmnopqrstuvwxyz")}
    )
    raw = {"observations": {key: [step[key] for step in seen] for key in space}, "actions": [2], "rewards": [0.0]}
    dataset = Episodes([raw], space, env.action_space).to_minari("babyai-v0", env=env)
    model = AISPPO("MlpLstmPolicy", dataset)
    assert model.env is None and model.observation_space.tokens
    assert_same(read(dataset, model), read(record(lambda _: 2, env, 1, seed=0), model))
    assert minari.load_dataset("babyai-v0").total_steps == 1


def _set(field, step, value):
    def spoil(episode):
        episode[field] = episode[field].tolist()
        episode[field][step] = value

    return spoil


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (_set("observations", 6, [np.nan]), "Episode 3, 'observations', step 6: the value NaN"),
        (_set("observations", 2, [1e300]), "Episode 3, 'observations', step 2: .* outside"),
        (_set("observations", 2, [1, 2]), r"Episode 3, 'observations', step 2: \[1, 2\] is not"),
        (_set("actions", 0, 2), "Episode 3, 'actions', step 0: the value 2 is outside Discrete"),
        (_set("actions", 5, 0.5), "Episode 3, 'actions', step 5: the value 0.5"),
        (_set("actions", 1, "left"), "Episode 3, 'actions', step 1: 'left'"),
        (_set("rewards", 4, np.inf), "Episode 3, 'rewards', step 4: the value inf"),
        (_set("rewards", 4, None), "Episode 3, 'rewards', step 4: the value NaN"),
        (_set("terminations", 2, True), "Episode 3, 'terminations', step 2: the episode ends before"),
        (
            lambda e: e.update(observations=e["observations"][1:]),
            "Episode 3, 'observations': the length is 6, and must be 7",
        ),
        (lambda e: e.update(observations=np.zeros((7, 2))), r"Episode 3, 'observations': a step has shape \(2,\)"),
        (lambda e: e.update(rewards=[1]), "Episode 3, 'rewards': the length is 1, and must be 6"),
        (lambda e: e.update(actions=[]), "Episode 3 has no steps"),
        (lambda e: e.pop("observations"), "Episode 3 has no 'observations'"),
        (lambda e: e.pop("rewards"), "episodes .*3.* has 'rewards'"),
    ],
)
def test_a_fault_is_named_and_changes_nothing(spoil, message):
    episodes, ais = record(None, Cue(), n_episodes=5, seed=0), AIS(Cue().observation_space, Cue.action_space)
    before = copy.deepcopy(ais.state_dict())
    spoil(episodes[3])
    with pytest.raises(ValueError, match=message):
        ais.fit(episodes)
    th.testing.assert_close(ais.state_dict(), before)


def test_what_is_no_dataset_is_refused():
    for given, message in {(): "empty", (3,): "Episode 0 has no 'observations'"}.items():
        with pytest.raises(ValueError, match=message):
            read(given, Cue())
    with pytest.raises(ValueError, match="lack 'a'"):
        read([{"observations": {"b": [0, 0]}, "actions": [0]}], Noise(spaces.Dict(a=BOX)))
    with pytest.raises(ValueError, match=r"sb3_ais\.Episodes"):
        AISPPO("MlpLstmPolicy", [{}])
