"""
What the batched VecEnvs share: borrowing a ``DummyVecEnv``'s envs, and handing them back when anyone asks.

A ``Batch`` steps the envs without their wrappers, which fall out of date meanwhile. So it watches them: the first use
of one, through any reference, brings them all up to date and ends the batch. The next step starts another or, if the
envs have changed in a way that a batch would miss, is ``DummyVecEnv``'s own. Nothing outlives a batch.
"""

import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, ClassVar, Self

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_ais._jit import compiling

#: Code from anywhere else is the user's.
LIBRARIES = ("gymnasium.", "minigrid.", "rl_zoo3.", "sb3_ais.", "stable_baselines3.")
_ON_USE = "_end_batch"


def wrappers_of(env: gym.Env) -> Iterator[gym.Wrapper]:
    """Yield the wrappers round ``env``, outermost first."""
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env


@cache
def _watched(cls: type) -> type:
    """A subclass for an object to wear during a batch. Any use ends the batch, which gives it its own class back."""

    def after_ending(use: Callable[..., Any]) -> Callable[..., Any]:
        def method(self: Any, *args: Any) -> Any:
            object.__getattribute__(self, _ON_USE)()
            return use(self, *args)

        return method

    uses: dict[str, Any] = {"__getattribute__": getattr, "__setattr__": setattr, "__delattr__": delattr}
    return type(cls.__name__, (cls,), {name: after_ending(use) for name, use in uses.items()})


class Batch(ABC):
    """
    Envs that are being stepped together.

    :param envs: Envs of which ``can_take`` is true
    """

    #: Wrappers whose work the subclass does, or that do none once the env has been reset
    honoured: ClassVar[tuple[type, ...]] = (Monitor, OrderEnforcing, PassiveEnvChecker)
    #: Methods of other classes than the envs' layers that the subclass stands in for
    shared_methods: ClassVar[frozenset[tuple[type, str]]] = frozenset()

    def __init__(self, envs: list[gym.Env]):
        self.envs, self.ended = list(envs), False
        self.games: list[Any] = [env.unwrapped for env in envs]
        self._monitors = [self._attributes(env, Monitor) for env in envs]
        #: The rewards of each episode so far, in the very list that a monitor keeps them in
        self.rewards: list[list[float]] = [monitors[0]["rewards"] if monitors else [] for monitors in self._monitors]
        #: A monitor's ``total_steps`` lacks the length of the episode so far, less this.
        self._counted = list(map(len, self.rewards))
        methods = {(type(owner), name) for env in envs for owner, names in self.bypassed(env) for name in names}
        self._methods = list(zip(*(methods | self.shared_methods | self.relied_on()), strict=True))
        self._functions = list(map(getattr, *self._methods, strict=True))
        self._first_layers = [(vars(layer), type(layer)) for layer in (*wrappers_of(envs[0]), self.games[0])]
        self._watching: list[tuple[Any, type]] = []

    @staticmethod
    def _attributes(env: gym.Env, kind: type) -> list[dict[str, Any]]:
        """The ``__dict__`` of each wrapper of a kind, through which a batch can use it without ending."""
        return [vars(layer) for layer in wrappers_of(env) if isinstance(layer, kind)]

    @classmethod
    def bypassed(cls, env: gym.Env) -> list[tuple[Any, tuple[str, ...]]]:
        """The layers of ``env``, each with the methods that a batch stands in for."""
        return [(layer, ("step", "reset")) for layer in wrappers_of(env)]

    def relied_on(self) -> set[tuple[Any, str]]:
        """More attributes whose change ends the batch. They are no obstacle: the next batch does without a shortcut."""
        return set()

    @classmethod
    def obstacle(cls, env: gym.Env) -> str | None:
        """Name what in ``env`` a batch would drop, if anything."""
        for layer in wrappers_of(env):
            if not cls.honours(layer):
                return f"the wrapper {type(layer).__name__}"
        for owner, names in cls.bypassed(env):
            for name in names:
                if name in vars(owner) or is_patched(type(owner), name):
                    return f"a replaced {type(owner).__name__}.{name}"
        return None

    @classmethod
    def honours(cls, wrapper: gym.Wrapper) -> bool:
        return type(wrapper) in cls.honoured

    @classmethod
    def is_ready(cls, env: gym.Env) -> bool:
        """Whether ``env`` is in an episode, and all its layers agree on how that has gone."""
        monitors = cls._attributes(env, Monitor)
        return all(layer["_has_reset"] for layer in cls._attributes(env, OrderEnforcing)) and not any(
            m["needs_reset"] or m["reset_keywords"] or m["rewards"] != monitors[0]["rewards"] for m in monitors
        )

    @classmethod
    def can_take(cls, envs: list[gym.Env]) -> bool:
        """Whether a batch would now do all that stepping each env does."""
        return (
            compiling()
            and len({id(env.unwrapped) for env in envs}) == len(envs)
            and all(cls.obstacle(env) is None and cls.is_ready(env) for env in envs)
            and not any(is_patched(*method) for method in cls.shared_methods)
        )

    def watch(self, layers: list[Any]) -> None:
        """End the batch before any of ``layers`` is used."""
        for layer in layers:
            cls: type = type(layer)
            self._watching.append((layer, cls))
            vars(layer)[_ON_USE] = self.end
            layer.__class__ = _watched(cls)

    def still_holds(self, envs: list[gym.Env]) -> bool:
        """Whether the batch may go on. This checks what cannot be watched."""
        return (
            not self.ended and envs == self.envs and list(map(getattr, *self._methods, strict=True)) == self._functions
        )

    def surely_lacks(self, name: str) -> bool:
        """Whether it is plain, without using it, that the first env has no such attribute."""
        return not any(
            name in fields
            or hasattr(cls, name)
            or hasattr(cls, "__getattr__")
            or "get_wrapper_attr" in fields
            or is_patched(cls, "get_wrapper_attr")
            for fields, cls in self._first_layers
        )

    @abstractmethod
    def step(self, actions: np.ndarray, reset_infos: list[dict[str, Any]]) -> VecEnvStepReturn | None:
        """Step as ``DummyVecEnv`` does. If an action is not the envs', do nothing, and leave the error to them."""

    def finish_episode(self, index: int, info: dict[str, Any], terminal: Any) -> None:
        """
        Record the end of an episode as ``DummyVecEnv`` and ``Monitor`` do.

        :param index: Which env
        :param info: The step's info, completed in place
        :param terminal: The episode's last observation
        """
        total, length = sum(self.rewards[index]), len(self.rewards[index])
        info["terminal_observation"], self.rewards[index] = terminal, []
        self._counted[index] -= length
        for monitor in reversed(self._monitors[index]):
            elapsed = time.time() - monitor["t_start"]
            episode = {"r": round(total, 6), "l": length, "t": round(elapsed, 6)}
            episode |= {key: info[key] for key in monitor["info_keywords"]} | monitor["current_reset_info"]
            monitor["episode_returns"].append(total)
            monitor["episode_lengths"].append(length)
            monitor["episode_times"].append(elapsed)
            if monitor["results_writer"]:
                monitor["results_writer"].write_row(episode)
            info["episode"] = episode

    def end(self) -> None:
        """Leave the envs as if each had taken the steps itself."""
        if not self.ended:
            self.ended = True
            for layer, cls in self._watching:
                object.__setattr__(layer, "__class__", cls)
                delattr(layer, _ON_USE)
            self.write_back()

    def write_back(self) -> None:
        """Bring the layers that were bypassed up to date."""
        for monitors, rewards, counted in zip(self._monitors, self.rewards, self._counted, strict=True):
            for depth, monitor in enumerate(monitors):
                monitor["rewards"] = list(rewards) if depth else rewards
                monitor["total_steps"] += len(rewards) - counted


def is_patched(cls: type, name: str) -> bool:
    """Whether a method or property is the user's code."""
    # Not ``__module__``, which ``functools.wraps`` copies from the original
    method = getattr(cls, name)
    return not getattr(getattr(method, "fget", method), "__globals__", {}).get("__name__", "").startswith(LIBRARIES)


class BatchedVecEnv(DummyVecEnv):
    """
    A ``DummyVecEnv`` that steps its envs as a ``Batch`` whenever that gives the same result.

    :param env_fns: Functions that each build one env
    """

    batch_class: ClassVar[type[Batch]]

    def __init__(self, env_fns: list[Callable[[], gym.Env]]):
        self._batch: Batch | None = None
        super().__init__(env_fns)
        for env in self.envs:
            if obstacle := self.batch_class.obstacle(env):
                raise ValueError(f"{type(self).__name__} cannot honour {obstacle}: use DummyVecEnv.")

    @classmethod
    def take_over(cls, venv: VecEnv) -> Self | VecEnv:
        """Return the batched equivalent of ``venv`` or, with a warning that says why there is none, ``venv``."""
        if type(venv) is cls:
            return venv
        if type(venv) is not DummyVecEnv:
            obstacle: str | None = f"a {type(venv).__name__}"
        else:
            obstacle = next(filter(None, map(cls.batch_class.obstacle, venv.envs)), None)
            if obstacle is None:
                batched = cls.__new__(cls)
                vars(batched).update(vars(venv), _batch=None)
                return batched
        warnings.warn(f"{cls.__name__} cannot honour {obstacle}, so the envs run at their usual speed.", stacklevel=3)
        return venv

    def _end_batch(self) -> None:
        if self._batch is not None:
            self._batch.end()
            self._batch = None

    @property  # type: ignore[override]
    def envs(self) -> list[gym.Env]:
        """The envs, up to date and in their own classes."""
        self._end_batch()
        return vars(self)["envs"]

    @envs.setter
    def envs(self, envs: list[gym.Env]) -> None:
        vars(self)["envs"] = envs

    def __getstate__(self) -> dict[str, Any]:
        self._end_batch()
        return vars(self)

    def has_attr(self, attr_name: str) -> bool:
        # Training looks for action masks in each rollout, and a new batch costs as much as twenty steps.
        batch, asks_envs = self._batch, "get_attr" not in vars(self) and not is_patched(type(self), "get_attr")
        if batch and asks_envs and batch.still_holds(vars(self)["envs"]) and batch.surely_lacks(attr_name):
            return False
        return super().has_attr(attr_name)

    def step_wait(self) -> VecEnvStepReturn:
        if self._batch is None or not self._batch.still_holds(vars(self)["envs"]):
            if not self.batch_class.can_take(self.envs):
                return super().step_wait()
            self._batch = self.batch_class(self.envs)
        result = self._batch.step(np.asarray(self.actions).reshape(self.num_envs), self.reset_infos)
        if result is None:
            return super().step_wait()
        obs: Any
        obs, self.buf_rews[:], self.buf_dones[:], self.buf_infos[:] = result
        for key, buffer in self.buf_obs.items():
            buffer[:] = obs if key is None else obs[key]
        return result
