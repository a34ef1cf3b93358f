"""Which YAML entry applies to an algorithm on an env. ``train`` and ``benchmark`` both ask here."""

import copy
import re
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import rl_zoo3
import yaml
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.preprocessing import is_image_space

from sb3_ais.zoo.register import config_path


class Entry(NamedTuple):
    """An entry's settings, and where they stand."""

    hyperparams: dict[str, Any]
    path: Path
    key: str


class _Loader(yaml.SafeLoader):
    """Reads ``1e-3`` as a number, as YAML 1.2 does."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


@lru_cache(maxsize=16)
def _parse(text: str | bytes) -> Any:
    return yaml.load(text, _Loader)


def read_yaml(text: str | bytes, source: str) -> Any:
    """Parse YAML, or raise a ``ValueError`` that names ``source``."""
    try:
        return copy.deepcopy(_parse(text))
    except yaml.YAMLError as error:
        raise ValueError(f"{source} is not valid YAML: {error}") from error


def _is_structured(env_id: str, env_kwargs: dict[str, Any]) -> bool:
    """Whether the env's observation is anything but one array of quantities."""
    try:
        with closing(gym.make(env_id, **env_kwargs)) as env:
            return not isinstance(env.observation_space, gym.spaces.Box) or is_image_space(env.observation_space)
    except Exception:
        # The run meets the same error and reports it, while the rest of a sweep goes on.
        return False


def choose_entry(
    algo: str, env_id: str, config: str | Path | None = None, env_kwargs: dict[str, Any] | None = None
) -> Entry:
    """
    Find the first of these keys that fits the env and has an entry: its id, ``atari``, ``structured``, ``default``.

    :param algo: The algorithm's name in the zoo
    :param env_id: A registered id
    :param config: The only YAML to look in. Without it each key is looked up in ours, then in the zoo's.
    :param env_kwargs: Arguments of the env, on which its observations may depend
    """
    shipped = (config_path(algo), Path(rl_zoo3.__file__).parent / "hyperparams" / f"{algo}.yml")
    paths = [Path(config)] if config else [Path(path) for path in shipped if path and Path(path).is_file()]
    found: dict[str, Entry] = {}
    for path in reversed(paths):
        entries = read_yaml(path.read_bytes(), str(path))
        if not isinstance(entries, dict):
            raise ValueError(f"{path} must map env ids to entries.")
        found |= {key: Entry(hyperparams, path, key) for key, hyperparams in entries.items()}
    fits = {
        env_id: lambda: True,
        "atari": lambda: ExperimentManager.is_atari(env_id),
        "structured": lambda: _is_structured(env_id, env_kwargs or {}),
        "default": lambda: True,
    }
    entry = next((found[key] for key, fit in fits.items() if key in found and fit()), None)
    if entry is None:
        raise ValueError(f"{config or f'The YAML of {algo}'} has no entry for {env_id}, and no default.")
    if not isinstance(entry.hyperparams, dict):
        raise ValueError(f"The entry {entry.key} of {entry.path} must map names to values.")
    return entry


def write_config(folder: Path, env_id: str, hyperparams: dict[str, Any]) -> str:
    """Write a YAML that leaves the zoo no choice of entry, and return its path."""
    path = folder / "entry.yml"
    # The zoo would take these for schedules of its own, and they are the defaults.
    hyperparams = {
        key: v for key, v in hyperparams.items() if not (key in ("learning_rate", "clip_range") and v == "auto")
    }
    path.write_text(yaml.safe_dump({env_id: hyperparams}, sort_keys=False), encoding="utf-8")
    return str(path)
