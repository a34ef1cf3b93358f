"""Learning curves and a summary table. The statistics are those of Agarwal et al. (NeurIPS 2021), from SciPy."""

import math
import re
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from scipy import stats

AXES = {"steps": "environment steps", "seconds": "CPU seconds"}


def interquartile_mean(samples: np.ndarray) -> tuple[Any, Any, Any]:
    """The mean of the middle half along the first axis, and the ends of its 95% percentile bootstrap interval."""

    def statistic(values: np.ndarray, axis: int) -> Any:
        return stats.trim_mean(values, 0.25, axis=axis)

    centre = statistic(samples, 0)
    if len(samples) < 2:
        return centre, centre, centre
    rng = np.random.default_rng(0)
    low, high = stats.bootstrap(
        (samples,), statistic, n_resamples=2000, method="percentile", rng=rng
    ).confidence_interval
    return centre, low, high


def task_name(env: str) -> str:
    return re.sub(r"^(MiniGrid-|popgym-|sb3_ais/)|-v0$", "", env)


def _titles(results: pd.DataFrame) -> dict[Any, str]:
    """Each task's short name, or its whole id where two would share one."""
    names = {env: task_name(env) for env in results["env"].unique()}
    return {env: name if list(names.values()).count(name) == 1 else env for env, name in names.items()}


def _markdown(text: str) -> str:
    """Text that stays text in a table's cell. An underscore inside a word has no meaning there."""
    return re.sub(r"[\\|*<\[`&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _median_to_target(runs: pd.DataFrame, column: str, unit: float, digits: int) -> str:
    """A run that never got there counts with all that it had, which can make the median a lower bound."""
    reached = runs[f"{column}_to_target"]
    median = reached.fillna(runs[column]).median()
    return f"{'' if median == reached.fillna(math.inf).median() else '> '}{median / unit:,.{digits}f}"


def summary_table(results: pd.DataFrame) -> str:
    """A Markdown table with one row per task and arm."""
    lines = [
        "| Task | Run | Reached target | Median steps | Median seconds | Final return, IQM [95% CI] | After |",
        "|---|---|--:|--:|--:|--:|--:|",
    ]
    titles = _titles(results)
    for env, task in results.groupby("env", sort=False):
        for label, runs in task.groupby("label"):
            good = runs[runs["error"] == ""]
            failed = f", {len(runs) - len(good)} failed" if len(good) < len(runs) else ""
            cells = [_markdown(titles[env]), _markdown(str(label))]
            cells.append(f"{good['steps_to_target'].count()}/{len(runs)}{failed}")
            if len(good):
                centre, low, high = interquartile_mean(good["final_return"].to_numpy())
                cells += [
                    _median_to_target(good, "steps", 1000, 0) + "k",
                    _median_to_target(good, "seconds", 1, 1),
                    f"{centre:.3f}" + (f" [{low:.3f}, {high:.3f}]" if len(good) > 1 else ""),
                    f"{good['steps'].median() / 1000:,.0f}k",
                ]
            lines.append(f"| {' | '.join(cells + [''] * (7 - len(cells)))} |")
    return "\n".join(lines) + "\n"


def _draw_band(axes: Any, runs: pd.DataFrame, against: str, style: dict[str, Any]) -> None:
    curves = [
        (x[~np.isnan(y)], y[~np.isnan(y)]) for x, y in zip(runs[f"curve_{against}"], runs["curve_return"], strict=True)
    ]
    curves = [(x, y) for x, y in curves if len(x)]
    if curves:
        # A run that has ended keeps its last value, so that no seed drops out of the band.
        grid = np.linspace(max(x[0] for x, _ in curves), max(x[-1] for x, _ in curves), 100)
        centre, low, high = interquartile_mean(np.array([np.interp(grid, x, y) for x, y in curves]))
        axes.plot(grid, centre, **style)
        axes.fill_between(grid, low, high, color=style["color"], alpha=0.2, linewidth=0)


@matplotlib.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False})
def draw_curves(results: pd.DataFrame, against: str, path: Path) -> None:
    """Draw one panel per task, with the interquartile mean of the training return against steps or seconds."""
    results = results[results["error"] == ""]
    # There are ten colours, so each further ten runs have one more dot between their dashes.
    styles: dict[Any, dict[str, Any]] = {
        label: {"color": f"C{index % 10}", "dashes": (4, 1, *(1, 1) * (index // 10 - 1)) if index >= 10 else ()}
        for index, label in enumerate(sorted(set(results["label"])))
    }
    tasks, titles = results.groupby("env", sort=False), _titles(results)
    columns = min(tasks.ngroups, 4 if tasks.ngroups <= 12 else 5)
    rows = math.ceil(tasks.ngroups / columns)
    figure = Figure(figsize=(max(6, 3 * columns), 2.3 * rows + 0.9), layout="constrained")
    for index, (env, task) in enumerate(tasks):
        axes = figure.add_subplot(rows, columns, index + 1, title=titles[env])
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.25)
        for label, runs in task.groupby("label"):
            _draw_band(axes, runs, against, styles[label])
    handles = [figure.axes[0].plot([], **style)[0] for style in styles.values()]
    # The legend gets as many columns as fit, and the figure grows by its further rows.
    width, height = figure.get_size_inches()
    column_width = 0.8 + 0.085 * max(map(len, styles))
    across = max(1, min(len(styles), 6, int(width / column_width)))
    figure.set_size_inches(max(width, column_width), height + 0.22 * (math.ceil(len(styles) / across) - 1))
    figure.legend(handles, list(styles), loc="outside upper center", ncols=across, frameon=False)
    figure.supxlabel(AXES[against])
    figure.supylabel("training return")
    figure.savefig(path, dpi=100)
