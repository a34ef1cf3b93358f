"""What any released version saved must open, and act the same."""

import json
from pathlib import Path

import numpy as np
import pytest

from sb3_ais.algorithms.model import FORMAT_VERSION
from sb3_ais.benchmark.results import load_results
from tests.stored.make import CASES, default_networks, play

pytestmark = pytest.mark.parametrize(
    "folder", [Path(__file__).parent / f"format_{n + 1}" for n in range(FORMAT_VERSION)], ids=lambda path: path.name
)


@pytest.mark.parametrize("name", CASES)
def test_a_stored_model_acts_the_same_and_learns_on(folder, name):
    algo, make_env, _ = CASES[name]
    model, stored = algo.load(folder / f"{name}.zip", make_env()), dict(np.load(folder / f"{name}.npz"))
    layout = model.policy.layout
    history = [layout.join({leaf.key: stored[f"input {leaf.key}"][t] for leaf in layout.leaves}) for t in range(12)]
    for what, values in play(model, history).items():
        np.testing.assert_allclose(values, stored[what], rtol=1e-3, atol=1e-4, err_msg=what)
    assert model.policy.optimizer.state and hasattr(model, "novelty_state") == ("minigrid" in name)
    assert model.learn(16, reset_num_timesteps=False).num_timesteps == 176


def test_a_model_saved_with_default_options_still_fits(folder):
    assert default_networks() == json.loads((folder / "default_networks.json").read_text())


def test_stored_results_open(folder):
    (run,) = load_results([folder / "results.csv"]).itertuples()
    assert run.steps == run.curve_steps[-1] == 2048 and min(run.final_return, run.sampled_return) > 5
