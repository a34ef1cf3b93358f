"""Save and load the files in ``benchmarks/results/``."""

import argparse
import json
import os
from pathlib import Path

from llvmlite.binding import get_host_cpu_name

import sb3_ais
from sb3_ais.benchmark.results import load_results

RESULTS = Path(__file__).parent / "results"


def add_results_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--results", type=Path, default=RESULTS, help="a folder to save in, in place of the manual's")


def origin() -> dict:
    """The version and the machine that are measuring."""
    return {"version": sb3_ais.__version__, "machine": f"one {get_host_cpu_name()} core of {os.cpu_count()}"}


def save(path: Path, figures: dict) -> None:
    """Replace one file with these figures and their origin."""
    saved = origin() | {"load": round(os.getloadavg()[0], 1)} | figures
    # One row to a line, so that a diff shows which figures moved.
    rows = ",\n  ".join(map(json.dumps, saved.pop("rows")))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'{json.dumps(saved)[:-1]}, "rows": [\n  {rows}\n]}}\n', encoding="utf-8")


def load(path: Path):
    """A sweep's runs as a data frame, or a dict with the ``rows`` that a script has saved."""
    if path.suffix == ".csv":
        return load_results([path])
    text = path.read_text(encoding="utf-8")
    return {"rows": list(map(json.loads, text.splitlines()))} if path.suffix == ".jsonl" else json.loads(text)
