"""The files that came with format 2: agents that learn from replay, their replays, an AIS alone, and plans."""

import json
from pathlib import Path

import numpy as np
import pytest

from sb3_ais import AIS, Agent, PlannedAgent
from sb3_ais.networks.migration import FORMAT_VERSION
from tests.stored.make import PLAN_CASES, REPLAY_CASES, default_replay_networks, history_of, play, summaries
from tests.toys import stored, weights

pytestmark = pytest.mark.parametrize(
    "folder", [Path(__file__).parent / f"format_{n + 1}" for n in range(1, FORMAT_VERSION)], ids=lambda path: path.name
)


@pytest.mark.parametrize("name", REPLAY_CASES)
def test_a_stored_model_acts_the_same_and_learns_on_from_its_replay(folder, name):
    (algo, make_env), expected = REPLAY_CASES[name], dict(np.load(folder / f"{name}.npz"))
    model = algo.load(folder / f"{name}.zip", make_env())
    for what, values in play(model, history_of(expected, model.policy.layout)).items():
        np.testing.assert_allclose(values, expected[what], rtol=1e-3, atol=1e-4, err_msg=what)
    model.load_replay_buffer(folder / f"{name}.pkl")
    np.testing.assert_array_equal(stored(model).rewards, np.load(folder / f"{name}_rewards.npy"))
    before = weights(model)
    assert 0 < (weights(model.learn(8, reset_num_timesteps=False)) - before).abs().max() < 0.5


def test_a_model_saved_with_default_options_still_fits(folder):
    assert default_replay_networks() == json.loads((folder / "default_replay_networks.json").read_text())


@pytest.mark.parametrize("name", PLAN_CASES)
def test_a_stored_plan_and_its_ais_are_the_same(folder, name):
    expected = np.load(folder / f"{name}.npz")
    agent, summary = Agent(PlannedAgent.load(folder / f"{name}.pt")), summaries(AIS.load(folder / f"{name}_ais.zip"))
    assert list(map(agent.act, expected["observations"])) == expected["actions"].tolist()
    assert np.ptp(expected["actions"])
    np.testing.assert_allclose(list(map(summary, expected["observations"])), expected["z"], rtol=1e-3, atol=1e-4)
