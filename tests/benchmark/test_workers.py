"""Where runs are carried out, and how many at a time."""

import os
import sys
from collections import Counter
from pathlib import Path

import gymnasium as gym
import pytest
from distributed import KilledWorker, LocalCluster

from sb3_ais.benchmark import run as one_run, sweep, workers
from sb3_ais.benchmark.plan import Protocol, plan_runs
from sb3_ais.benchmark.results import read_rows
from sb3_ais.cli import main
from tests.toys import Cue

TINY = {"algo": "ppo", "n_envs": 1, "n_steps": 8, "batch_size": 8, "n_epochs": 1, "n_timesteps": 8}
MY_ENVS = """
import os
import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv

class Fatal(CartPoleEnv):
    def step(self, action):
        os._exit(9)

gym.register("Fatal-v0", Fatal)
gym.register("Healthy-v0", CartPoleEnv)
"""


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder not in ("", ".")])
    yield
    sys.modules.pop("sweep_envs", None)
    for name in ("Fatal-v0", "Healthy-v0"):
        gym.registry.pop(name, None)


@pytest.fixture
def scheduler():
    """The address of a cluster with one worker, which is a thread of this process."""
    local = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **local) as cluster:
        yield cluster.scheduler_address


def benchmark(options):
    variant = [f"{key}={value}" for key, value in TINY.items()]
    main(["benchmark", "--seeds", "1", "--eval-episodes", "1", *options.split(), "--variant", "tiny", *variant])


def test_a_crash_on_a_worker_costs_only_that_run_of_a_users_envs(scheduler, monkeypatch):
    def on_cluster(runs, address):
        sys.path.remove(os.getcwd())  # The worker is in the same folder, but would not share the client's path.
        return workers.on_cluster(runs, address)

    monkeypatch.setattr(sweep, "on_cluster", on_cluster)
    Path("sweep_envs.py").write_text(MY_ENVS)
    with pytest.raises(SystemExit, match="1"):
        benchmark(f"--gym-packages sweep_envs --envs Fatal-v0 Healthy-v0 --scheduler {scheduler}")
    errors = read_rows(Path("runs/results.csv")).set_index("env")["error"]
    assert errors["Healthy-v0"] == "" and "exit code 9" in errors["Fatal-v0"]


def test_runs_that_dask_blames_for_a_dead_worker_get_a_turn_alone(scheduler, monkeypatch):
    tries = Counter()

    def locally(runs, jobs):
        (run,) = runs
        tries[run.seed] += 1
        if run.seed == 2 or tries[run.seed] == 1:
            raise KilledWorker("run", type("Worker", (), {"address": "worker"}), 3)
        yield run, {"steps": 8}

    monkeypatch.setattr(workers, "locally", locally)
    runs = plan_runs(["ppo"], ["CartPole-v1"], [1, 2, 3], [], Protocol())
    outcomes = sorted((run.seed, "error" in outcome) for run, outcome in workers.on_cluster(runs, scheduler))
    assert outcomes == [(1, False), (2, True), (3, False)] and tries == {1: 2, 2: 2, 3: 2}


def test_a_missing_package_is_named(capsys):
    with pytest.raises(SystemExit):
        benchmark("--gym-packages sweep_envs --envs Healthy-v0")
    assert "Cannot import 'sweep_envs' of --gym-packages" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("files", "options", "expected"),
    [
        ({}, "", 4),
        ({}, "-j 6", 6),
        ({"cpu.max": "max 100000"}, "", 4),
        ({"cpu.max": "150000 100000"}, "", 2),
        ({"cpu.max": "1600000 100000"}, "", 4),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, "", 4),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, "", 1),
    ],
)
def test_there_is_a_process_per_usable_core(files, options, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 8, 9}, raising=False)
    monkeypatch.setattr(workers, "CGROUP", tmp_path)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    asked = []
    monkeypatch.setattr(sweep, "locally", lambda runs, jobs: asked.append(jobs) or (outcome for outcome in ()))
    benchmark(f"--envs CartPole-v1 {options}")
    assert asked == [expected]


class Endless(Cue):
    def step(self, action):
        self.time += 1
        assert self.time < 100, "Nothing ends this episode."
        return self._show(0), 1.0, False, False, {}


def test_the_final_evaluation_of_an_endless_task_ends(monkeypatch):
    monkeypatch.setitem(gym.registry, "Endless-v0", gym.envs.registration.EnvSpec("Endless-v0", Endless))
    monkeypatch.setattr(one_run, "EVAL_STEPS", 30)
    (run,) = plan_runs([], ["Endless-v0"], [0], [("tiny", TINY)], Protocol(eval_episodes=2))
    assert one_run.execute(run).get("final_return") == "30"
