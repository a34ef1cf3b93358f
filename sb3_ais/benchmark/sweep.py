"""Carrying out the runs that a results file lacks, beside any other sweeps that write to it."""

import json
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from tqdm import tqdm

from sb3_ais.benchmark.plan import Run
from sb3_ais.benchmark.results import ARM, RUN, add_row, beside, difference, lock_of, read_rows
from sb3_ais.benchmark.workers import locally, on_cluster, usable_cores


def _settings_by_arm(runs: list[Run]) -> dict[tuple[str, ...], str]:
    return {arm: run.settings for arm, run in {(run.algo, run.variant, run.env): run for run in runs}.items()}


def _refuse_clash(runs: list[Run], taken: Iterable[Sequence[str]], holder: str) -> None:
    """Raise a ``ValueError`` if one of ``taken``, each an arm and its settings, has our name for other settings."""
    ours = _settings_by_arm(runs)
    for algo, variant, env, settings in taken:
        if changed := difference(settings, ours.get((algo, variant, env), settings)):
            raise ValueError(
                f"{holder} runs of {algo} {variant} on {env} with {changed}. "
                "Give the variant another name, or use another --out."
            )


def missing_runs(runs: list[Run], path: Path) -> list[Run]:
    """The runs that ``path`` has no result for. Raise a ``ValueError`` if it has some under other settings."""
    if not path.exists():
        return runs
    rows = read_rows(path).query("error == ''")
    _refuse_clash(runs, rows[[*ARM, "settings"]].drop_duplicates().to_numpy(), f"{path} holds")
    done = set(rows[RUN].itertuples(index=False, name=None))
    return [run for run in runs if (run.algo, run.variant, run.env, str(run.seed)) not in done]


def _save(path: Path, row: dict[str, Any], spare: Path | None = None) -> None:
    """Add a row. If the file is damaged, or a spreadsheet holds it open, leave the row in ``spare`` for a rerun."""
    spare = spare or beside(path, "sweeps") / f"{uuid.uuid4().hex}.row"
    try:
        add_row(path, row)
    except (OSError, ValueError) as error:
        spare.write_text(json.dumps(row))
        raise ValueError(f"{error}\nA run is waiting in {spare}. A rerun adds it, unless you delete it.") from error
    spare.unlink(missing_ok=True)


def _withdraw(claim: Path) -> None:
    for suffix in (".json", ".lock"):
        claim.with_suffix(suffix).unlink(missing_ok=True)


@contextmanager
def _claim(runs: list[Run], path: Path) -> Iterator[list[Run]]:
    """
    Keep other sweeps from giving our names to other settings, and yield the missing runs.

    A claim is a file of arms and settings. It counts while its lock is held, which ends with the process at the latest.
    """
    folder = beside(path, "sweeps")
    folder.mkdir(parents=True, exist_ok=True)
    claim = folder / f"{uuid.uuid4().hex}.json"
    alive = FileLock(claim.with_suffix(".lock"))
    try:
        with lock_of(path):
            for other in folder.glob("*.json"):
                try:
                    with FileLock(other.with_suffix(".lock"), timeout=0):
                        pass
                except Timeout:
                    _refuse_clash(runs, json.loads(other.read_bytes()), f"Another sweep is filling {path} with")
                else:
                    _withdraw(other)
            for unsaved in folder.glob("*.row"):
                _save(path, json.loads(unsaved.read_bytes()), unsaved)
            pending = missing_runs(runs, path)
            alive.acquire()
            claim.write_text(json.dumps([[*arm, settings] for arm, settings in _settings_by_arm(runs).items()]))
        yield pending
    finally:
        with lock_of(path):
            alive.release()
            _withdraw(claim)


def run_sweep(runs: list[Run], path: Path, jobs: int | None = 1, scheduler: str | None = None) -> int:
    """
    Carry out the runs that ``path`` lacks, and those that failed before, saving each as it ends.

    :param jobs: Local processes at a time; ``None`` for one per usable core
    :param scheduler: The address of a Dask scheduler to use in their place
    :return: The number of runs that failed
    """
    failed = 0
    with (
        _claim(runs, path) as pending,
        tqdm(total=len(runs), initial=len(runs) - len(pending), unit="run") as progress,
        closing(on_cluster(pending, scheduler) if scheduler else locally(pending, jobs or usable_cores())) as outcomes,
    ):
        for run, outcome in outcomes:
            _save(path, {column: getattr(run, column) for column in [*RUN, "settings"]} | outcome)
            failed += "error" in outcome
            news = f"FAILED, {outcome['error']}" if "error" in outcome else f"final return {outcome['final_return']}"
            if outcome.get("steps_to_target"):
                news += f", target at {outcome['steps_to_target']:,} steps and {outcome['seconds_to_target']} s"
            progress.write(f"{run.algo} {run.variant} {run.env} seed {run.seed}: {news}")
            progress.update()
    return failed
