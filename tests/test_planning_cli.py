import json

import numpy as np
import pytest
from pytest import approx
from sb3_contrib import RecurrentPPO
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ais import AISPPO, AISActorCritic
from sb3_ais import tabular as tb
from sb3_ais.analysis import certify
from sb3_ais.envs import PreviousReward
from sb3_ais.planning_cli import certify_command, solve_command
from sb3_ais.tabular.report import span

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


def test_solve_saves_a_policy(tmp_path, capsys):
    solve_command(["sb3_ais/Tiger-v0", "--json", "-o", str(tmp_path / "policy.npz")])
    result = json.loads(capsys.readouterr().out)
    assert result["lower"] <= 19.371368 <= result["upper"]
    assert tb.AlphaPolicy(**np.load(tmp_path / "policy.npz")).value([0.5, 0.5]) == approx(result["lower"])


def test_printed_bounds_round_outwards():
    assert (span(-1.234, 1.234, 2), span(1.239, 1.241, 2)) == ("-1.24 to 1.24", "1.23 to 1.25")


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


def test_certify_uses_the_statistics_that_the_zoo_saved(tmp_path, capsys):
    env = VecNormalize(
        make_vec_env("sb3_ais/Tiger-v0", wrapper_class=PreviousReward), norm_obs_keys=["previous_reward"]
    )
    env.obs_rms["previous_reward"].mean += 50
    agent = PPO("MultiInputPolicy", env, seed=0, policy_kwargs={"ortho_init": False})
    agent.save(tmp_path / "agent")
    values = []
    for _ in range(2):
        certify_command([str(tmp_path / "agent.zip"), "--env", "Tiger", "--episodes", "5", "--json"])
        values.append(json.loads(capsys.readouterr().out)["estimates"]["value"]["mean"])
        (tmp_path / "task").mkdir(exist_ok=True)
        (tmp_path / "task" / "config.yml").touch()
        env.save(tmp_path / "task" / "vecnormalize.pkl")
    assert values[1] == approx(certify(agent, episodes=5).value.mean)
    assert values[0] != approx(values[1])
