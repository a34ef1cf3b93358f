"""``sb3-ais benchmark`` and ``sb3-ais plot``."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sb3_ais.benchmark.results import load_results


def _at_least(low: float, kind: type) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        value = float(text)
        if not (low <= value < math.inf and kind(value) == value):
            raise argparse.ArgumentTypeError(f"{text} is not {'an integer' if kind is int else 'a number'} >= {low:g}")
        return kind(value)

    return number


def benchmark_command(argv: list[str]) -> None:
    """Run a sweep. The exit status is 1 if a run failed."""
    parser = argparse.ArgumentParser("sb3-ais benchmark", description="Run algorithms x tasks x seeds x variants.")
    add, count = parser.add_argument, _at_least(1, int)
    add("--algos", nargs="+", default=[], help="ais_ppo, ais_ac, ais_sac, ais_dqn, ppo_lstm, ppo")
    add("--envs", nargs="+", required=True, help="Gymnasium ids")
    add("--gym-packages", nargs="+", default=[], help="modules to import, which register envs")
    add("--seeds", nargs="+", type=_at_least(0, int), default=[100, 200, 300, 400, 500])
    add(
        "--variant",
        nargs="+",
        action="append",
        default=[],
        metavar=("NAME", "KEY=VALUE"),
        help="also run with these changes to the YAML entry; null removes a key, and algo=NAME picks one algorithm",
    )
    add("--out", type=Path, default=Path("runs/results.csv"), help="the results file, which a rerun completes")
    add("--conf-dir", type=Path, help="a folder of <algo>.yml files to use in place of ours")
    add("-n", "--n-timesteps", type=count, help="replaces the YAMLs' budgets")
    add("--target", type=float, default=0.85, help="the training return to reach (0.85)")
    add("--window", type=count, default=200, help="episodes that it is averaged over (200)")
    add("--stop-at-target", action="store_true")
    add("--time-limit", type=_at_least(0.001, float), help="CPU seconds of training per run")
    add("--eval-episodes", type=count, default=200, help="episodes of the final evaluation (200)")
    add("-j", "--jobs", type=count, help="local processes (one per usable core)")
    add("--scheduler", help="address of a Dask scheduler to run on")
    args = parser.parse_args(argv)

    from sb3_ais.benchmark.plan import Protocol, parse_variant, plan_runs
    from sb3_ais.benchmark.sweep import run_sweep

    protocol = Protocol(args.target, args.window, args.stop_at_target, args.time_limit, args.eval_episodes)
    variants = [parse_variant(words) for words in args.variant]
    packages = tuple(args.gym_packages)
    runs = plan_runs(args.algos, args.envs, args.seeds, variants, protocol, args.n_timesteps, args.conf_dir, packages)
    if failed := run_sweep(runs, args.out, args.jobs, args.scheduler):
        parser.exit(
            1, f"{failed} of {len(runs)} runs failed; see the error column of {args.out}. A rerun retries them.\n"
        )


def plot_command(argv: list[str]) -> None:
    """Write steps.png, seconds.png and summary.md, and print the table."""
    parser = argparse.ArgumentParser("sb3-ais plot", description="Draw and summarise the results of a benchmark.")
    parser.add_argument("results", nargs="+", type=Path, help="results files")
    parser.add_argument("--out", type=Path, default=Path("runs"), help="folder for the pictures and the table")
    parser.add_argument("--envs", nargs="+", help="only these tasks, in this order")
    parser.add_argument("--runs", nargs="+", help="only these, each 'ALGO' or 'ALGO VARIANT'")
    args = parser.parse_args(argv)

    from sb3_ais.benchmark.report import AXES, draw_curves, summary_table

    results = load_results(args.results)
    for column, wanted in (("label", args.runs), ("env", args.envs)):
        if absent := [name for name in wanted or () if name not in set(results[column])]:
            raise ValueError(f"No results for {absent[0]!r}. There are: {', '.join(results[column].unique())}.")
        if wanted:
            results = results.set_index(column).loc[list(dict.fromkeys(wanted))].reset_index()
    if not (results["error"] == "").any():
        raise ValueError("No run has finished, so there is nothing to draw.")
    args.out.mkdir(parents=True, exist_ok=True)
    table = summary_table(results)
    (args.out / "summary.md").write_text(table, encoding="utf-8")
    for against in AXES:
        draw_curves(results, against, args.out / f"{against}.png")
    print(f"{table}\nWrote steps.png, seconds.png and summary.md to {args.out}")
