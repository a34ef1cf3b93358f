"""``train`` and ``enjoy``: the zoo's own scripts, with our algorithms and YAMLs. Only their parsers read the flags."""

import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any
from unittest.mock import patch

import gymnasium as gym
from rl_zoo3.enjoy import enjoy
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.train import train
from rl_zoo3.utils import create_test_env
from stable_baselines3.common.vec_env import VecEnv

from sb3_ais.zoo.entries import choose_entry, write_config
from sb3_ais.zoo.register import register_envs


class _Manager(ExperimentManager):
    """Trains on the entry that ``choose_entry`` finds."""

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        config, env_id = self.args.conf_file, self.env_name.gym_id
        if config and not config.endswith((".yml", ".yaml")):
            return super().read_hyperparameters()  # Python code, which the zoo runs
        env_kwargs = self.env_kwargs or (self.custom_hyperparams or {}).get("env_kwargs")
        entry = choose_entry(self.algo, env_id, config, env_kwargs)
        print(f"Using the entry {entry.key} of {entry.path}")
        with tempfile.TemporaryDirectory() as folder:
            self.config = write_config(Path(folder), env_id, entry.hyperparams)
            return super().read_hyperparameters()


def _why_no_window(env_id: str, env_kwargs: dict[str, Any]) -> str | None:
    """Why the env cannot be watched, if it cannot. Only building it tells: many pass on or drop their arguments."""
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            closing(gym.make(env_id, render_mode="human", **env_kwargs)) as env,
        ):
            works = env.render_mode == "human" and "human" in env.metadata.get("render_modes", ())
            return None if works else "it has no render mode 'human'"
    except Exception as error:
        return str(error)


def _create_test_env(env_id: str, *, should_render: bool, **kwargs: Any) -> VecEnv:
    """The zoo's env for ``enjoy``, which is played unseen if it cannot be drawn."""
    env_kwargs = kwargs["env_kwargs"]
    if should_render and "render_mode" not in env_kwargs and (reason := _why_no_window(env_id, env_kwargs)):
        print(f"Playing {env_id} without rendering: {reason}")
        env = create_test_env(env_id, should_render=False, **kwargs)
        env.render = lambda mode=None: None  # type: ignore[method-assign]
        return env
    return create_test_env(env_id, should_render=should_render, **kwargs)


def _run(script: Callable[[], None], argv: list[str], **replacements: Any) -> None:
    """Run a script, which has no hooks, with some of its module's names replaced. Of two flags, the later counts."""
    register_envs()
    argv = [f"sb3-ais {script.__name__}", "--algo", "ais_ppo", *argv]
    with patch.object(sys, "argv", argv), patch.multiple(sys.modules[script.__module__], **replacements):
        script()


def train_command(argv: list[str]) -> None:
    """Run the zoo's ``train``."""
    _run(train, argv, ExperimentManager=_Manager)


def enjoy_command(argv: list[str]) -> None:
    """Run the zoo's ``enjoy``, by default on the folder that ``train`` writes to."""
    _run(enjoy, ["--folder", "logs", *argv], create_test_env=_create_test_env)
