"""Carrying out the runs that a results file lacks, in local processes or on a Dask cluster."""

import json
import multiprocessing
from collections.abc import Iterator
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from tqdm import tqdm

from sb3_ais.benchmark.plan import Run
from sb3_ais.benchmark.results import ARM, add_row, read_rows
from sb3_ais.benchmark.run import execute, failure

Outcomes = Iterator[tuple[Run, dict[str, Any]]]


def missing_runs(runs: list[Run], path: Path) -> list[Run]:
    """The runs that ``path`` has no result for. Raise a ``ValueError`` if it has some under other settings."""
    if not path.exists():
        return runs
    rows = read_rows(path).query("error == ''")
    stored = dict(zip(rows[ARM].itertuples(index=False, name=None), rows["settings"], strict=True))
    for run in runs:
        old, new = json.loads(stored.get((run.algo, run.variant, run.env), run.settings)), json.loads(run.settings)
        if changed := sorted(key for key in old | new if old.get(key) != new.get(key)):
            raise ValueError(
                f"{path} holds runs of {run.algo} {run.variant} on {run.env} with {changed[0]}={old.get(changed[0])}, "
                f"not {new.get(changed[0])}. Give the variant another name, or use another --out."
            )
    done = set(rows[[*ARM, "seed"]].itertuples(index=False, name=None))
    return [run for run in runs if (run.algo, run.variant, run.env, str(run.seed)) not in done]


def _work(run: Run, pipe: Any) -> None:
    pipe.send(execute(run))


def _locally(runs: list[Run], jobs: int) -> Outcomes:
    """One process per run, so that a crash costs only that run. A fork server imports torch once for all."""
    can_fork = "forkserver" in multiprocessing.get_all_start_methods()
    context: Any = multiprocessing.get_context("forkserver" if can_fork else "spawn")
    if can_fork:
        # Building an optimiser imports torch's compiler, which takes a second.
        context.set_forkserver_preload([__name__, "torch._dynamo"])
    waiting = runs[::-1]
    active: dict[Any, tuple[Run, Any]] = {}
    try:
        while waiting or active:
            while waiting and len(active) < jobs:
                ours, theirs = context.Pipe(duplex=False)
                process = context.Process(target=_work, args=(waiting[-1], theirs), daemon=True)
                process.start()
                theirs.close()
                active[ours] = waiting.pop(), process
            pipe: Any
            for pipe in wait(list(active)):
                run, process = active.pop(pipe)
                try:
                    outcome = pipe.recv()
                except EOFError:
                    process.join()
                    outcome = failure(ChildProcessError(f"the run's process died with exit code {process.exitcode}"))
                pipe.close()
                yield run, outcome
    finally:
        for _, process in active.values():
            process.kill()


def _on_cluster(runs: list[Run], address: str) -> Outcomes:
    """The scheduler gives the runs of a worker that dies to another."""
    try:
        from distributed import Client, as_completed
    except ImportError as error:
        raise ValueError("--scheduler needs Dask: install sb3_ais with its 'dask' extra.") from error
    with Client(address) as client:
        futures = {client.submit(execute, run, pure=False): run for run in runs}
        for future in as_completed(futures):
            try:
                outcome = future.result()
            except Exception as error:
                outcome = failure(error)
            yield futures[future], outcome


def run_sweep(runs: list[Run], path: Path, jobs: int = 1, scheduler: str | None = None) -> int:
    """
    Carry out the runs that ``path`` lacks, and those that failed before, saving each as it ends.

    :param jobs: Local processes at a time
    :param scheduler: The address of a Dask scheduler to use in their place
    :return: The number of runs that failed
    """
    pending, failed = missing_runs(runs, path), 0
    path.parent.mkdir(parents=True, exist_ok=True)
    with tqdm(total=len(runs), initial=len(runs) - len(pending), unit="run") as progress:
        for run, outcome in _on_cluster(pending, scheduler) if scheduler else _locally(pending, jobs):
            add_row(path, vars(run) | {"settings": run.settings} | outcome)
            failed += "error" in outcome
            news = f"FAILED, {outcome['error']}" if "error" in outcome else f"final return {outcome['final_return']}"
            if outcome.get("steps_to_target"):
                news += f", target at {outcome['steps_to_target']:,} steps and {outcome['seconds_to_target']} s"
            progress.write(f"{run.algo} {run.variant} {run.env} seed {run.seed}: {news}")
            progress.update()
    return failed
