"""Optuna search spaces for the zoo's ``-optimize``. They leave ``policy_kwargs`` alone, so the YAML's stay in force."""

from typing import Any

import optuna


def convert(sampled: dict[str, Any]) -> dict[str, Any]:
    """Turn a trial's parameters into arguments of an algorithm."""
    arguments = dict(sampled)
    for name in ("gamma", "gae_lambda"):
        if f"one_minus_{name}" in arguments:
            arguments[name] = 1 - arguments.pop(f"one_minus_{name}")
    if "critic_share" in arguments:
        # Sampled as ratios, so that every trial keeps the order AIS >= critic >= actor.
        arguments["critic_learning_rate"] = arguments["ais_learning_rate"] * arguments.pop("critic_share")
        arguments["learning_rate"] = arguments["critic_learning_rate"] * arguments.pop("actor_share")
    return arguments


def _suggest_shared(trial: optuna.Trial) -> None:
    trial.suggest_float("one_minus_gamma", 0.001, 0.1, log=True)
    trial.suggest_float("ais_coef", 0.1, 30.0, log=True)
    trial.suggest_float("ais_lambda", 0.05, 0.95)


def _suggest_on_policy(trial: optuna.Trial) -> None:
    _suggest_shared(trial)
    trial.suggest_float("one_minus_gae_lambda", 0.01, 0.5, log=True)
    trial.suggest_float("ent_coef", 1e-4, 0.05, log=True)
    trial.suggest_float("vf_coef", 0.05, 2.0, log=True)


def _suggest_off_policy(trial: optuna.Trial) -> None:
    _suggest_shared(trial)
    trial.suggest_float("learning_rate", 1e-4, 3e-3, log=True)
    trial.suggest_categorical("batch_size", [64, 128, 256])
    trial.suggest_categorical("n_steps", [1, 2, 3, 5])


def sample_ais_ppo(trial: optuna.Trial, *_: Any) -> dict[str, Any]:
    """Sample arguments of ``AISPPO``."""
    _suggest_on_policy(trial)
    trial.suggest_float("learning_rate", 1e-4, 4e-3, log=True)
    trial.suggest_categorical("n_epochs", [1, 2, 4, 8])
    trial.suggest_categorical("clip_range", [0.1, 0.2, 0.3])
    return convert(trial.params)


def sample_ais_ac(trial: optuna.Trial, *_: Any) -> dict[str, Any]:
    """Sample arguments of ``AISActorCritic``."""
    _suggest_on_policy(trial)
    trial.suggest_float("ais_learning_rate", 2e-4, 4e-3, log=True)
    trial.suggest_float("critic_share", 0.3, 1.0, log=True)
    trial.suggest_float("actor_share", 0.3, 1.0, log=True)
    return convert(trial.params)


def sample_ais_sac(trial: optuna.Trial, *_: Any) -> dict[str, Any]:
    """Sample arguments of ``AISSAC``."""
    _suggest_off_policy(trial)
    trial.suggest_float("tau", 0.002, 0.05, log=True)
    return convert(trial.params)


def sample_ais_dqn(trial: optuna.Trial, *_: Any) -> dict[str, Any]:
    """Sample arguments of ``AISDQN``."""
    _suggest_off_policy(trial)
    trial.suggest_float("exploration_fraction", 0.02, 0.5, log=True)
    trial.suggest_float("exploration_final_eps", 0.005, 0.2, log=True)
    return convert(trial.params)
