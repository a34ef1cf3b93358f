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


def save(path: Path, figures: dict) -> None:
    """Replace one file with these figures, the version that gave them, and the machine."""
    machine = f"one core of {os.cpu_count()} ({get_host_cpu_name()}), at a load average of {os.getloadavg()[0]:.1f}"
    saved = {"version": sb3_ais.__version__, "machine": machine} | figures
    # One row to a line, so that a diff shows which figures moved.
    rows = ",\n  ".join(map(json.dumps, saved.pop("rows")))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'{json.dumps(saved)[:-1]}, "rows": [\n  {rows}\n]}}\n', encoding="utf-8")


def load(path: Path):
    """A sweep's runs as a data frame, or what a script has saved as JSON."""
    return load_results([path]) if path.suffix == ".csv" else json.loads(path.read_text(encoding="utf-8"))
