import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest
import yaml
from rl_zoo3.utils import ALGOS

from sb3_ais.benchmark.plan import Protocol, Run
from sb3_ais.benchmark.run import set_up
from sb3_ais.cli import main
from sb3_ais.envs import MiniGridVecEnv
from sb3_ais.zoo.register import config_path
from tests.toys import Masked

TASK = "MiniGrid-KeyCorridorS3R1-v0"
OURS = ["ais_ppo", "ais_ac"]


def entries(algo):
    return yaml.safe_load(Path(config_path(algo)).read_bytes())


@pytest.mark.parametrize("name", OURS)
def test_train_resume_and_enjoy(name, monkeypatch, capsys):
    users, step = set(), MiniGridVecEnv.step_wait
    monkeypatch.setattr(MiniGridVecEnv, "step_wait", lambda env: users.add(env) or step(env))
    common = ["--algo", name, "--env", TASK]
    short = ["-n", "2048", "--eval-freq", "1024", "--eval-episodes", "1", "--env-kwargs", "max_steps:20"]
    main(["train", *common, *short])
    first = f"logs/{name}/{TASK}_1/{TASK}.zip"
    main(["train", *common, *short, "-i", first])
    models = [ALGOS[name].load(path) for path in (first, first.replace("_1/", "_2/"))]
    assert models[1]._n_updates == 2 * models[0]._n_updates
    assert models[1].novelty_state["counts"].sum() > 1.5 * models[0].novelty_state["counts"].sum()
    assert len(Path(first).with_name("0.monitor.csv").read_text().splitlines()) > 2
    main(["enjoy", *common, "-f", "logs", "--no-render", "-n", "45"])
    assert "Mean reward" in capsys.readouterr().out
    assert len(users) == 5  # Training and evaluation twice, then enjoy


@pytest.mark.parametrize("name", OURS)
def test_optimize_keeps_the_yamls_policy_kwargs(name, monkeypatch, capsys):
    built, algo = [], ALGOS[name]
    monkeypatch.setitem(ALGOS, name, lambda **kwargs: built.append(algo(**kwargs)) or built[-1])
    options = "-optimize --n-trials 2 -n 1024 --eval-episodes 1 --no-optim-plots --env-kwargs max_steps:20"
    main(["train", "--algo", name, "--env", TASK, *options.split()])
    assert "Number of finished trials:  2" in capsys.readouterr().out
    assert [model.policy_kwargs for model in built] == [entries(name)[TASK]["policy_kwargs"]] * 2
    assert built[0].ais_coef != built[1].ais_coef


def test_the_stock_command_works_in_a_clone(tmp_path):
    options = f"--algo ais_ppo --conf-file hyperparams/ais_ppo.yml --env {TASK} -n 1 -f"
    command = [sys.executable, "-m", "rl_zoo3.train", *options.split(), str(tmp_path)]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, capture_output=True)
    assert (tmp_path / "ais_ppo" / f"{TASK}_1" / f"{TASK}.zip").exists()


@pytest.mark.parametrize("name", [*OURS, "ppo", "ppo_lstm"])
def test_every_entry_builds_a_model(name, tmp_path):
    config = entries(name)
    assert {env for env in gym.registry if env.startswith("MiniGrid-")} <= set(config)
    # Envs that share an entry by anchor share one object.
    for env, entry in {id(entry): (env, entry) for env, entry in reversed(config.items())}.values():
        if env in ("atari", "structured", "default"):
            continue  # These train in test_entries.py.
        env = TASK if "WFC" in env else env
        _, model = set_up(Run(name, "default", env, 0, entry | {"n_envs": 2}, Protocol()), tmp_path)
        assert isinstance(model, ALGOS[name])
        assert name not in OURS or "memory" in entry["policy_kwargs"]
        if "MiniGrid" in env and name not in OURS:
            model.predict(model.env.reset())


@pytest.mark.parametrize("name", ["ppo", "ppo_lstm"])
def test_the_baselines_train_on_our_encoder(name):
    main(["train", "--algo", name, "--env", TASK, "-n", "1", "-params", "n_envs:8"])
    model = ALGOS[name].load(f"logs/{name}/{TASK}_1/{TASK}.zip")
    assert type(model.policy.features_extractor).__name__ == "ObservationEncoder" and model._n_updates > 0


class Strict(Masked):
    def step(self, action):
        assert self.action_masks()[action]
        return super().step(action)


def test_masks_hold_in_training_evaluation_and_enjoy(register, capsys):
    env = register(lambda: Strict())
    main(["train", "--env", env, "-n", "2048", "--eval-freq", "512"])
    main(["enjoy", "--env", env, "--no-render", "-n", "100"])
    output = capsys.readouterr().out
    assert "Eval num_timesteps" in output and "Mean reward" in output


@pytest.mark.parametrize(("name", "env"), [("ais_sac", "PendulumNoVel-v1"), ("ais_dqn", "sb3_ais/Tiger-v0")])
def test_the_replay_learners_train_resume_search_and_play(name, env, capsys):
    common = ["--algo", name, "--env", env]
    short = [*common, "-n", "128", "--eval-episodes", "1", "-params", "learning_starts:64", "gradient_steps:1"]
    main(["train", "--save-replay-buffer", *short])
    (first,) = Path("logs", name).glob("*_1/*.zip")
    main(["train", "--save-replay-buffer", "-i", str(first), *short])
    model = ALGOS[name].load(first)
    model.load_replay_buffer(next(Path("logs", name).glob("*_2/replay_buffer.pkl")))
    assert model.replay_buffer.size() == 256
    main(["enjoy", *common, "--no-render", "-n", "301"])
    main(["train", "-optimize", "--n-trials", "1", "--no-optim-plots", *short])
    output = capsys.readouterr().out
    assert "Number of finished trials:  1" in output and "Mean reward" in output
