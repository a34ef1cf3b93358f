"""``train`` and ``enjoy``: the zoo's own scripts, with our algorithms and YAMLs."""

import argparse
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import yaml
from rl_zoo3.enjoy import enjoy
from rl_zoo3.train import train

from sb3_ais.zoo.register import config_path


def _peek(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--algo", default="ais_ppo")
    parser.add_argument("--env")
    return parser.parse_known_args(argv)[0]


def register_extra_envs() -> None:
    """Register POPGym's ids, which the zoo does not know, if it is installed."""
    with suppress(ImportError):
        import popgym  # noqa: F401


def _run(script: Callable[[], None], argv: list[str]) -> None:
    register_extra_envs()
    before = sys.argv
    sys.argv = [f"sb3-ais {script.__name__}", *argv]
    try:
        script()
    finally:
        sys.argv = before


def default_config(algo: str, env_id: str | None) -> str | None:
    """Our YAML, unless ``algo`` is one of the zoo's and we have no entry for it on this env."""
    path = config_path(algo)
    if path is None or algo.startswith("ais_") or env_id in yaml.safe_load(Path(path).read_bytes()):
        return path
    return None


def train_command(argv: list[str]) -> None:
    """Run the zoo's ``train``. Our defaults go first, so that the user's flags override them."""
    given = _peek(argv)
    config = default_config(given.algo, given.env)
    _run(train, ["--algo", given.algo, *(["--conf-file", config] if config else []), *argv])


def enjoy_command(argv: list[str]) -> None:
    """Run the zoo's ``enjoy``, by default on the folder that ``train`` writes to."""
    _run(enjoy, ["--algo", _peek(argv).algo, "--folder", "logs", *argv])
