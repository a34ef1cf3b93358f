"""Importing this module adds ``ais_ppo``, ``ais_ac``, ``ais_sac`` and ``ais_dqn`` to the RL Zoo."""

from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from importlib.resources import files

from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from rl_zoo3.utils import ALGOS

from sb3_ais.algorithms.actor_critic import AISActorCritic
from sb3_ais.algorithms.dqn import AISDQN
from sb3_ais.algorithms.ppo import AISPPO
from sb3_ais.algorithms.sac import AISSAC
from sb3_ais.zoo import search

for _name, _algorithm, _sampler in (
    ("ais_ppo", AISPPO, search.sample_ais_ppo),
    ("ais_ac", AISActorCritic, search.sample_ais_ac),
    ("ais_sac", AISSAC, search.sample_ais_sac),
    ("ais_dqn", AISDQN, search.sample_ais_dqn),
):
    ALGOS[_name] = _algorithm
    HYPERPARAMS_SAMPLER[_name], HYPERPARAMS_CONVERTER[_name] = _sampler, search.convert  # type: ignore[assignment]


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
