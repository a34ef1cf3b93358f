"""What all our algorithms share: a policy on an AIS, its place in the episodes, acting, saving and loading."""

import inspect
import io
import os
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar, Self

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_ais import backends
from sb3_ais._checks import count, flag, number, own_copy
from sb3_ais.algorithms import settings, storage
from sb3_ais.algorithms.lessons import IMITATION_BATCH, IMITATION_RATE, course_for
from sb3_ais.data.sequences import Sequences, as_array
from sb3_ais.envs.masks import masks_of_evaluation
from sb3_ais.envs.minigrid import find_id_counts, wrap_if_raw
from sb3_ais.layout import Layout
from sb3_ais.networks.actions import make_actions
from sb3_ais.networks.ais import AIS, as_ais
from sb3_ais.networks.migration import FORMAT_VERSION, upgrade_model
from sb3_ais.networks.normaliser import Normaliser
from sb3_ais.networks.overrides import check_overrides, overrides
from sb3_ais.networks.policies import AISPolicy, Summary
from sb3_ais.objectives import Term
from sb3_ais.threads import few_threads
from sb3_ais.training.collector import Collector
from sb3_ais.training.course import Course, Lesson
from sb3_ais.training.learner import Learner
from sb3_ais.training.randomness import Randomness
from sb3_ais.training.return_scale import ReturnScale

POLICY_NAMES = ("MlpLstmPolicy", "CnnLstmPolicy", "MultiInputLstmPolicy")


class AISAlgorithm(BaseAlgorithm):
    """It goes before one of SB3's two kinds of algorithm among a class's bases. ``AISPPO`` documents the arguments."""

    #: The name under which files are saved, which users' subclasses inherit
    algorithm_name: ClassVar[str]
    #: What ``learn()`` runs when it is given no budget
    default_timesteps = 200_000

    policy: AISPolicy
    _collector: Collector | None = None

    # Set by the constructor, and converted by ``_check_settings``
    gamma: float
    batch_size: int
    bptt_steps: int
    freeze_ais: bool
    ais_coef: float
    backend: str
    #: The settings that were left to us, as they were given
    _left_to_us: dict[str, Any]

    def __init__(self, policy: Any, env: GymEnv | str | None, ais: Any, _init_setup_model: bool, **arguments: Any):
        settings.require_policy(type(self), policy)
        arguments = own_copy(arguments) | {"use_sde": flag("use_sde", arguments.get("use_sde", False))}
        given_spaces = settings.spaces_of_dataset(env)
        env = None if given_spaces else env
        if env is not None:
            env = maybe_make_env(env, arguments["verbose"])
            if isinstance(env.action_space, gym.Space):  # SB3 converts those of the old Gym
                make_actions(env.action_space)  # Refuses a space with a message, before SB3 trips over it
        accepted = inspect.signature(super().__init__).parameters
        given: dict[str, Any] = arguments | {"_init_setup_model": False, "support_multi_env": True}
        super().__init__(policy, env, **{name: given[name] for name in accepted & given.keys()})
        vars(self).update({name: value for name, value in arguments.items() if name not in accepted})
        self._format: dict[str, Any] = {"algorithm": self.algorithm_name, "version": FORMAT_VERSION}
        self._policy_options: dict[str, Any] = {"id_counts": {} if self.env is None else find_id_counts(self.env)}
        self._last_state: Any = None
        self._return_scale = ReturnScale()
        if ais is not None:
            ais = as_ais(ais)
            self._policy_options = settings.options_from(ais, self.env, self.policy_kwargs)
            self.observation_space, self.action_space = ais.observation_space, ais.action_space
            self.n_envs = 1 if self.env is None else self.n_envs
        elif _init_setup_model and self.freeze_ais:
            raise ValueError("freeze_ais=True needs an AIS: pass ais=.")
        elif given_spaces:
            (self.observation_space, self.action_space), self.n_envs = given_spaces, 1
        elif _init_setup_model and env is None:
            raise ValueError(
                "An agent with no env needs an AIS or a dataset: pass ais=, or the dataset in the env's place."
            )
        if _init_setup_model:
            self._setup_model()
            check_overrides(self.policy)
            if ais is not None:
                self.policy.ais.load_state_dict(ais.state_dict())

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self).get("_left_to_us", {}).pop(name, None)  # No longer left to us, even if it is the value that we chose
        super().__setattr__(name, value)

    @abstractmethod
    def _check_settings(self) -> None:
        """Check and convert the arguments. This runs after ``load`` has applied its overrides too."""

    @abstractmethod
    def _make_buffer(self) -> None:
        """Make room for the steps of the present number of envs."""

    @abstractmethod
    def _objective(self) -> Any:
        """The algorithm's own objective, with the present settings."""

    @abstractmethod
    def _imitation(self, course: Course) -> Lesson:
        """What ``imitate`` trains on."""

    def _policy_arguments(self) -> dict[str, Any]:
        return self.policy_kwargs | self._policy_options | {"use_sde": self.use_sde}

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        if isinstance(env, gym.Env):
            env = wrap_if_raw(env)
        if isinstance(env, gym.Env | VecEnv):
            Layout(env.observation_space)  # Refuses a space with a message, before SB3 trips over it
        return BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)

    def _setup_model(self) -> None:
        storage.prepare_loaded(self)
        self._check_settings()
        self.set_random_seed(self.seed)
        options = self._policy_arguments()
        with few_threads(True):  # Orthogonal weights depend on the threads
            self.policy = self.policy_class(self.observation_space, self.action_space, self.lr_schedule, **options)  # type: ignore[assignment]
        if "_saved_randomness" in vars(self):
            self.randomness.resume(*vars(self).pop("_saved_randomness"))
        backends.select(self.policy.to(self.device), self.backend)
        if self.freeze_ais:
            self.policy.ais.requires_grad_(False)
        self._make_buffer()

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """As in SB3. A model that has no env yet takes any number of them."""
        env = self._wrap_env(env, self.verbose)
        if self.env is None and env.num_envs != self.n_envs:
            vars(self).update(self._left_to_us, n_envs=env.num_envs, _last_obs=None)
            self._left_to_us = {}
            self._check_settings()
            self._make_buffer()
        super().set_env(env, force_reset)

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None or not hasattr(self, "randomness"):
            self.randomness = Randomness(seed, self.device)

    @property
    def ais(self) -> AIS:
        """The agent's AIS, with the statistics of the env's ``VecNormalize`` unless it was trained on fuller ones."""
        ais, live = self.policy.ais, Normaliser.of(self.env)
        if not ais.frozen and live.count and live.count >= ais.normaliser.count:
            ais.normaliser = live
        return ais

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """Act; see ``AISPolicy.predict``."""
        if action_masks is None and self.policy.expects_masks:
            action_masks = masks_of_evaluation(observation)
        return self.policy.predict(observation, state, episode_start, deterministic, action_masks)

    def learn(  # type: ignore[override]
        self,
        total_timesteps: int | None = None,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train, as in SB3. The default budget is enough for a small task, such as a MiniGrid room."""
        if self.env is None:
            raise ValueError("The model has no env to learn from: pass one to load(), or call set_env().")
        check_overrides(self.policy)
        storage.require_schedules(self)
        if self.policy.ais.normaliser.stages:
            self.policy.ais.normaliser.require_like(self.env, exactly=self.freeze_ais)
        total_timesteps = self.default_timesteps if total_timesteps is None else total_timesteps
        steps, name = int(number("total_timesteps", total_timesteps)), tb_log_name or type(self).__name__
        with few_threads(self.policy.is_small):
            return super().learn(steps, callback, log_interval, name, reset_num_timesteps, progress_bar)  # type: ignore[arg-type, safe-super]

    @contextmanager
    def _studying(self, episodes: Any, needs_rewards: bool = False) -> Iterator[Course]:
        check_overrides(self.policy)
        storage.require_schedules(self)
        with few_threads(self.policy.is_small):
            course = course_for(self, episodes, self.bptt_steps)
            if needs_rewards and not course.log.has_rewards:
                raise ValueError("The episodes have no rewards, so none can be raised: use imitate to copy them.")
            if course.log.has_masks:
                self.policy.trained_with_masks.fill_(1)
            yield course
        self._last_obs = None  # The states of running episodes are those of other weights

    def imitate(
        self, episodes: Any, max_steps: int = 3_000_000, held_out: float = 0.1, progress_bar: bool = True
    ) -> Self:
        """
        Learn to act as in logged episodes, with no step of an env. ``learn`` can go on from there.

        The arguments are those of ``AIS.fit``. The episodes need no rewards, but any that they have train the critic.
        """
        limits = number("held_out", held_out, high=0.5), count("max_steps", max_steps)
        title = "Imitating" if flag("progress_bar", progress_bar) else None
        with self._studying(episodes) as course:
            settings = *limits, IMITATION_BATCH, IMITATION_RATE, title
            course.run_while_it_helps(self._imitation(course), "cloning_loss", *settings)
        return self

    def _setup_learn(
        self, total_timesteps: int, callback: Any = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> tuple[int, BaseCallback]:
        if reset_num_timesteps or self._last_obs is None or self._last_state is None:
            self._last_obs, self._last_state = None, self.policy.initial_state(self.n_envs).cpu().numpy()
            self._return_scale = replace(self._return_scale, sums=0.0)
        elif len(self._last_state) != self.n_envs:
            raise ValueError(
                f"The model was saved in the middle of {len(self._last_state)} episodes, and there are now "
                f"{self.n_envs} envs: load it with force_reset=True."
            )
        return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)

    def _collector_of(self, env: VecEnv) -> Collector:
        if self._collector is None or self._collector.env is not env:
            self._collector = Collector(self, env)
        return self._collector

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout overshoots the budget, which would turn a linear schedule negative.
        super()._update_current_progress_remaining(min(num_timesteps, total_timesteps), total_timesteps)

    def objective(self, summary: Summary, batch: Sequences) -> dict[str, Term | th.Tensor | float]:
        """The terms of the loss on a minibatch, apart from the AIS's. A subclass may add its own."""
        return self._objective()(summary, batch)

    def make_learner(self) -> Learner:
        """A learner with the present settings."""
        names = "ais_coef", "ais_lambda", "ipm", "transition_share", "max_grad_norm", "backend", "randomness"
        objective = self.objective if overrides(self, "objective") else self._objective()
        return Learner(self.policy, objective, **{name: getattr(self, name) for name in names})

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "randomness", "_left_to_us", "_collector"]

    def save(
        self,
        path: str | os.PathLike[str] | io.BufferedIOBase,
        exclude: Iterable[str] | None = None,
        include: Iterable[str] | None = None,
    ) -> None:
        """Save as SB3 does. If that fails or is interrupted, a file that was already at ``path`` stays whole."""
        self._last_state = as_array(self._last_state)
        storage.save(self, path, exclude, include)

    def set_parameters(self, load_path_or_dict: Any, *args: Any, **kwargs: Any) -> None:
        """As in SB3. A file also brings the statistics of its ``VecNormalize``."""
        is_path = isinstance(load_path_or_dict, str | os.PathLike)
        normaliser = storage.check_file(self, load_path_or_dict) if is_path else None
        super().set_parameters(load_path_or_dict, *args, **kwargs)
        if normaliser is not None:
            self.policy.ais.normaliser = normaliser

    @classmethod
    def load(cls, path: Any, *args: Any, **kwargs: Any) -> Self:  # type: ignore[override]
        """Load as SB3 does. Other keyword arguments replace the constructor's, and an unknown one is refused."""
        storage.check_load_arguments(cls.__mro__[: cls.__mro__.index(AISAlgorithm)], kwargs)
        model = storage.load(super().load, path, *args, **kwargs)
        upgrade_model(model)
        return model


def policy_of(model: AISAlgorithm | AISPolicy) -> AISPolicy:
    """The policy of a model, or a policy itself, for those who play in place of ``predict``."""
    if not isinstance(model, AISAlgorithm | AISPolicy):
        raise TypeError(
            f"Expected a model of sb3_ais or its policy, not {model!r}. Open a file with AISPPO.load(path)."
        )
    policy = model if isinstance(model, AISPolicy) else model.policy
    policy.ais.normaliser = model.ais.normaliser
    if overrides(model, "predict") or overrides(policy, "predict"):
        raise ValueError("The agent overrides predict, which this would bypass. Override the policy's choose instead.")
    return policy
