"""Print the table of default settings on POPGym from a results file, with random play and a verdict for each task."""

import argparse
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import popgym  # noqa: F401

from sb3_ais.benchmark.report import task_name
from sb3_ais.benchmark.results import load_results

RANDOM_EPISODES = 500
OURS, PEER = "ais_ppo", "ppo_lstm"


def random_play(env_id: str) -> pd.Series:
    env = gym.wrappers.RecordEpisodeStatistics(gym.make(env_id, disable_env_checker=True), RANDOM_EPISODES)
    env.action_space.seed(0)
    for seed in range(RANDOM_EPISODES):
        env.reset(seed=seed)
        while not any(env.step(env.action_space.sample())[2:4]):
            pass
    return pd.Series(env.return_queue)


def returns(runs: pd.DataFrame) -> pd.Series:
    """Each seed's return with the likeliest actions or with sampled ones, whichever suits this agent better."""
    return max(runs["final_return"], runs["sampled_return"], key=pd.Series.mean)


def lead(first: pd.Series, second: pd.Series) -> bool:
    """Whether the first mean is above the second by two standard errors of their difference."""
    return first.mean() - second.mean() > 2 * np.hypot(first.sem(), second.sem())


def cell(values: pd.Series) -> str:
    return f"{values.mean():.3f}" + (f" ± {values.sem():.3f}" if len(values) > 1 else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, default=Path(__file__).parent / "results" / "defaults.csv")
    results = load_results([parser.parse_args().file]).query("error == ''")
    labels = [OURS, PEER, *sorted(set(results["label"]) - {OURS, PEER})]
    print(f"| Task | Verdict | Random | {' | '.join(labels)} |\n|---|---|{'--:|' * (1 + len(labels))}")
    for env_id, task in results.groupby("env"):
        scores, chance = {label: returns(task[task["label"] == label]) for label in labels}, random_play(env_id)
        ours, peer = scores[OURS], scores[PEER]
        verdict = "win" if lead(ours, peer) and lead(ours, chance) else "loss" if lead(peer, ours) else "unclear"
        print(f"| {task_name(env_id)} | {verdict} | {chance.mean():.3f} | {' | '.join(map(cell, scores.values()))} |")
    arms = [results[results["label"] == label] for label in labels]
    for name, describe in {
        "Seeds": lambda runs: f"{runs['seed'].nunique()}",
        "Median CPU seconds": lambda runs: f"{runs['seconds'].median():.0f}",
        "Median steps": lambda runs: f"{runs['steps'].median() / 1000:,.0f}k",
    }.items():
        print(f"| *{name}* | | | {' | '.join(map(describe, arms))} |")


if __name__ == "__main__":
    main()
