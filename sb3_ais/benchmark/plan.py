"""Which runs a sweep consists of."""

import copy
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
from rl_zoo3.utils import ALGOS

from sb3_ais.zoo.entries import choose_entry, read_yaml
from sb3_ais.zoo.register import config_path, register_envs

#: The variant that changes nothing
DEFAULT = "default"
MAX_RUNS = 100_000


@dataclass(frozen=True)
class Protocol:
    """
    How runs are measured.

    :param target: The return to reach, as the mean of the last ``window`` training episodes
    :param window: See ``target``
    :param stop_at_target: End a run when it gets there
    :param time_limit: CPU seconds after which a run ends
    :param eval_episodes: Episodes on fresh seeds that give the final return
    """

    target: float = 0.85
    window: int = 200
    stop_at_target: bool = False
    time_limit: float | None = None
    eval_episodes: int = 200


@dataclass(frozen=True)
class Run:
    """One training run. It holds all its settings, so a worker needs no YAML."""

    algo: str
    variant: str
    env: str
    seed: int
    hyperparams: dict[str, Any]
    protocol: Protocol
    #: Modules to import first, which register envs
    packages: tuple[str, ...] = ()

    @property
    def settings(self) -> str:
        settings = self.hyperparams | {"protocol": vars(self.protocol)}
        return json.dumps(settings, sort_keys=True, separators=(",", ":"), default=str)


def parse_variant(words: list[str]) -> tuple[str, dict[str, Any]]:
    """Read ``NAME KEY=VALUE ...``. Values are YAML, in which ``1e-3`` counts as a number too."""
    name, *assignments = words
    # A name goes into tables, spreadsheets and legends, where other characters have a meaning.
    if not re.fullmatch(r"[^\W_][\w.+-]*", name) or name == DEFAULT:
        raise ValueError(f"Bad variant name {name!r}: use letters and digits, then also _ . + -, and not {DEFAULT!r}.")
    changes = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not (key and equals and text):
            raise ValueError(f"Variant {name}: write {assignment!r} as KEY=VALUE.")
        changes[key] = read_yaml(text, f"Variant {name}: {assignment!r}")
    return name, changes


def _apply(entry: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Change a copy of a YAML entry. A dotted key reaches into a mapping, and ``null`` removes a key."""
    entry, changes = copy.deepcopy(entry), copy.deepcopy(changes)
    for path, value in changes.items():
        *parents, key = path.split(".")
        mapping = entry
        for parent in parents:
            mapping = mapping.setdefault(parent, {})
            if not isinstance(mapping, dict):
                raise ValueError(f"Cannot set {path}: {parent} is not a mapping in the YAML. Set all of {parent}.")
        if value is not None:
            mapping[key] = value
        elif mapping.pop(key, None) is None:
            raise ValueError(f"Cannot remove {path}: the YAML entry has no such key.")
    return entry


def plan_runs(
    algos: list[str],
    envs: list[str],
    seeds: list[int],
    variants: list[tuple[str, dict[str, Any]]],
    protocol: Protocol,
    n_timesteps: int | None = None,
    conf_dir: Path | None = None,
    packages: tuple[str, ...] = (),
) -> list[Run]:
    """
    List the runs, seed by seed, so that an unfinished sweep covers everything evenly.

    :param algos: Each runs as its YAML says, and in every variant
    :param variants: Names and changes. One that sets ``algo`` runs for that algorithm alone.
    :param n_timesteps: Replaces the YAMLs' budgets, unless a variant sets its own
    :param conf_dir: A folder of ``<algo>.yml`` files to use in place of ours
    :param packages: Modules that register envs
    """
    arms: dict[tuple[str, str], dict[str, Any]] = {(algo, DEFAULT): {} for algo in algos}
    for name, changes in variants:
        if not algos and "algo" not in changes:
            raise ValueError(f"Variant {name} is of no algorithm: give --algos, or algo=NAME in the variant.")
        for algo in [str(changes["algo"])] if "algo" in changes else dict.fromkeys(algos):
            if (algo, name) in arms:
                raise ValueError(f"The variant {name} of {algo} is given twice.")
            arms[algo, name] = {key: value for key, value in changes.items() if key != "algo"}
    if not 0 < len(arms) * len(envs) * len(seeds) <= MAX_RUNS:
        raise ValueError(f"A sweep must have 1 to {MAX_RUNS:,} runs: check --algos, --variant, --envs and --seeds.")
    for algo, _ in arms:
        if algo not in ALGOS or not (conf_dir or config_path(algo)):
            raise ValueError(
                f"No algorithm {algo!r} with a YAML. We ship ais_ppo, ais_ac, ais_sac, ais_dqn, ppo_lstm and ppo; "
                "see --conf-dir."
            )
    register_envs(packages)
    budget = {"n_timesteps": n_timesteps} if n_timesteps else {}
    entries = {}
    for env in envs:
        try:
            gym.spec(env)
        except gym.error.Error as error:
            raise ValueError(f"Unknown env {env!r}: {error}") from error
        for (algo, name), changes in arms.items():
            of_env = {
                key: value for key, value in changes.items() if key.startswith("env_kwargs") and value is not None
            }
            config = conf_dir / f"{algo}.yml" if conf_dir else None
            entry = choose_entry(algo, env, config, _apply({}, of_env).get("env_kwargs"))
            entries[algo, name, env] = _apply(entry.hyperparams, budget | changes)
    return [
        Run(*arm, seed, entry, protocol, packages) for seed in dict.fromkeys(seeds) for arm, entry in entries.items()
    ]
