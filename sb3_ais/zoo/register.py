"""Importing this module adds ``ais_ppo`` and ``ais_ac`` to the RL Zoo."""

from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from importlib.resources import files

from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from rl_zoo3.utils import ALGOS

from sb3_ais.algorithms.actor_critic import AISActorCritic
from sb3_ais.algorithms.ppo import AISPPO
from sb3_ais.zoo import search

ALGOS.update(ais_ppo=AISPPO, ais_ac=AISActorCritic)
HYPERPARAMS_SAMPLER.update(ais_ppo=search.sample_ais_ppo, ais_ac=search.sample_ais_ac)  # type: ignore[arg-type]
HYPERPARAMS_CONVERTER.update(ais_ppo=search.convert, ais_ac=search.convert)  # type: ignore[arg-type]


def register_envs(packages: Iterable[str] = ()) -> None:
    """Import the modules that register ids which the zoo does not know: POPGym if it is installed, and ``packages``."""
    with suppress(ImportError):
        import_module("popgym")
    for package in packages:
        try:
            import_module(package)
        except ImportError as error:
            raise ValueError(f"Cannot import {package!r} of --gym-packages: {error}") from error


def config_path(algo: str) -> str | None:
    """The path of our YAML for ``algo``, if we ship one."""
    path = files("sb3_ais.hyperparams") / f"{algo}.yml"
    return str(path) if path.is_file() else None
