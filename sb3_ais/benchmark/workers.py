"""Where runs are carried out: each in a process of its own, on this machine or on a Dask cluster's workers."""

import math
import multiprocessing
import os
import threading
from collections.abc import Generator
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from sb3_ais.benchmark.plan import Run
from sb3_ais.benchmark.run import execute, failure
from sb3_ais.zoo.search_path import search_current_folder

Outcomes = Generator[tuple[Run, dict[str, Any]]]
CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """The cores that this process may use, under an affinity mask and a container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # No quota reads "max" in cgroups v2, and -1 in v1.
            quota, period = map(int, " ".join((CGROUP / name).read_text() for name in names).split())
            cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def _end_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def _work(run: Run, pipe: Any) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    search_current_folder()  # On a cluster, this is the worker's.
    pipe.send(execute(run))


def _collect(process: Any, pipe: Any) -> dict[str, Any]:
    """The outcome of a process that has answered or died. Threads that an env left behind do not keep it alive."""
    outcome = None
    with pipe, suppress(EOFError, OSError):
        outcome = pipe.recv() if pipe.poll() else None
    process.join(5)
    process.kill()
    return outcome or failure(ChildProcessError(f"the run's process died with exit code {process.exitcode}"))


def locally(runs: list[Run], jobs: int) -> Outcomes:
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
                # Not a daemon, which could not start an env's own processes
                process = context.Process(target=_work, args=(waiting[-1], theirs), daemon=False)
                process.start()
                theirs.close()
                active[process] = waiting.pop(), ours
            # An env's processes may hold the pipe open after a crash, so the run's own end is awaited too.
            ends = {end: process for process, (_, pipe) in active.items() for end in (pipe, process.sentinel)}
            process = ends[wait(list(ends))[0]]
            outcome = _collect(process, active[process][1])
            yield active.pop(process)[0], outcome
    finally:
        for process in active:
            process.kill()


def _on_worker(run: Run) -> dict[str, Any]:
    # Dask marks its workers as daemons, which may have no children, lest those outlive them. Ours end with them.
    multiprocessing.current_process().daemon = False
    ((_, outcome),) = locally([run], 1)
    return outcome


def on_cluster(runs: list[Run], address: str) -> Outcomes:
    """One run per thread of a worker. The scheduler gives the runs of a worker that dies to another."""
    try:
        from distributed import Client, KilledWorker, as_completed
    except ImportError as error:
        raise ValueError("--scheduler needs Dask: install sb3_ais with its 'dask' extra.") from error
    with Client(address) as client:
        batches = [runs]
        while batches:
            batch = batches.pop()
            futures = {client.submit(_on_worker, run, pure=False): run for run in batch}
            for future in as_completed(futures):
                try:
                    outcome = future.result()
                except Exception as error:
                    if isinstance(error, KilledWorker) and len(batch) > 1:
                        # Dask blames all the runs that a dying worker held. Each gets a turn on its own.
                        batches.append([futures[future]])
                        continue
                    outcome = failure(error)
                yield futures[future], outcome
