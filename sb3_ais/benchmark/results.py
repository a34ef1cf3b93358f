"""The results file: a CSV table with one row per run."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from filelock import FileLock

from sb3_ais.saving import replace_safely

#: What the seeds of one experiment have in common
ARM = ["algo", "variant", "env"]
#: Numbers that a finished run may lack
OPTIONAL = ["steps_to_target", "seconds_to_target", "sampled_return"]
NUMBERS = ["steps", "seconds", "wall_seconds", "final_return", *OPTIONAL]
#: Each holds a list of numbers, separated by spaces
CURVES = ["curve_steps", "curve_seconds", "curve_return"]
COLUMNS = [*ARM, "seed", *NUMBERS, "error", *CURVES, "settings", "versions"]


def read_rows(path: Path) -> pd.DataFrame:
    """Read a results file as text, exactly as it stands."""
    try:
        rows = pd.read_csv(path, dtype=str, keep_default_na=False, encoding="utf-8-sig")
    except ValueError as error:
        raise ValueError(f"{path} is not a UTF-8, comma-separated results file: {error}") from error
    if missing := [column for column in COLUMNS if column not in rows]:
        raise ValueError(f"{path} is not a comma-separated results file: its first line has no column {missing[0]!r}.")
    return rows[(rows != "").any(axis=1)]


def add_row(path: Path, row: dict[str, Any]) -> None:
    """Save one run at once, in place of an earlier try. Several sweeps may share the file."""
    new = pd.DataFrame([{column: str(row.get(column, "")) for column in COLUMNS}])
    with FileLock(path.with_name(f".{path.name}.lock")):
        rows = pd.concat([read_rows(path), new]) if path.exists() else new
        with replace_safely(path) as file:
            rows.drop_duplicates([*ARM, "seed"], keep="last").to_csv(file, index=False, lineterminator="\n")


def load_results(paths: list[Path]) -> pd.DataFrame:
    """Read results files into one table of numbers and arrays, refusing to pool runs whose settings differ."""
    rows = pd.concat([read_rows(path) for path in paths], ignore_index=True).drop_duplicates()
    finished = rows["error"] == ""
    for arm, runs in rows[finished].groupby(ARM):
        if runs["settings"].nunique() > 1:
            raise ValueError(f"The runs of {' '.join(map(str, arm))} differ in their settings: plot them apart.")
        if runs["seed"].duplicated().any():
            raise ValueError(f"A seed of {' '.join(map(str, arm))} appears twice, with different results.")
    for column in NUMBERS + CURVES:
        if column not in OPTIONAL and (rows.loc[finished, column] == "").any():
            raise ValueError(f"A run with no error has no {column}: the results file is damaged.")
        try:
            cells = [
                np.array(cell.split(), float) if column in CURVES else float(cell or "nan") for cell in rows[column]
            ]
        except ValueError as error:
            raise ValueError(f"The column {column} holds something that is not a number: {error}") from error
        rows[column] = pd.Series(cells, rows.index, object if column in CURVES else float)
    rows["label"] = rows["algo"] + np.where(rows["variant"] == "default", "", " " + rows["variant"])
    return rows
