"""Train each algorithm on the five small POMDPs from its YAML, certify every run, and print the table."""

import argparse
import contextlib
import io
import json
import time
from pathlib import Path

import torch as th
from doc_tables import AGENTS, planning_agents
from measured import RESULTS, origin
from rl_zoo3.utils import ALGOS
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ais import AISPPO
from sb3_ais.analysis import certify
from sb3_ais.tabular import TASKS
from sb3_ais.zoo.launch import train_command


def train(algo: str, env_id: str, seed: int, folder: Path, configs: Path | None) -> BaseAlgorithm:
    if algo == "defaults":
        return AISPPO("MlpLstmPolicy", env_id, seed=seed).learn()
    flags = ["--algo", algo, "--env", env_id, "--seed", str(seed), "-f", str(folder)]
    if configs:
        flags += ["--conf-file", str(configs / f"{algo}.yml")]
    with contextlib.redirect_stdout(io.StringIO()):
        train_command([*flags, "--eval-freq", "-1", "--verbose", "0"])
    return ALGOS[algo].load(max((folder / algo).glob("*/*.zip"), key=lambda path: path.stat().st_mtime))


def run(algo: str, task: str, seed: int, logs: Path, configs: Path | None) -> dict:
    env_id, began = f"sb3_ais/{task}-v0", time.process_time()
    agent = train(algo, env_id, seed, logs / f"{task}-{seed}", configs)
    seconds = time.process_time() - began
    record = {"algo": algo, "task": task, "seed": seed, "steps": agent.num_timesteps, "cpu_seconds": round(seconds, 1)}
    if task == "Tiger":
        likeliest = certify(agent, env_id, episodes=2000, max_nodes=1, deterministic=True).to_dict()
        record["likeliest"] = likeliest["estimates"]["value"]["mean"]
    return record | origin() | certify(agent, env_id, episodes=2000, max_nodes=300).to_dict()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--algos", nargs="+", default=list(AGENTS)[:3], choices=AGENTS, help="defaults is AISPPO with no YAML"
    )
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--configs", type=Path, help="a folder of YAMLs to use in place of the shipped ones")
    parser.add_argument("--logs", type=Path, default=Path("logs/planning"), help="where the agents are saved")
    parser.add_argument(
        "--results",
        type=Path,
        default=RESULTS / "planning_agents.jsonl",
        help="one line per run; those that it holds already are not repeated",
    )
    args = parser.parse_args()
    th.set_num_threads(1)
    records = list(map(json.loads, args.results.read_text().splitlines())) if args.results.exists() else []
    done = {(r["algo"], r["task"], r["seed"]) for r in records}
    for key in ((algo, task, seed) for algo in args.algos for task in args.tasks for seed in args.seeds):
        if key not in done:
            records.append(run(*key, args.logs, args.configs))
            with args.results.open("a") as file:
                print(json.dumps(records[-1]), file=file)
    print(planning_agents({"rows": [r for r in records if r["algo"] in args.algos and r["task"] in args.tasks]}))


if __name__ == "__main__":
    main()
