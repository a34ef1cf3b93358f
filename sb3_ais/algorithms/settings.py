"""Checking the algorithms' arguments, and filling in those left at ``"auto"``."""

import copy
import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import FloatSchedule, check_for_correct_spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_ais._checks import count, flag, number
from sb3_ais.data.episodes import Episodes
from sb3_ais.envs.minigrid import wrap_if_raw
from sb3_ais.layout import parts_of, with_channels_first
from sb3_ais.networks.ais import AIS
from sb3_ais.networks.encoders import input_statistics
from sb3_ais.networks.policies import AISPolicy
from sb3_ais.networks.replay_policies import QPolicy, SoftPolicy
from sb3_ais.training.learner import check_learning

AUTO = "auto"
#: The backpropagation length that ``"auto"`` gives, if the rollout and the minibatch are that long
BPTT_STEPS = 32
#: A ``FallingRate`` has halved after three times this many steps, and never falls below this share
RATE_STEPS, LEAST_RATE = 20_000, 0.15
#: ``"auto"`` gives the most epochs and the smallest minibatches for this many steps
THRIFTY_STEPS, MOST_EPOCHS, FEWEST_EPOCHS = 50_000, 10, 3
#: The steps by which a ``Drift`` is over
DRIFT_END = 150_000
#: Transitions in a rollout: far above real use, and past what fits in memory with any observation worth having
MAX_ROLLOUT = 100_000_000


class FallingRate:
    """
    A step size that falls with the steps taken so far. It needs no budget, so training in parts makes no difference.

    :param first: Its value at the start
    """

    def __init__(self, first: float):
        self.first, self.steps = first, 0

    def __repr__(self) -> str:
        return f"FallingRate({self.first})"

    def __call__(self, _progress: float) -> float:
        return self.first * max(LEAST_RATE, (1 + self.steps / RATE_STEPS) ** -0.5)


class Drift(NamedTuple):
    """A setting that has its ``first`` value for ``THRIFTY_STEPS``, and then moves evenly to its ``last``."""

    first: float
    last: float

    def now(self, model: Any) -> float:
        return float(np.interp(model.num_timesteps, (THRIFTY_STEPS, DRIFT_END), self))


class IfNormalised(NamedTuple):
    """A weight that suits normalised advantages. Beside others it could be any number of times too large, and is 0."""

    weight: float

    def now(self, model: Any) -> float:
        return self.weight if model.normalize_advantage else 0.0


def rate(model: Any, schedule: Schedule, steps: int | None = None) -> float:
    """The present value of a schedule. A ``FallingRate`` goes by these steps, or else by those of the envs."""
    if isinstance(inner := getattr(schedule, "value_schedule", schedule), FallingRate):
        inner.steps = model.num_timesteps if steps is None else steps
    return schedule(model._current_progress_remaining)


def schedule(name: str, value: Any) -> Schedule:
    """Read a non-negative number, or a function of the progress that remains."""
    return FloatSchedule(value if callable(value) else number(name, value))


def settle_batches(model: Any) -> dict[str, Any]:
    """Fill in the batch settings that were left to us, and return them as given. No other is changed."""
    given = {name: getattr(model, name) for name in ("n_steps", "batch_size", "bptt_steps")}
    (n_steps, batch_size, bptt_steps), rollout_size = given.values(), model.auto_batches[0]
    n_envs = model.n_envs
    length = BPTT_STEPS if bptt_steps == AUTO else count("bptt_steps", bptt_steps)
    n_steps = length * max(1, round(rollout_size / n_envs / length)) if n_steps == AUTO else count("n_steps", n_steps)
    total = n_steps * n_envs
    if total > MAX_ROLLOUT:
        raise ValueError(f"A rollout of {n_steps:,} steps x {n_envs} envs is past the limit of {MAX_ROLLOUT:,}.")
    if batch_size == AUTO:
        batch_size = max(length, auto_batch_size(model, total))
    batch_size = total if batch_size is None else count("batch_size", batch_size)
    if bptt_steps != AUTO and length > min(n_steps, batch_size):
        raise ValueError(
            f"bptt_steps={length} does not fit into n_steps={n_steps} and batch_size={batch_size}: "
            "raise those, or lower bptt_steps."
        )
    settled = {"n_steps": n_steps, "batch_size": batch_size, "bptt_steps": min(length, n_steps, batch_size)}
    vars(model).update(settled)
    if model.n_epochs == AUTO:
        given["n_epochs"], model.n_epochs = AUTO, auto_epochs(model)
    return {name: value for name, value in given.items() if value in (AUTO, None)}


def _haste(model: Any) -> float:
    """1 while each step still tells much. Later, fewer and larger gradient steps learn about as much, sooner."""
    return math.sqrt(max(1.0, model.num_timesteps / THRIFTY_STEPS))


def auto_epochs(model: Any) -> int:
    """They soon fall. Many epochs fit the noise of the rewards, which by then is most of what is left to fit."""
    return max(FEWEST_EPOCHS, round(MOST_EPOCHS / _haste(model) ** 4))


def auto_batch_size(model: Any, rollout_size: int) -> int:
    _, n_minibatches, least, most = model.auto_batches
    grown = least * min(4, 2 ** int(math.log2(_haste(model)) + 0.5))
    return min(rollout_size, most, max(grown, math.ceil(rollout_size / n_minibatches)))


def renew(model: Any) -> None:
    """Check what may have been assigned since the last update, and bring what was left to us up to date."""
    vars(model).update(dict.fromkeys(model._left_to_us.keys() & model.auto_values.keys(), AUTO))
    model._left_to_us.update(check_shared(model))
    batch_size = max(auto_batch_size(model, model.n_steps * model.n_envs), model.bptt_steps)
    for name, value in {"n_epochs": auto_epochs(model), "batch_size": batch_size}.items():
        if AUTO in (getattr(model, name), model._left_to_us.get(name)):
            vars(model)[name], model._left_to_us[name] = value, AUTO
        elif vars(model).get(name) is not None:
            vars(model)[name] = count(name, getattr(model, name))


def check_shared(model: Any) -> dict[str, Any]:
    """Check and convert the arguments of the on-policy algorithms. Return those that we are to keep up to date."""
    check_learning(model)
    continuous, changing = isinstance(model.action_space, spaces.Box), {}
    for name in ("normalize_advantage", "normalize_value", "freeze_ais"):
        setattr(model, name, flag(name, getattr(model, name)))
    for name, values in model.auto_values.items():
        if isinstance(getattr(model, name), str) and getattr(model, name) == AUTO:
            if isinstance(value := values[continuous], Drift | IfNormalised):
                changing[name], value = AUTO, value.now(model)
            setattr(model, name, copy.copy(value))
    for name in vars(model).keys() & {"ent_coef", "vf_coef", "barrier_coef", "kl_coef"}:
        setattr(model, name, number(name, getattr(model, name)))
    for name in ("gamma", "gae_lambda"):
        setattr(model, name, number(name, getattr(model, name), high=1.0))
    if model.barrier_coef and continuous:
        raise ValueError("barrier_coef is for discrete actions: use ent_coef with a Box.")
    return changing


def require_policy(algorithm: Any, policy: Any) -> None:
    """Raise a ``ValueError`` unless ``policy`` is one of ours, by name or class."""
    own = algorithm.policy_aliases["MlpLstmPolicy"]
    kinds = AISPolicy, QPolicy, SoftPolicy
    fits = isinstance(policy, type) and next((base for base in policy.__mro__ if base in kinds), None) is own
    if not (policy in algorithm.policy_aliases or fits):
        raise ValueError(
            f"{algorithm.__name__} cannot use the policy {getattr(policy, '__name__', policy)!r}. Name one of "
            f"{', '.join(algorithm.policy_aliases)}, or pass a subclass of {own.__name__}. A file saved by "
            "RecurrentPPO or another algorithm holds other networks: load it with that class, or train anew."
        )


def spaces_of_dataset(source: Any) -> tuple[spaces.Space, spaces.Space] | None:
    """The spaces of a Minari dataset or of ``Episodes``, as an agent takes them. None for anything else."""
    if isinstance(source, list) and not isinstance(source, Episodes):
        raise ValueError(
            "A list of episodes has no spaces: pass sb3_ais.Episodes(episodes, observation_space, action_space)."
        )
    if not (isinstance(source, Episodes) or hasattr(source, "iterate_episodes")):
        return None
    space = source.observation_space
    if isinstance(parts_of(space).get("mission"), spaces.Text) and getattr(source, "env_spec", None):
        space = wrap_if_raw(source.recover_environment()).observation_space  # Which knows the missions' words
    return with_channels_first(space), source.action_space


def options_from(ais: AIS, env: VecEnv | None, policy_kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that give a policy an AIS of the same form, if that fits the env and the user's own."""
    options = {name: value for name, value in ais.options.items() if name != "ortho_init"}
    for name in sorted(options.keys() & policy_kwargs.keys()):
        if policy_kwargs[name] != options[name]:
            raise ValueError(
                f"The AIS has {name}={options[name]!r}, which policy_kwargs cannot change: remove it there."
            )
    if env is not None:
        check_for_correct_spaces(env, ais.observation_space, ais.action_space)
        if not all(part.blank for parts in input_statistics(ais).values() for part in parts) or ais.frozen:
            ais.normaliser.require_like(env)
    return options
