import json
from dataclasses import replace

import numpy as np
import pytest
from pytest import approx
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ais import AISPPO, AISActorCritic, tabular as tb
from sb3_ais.analysis import certify
from sb3_ais.cli import planning
from sb3_ais.cli.planning import certify_command, solve_command
from sb3_ais.envs import FiniteEnv, PreviousReward
from sb3_ais.tabular.printed_bounds import span
from sb3_ais.tabular.solver.search import Progress

GUESS = """discount: 1 values: reward states: heads tails actions: say-heads say-tails observations: 1
start: 0.75 0.25 T: * identity O: * uniform R: say-heads : heads : * : * 1 R: say-tails : tails : * : * 1"""


@pytest.fixture
def guess(tmp_path):
    (tmp_path / "guess.POMDP").write_text(GUESS)
    return str(tmp_path / "guess.POMDP")


def test_solve_needs_a_discount_below_one(guess, capsys):
    with pytest.raises(ValueError, match="--discount"):
        solve_command([guess])
    solve_command([guess, "--discount", "0.5", "--precision", "1e-9"])
    output = capsys.readouterr().out
    assert "say-heads" in output
    assert [float(word) for word in output.splitlines()[1].split()[2:5:2]] == approx([1.5, 1.5])


def test_a_file_without_a_discount_takes_the_flag(tmp_path, capsys):
    path = tmp_path / "bare.POMDP"
    path.write_text(GUESS.removeprefix("discount: 1"))
    with pytest.raises(ValueError, match="discount"):
        solve_command([str(path)])
    solve_command([str(path), "--discount", "0.95", "--json"])
    assert json.loads(capsys.readouterr().out)["lower"] == approx(15, abs=1e-3)
    PPO("MlpPolicy", FiniteEnv(tb.read_pomdp(path, discount=0.5))).save(tmp_path / "agent")
    certify_command([str(tmp_path / "agent"), "--env", str(path), "--discount", "0.5", "--episodes", "10", "--json"])
    assert json.loads(capsys.readouterr().out)["guarantees"]["optimum"]["low"] == approx(1.5, abs=1e-3)


def test_solve_saves_a_policy(tmp_path, capsys):
    solve_command(["sb3_ais/Tiger-v0", "--json", "-o", str(tmp_path / "policy.npz")])
    result = json.loads(capsys.readouterr().out)
    assert result["lower"] <= 19.371368 <= result["upper"]
    assert tb.AlphaPolicy(**np.load(tmp_path / "policy.npz")).value([0.5, 0.5]) == approx(result["lower"])


def test_printed_bounds_round_outwards():
    assert (span(-1.234, 1.234, 2), span(1.239, 1.241, 2)) == ("-1.24 to 1.24", "1.23 to 1.25")


@pytest.mark.parametrize(
    ("lower", "upper", "shown", "gap"),
    [(1.0000099, 1.1240001, "1 to 1.12401", "0.13"), (-2.0000001, -1.8999999, "-2.00001 to -1.89999", "0.11")],
)
def test_solve_rounds_its_gap_and_its_progress_outwards(lower, upper, shown, gap, monkeypatch, capsys):
    def solve(model, *_, progress, **__):
        progress(Progress(0.0, lower, upper))
        return replace(tb.solve(model, precision=50), lower=lower, upper=upper)

    bar = planning._progress()
    monkeypatch.setattr(planning, "_progress", lambda: bar)
    monkeypatch.setattr(planning, "solve", solve)
    solve_command(["Tiger"])
    assert (bar.tasks[0].description, capsys.readouterr().out.splitlines()[1].split("gap ")[1]) == (shown, f"{gap})")


@pytest.mark.parametrize("algorithm", [AISPPO, AISActorCritic, RecurrentPPO, PPO, A2C])
def test_certify_loads_any_actor_critic(algorithm, tmp_path, capsys):
    policy = "MlpPolicy" if algorithm in (PPO, A2C) else "MlpLstmPolicy"
    algorithm(policy, "sb3_ais/CheeseMaze-v0", seed=0).save(tmp_path / "agent")
    flags = [
        "--env",
        "CheeseMaze",
        "--episodes",
        "20",
        "--max-nodes",
        "10",
        "--json",
        "-o",
        str(tmp_path / "graph.npz"),
    ]
    certify_command([str(tmp_path / "agent"), *flags])
    saved = np.load(tmp_path / "graph.npz")
    controller = tb.Controller(tb.Memory(saved["successor"], saved["start"]), saved["policy"])
    assert json.loads(capsys.readouterr().out)["guarantees"]["controller_value"] == approx(
        controller.value(tb.cheese_maze())
    )


def test_bad_paths_are_named(guess, tmp_path):
    with pytest.raises(ValueError, match="No such file, nor one of the tasks"):
        solve_command(["Lion"])
    with pytest.raises(ValueError, match="Cannot write"):
        solve_command(["Tiger", "-o", str(tmp_path)])
    with pytest.raises(ValueError, match="not an agent"):
        certify_command([guess, "--env", "Tiger"])


def zoo_run(agent, folder, settings):
    """Save an agent as the zoo does, and return the command's arguments."""
    agent.save(folder / "agent")
    (folder / "task").mkdir()
    (folder / "task" / "config.yml").write_text(settings)
    (folder / "task" / "args.yml").touch()
    return [str(folder / "agent.zip"), "--env", "Tiger", "--episodes", "5", "--max-nodes", "5", "--json"]


def test_certify_uses_the_statistics_that_the_agent_was_trained_with(tmp_path, capsys):
    env = VecNormalize(
        make_vec_env("sb3_ais/Tiger-v0", wrapper_class=PreviousReward), norm_obs_keys=["previous_reward"]
    )
    agent = PPO("MultiInputPolicy", env, 0, 8, 8, seed=0, policy_kwargs={"ortho_init": False}).learn(8)
    flags = zoo_run(agent, tmp_path, "env_wrapper: sb3_ais.envs.PreviousReward")

    def value(*more):
        certify_command([*flags, *map(str, more)])
        return json.loads(capsys.readouterr().out)["estimates"]["value"]["mean"]

    with pytest.raises(ValueError, match="--normaliser"):
        value()
    with pytest.raises(ValueError, match="not saved by VecNormalize"):
        value("--normaliser", tmp_path / "agent.zip")
    env.save(tmp_path / "task" / "vecnormalize.pkl")
    assert value() == approx(certify(agent, episodes=5, max_nodes=5).value.mean)
    env.obs_rms["previous_reward"].mean += 500
    env.save(tmp_path / "other.pkl")
    assert value("--normaliser", tmp_path / "other.pkl") != approx(value())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("env_wrapper: [gymnasium.wrappers.ClipReward: {min_reward: -1}]", "wrapper ClipReward"),
        ("vec_env_wrapper: [stable_baselines3.common.vec_env.VecExtractDictObs: {key: observation}]", "VecExtract"),
        ("env_wrapper: wrappers_that_are_gone.Flip", "wrappers_that_are_gone"),
    ],
)
def test_certify_refuses_a_zoo_run_whose_wrappers_change_the_task(settings, message, tmp_path):
    if settings.startswith("vec"):
        settings += "\nenv_wrapper: sb3_ais.envs.PreviousReward"
    with pytest.raises(ValueError, match=message):
        certify_command(zoo_run(PPO("MlpPolicy", "sb3_ais/Tiger-v0"), tmp_path, settings))


def test_a_config_that_is_not_the_zoos_is_left_alone(tmp_path, capsys):
    flags = zoo_run(PPO("MlpPolicy", "sb3_ais/Tiger-v0"), tmp_path, "env_wrapper: another_project.Wrapper")
    (tmp_path / "task" / "args.yml").unlink()
    certify_command(flags)
    assert json.loads(capsys.readouterr().out)["guarantees"]["optimum"]["low"] == approx(19.371, abs=1e-3)


def test_certify_refuses_a_saved_maskable_agent(tmp_path):
    MaskablePPO("MlpPolicy", "sb3_ais/Tiger-v0").save(tmp_path / "agent")
    with pytest.raises(ValueError, match="action masks"):
        certify_command([str(tmp_path / "agent"), "--env", "Tiger"])
