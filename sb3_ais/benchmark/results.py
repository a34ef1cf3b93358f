"""The results file: a CSV table with one row per run."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from filelock import FileLock

from sb3_ais.benchmark.table import read_table, write_table

#: What the seeds of one experiment have in common
ARM = ["algo", "variant", "env"]
RUN = [*ARM, "seed"]
#: Numbers that a finished run may lack
OPTIONAL = ["steps_to_target", "seconds_to_target", "sampled_return"]
NUMBERS = ["steps", "seconds", "wall_seconds", "final_return", *OPTIONAL]
#: Each holds a list of numbers, separated by spaces
CURVES = ["curve_steps", "curve_seconds", "curve_return"]
COLUMNS = [*RUN, *NUMBERS, "error", *CURVES, "settings", "versions"]


def beside(path: Path, suffix: str) -> Path:
    """A hidden file next to a results file, the same through whichever link that is reached."""
    target = path.resolve()
    return target.with_name(f".{target.name}.{suffix}")


def lock_of(path: Path) -> FileLock:
    """The lock to hold between reading a results file and writing it. Its holder may take it again."""
    return FileLock(beside(path, "lock"), is_singleton=True)


def difference(old: str, new: str) -> str | None:
    """Name a setting in which two ``settings`` cells differ, if any does. ``1000`` and ``1000.0`` are the same."""
    if old == new:
        return None
    try:
        first, second = dict(json.loads(old)), dict(json.loads(new))
    except ValueError, TypeError:
        return "settings that are not valid JSON"
    key = min((key for key in first | second if first.get(key) != second.get(key)), default=None)
    return None if key is None else f"{key}={first.get(key)}, not {second.get(key)}"


def read_rows(path: Path) -> pd.DataFrame:
    """Read a results file as text, spelt as a sweep writes it, even if a spreadsheet has saved it since."""
    rows = read_table(path, COLUMNS, ["seed", *NUMBERS])
    for line, *names, seed in rows[RUN].itertuples():
        if not (all(names) and float(seed or "nan").is_integer()):
            raise ValueError(f"Line {line} of {path} is not a run: it needs an algo, variant, env and a whole seed.")
    rows["seed"] = rows["seed"].map(lambda seed: seed if seed.isascii() and seed.isdigit() else f"{float(seed):.0f}")
    return rows.reset_index(drop=True)


def add_row(path: Path, row: dict[str, Any]) -> None:
    """Save one run at once, in place of a try that failed. A finished run stays. Several sweeps may share the file."""
    new = pd.DataFrame([{column: str(row.get(column, "")) for column in COLUMNS}])
    with lock_of(path):
        rows = read_rows(path) if path.exists() else new[:0]
        tries = (rows[RUN] == new.loc[0, RUN]).all(axis=1)
        finished = rows.loc[tries & (rows["error"] == ""), "settings"]
        if finished.empty:
            # The columns that a user has added carry over.
            new = new.assign(**rows[tries].drop(columns=COLUMNS).iloc[-1]) if tries.any() else new
            write_table(path, pd.concat([rows[~tries], new]), [*ARM, "error"])
        elif changed := difference(finished.iloc[0], new.loc[0, "settings"]):
            raise ValueError(f"{path} already holds the run {' '.join(new.loc[0, RUN])}, with {changed}.")


def _as_numbers(row: dict[str, Any]) -> dict[str, Any]:
    """Convert a row's numbers and curves, and refuse a finished run that lacks some."""
    run = f"The run {' '.join(row[column] for column in RUN)}"
    numbers: dict[str, Any] = {column: float(row[column] or "nan") for column in NUMBERS}
    for column in CURVES:
        try:
            numbers[column] = np.array(row[column].split(), float)
        except ValueError as error:
            raise ValueError(f"{run} has something in {column} that is not a number: {error}") from error
    if not row["error"]:
        if empty := [column for column in NUMBERS + CURVES if column not in OPTIONAL and not row[column]]:
            raise ValueError(f"{run} has no error and no {empty[0]}: the results file is damaged.")
        if not (np.isfinite(numbers["steps"]) and np.isfinite(numbers["seconds"])):
            raise ValueError(f"{run} has steps {row['steps']} and seconds {row['seconds']}: both must be finite.")
        if len({len(numbers[column]) for column in CURVES}) > 1:
            raise ValueError(f"{run} has curves of different lengths: the results file is damaged.")
    return row | numbers


def load_results(paths: list[Path]) -> pd.DataFrame:
    """Read results files into one table of numbers and arrays, refusing to pool runs whose settings differ."""
    rows = [_as_numbers(row) for path in paths for row in read_rows(path).to_dict("records")]
    settings: dict[str, str] = {}
    kept: dict[tuple[str, str], int] = {}
    # Finished runs go first: they say what an arm's settings are, and outrank failed tries in other files.
    for index, row in sorted(enumerate(rows), key=lambda item: item[1]["error"] != ""):
        arm = " ".join(row[column] for column in ARM)
        changed = difference(settings.setdefault(arm, row["settings"]), row["settings"])
        if not changed:
            first = rows[kept.setdefault((arm, row["seed"]), index)]
        if row["error"]:
            continue
        if changed:
            raise ValueError(f"The runs of {arm} differ in their settings ({changed}): plot them apart.")
        if first is not row and not all(np.array_equal(first[c], row[c], equal_nan=True) for c in NUMBERS + CURVES):
            raise ValueError(f"The seed {row['seed']} of {arm} appears twice, with different results.")
    results = pd.DataFrame([rows[index] for index in sorted(kept.values())], columns=None if kept else COLUMNS)
    results["label"] = results["algo"] + np.where(results["variant"] == "default", "", " " + results["variant"])
    return results
