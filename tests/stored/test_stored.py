"""What any released version saved must open, and act the same."""

import json
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ais import AISPPO, Agent
from sb3_ais.analysis import inspect
from sb3_ais.benchmark.results import load_results
from sb3_ais.networks.migration import FORMAT_VERSION, OLD_OPTIONS
from sb3_ais.networks.policies import AISPolicy
from tests.stored.make import CASES, default_networks, history_of, play
from tests.toys import Cue, vec, weights

pytestmark = pytest.mark.parametrize(
    "folder", [Path(__file__).parent / f"format_{n + 1}" for n in range(FORMAT_VERSION)], ids=lambda path: path.name
)


@pytest.mark.parametrize("name", CASES)
def test_a_stored_model_acts_the_same_and_learns_on(folder, name, tmp_path):
    algo, make_env, _ = CASES[name]
    algo.load(folder / f"{name}.zip").save(tmp_path / "again")
    stored = dict(np.load(folder / f"{name}.npz"))
    for path in (folder / f"{name}.zip", tmp_path / "again"):
        model = algo.load(path, make_env())
        for what, values in play(model, history_of(stored, model.policy.layout)).items():
            np.testing.assert_allclose(values, stored[what], rtol=1e-3, atol=1e-4, err_msg=what)
        assert model.policy.optimizer.state and hasattr(model, "novelty_state") == ("minigrid" in name)
        assert model.policy.expects_masks == ("masks" in name)
    # Adam's state goes by position, and so must have followed each parameter.
    assert all(state["exp_avg"].shape == p.shape for p, state in model.policy.optimizer.state.items())
    before = weights(model)
    assert model.learn(16, reset_num_timesteps=False).num_timesteps == 176
    assert 0 < (weights(model) - before).abs().max() < 0.5


def test_a_stored_policy_and_its_weights_act_the_same(folder, tmp_path):
    stored, (algo, make_env, _) = dict(np.load(folder / "order_quantity.npz")), CASES["order_quantity"]
    path = folder / "order_quantity.zip"
    algo.load(path).save(tmp_path / "again.zip")
    options = algo.load(path).policy_kwargs
    fresh = algo("MlpLstmPolicy", make_env(), policy_kwargs=options)
    if folder.name == "format_1":
        before = weights(fresh)
        for file in (path, tmp_path / "again.zip"):
            with pytest.raises(ValueError, match="read_changes"):
                fresh.set_parameters(file)
        assert weights(fresh).equal(before)
        fresh = algo("MlpLstmPolicy", make_env(), policy_kwargs=options | OLD_OPTIONS)
    fresh.set_parameters(str(path))
    for policy in (AISPolicy.load(folder / "order_quantity.pt"), fresh.policy):
        agent = Agent(policy)
        actions = [agent.act(observation) for observation in history_of(stored, policy.layout)]
        np.testing.assert_allclose(actions, stored["action"], rtol=1e-3, atol=1e-4)
        assert np.ptp(actions) > 0.01


def test_a_model_stored_under_vec_normalize_plays_the_raw_env(folder):
    env = vec(Cue, 40, delay=0, reward=70, scale=100)
    model = AISPPO.load(folder / "normalised", VecNormalize.load(folder / "normalised.pkl", env))
    assert (env.step(Agent(model).act(env.reset()))[1] == 70).all()
    assert inspect(model, model.env.reset()).reward == pytest.approx(70, rel=0.25)
    alone = AISPPO.load(folder / "normalised")
    if folder.name == "format_1":
        with pytest.raises(ValueError, match=r"env=VecNormalize\.load"):
            Agent(alone)
        with pytest.raises(ValueError, match="lacks the statistics"):
            AISPPO("MlpLstmPolicy", env, ais=alone.ais)
    else:
        assert (env.step(Agent(alone).act(env.reset()))[1] == 70).all()


def test_a_model_saved_with_default_options_still_fits(folder):
    stored = json.loads((folder / "default_networks.json").read_text())
    for name, shapes in default_networks(OLD_OPTIONS if folder.name == "format_1" else None).items():
        # Format 1 listed buffers too, and had no head for termination.
        expected = re.findall(r"\S+?((?:\w+\.)?(?:weight|bias|table)\w*:\[.*?\])", stored[name])
        found = re.findall(r"\S+?((?:\w+\.)?(?:weight|bias|table)\w*:\[.*?\])", shapes)
        assert len(found) - len(expected) == 2 * (folder.name == "format_1") and not Counter(expected) - Counter(found)


def test_stored_results_open(folder):
    (run,) = load_results([folder / "results.csv"]).itertuples()
    assert run.steps == run.curve_steps[-1] == 2048 and min(run.final_return, run.sampled_return) > 5
