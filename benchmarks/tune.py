"""
Search for defaults on the tuning tasks, with Optuna. From the root of a clone, on one core:

    python -m benchmarks.tune ais_ppo discrete --trials 20

A trial trains each task on two seeds, unless it falls clearly behind the best one first (Wilcoxon's test). A run scores
about 0 for random play and 1 for a good agent: half by its final return, and half by the later part of its training.
A study goes on from runs/tuning.log, and writes its trials to benchmarks/results/tuning/.
"""

import argparse
import math
import random
from pathlib import Path

import numpy as np
import optuna
import popgym  # noqa: F401
import rl_zoo3.import_envs  # noqa: F401
import torch as th
from optuna.storages.journal import JournalFileBackend
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.measured import RESULTS
from benchmarks.tasks import TUNING
from sb3_ais import AISPPO, AISActorCritic
from sb3_ais.algorithms.settings import FallingRate

#: Fewer envs would take longer, and learn much the same from a rollout of the same size.
N_ENVS = 4
SEEDS = (1, 2)


def suggest(trial, algo, kind):
    """The arguments of an algorithm, and the first log-deviation of continuous actions."""

    def number(name, low, high):
        return trial.suggest_float(name, low, high, log=True)

    arguments = {"gae_lambda": 1 - number("one_minus_gae_lambda", 0.03, 0.25), "vf_coef": number("vf_coef", 0.15, 1.5)}
    if algo == "ais_ac":
        rollout, rate = trial.suggest_categorical("rollout", [64, 128]), number("learning_rate", 3e-4, 4e-3)
        arguments |= {"learning_rate": FallingRate(rate * number("actor_share", 0.2, 1)), "batch_size": rollout}
        arguments |= {"critic_learning_rate": FallingRate(rate), "ais_learning_rate": FallingRate(rate)}
    else:
        rollout, rate = trial.suggest_categorical("rollout", [256, 512, 1024]), number("learning_rate", 4e-4, 3e-3)
        arguments |= {"learning_rate": FallingRate(rate), "clip_range": number("clip_range", 0.08, 0.35)}
        arguments |= {"batch_size": trial.suggest_categorical("batch_size", [64, 128]), "n_epochs": 10}
    arguments |= {"n_steps": rollout // N_ENVS, "ais_coef": 0}
    if algo != "no_ais":
        reward, transition = number("reward_weight", 0.5, 12), number("transition_weight", 0.15, 5)
        arguments |= {"ais_coef": reward + transition, "ais_lambda": reward / (reward + transition)}
    if kind == "box":
        return arguments | {"ent_coef": 0}, trial.suggest_float("log_std", -1.5, -0.2)
    return arguments | {"ent_coef": number("ent_coef", 5e-4, 0.02), "barrier_coef": number("barrier", 0.002, 0.05)}, 0


def score(task, seed, algo, arguments, log_std):
    def scaled(value):
        convert = math.log if task.logarithmic else float
        low, high = convert(task.random), convert(task.good)
        return np.clip((convert(max(value, task.random)) - low) / (high - low), 0, 1.1)

    env = make_vec_env(task.id, N_ENVS, seed=seed)
    cls = AISActorCritic if algo == "ais_ac" else AISPPO
    model = cls("MlpLstmPolicy", env, seed=seed, device="cpu", stats_window_size=10**6, **arguments)
    if log_std:
        model.policy.log_std.data.fill_(log_std)
    model.learn(task.steps * (2 if algo == "ais_ac" else 1), log_interval=None)
    returns, lengths = np.array([[episode["r"], episode["l"]] for episode in model.ep_info_buffer]).T
    later = returns[lengths.cumsum() > 0.4 * lengths.sum()].mean()
    final, _ = evaluate_policy(model, make_vec_env(task.id, 20, seed=1000 + seed), 20)
    return (scaled(final) + scaled(later)) / 2


def objective(trial, algo, kind):
    settings, scores = suggest(trial, algo, kind), []
    runs = list(enumerate((task, seed) for seed in SEEDS for task in TUNING[kind]))
    for index, (task, seed) in random.Random(trial.number).sample(runs, len(runs)):
        scores.append(score(task, seed, algo, *settings))
        trial.report(scores[-1], index)
        if len(scores) < len(runs) and trial.should_prune():
            raise optuna.TrialPruned
    return np.mean(scores)


def write(study, _):
    """Save each trial's parameters and the score of each of its runs."""
    columns = "number", "state", "value", "params", "intermediate_values"
    (RESULTS / "tuning").mkdir(exist_ok=True)
    path = RESULTS / "tuning" / f"{study.study_name}.csv"
    study.trials_dataframe(columns).to_csv(path, index=False, float_format="%.3g")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("algo", choices=["ais_ppo", "no_ais", "ais_ac"], help="no_ais is AISPPO with ais_coef=0")
    parser.add_argument("kind", choices=TUNING, help="the kind of actions")
    parser.add_argument("--trials", type=int, default=20)
    args = parser.parse_args()
    th.set_num_threads(1)
    Path("runs").mkdir(exist_ok=True)
    optuna.create_study(
        study_name=f"{args.algo}_{args.kind}",
        storage=optuna.storages.JournalStorage(JournalFileBackend("runs/tuning.log")),
        sampler=optuna.samplers.TPESampler(n_startup_trials=8, multivariate=True),
        pruner=optuna.pruners.WilcoxonPruner(p_threshold=0.13, n_startup_steps=3),
        direction="maximize",
        load_if_exists=True,
    ).optimize(lambda trial: objective(trial, args.algo, args.kind), args.trials, callbacks=[write])
