import json
import subprocess
import sys
import time

import numpy as np
import pytest
from distributed import Client
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from sb3_ais.benchmark.plan import Protocol, plan_runs
from sb3_ais.benchmark.report import draw_curves, interquartile_mean, summary_table
from sb3_ais.benchmark.results import add_row, load_results, read_rows
from sb3_ais.benchmark.run import LearningCurve
from sb3_ais.cli import main
from tests.toys import Counter, small

QUICK = "benchmark --algos ais_ppo --envs CartPole-v1 -n 1024 --eval-episodes 2 --window 5 --target 5 -j 2"


def sweep(out, options=""):
    main([*QUICK.split(), "--out", str(out), *options.split()])
    return read_rows(out)


def test_a_sweep_saves_resumes_and_never_mixes(tmp_path, capsys):
    out = tmp_path / "new" / "results.csv"
    first = sweep(out, "--seeds 1 --variant off ais_coef=0 learning_rate=1e-4 policy_kwargs.lstm_hidden_size=8")
    off = json.loads(first.set_index("variant").loc["off", "settings"])
    assert (off["ais_coef"], off["learning_rate"], off["policy_kwargs"]["lstm_hidden_size"]) == (0, 1e-4, 8)
    assert first["versions"].str.contains("torch=").all() and (first["steps_to_target"] != "").all()
    assert (first["sampled_return"].astype(float) > 5).all()
    second = sweep(out, "--seeds 1 2")
    assert len(second) == 3 and second[:2].equals(first)
    with pytest.raises(SystemExit):
        sweep(out, "--seeds 3 --variant off ais_coef=1")
    assert "with ais_coef=0, not 1" in capsys.readouterr().err and read_rows(out).equals(second)
    main(["plot", str(out), "--out", str(tmp_path)])
    assert "| CartPole-v1 | ais_ppo | 2/2 |" in (tmp_path / "summary.md").read_text()
    assert (tmp_path / "steps.png").stat().st_size > 5000 < (tmp_path / "seconds.png").stat().st_size


def test_a_baseline_gets_our_entry_then_the_zoos_then_the_default():
    envs = ["MiniGrid-DoorKey-5x5-v0", "CartPoleNoVel-v1", "FrozenLake-v1"]
    ours, zoos, default = (run.hyperparams for run in plan_runs(["ppo_lstm"], envs, [0], [], Protocol()))
    assert "sb3_ais" in ours["env_wrapper"] and zoos["n_epochs"] == 20 and "n_epochs" not in default


def test_failed_runs_are_reported_and_the_others_kept(tmp_path, capsys):
    crash = ["--variant", "crash", "callback=[{os._exit: {status: 9}}]"]
    with pytest.raises(SystemExit, match="1"):
        main([*QUICK.split(), "--out", str(tmp_path / "r.csv"), "--seeds", "1", "--variant", "bad", "ipm=tv", *crash])
    errors = read_rows(tmp_path / "r.csv").set_index("variant")["error"]
    assert errors["default"] == "" and "Unknown ipm" in errors["bad"] and "exit code 9" in errors["crash"]
    assert "2 of 3 runs failed" in capsys.readouterr().err
    assert "0/1, 1 failed" in summary_table(load_results([tmp_path / "r.csv"]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--variant =SUM(A1) gamma=1", "Bad variant name"),
        ("--variant x gamma", "KEY=VALUE"),
        ("--variant x gama=null", "no such key"),
        ("--variant x algo=dqn", "No algorithm 'dqn'"),
        ("--envs CartPol-v1", "Unknown env"),
    ],
)
def test_a_bad_sweep_is_refused_before_it_starts(options, message, tmp_path, capsys):
    with pytest.raises(SystemExit):
        sweep(tmp_path / "results.csv", options)
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_another_file_is_never_overwritten(tmp_path, capsys):
    (tmp_path / "notes.csv").write_text("a,b\n1,2\n")
    with pytest.raises(SystemExit):
        sweep(tmp_path / "notes.csv")
    assert "not a results file" in capsys.readouterr().err
    assert (tmp_path / "notes.csv").read_text() == "a,b\n1,2\n"


def test_the_target_needs_a_full_window(algo):
    curve = LearningCurve(Protocol(target=5, window=30, stop_at_target=True))
    assert small(algo, Counter()).learn(1000, curve).num_timesteps == curve.reached[0] == curve.points[-1][0] == 150


def test_the_summary(tmp_path):
    path = tmp_path / "results.csv"
    for seed, (to_target, final) in enumerate([(1000, 0.0), (3000, 0.5), ("", 0.7), (2000, 9.0)]):
        row = {"algo": "a", "variant": "NA", "env": "x|y", "seed": seed, "steps": 9000, "seconds": 9, "wall_seconds": 9}
        curves = dict.fromkeys(["curve_steps", "curve_seconds", "curve_return"], "1 2")
        add_row(path, row | curves | {"steps_to_target": to_target, "final_return": final})
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert r"| x\|y | a NA | 3/4 | 2k | > 9.0 | 0.600 [" in summary_table(load_results([path]))
    add_row(path, row | curves | {"seed": 9, "final_return": 1, "settings": "other"})
    with pytest.raises(ValueError, match="differ in their settings"):
        load_results([path])


def test_many_runs_can_be_told_apart(tmp_path, monkeypatch):
    numbers = [
        "seed",
        "steps",
        "seconds",
        "wall_seconds",
        "final_return",
        "curve_steps",
        "curve_seconds",
        "curve_return",
    ]
    for index in range(12):
        row = {"algo": "ais_ppo", "variant": f"a_rather_long_name_{index}", "env": "x"}
        add_row(tmp_path / "results.csv", row | dict.fromkeys(numbers, 1))
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    draw_curves(load_results([tmp_path / "results.csv"]), "steps", tmp_path / "steps.png")
    (legend,) = figures[0].legends
    assert len({(to_hex(line.get_color()), line.get_linestyle()) for line in legend.get_lines()}) == 12
    assert legend.get_window_extent().width < figures[0].bbox.width


def test_the_interval_narrows_with_more_seeds():
    samples = np.random.default_rng(0).normal(size=400)
    (_, low, high), (centre, tight_low, tight_high) = interquartile_mean(samples[:10]), interquartile_mean(samples)
    assert tight_low < centre < tight_high and tight_high - tight_low < (high - low) / 3


def wait_for(condition):
    for _ in range(1200):
        if result := condition():
            return result
        time.sleep(0.1)
    raise TimeoutError


def test_a_dask_cluster_finishes_when_a_worker_is_killed(tmp_path):
    processes, address_file, out = [], tmp_path / "scheduler.json", tmp_path / "results.csv"

    def start(*words):
        processes.append(subprocess.Popen([sys.executable, "-m", *words], cwd=tmp_path, stderr=subprocess.DEVNULL))
        return processes[-1]

    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    try:
        start("dask", "scheduler", *local, "--port", "0", "--scheduler-file", str(address_file))
        address = json.loads(wait_for(lambda: address_file.exists() and address_file.read_text()))["address"]
        workers = [start("dask", "worker", address, *local, "--no-nanny", "--nthreads", "1") for _ in range(2)]
        with Client(address) as client:
            client.wait_for_workers(2, timeout=120)
            command = start("sb3_ais", *QUICK.split(), "--out", str(out), "--scheduler", address, "--seeds", *"123")
            wait_for(lambda: all(client.processing().values()))
            workers[0].kill()
        assert command.wait(240) == 0
    finally:
        for process in processes:
            process.kill()
            process.wait()
    rows = read_rows(out)
    assert sorted(rows["seed"]) == list("123") and (rows["error"] == "").all()
