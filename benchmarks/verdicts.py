"""The manual's tables that compare two arms of a sweep. A *lead* is two standard errors of the difference."""

import json
import statistics
from typing import NamedTuple

import numpy as np
import pandas as pd
from measured import RESULTS, load

from sb3_ais.benchmark.report import _median_to_target, task_name


class Score(NamedTuple):
    mean: float
    sem: float

    @classmethod
    def of(cls, runs: pd.DataFrame) -> Score:
        """With the likeliest actions or with sampled ones, whichever suit these runs better."""
        returns = max(runs["final_return"], runs["sampled_return"].fillna(-np.inf), key=pd.Series.mean)
        return cls(returns.mean(), returns.sem())

    def leads(self, other: Score) -> bool:
        return self.mean - other.mean > 2 * np.hypot(self.sem, other.sem)

    def __str__(self) -> str:
        places = 0 if max(abs(self.mean), self.sem) >= 20 else 2
        return f"{self.mean:,.{places}f} ± {self.sem:,.{places}f}"


def _name(env: str) -> str:
    return task_name(env).removeprefix("bench/")


def _by_task(runs: pd.DataFrame, labels: list[str]):
    """Each task's name, and its runs of each label. Every label must have the same seeds."""
    for env, task in runs[runs["label"].isin(labels)].groupby("env", sort=False):
        arms = [task[task["label"] == label] for label in labels]
        if len({frozenset(arm["seed"]) for arm in arms}) > 1:
            raise ValueError(f"The runs of {env} are incomplete: go on with its sweep.")
        yield env, arms


def against_baselines(runs: pd.DataFrame, labels: list[str], steps: bool = False) -> list[list[str]]:
    """Our arm is the first, and the next two are the baselines. A win must also lead random play."""
    random = {row["env"]: Score(row["mean"], row["sem"]) for row in load(RESULTS / "random_play.json")["rows"]}
    rows = []
    for env, arms in _by_task(runs, labels):
        ours, *others = scores = list(map(Score.of, arms))
        best = max(others[:2])
        verdict = "win" if ours.leads(best) and ours.leads(random[env]) else "loss" if best.leads(ours) else "unclear"
        rows.append([_name(env), verdict, *map(str, scores), str(random[env]).split(" ± ")[0]])
    if steps:
        medians = (runs[runs["label"] == label]["steps"].median() for label in labels)
        rows.append(["*Median steps*", "", *(f"{median / 1000:,.1f}k" for median in medians), ""])
    return rows


def race(runs: pd.DataFrame, labels: list[str]) -> list[list[str]]:
    """The steps to a target, and the gain over the first arm. A run that never gets there counts with all it had."""
    rows, ratios = [], []
    for env, arms in _by_task(runs, labels):
        off, *others = (arm["steps_to_target"].fillna(arm["steps"]).median() for arm in arms)
        cells = (f"{a['steps_to_target'].count()}/{len(a)}: {_median_to_target(a, 'steps', 1000, 0)}k" for a in arms)
        target = json.loads(arms[0]["settings"].iloc[0])["protocol"]["target"]
        ratios.append([off / other for other in others])
        rows.append([_name(env), f"{target:,g}", *cells])
    means = (f"{statistics.geometric_mean(column):.2f}" for column in zip(*ratios, strict=True))
    return [*rows, ["*Times sooner, as a geometric mean*", "", "1", *means]]


def effect(runs: pd.DataFrame, labels: list[str]) -> list[list[str]]:
    """The final return with the AIS loss and without."""
    rows = []
    for env, arms in _by_task(runs, labels):
        on, off = map(Score.of, arms)
        rows.append(
            [_name(env), "helps" if on.leads(off) else "harms" if off.leads(on) else "unclear", str(on), str(off)]
        )
    return rows
