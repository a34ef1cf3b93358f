"""Save the return of random play on each test task: the floor that a win must clear."""

import argparse

import gymnasium as gym
import pandas as pd
import popgym  # noqa: F401
from measured import add_results_option, save

from benchmarks.tasks import TEST

EPISODES = 100


def random_play(env_id: str) -> dict:
    env = gym.wrappers.RecordEpisodeStatistics(gym.make(env_id, disable_env_checker=True), EPISODES)
    env.action_space.seed(0)
    for seed in range(EPISODES):
        env.reset(seed=seed)
        while not any(env.step(env.action_space.sample())[2:4]):
            pass
    returns = pd.Series(env.return_queue)
    return {"env": env_id, "mean": returns.mean(), "sem": returns.sem()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_results_option(parser)
    path = parser.parse_args().results / "random_play.json"
    save(path, {"episodes": EPISODES, "rows": [random_play(task) for task in TEST]})
