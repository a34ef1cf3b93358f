"""
The manual's tables of figures.

To add one, give it an entry in ``TABLES``, put ``<!-- table: NAME -->`` and ``<!-- end -->`` on two lines of a page,
and run ``make docs``. The name ``sources`` gives the file, version and machine of each table on its page.
"""

import itertools
import re
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import verdicts
from measured import RESULTS, load

from sb3_ais.benchmark.report import _markdown, _median_to_target, summary_table, task_name
from sb3_ais.tabular import TASKS
from sb3_ais.tabular.printed_bounds import span

OURS, PEER = "ais_ppo", "ppo_lstm"
FOUR = ["SimpleCrossingS9N3", "LavaCrossingS9N2", "KeyCorridorS3R3", "ObstructedMaze-1Dlh"]
GRIDS = [
    *("Empty-8x8", "DoorKey-8x8", "SimpleCrossingS9N1", "SimpleCrossingS9N2", "SimpleCrossingS9N3"),
    *("SimpleCrossingS11N5", "LavaCrossingS9N1", "LavaCrossingS9N2", "KeyCorridorS3R1", "KeyCorridorS3R2"),
    *("KeyCorridorS3R3", "ObstructedMaze-1Dl", "ObstructedMaze-1Dlh", "FourRooms", "MemoryS13"),
]
PARTS = ["no_bonus", "no_ais", "mmd", "default_network"]
AGENTS = {OURS: "AISPPO", "ais_ac": "AISActorCritic", PEER: "RecurrentPPO", "defaults": "AISPPO, defaults"}
TESTED = {OURS: "AISPPO", "ppo": "PPO, 4 frames", PEER: "RecurrentPPO"}
EARLIER = {f"{OURS} first": "Our first try", f"{OURS} second": "Our second"}
RACED = {f"{OURS} race_off": "Loss off, tuned", f"{OURS} race_same": "The same with it on", f"{OURS} race": "Defaults"}
RATIO = "{ratio[median]:.1f}x [{ratio[low]:.1f}, {ratio[high]:.1f}]"


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]], names: int = 1) -> str:
    """A table whose first ``names`` columns are aligned left, and the others right."""
    head, *body = (f"| {' | '.join(cells)} |" for cells in (header, *rows))
    return "\n".join([head, "|---" * names + "|--:" * (len(header) - names) + "|", *body]) + "\n"


def columns(cells: dict[str, str | Callable], note: str | Callable = "", names: int = 1) -> Callable[[dict], str]:
    """A table of saved rows. A cell is a format or a function of its row, and the note is one of the whole file."""

    def fill(form: str | Callable, values: dict) -> str:
        return form(values) if callable(form) else form.format(**values)

    def table(saved: dict) -> str:
        rows = [[fill(form, row) for form in cells.values()] for row in saved["rows"]]
        return markdown(list(cells), rows, names) + (f"\n{fill(note, saved)}\n" if note else "")

    return table


def choose(runs: pd.DataFrame, tasks: Sequence[str] = (), labels: Sequence[str] = ()) -> pd.DataFrame:
    """The runs of these tasks and labels, in this order. One that has no runs is a ``KeyError``."""
    runs = runs.assign(task=runs["env"].map(task_name))
    for column, wanted in (("label", labels), ("task", tasks)):
        runs = runs.set_index(column).loc[list(wanted)].reset_index() if wanted else runs
    return runs


def summary(tasks: Sequence[str] = (), labels: Sequence[str] = ()) -> Callable[[pd.DataFrame], str]:
    """The table of ``sb3-ais plot``."""
    return lambda runs: summary_table(choose(runs, tasks, labels))


def each_seed(runs: pd.DataFrame) -> str:
    returns = runs.sort_values("seed")["final_return"]
    places = 2 - int(np.digitize(returns.abs().max(), [10, 100]))
    return ", ".join(f"{value:.{places}f}" for value in returns)


def steps(runs: pd.DataFrame) -> str:
    return f"{runs['steps'].median() / 1000:,.0f}k"


def seconds(runs: pd.DataFrame) -> str:
    return f"{runs['seconds'].median():.0f}"


def to_target(*labels: str) -> Callable[[pd.DataFrame], str]:
    """The same in brief, with a row for each label and a column for each of the four tasks."""

    def cell(arm: pd.DataFrame) -> str:
        medians = _median_to_target(arm, "steps", 1000, 0), _median_to_target(arm, "seconds", 1, 1)
        return "{}/{}: {}k, {} s".format(arm["steps_to_target"].count(), len(arm), *medians)

    return lambda runs: markdown(
        ["Run", *FOUR], [[label, *(cell(choose(runs, [task], [label])) for task in FOUR)] for label in labels]
    )


def verdict(table: Callable, names: list[str], arms: dict[str, str], last: Sequence[str] = (), **options) -> Callable:
    """One of ``verdicts``, with a column for each arm's label between the names and the last ones."""
    return lambda runs: markdown([*names, *arms.values(), *last], table(runs, list(arms), **options), len(names))


def entries(runs: pd.DataFrame) -> str:
    arms = choose(runs).groupby(["task", "label"])
    rows = [[*names, each_seed(arm), steps(arm), seconds(arm)] for names, arm in arms]
    return markdown(["Task", "Run", "Final return of each seed", "Steps", "Seconds"], rows, 2)


def memories(runs: pd.DataFrame) -> str:
    kinds = ["LSTM", "GRU", "minGRU", "Legendre", "Lookup"]
    rows = [
        [name, *(each_seed(choose(task, labels=[f"{OURS} {kind.lower()}"])) for kind in kinds)]
        for name, task in choose(runs).groupby("task")
    ]
    return markdown(["Task", *kinds], rows)


def distractors(runs: pd.DataFrame) -> str:
    forms = {"observation": "Next observation", "z": "Next z", "reward": "Reward only", "off": "AIS loss off"}
    rows = [
        [name, noise, *(each_seed(choose(task, labels=[f"{OURS} {noise}_{form}"])) for form in forms)]
        for name, task in choose(runs).groupby("task")
        for noise in ("white", "drifting")
    ]
    return markdown(["Task", "Noise", *forms.values()], rows, 2)


def planning_agents(saved: dict) -> str:
    runs, rows = pd.json_normalize(saved["rows"]).sort_values("seed"), []
    for task, algo in itertools.product(TASKS, AGENTS):
        if len(arm := runs[(runs["task"] == task) & (runs["algo"] == algo)]):
            number = ("{:.3f}" if arm["guarantees.optimum.low"].abs().max() < 1 else "{:.2f}").format
            values, controller = arm["estimates.value.mean"], arm["guarantees.controller_value"]
            cells = number(values.median()), ", ".join(map(number, values)), number(controller.median())
            costs = f"{arm['steps'].median() / 1e6:.2f}M", f"{arm['cpu_seconds'].median():.0f}"
            rows.append([task, AGENTS[algo], *cells, *costs])
    header = ["Task", "Algorithm", "Value, median", "Each seed", "Controller, median", "Steps", "CPU s"]
    return markdown(header, rows, 2)


def planning_tiger(saved: dict) -> str:
    rows = []
    for algo, arm in pd.json_normalize(saved["rows"]).sort_values("seed").groupby("algo"):
        values = (", ".join(map("{:.1f}".format, arm[name])) for name in ("likeliest", "estimates.value.mean"))
        rows.append(
            [AGENTS[algo], *values, f"{arm['steps'].median() / 1e6:.2f}M", f"{arm['cpu_seconds'].median():.0f}"]
        )
    return markdown(["Algorithm", "Likeliest actions", "Sampled actions", "Steps", "CPU s"], rows)


def solving_time(run: dict) -> str:
    return f"stopped at {run['seconds']:.1f}" if run["stopped"] else f"{run['seconds']:.3f}"


def learner_note(saved: dict) -> str:
    ratios = [row["ratio"]["median"] for row in saved["rows"] if not row["exempt"]]
    return f"Geometric mean {statistics.geometric_mean(ratios):.1f}x, lowest {min(ratios):.1f}x, without exempt rows."


def pufferlib_note(saved: dict) -> str:
    means = (statistics.geometric_mean(row[name]["median"] for row in saved["rows"]) for name in ("plain", "default"))
    return "Geometric means {:.1f}x and {:.1f}x.".format(*means)


def env_note(saved: dict) -> str:
    ratios = [row["ratio"]["median"] for row in saved["rows"] if row["n_envs"] == 32]
    return f"Median at 32 envs {statistics.median(ratios):.1f}x, lowest {min(ratios):.1f}x."


#: For each file of a script's figures, its table
SAVED = {
    "speed_learner": columns(
        {
            "Observations": lambda row: row["kind"] + " (held out)" * row["held_out"] + " (exempt)" * row["exempt"],
            "Envs x steps, batch, epochs": "{batches}",
            "LSTM": "{lstm}",
            "AISPPO": "{ours:,.0f}",
            "RecurrentPPO": "{peer:,.0f}",
            "Ratio": RATIO,
            "PPO": "{ppo:,.0f}",
        },
        learner_note,
        names=3,
    ),
    "speed_pufferlib": columns(
        {
            "Envs x steps, batch, epochs": "{batches}",
            "PufferLib": "{peer:,.0f}",
            "AISPPO with its network": RATIO.replace("ratio", "plain"),
            "AISPPO as it comes": RATIO.replace("ratio", "default"),
        },
        pufferlib_note,
    ),
    "speed_cores": columns({"Run": "{run}", "One thread": "{rate:,.0f}", "Two threads": RATIO.replace(".1f", ".2f")}),
    "speed_zoo": columns(
        {"Run": "{run}", "Steps/s": "{rate:,.0f}", "AISPPO on the fast env is": RATIO},
        "The matrix products alone, at {gflops:.0f} GFLOP/s, would allow {limit:,.0f} steps/s.",
    ),
    "speed_env": columns(
        {"Task": "{task}", "Envs": "{n_envs}", "Ours": "{ours:,.0f}", "DummyVecEnv": "{stock:,.0f}", "Ratio": RATIO},
        env_note,
    ),
    "speed_calls": columns({"Call": "{call}", "AISPPO": "{ours:.4g}", "RecurrentPPO": "{peer:.4g}", "Ratio": RATIO}),
    "speed_memory": columns(
        {"Rollout": "{rollout}", "AISPPO": "{ours:,.0f}", "RecurrentPPO": "{peer:,.0f}"},
        "AISPPO on KeyCorridorS3R3 peaks at {early:,.0f} after 30 rollouts, and at {late:,.0f} after 3,000.",
    ),
    "speed_features": columns({"Option": "{option}", "Steps/s": "{rate:,.0f}", "Share": "{share:.2f}"}),
    "speed_analysis": columns(
        {
            "Memory": "{memory}",
            "`export_onnx`": "{export:.4g}",
            "`predict`": "{predict:.4g}",
            "`inspect`": "{inspect:.4g}",
            "onnxruntime": "{onnx:.4g}",
        }
    ),
    "speed_replay": columns(
        {"Env": "{env}", "Pair": "{pair}", "Ours": "{ours:,.0f}", "SB3's": "{peer:,.0f}", "Ratio": RATIO}, names=2
    ),
    "speed_replay_memory": columns(
        {
            "Observations": "{kind}",
            "Steps": "{steps:,}",
            "Raw, with a state per 32": "{raw:,.0f}",
            "Taken": "{taken:,.0f}",
        }
    ),
    "planning_solver": columns(
        {
            "Model": lambda row: _markdown(row["model"]),
            "States": "{states}",
            "Optimal value": lambda row: span(row["solve"]["lower"], row["solve"]["upper"], 6),
            "`solve`, s": lambda row: solving_time(row["solve"]),
            "Plain PBVI, s": lambda row: solving_time(row["plain"]),
            "Its lower bound": "{plain[lower]:.6f}",
        }
    ),
    "planning_reader": columns(
        {
            "File": lambda row: _markdown(row["file"]),
            "Size, MB": "{megabytes:.2f}",
            "Time, s": "{seconds:.3f}",
            "Peak memory, MB": "{peak_megabytes:.1f}",
        }
    ),
    "planning_envs": columns(
        {"128 envs of": "{task}", "`DummyVecEnv`, steps/s": "{stock:,.0f}", "`FiniteVecEnv`, steps/s": "{ours:,.0f}"}
    ),
}
#: For each name in a page's marker, a file in ``results/`` and the function that makes a table of its contents
TABLES = {
    "minigrid": ("minigrid.csv", summary(GRIDS)),
    "parts": ("comparison.csv", to_target(OURS, *(f"{OURS} {name}" for name in PARTS), "ppo")),
    "clock": ("comparison.csv", to_target(f"{PEER} stock", f"{PEER} stock_no_bonus", PEER)),
    "actor_critic": ("comparison.csv", summary(GRIDS[:-2], ["ais_ac"])),
    "fallback": ("fallback.csv", summary()),
    "parity": ("parity.csv", summary()),
    "test_set": (
        "test_set.csv",
        verdict(verdicts.against_baselines, ["Task", "Verdict"], TESTED | EARLIER, ["Random"]),
    ),
    "equal_time": (
        "test_set.csv",
        verdict(
            verdicts.against_baselines,
            ["Task", "Verdict"],
            {f"{algo} timed": name for algo, name in TESTED.items()},
            ["Random"],
            steps=True,
        ),
    ),
    "race": ("ais_loss.csv", verdict(verdicts.race, ["Task", "Return"], RACED)),
    "effect": (
        "ais_loss.csv",
        verdict(verdicts.effect, ["Task", "The loss"], {f"{OURS} on": "On", f"{OURS} off": "Off"}),
    ),
    "entries": ("entries.csv", entries),
    "memories": ("memories.csv", memories),
    "nine": ("nine.csv", summary(GRIDS[2:6] + GRIDS[8:13])),
    "mingru": ("mingru.csv", summary()),
    "distractors": ("distractors.csv", distractors),
    "planning_agents": ("planning_agents.jsonl", planning_agents),
    "planning_tiger": ("planning_tiger.jsonl", planning_tiger),
} | {name: (f"{name}.json", table) for name, table in SAVED.items()}


def conditions(data: pd.DataFrame | dict) -> str:
    """The version and machine of a file, or those of its rows."""
    if isinstance(data, pd.DataFrame):
        found = [f"version {version}" for version in re.findall(r"sb3_ais=(\S+)", " ".join(data["versions"]))]
    else:
        busy = f", at a load average of {data['load']}" if data.get("load") else ""
        found = ["version {version}, on {machine}".format(**data | row) + busy for row in data["rows"]]
    return "; ".join(sorted(set(found)))


def sources(names: Sequence[str]) -> str:
    """A line that gives the files of these tables, grouped by their conditions."""
    groups: dict[str, list[str]] = {}
    for file in dict.fromkeys(TABLES[name][0] for name in names):
        groups.setdefault(conditions(load(RESULTS / file)), []).append(f"`{file}`")
    return "".join(f"{', '.join(files)}: {shared}.\n" for shared, files in groups.items())


def render(name: str, folder: Path = RESULTS) -> str:
    file, table = TABLES[name]
    data = load(folder / file)
    if isinstance(data, pd.DataFrame) and (data["error"] != "").any():
        raise ValueError(f"{folder / file} holds a run that failed: run its sweep again, which retries it.")
    return table(data)
