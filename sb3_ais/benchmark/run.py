"""One run of a sweep, built by the zoo's own machinery."""

import argparse
import contextlib
import io
import math
import tempfile
import time
from collections import deque
from importlib.metadata import version
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import sync_envs_normalization

from sb3_ais.benchmark.plan import Protocol, Run
from sb3_ais.zoo.entries import write_config
from sb3_ais.zoo.register import register_envs

PACKAGES = ("sb3_ais", "stable_baselines3", "sb3_contrib", "torch", "gymnasium", "minigrid")
#: A stored curve has between half this many points and this many.
CURVE_POINTS = 48
#: Added to the seed for the final evaluation, so that its levels are new
EVAL_SEED_OFFSET = 1_000_000
#: With no time limit, a final episode is cut at this many steps, or ten times the longest of the last in training.
EVAL_STEPS = 10_000
#: Characters of an error that are kept, well within what a spreadsheet's cell holds
ERROR_LENGTH = 2000


class LearningCurve(BaseCallback):
    """
    Follow the mean return of the latest training episodes, as their monitors report it: with no bonus.

    Seconds are the CPU time of the training thread, so that runs which share a machine do not inflate each other.

    :param protocol: What to measure, and when to stop
    """

    def __init__(self, protocol: Protocol):
        super().__init__()
        self.protocol = protocol
        self.returns: deque[float] = deque(maxlen=protocol.window)
        #: Steps, seconds and return
        self.points: list[tuple[int, float, float]] = []
        #: Steps and seconds at which the target was first reached
        self.reached: tuple[int, float] | None = None

    def _on_training_start(self) -> None:
        self._start, self._interval = time.thread_time(), 1

    def _point(self) -> tuple[int, float, float]:
        mean = sum(self.returns) / len(self.returns) if self.returns else math.nan
        return self.model.num_timesteps, time.thread_time() - self._start, mean

    def _on_step(self) -> bool:
        protocol = self.protocol
        ended = self.locals["dones"].nonzero()[0]
        if len(ended):
            infos = (self.locals["infos"][index] for index in ended)
            self.returns.extend(info["episode"]["r"] for info in infos if "episode" in info)
            if not self.reached and len(self.returns) == protocol.window and self._point()[2] >= protocol.target:
                self.reached = self._point()[:2]
        if self.n_calls % self._interval == 0:
            self.points.append(self._point())
            if len(self.points) == CURVE_POINTS:
                self.points, self._interval = self.points[1::2], 2 * self._interval
        out_of_time = protocol.time_limit and time.thread_time() - self._start > protocol.time_limit
        return not (out_of_time or (self.reached and protocol.stop_at_target))

    def _on_training_end(self) -> None:
        self.points = [point for point in self.points if point[0] < self.model.num_timesteps] + [self._point()]


def set_up(run: Run, folder: Path) -> tuple[ExperimentManager, Any]:
    """Build a run's envs, callbacks and model as the zoo's ``train`` does, with its files in ``folder``."""
    register_envs(run.packages)
    set_random_seed(run.seed)
    config = write_config(folder, run.env, run.hyperparams)
    options: dict[str, Any] = {"seed": run.seed, "config": config, "eval_freq": 0, "verbose": 0, "device": "cpu"}
    with contextlib.redirect_stdout(io.StringIO()):
        manager = ExperimentManager(argparse.Namespace(), run.algo, run.env, str(folder), **options)
        model, _ = manager.setup_experiment()  # type: ignore[misc]
    return manager, model


def final_returns(manager: ExperimentManager, model: Any, episodes: int) -> dict[str, Any]:
    """
    The mean return on seeds that training did not use.

    As in the zoo, MiniGrid and Atari agents sample their actions, and others take the likeliest. With poor memory that
    can mean one action for ever, so those others are scored with sampling too.
    """
    manager.seed += EVAL_SEED_OFFSET
    manager.eval_env_kwargs = manager.env_kwargs
    if manager.deterministic_eval and gym.spec(manager.env_name.gym_id).max_episode_steps is None:
        # The likeliest actions may go round in a circle, or the task may never end.
        limit = max([EVAL_STEPS, *(10 * int(episode["l"]) for episode in model.ep_info_buffer or ())])
        manager.eval_env_kwargs = {"max_episode_steps": limit} | manager.env_kwargs
    env = manager.create_envs(min(episodes, 25), eval_env=True)
    if model.get_vec_normalize_env():
        sync_envs_normalization(model.get_env(), env)
    modes = {"final_return": True, "sampled_return": False} if manager.deterministic_eval else {"final_return": False}
    means = {column: evaluate_policy(model, env, episodes, deterministic=mode)[0] for column, mode in modes.items()}
    env.close()
    return means


def _measure(run: Run, folder: Path) -> dict[str, Any]:
    th.set_num_threads(1)
    manager, model = set_up(run, folder)
    curve = LearningCurve(run.protocol)
    start = time.perf_counter()
    model.learn(manager.n_timesteps, [*manager.callbacks, curve], log_interval=None)
    wall_seconds = time.perf_counter() - start
    model.env.close()
    steps, seconds, returns = np.array(curve.points).T
    finals = final_returns(manager, model, run.protocol.eval_episodes)
    return {
        "steps": int(steps[-1]),
        "seconds": f"{seconds[-1]:.2f}",
        "wall_seconds": f"{wall_seconds:.2f}",
        "steps_to_target": curve.reached[0] if curve.reached else "",
        "seconds_to_target": f"{curve.reached[1]:.2f}" if curve.reached else "",
        **{column: f"{mean:.5g}" for column, mean in finals.items()},
        "curve_steps": " ".join(f"{value:.0f}" for value in steps),
        "curve_seconds": " ".join(f"{value:.4g}" for value in seconds),
        "curve_return": " ".join(f"{value:.3g}" for value in returns),
    }


def execute(run: Run) -> dict[str, Any]:
    """Train and evaluate. Return the measured columns of the run's row, or its error."""
    versions = {"versions": " ".join(f"{package}={version(package)}" for package in PACKAGES)}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            return _measure(run, Path(folder)) | versions
        except Exception as error:
            return failure(error) | versions


def failure(error: BaseException) -> dict[str, Any]:
    """The columns of a run that failed."""
    text = " ".join(f"{type(error).__name__}: {error}".split())[:ERROR_LENGTH]
    return {"error": "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)}
