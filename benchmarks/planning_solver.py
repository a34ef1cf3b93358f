"""Time the solver on a folder of .POMDP files, beside a plain one; then the reader and the batched env."""

import argparse
import contextlib
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
from doc_tables import render
from measured import add_results_option, save
from stable_baselines3.common.env_util import make_vec_env

from sb3_ais import tabular as tb
from sb3_ais.envs import batch_finite
from sb3_ais.tabular.solver.search import Progress

PRECISION = 1e-3


def plain_pbvi(model: tb.POMDP, goal: float, time_limit: float) -> tuple[float, float]:
    """
    Point-based value iteration (Pineau, Gordon and Thrun 2003) in dense NumPy.

    It has no upper bound, so it is told the goal. Return its lower bound and its CPU time.
    """
    began, rng, n = time.process_time(), np.random.default_rng(0), model.n_states
    moves, sights = (np.array([m.toarray() for m in table]) for table in (model.transition, model.observation))
    joint = np.einsum("ast,aty->ayst", moves, sights)
    starts = (model.start[:, None] * model.start_observation.toarray()).T
    beliefs = np.array([start / start.sum() for start in starts if start.any()])
    vectors = np.linalg.solve(np.eye(n) - model.discount * moves, model.reward[:, :, None])[:, :, 0]
    while True:
        after = np.einsum("bs,ayst->bayt", beliefs, joint, optimize=True)
        for _ in range(30):
            best = (after @ vectors.T).argmax(axis=3)
            plans = model.reward + model.discount * np.einsum("ayst,bayt->bas", joint, vectors[best], optimize=True)
            new = plans[np.arange(len(beliefs)), np.einsum("bas,bs->ba", plans, beliefs).argmax(axis=1)]
            pool = np.vstack([new, vectors])
            vectors = pool[np.unique((beliefs @ pool.T).argmax(axis=1))]
            value, seconds = (starts @ vectors.T).max(axis=1).sum(), time.process_time() - began
            if value >= goal or seconds >= time_limit:
                return value, seconds
        # Each belief adds the sampled successor that is farthest from the set.
        for branches in after:
            drawn = np.array([branch[rng.choice(len(branch), p=branch.sum(axis=1))] for branch in branches])
            drawn /= drawn.sum(axis=1, keepdims=True)
            distances = np.abs(drawn[:, None] - beliefs).sum(axis=2).min(axis=1)
            if distances.max() > 1e-9:
                beliefs = np.vstack([beliefs, drawn[distances.argmax()]])


def timed_solve(model: tb.POMDP, time_limit: float) -> tuple[float, float, float]:
    """The bounds from ``solve`` and its CPU time. Its own limit is on the wall clock, which a busy machine skews."""
    began, steps = time.process_time(), []

    def note(now: Progress) -> None:
        steps.append((now.lower, now.upper, time.process_time() - began))
        if steps[-1][2] >= time_limit:
            raise TimeoutError

    with contextlib.suppress(TimeoutError):
        tb.solve(model, PRECISION, None, progress=note)
    return steps[-1]


def time_solvers(models: dict[str, tb.POMDP], time_limit: float) -> list[dict]:
    tb.solve(tb.tiger())
    rows = []
    for name, model in models.items():
        model = model.with_discount(0.95) if model.discount == 1 else model
        lower, upper, seconds = timed_solve(model, time_limit)
        value, plain_seconds = plain_pbvi(model, upper - PRECISION, time_limit)
        ours = {"lower": lower, "upper": upper, "seconds": seconds, "stopped": bool(upper - lower > PRECISION)}
        plain = {"lower": value, "seconds": plain_seconds, "stopped": bool(value < upper - PRECISION)}
        rows.append({"model": name, "states": model.n_states, "solve": ours, "plain": plain})
    return rows


def write_ring(path: Path, n_states: int, as_matrices: bool) -> None:
    """A walk on a ring, with 5 actions, 3 successors per step and 21 observations."""
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        print(f"discount: 0.95\nvalues: reward\nstates: {n_states}\nactions: 5\nobservations: 21", file=file)
        for a in range(5):
            if as_matrices:
                print(f"T: {a}", file=file)
            for s in range(n_states):
                row = {(s + a - 2 + k) % n_states: p for k, p in ((-1, 0.1), (0, 0.8), (1, 0.1))}
                if as_matrices:
                    print(*(row.get(t, 0.0) for t in range(n_states)), file=file)
                else:
                    file.writelines(f"T: {a} : {s} : {t} {p:.6f}\n" for t, p in row.items())
        for s in range(n_states):
            print(
                f"O: * : {s}\n", *(f"{p:.6f}" for p in rng.multinomial(100, rng.dirichlet([0.2] * 21)) / 100), file=file
            )
        print(f"R: * : * : * : * -0.01\nR: * : * : {n_states // 2} : * 1", file=file)


def time_reader(files: list[Path]) -> list[dict]:
    rows = []
    for path in files:
        began = time.process_time()
        tb.read_pomdp(path)
        seconds = time.process_time() - began
        tracemalloc.start()
        tb.read_pomdp(path)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        size = path.stat().st_size
        rows.append({"file": path.stem, "megabytes": size / 1e6, "seconds": seconds, "peak_megabytes": peak / 1e6})
    return rows


def time_envs() -> list[dict]:
    rows = []
    for task in ("Tiger", "DroneSurveillance"):
        rates = []
        for batched, steps in ((False, 300), (True, 3000)):
            env = make_vec_env(f"sb3_ais/{task}-v0", 128, seed=0)
            env = batch_finite(env) if batched else env
            env.reset()
            actions, began = (
                np.random.default_rng(0).integers(env.action_space.n, size=(steps, 128)),
                time.process_time(),
            )
            for row in actions:
                env.step(row)
            rates.append(round(actions.size / (time.process_time() - began), -3))
        rows.append({"task": task, "stock": rates[0], "ours": rates[1]})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder of .POMDP files")
    parser.add_argument("--time-limit", type=float, default=5.0, help="CPU seconds for each solver on each model")
    add_results_option(parser)
    args = parser.parse_args()
    files = sorted(args.folder.glob("*.POMDP"))
    if not files:
        parser.error(f"{args.folder} holds no .POMDP file")

    def keep(name: str, rows: list[dict]) -> None:
        save(args.results / f"{name}.json", {"rows": rows})
        print(render(name, args.results), flush=True)

    keep("planning_solver", time_solvers({path.stem: tb.read_pomdp(path) for path in files}, args.time_limit))
    with tempfile.TemporaryDirectory() as folder:
        rings = []
        for n_states, as_matrices in ((600, False), (600, True), (10_000, False)):
            rings.append(Path(folder) / f"ring of {n_states:,} states{', as matrices' * as_matrices}.POMDP")
            write_ring(rings[-1], n_states, as_matrices)
        keep("planning_reader", time_reader([max(files, key=lambda path: path.stat().st_size), *rings]))
    keep("planning_envs", time_envs())


if __name__ == "__main__":
    main()
