"""Checking the arguments and the files of the algorithms that learn from replay."""

import inspect
import math
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit

from sb3_ais._checks import count, flag, number
from sb3_ais.algorithms.settings import AUTO, FallingRate, schedule
from sb3_ais.data.replay import SLOT, Replay
from sb3_ais.networks.migration import require_known_format
from sb3_ais.training.learner import check_learning

#: The most steps that ``buffer_size="auto"`` keeps
BUFFER_SIZE = 1_000_000
#: The steps that a gradient step counts as, for the ``FallingRate`` of ``learning_rate="auto"``
RATE_HASTE = 5
#: The most transitions in a minibatch, and the most steps of a return or a burn-in: far above real use
MAX_BATCH, MAX_STEPS = 1_000_000, 10_000


def _train_freq(given: Any) -> TrainFreq:
    frequency, unit = given if isinstance(given, tuple | list) and len(given) == 2 else (given, "step")
    if unit not in ("step", "episode", *TrainFrequencyUnit):
        raise ValueError(f"The unit of train_freq must be 'step' or 'episode', not {unit!r}.")
    return TrainFreq(count("train_freq", frequency), TrainFrequencyUnit(unit))


def _check_replay(model: Any) -> None:
    cls, options = model.replay_buffer_class or Replay, model.replay_buffer_kwargs
    if not isinstance(model.action_noise, ActionNoise | None):
        raise ValueError(f"action_noise must be an ActionNoise of SB3's, not {model.action_noise!r}.")
    if not isinstance(options, dict):
        raise ValueError(f"replay_buffer_kwargs must be a dict, not {options!r}.")
    if not (isinstance(cls, type) and issubclass(cls, Replay)):
        raise ValueError(
            f"{model.algorithm_name} trains on sequences, which {getattr(cls, '__name__', cls)} does not hold. Leave "
            "replay_buffer_class out, or pass a subclass of sb3_ais.data.replay.Replay."
        )
    if cls is Replay:
        known = list(inspect.signature(Replay).parameters)[5:]
        if unknown := sorted(options.keys() - known):
            raise ValueError(f"The replay has no option {unknown[0]!r}: remove it. It has {known}.")
        model.replay_buffer_kwargs = {name: number(name, value, high=1) for name, value in options.items()}
    if model.buffer_size != AUTO:
        model.buffer_size = count("buffer_size", model.buffer_size)
    model.optimize_memory_usage = False  # Each observation is stored once anyway


def settle(model: Any) -> dict[str, Any]:
    """Check and convert the shared arguments. Return those that were left to us."""
    if isinstance(model.action_space, spaces.Box) != (model.algorithm_name == "AISSAC"):
        other = "AISDQN" if model.algorithm_name == "AISSAC" else "AISSAC"
        raise ValueError(f"{model.algorithm_name} cannot act in {model.action_space}: use {other}, or AISPPO.")
    check_learning(model)
    _check_replay(model)
    if model.learning_rate == AUTO:
        model.learning_rate = FallingRate(model.first_rate)
    model.lr_schedule = schedule("learning_rate", model.learning_rate)
    model.freeze_ais = flag("freeze_ais", model.freeze_ais)
    model.gamma = number("gamma", model.gamma, high=1)
    limits = {"learning_starts": (0, math.inf), "batch_size": (1, MAX_BATCH), "n_steps": (1, MAX_STEPS)}
    for name, (low, high) in (limits | {"bptt_steps": (SLOT, MAX_STEPS), "burn_in": (0, MAX_STEPS)}).items():
        setattr(model, name, count(name, getattr(model, name), low, high))
    if model.bptt_steps % SLOT:
        raise ValueError(f"bptt_steps must be a multiple of {SLOT}, not {model.bptt_steps}.")
    left = [name for name in ("train_freq", "gradient_steps") if getattr(model, name) == AUTO]
    between, per_step = model.auto_steps
    if left == ["train_freq"] and (given := count("gradient_steps", model.gradient_steps, low=-1)) > 0:
        between = given * per_step
    model.train_freq = _train_freq(max(1, round(between / model.n_envs)) if "train_freq" in left else model.train_freq)
    if "gradient_steps" in left:
        in_steps = model.train_freq.unit == TrainFrequencyUnit.STEP
        model.gradient_steps = max(1, round(model.train_freq.frequency * model.n_envs / per_step)) if in_steps else -1
    model.gradient_steps = count("gradient_steps", model.gradient_steps, low=-1)
    return dict.fromkeys(left, AUTO)


def checked_replay(model: Any, saved: Any) -> dict[str, Any]:
    """The contents of a replay's file, or a ``ValueError`` that says why the model cannot use them."""
    if not (isinstance(saved, dict) and "replay" in saved):
        raise ValueError(f"The file holds a {type(saved).__name__}, not a replay of AISSAC or AISDQN with its states.")
    require_known_format(saved["version"])
    contents = saved["replay"]
    pairs = {
        "observation space": (contents["observation_space"], model.observation_space),
        "action space": (contents["action_space"], model.action_space),
        "number of envs": (len(contents["heads"]), model.n_envs),
        "size of state": (contents["arrays"]["states"].shape[2], sum(model.policy.state_sizes)),
    }
    for name, (theirs, ours) in pairs.items():
        if theirs != ours:
            raise ValueError(f"The replay's {name} is {theirs}, and the model's is {ours}.")
    return contents
