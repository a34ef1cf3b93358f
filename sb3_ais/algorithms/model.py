"""An algorithm as a thing that is built, seeded, saved and loaded. The loops are in its subclasses."""

import copy
import inspect
import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv

from sb3_ais.algorithms import settings
from sb3_ais.algorithms.buffer import SequenceBuffer
from sb3_ais.algorithms.return_scale import ReturnScale
from sb3_ais.envs.masks import masks_of_evaluation
from sb3_ais.envs.minigrid import find_id_counts, wrap_if_raw
from sb3_ais.layout import Layout
from sb3_ais.losses import check_ipm
from sb3_ais.networks.actions import make_actions
from sb3_ais.networks.migration import FORMAT_VERSION, upgrade_attributes, upgrade_model
from sb3_ais.networks.normaliser import Normaliser
from sb3_ais.networks.policies import AISPolicy
from sb3_ais.saving import replace_safely


class AISModel(OnPolicyAlgorithm):
    """The arguments that both algorithms share; ``AISPPO`` documents them."""

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = dict.fromkeys(
        ("MlpLstmPolicy", "CnnLstmPolicy", "MultiInputLstmPolicy"), AISPolicy
    )
    #: The name under which files are saved, which users' subclasses inherit
    algorithm_name: ClassVar[str]
    #: Transitions and minibatches per rollout that ``"auto"`` aims at
    auto_batches: ClassVar[tuple[int, int]]
    #: Whether the critic estimates Q(z, a)
    action_values: ClassVar[bool] = False

    policy: AISPolicy
    _last_obs: Any
    rollout_buffer: SequenceBuffer  # type: ignore[assignment]

    def __init__(
        self,
        policy: str | type[AISPolicy],
        env: GymEnv | str,
        *,
        batch_size: Any,
        bptt_steps: Any,
        normalize_advantage: bool,
        normalize_value: bool,
        ais_coef: float,
        ais_lambda: float,
        ipm: str,
        transition_share: float,
        barrier_coef: Any,
        _init_setup_model: bool,
        **kwargs: Any,
    ):
        if not (policy in self.policy_aliases or (isinstance(policy, type) and issubclass(policy, AISPolicy))):
            raise ValueError(
                f"{type(self).__name__} cannot use the policy {getattr(policy, '__name__', policy)!r}. Name one of "
                f"{', '.join(self.policy_aliases)}, or pass a subclass of AISPolicy. A file saved by RecurrentPPO or "
                "another algorithm holds other networks: load it with that class, or train anew."
            )
        if env is not None:
            env = maybe_make_env(env, kwargs["verbose"])
            if isinstance(env.action_space, gym.Space):  # SB3 converts those of the old Gym
                make_actions(env.action_space)  # Refuses a space with a message, before SB3 trips over it
        super().__init__(policy, env, _init_setup_model=False, **kwargs)
        self.batch_size, self.bptt_steps = batch_size, bptt_steps
        self.normalize_advantage, self.normalize_value = normalize_advantage, normalize_value
        self.ais_coef, self.ais_lambda, self.ipm, self.transition_share = ais_coef, ais_lambda, ipm, transition_share
        self.barrier_coef = barrier_coef
        self._format = {"algorithm": self.algorithm_name, "version": FORMAT_VERSION}
        self._policy_options: dict[str, Any] = {"id_counts": {} if self.env is None else find_id_counts(self.env)}
        self._last_state: Any = None
        self._return_scale = self._advantage_scale = ReturnScale()
        if _init_setup_model:
            self._setup_model()

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        if isinstance(env, gym.Env):
            env = wrap_if_raw(env)
        if isinstance(env, gym.Env | VecEnv):
            Layout(env.observation_space)  # Refuses a space with a message, before SB3 trips over it
        return OnPolicyAlgorithm._wrap_env(env, verbose, monitor_wrapper)

    def _check_settings(self) -> None:
        """Check and convert the arguments. This runs after ``load`` has applied its overrides too."""
        check_ipm(self.ipm)
        continuous = isinstance(self.action_space, gym.spaces.Box)
        if self.barrier_coef == settings.AUTO:
            self.barrier_coef = 0.0 if continuous else settings.BARRIER_COEF
        for name in ("ais_coef", "ent_coef", "vf_coef", "barrier_coef"):
            setattr(self, name, settings.number(name, getattr(self, name)))
        for name in ("ais_lambda", "gamma", "gae_lambda", "transition_share"):
            setattr(self, name, settings.number(name, getattr(self, name), high=1.0))
        for name in ("normalize_advantage", "normalize_value"):
            setattr(self, name, settings.flag(name, getattr(self, name)))
        if self.transition_share == 0:
            raise ValueError("transition_share must be above 0. To drop the transition loss, set ais_lambda=1.")
        if self.barrier_coef and continuous:
            raise ValueError("barrier_coef is for discrete actions: use ent_coef with a Box.")
        if self.max_grad_norm != float("inf"):
            self.max_grad_norm = settings.number("max_grad_norm", self.max_grad_norm)
        self.lr_schedule = settings.schedule("learning_rate", self.learning_rate)
        given = {name: getattr(self, name) for name in ("n_steps", "batch_size", "bptt_steps")}
        settled = settings.batch_settings(self.n_envs, *given.values(), *self.auto_batches)  # type: ignore[call-arg]
        self._derived = {name: (given[name], settled[name]) for name in given if given[name] in (settings.AUTO, None)}
        vars(self).update(settled)

    def _setup_model(self) -> None:
        if self._format["algorithm"] != self.algorithm_name:
            raise ValueError(f"This file was saved by {self._format['algorithm']}: load it with that class.")
        if self._format["version"] > FORMAT_VERSION:  # type: ignore[operator]
            raise ValueError("This file was saved by a newer sb3_ais: upgrade the package to load it.")
        upgrade_attributes(self)
        self._check_settings()
        self.set_random_seed(self.seed)
        self._resume_randomness()
        self.policy = self.policy_class(  # type: ignore[assignment]
            self.observation_space,
            self.action_space,
            self.lr_schedule,
            use_sde=self.use_sde,
            action_values=self.action_values,
            normaliser=vars(self).pop("_saved_normaliser", None),
            **self._policy_options,
            **self.policy_kwargs,
        ).to(self.device)
        if self.policy.slow_extractor is not None and self.bptt_steps == 1:
            raise ValueError("ais_target='z' compares neighbouring steps of a sequence: make bptt_steps at least 2.")
        shape = self.n_steps, self.n_envs, self.bptt_steps, sum(self.policy.state_sizes)
        self.rollout_buffer = SequenceBuffer(self.policy.layout, *shape, self.policy.actions.in_env_units)

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is None and hasattr(self, "_rng"):
            return
        # Training has generators of its own, so that a callback that samples cannot change its course.
        self._rng = np.random.default_rng(int(th.randint(2**62, ())) if seed is None else seed)
        self._generator = th.Generator(self.device).manual_seed(int(self._rng.integers(2**62)))

    def _resume_randomness(self) -> None:
        """Have a loaded model draw what it would have drawn next. Else each load would repeat the first run's noise."""
        seed, device, rng, generator = vars(self).pop("_saved_randomness", (None,) * 4)
        if self.seed is not None and (seed, device) == (self.seed, self.device.type):
            self._rng.bit_generator.state = rng
            self._generator.set_state(th.tensor(generator))

    @contextmanager
    def _own_randomness(self) -> Iterator[None]:
        """Lend the training's generator to code that can only use torch's global one, such as dropout and gSDE."""
        if self.device.type == "cuda":
            shared = th.cuda.default_generators[self.device.index or th.cuda.current_device()]
        elif self.device.type == "cpu":
            shared = th.default_generator
        else:
            yield
            return
        before = shared.get_state()
        shared.set_state(self._generator.get_state())
        try:
            yield
        finally:
            self._generator.set_state(shared.get_state())
            shared.set_state(before)

    @property
    def predicts_rewards(self) -> bool:
        """Whether training has taught the heads to predict the reward."""
        return bool(self.policy.heads.trained[0])

    @property
    def predicts_observations(self) -> bool:
        """Whether training has taught the heads to predict the next observation."""
        return bool(self.policy.heads.trained[1]) and self.policy.slow_extractor is None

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

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_rng", "_generator", "_derived", "_endings"]

    def save(
        self,
        path: str | os.PathLike[str] | io.BufferedIOBase,
        exclude: Iterable[str] | None = None,
        include: Iterable[str] | None = None,
    ) -> None:
        """Save as SB3 does. If that fails or is interrupted, a file that was already at ``path`` stays whole."""
        snapshot = copy.copy(self)
        randomness = self.seed, self.device.type, self._rng.bit_generator.state, self._generator.get_state().numpy()
        vars(snapshot).update(_saved_randomness=randomness, _saved_normaliser=policy_of(self).normaliser)
        # What was left to us is worked out anew on loading, perhaps for another number of envs.
        for name, (given, settled) in self._derived.items():
            if getattr(self, name) == settled:
                setattr(snapshot, name, given)
        if not isinstance(path, str | os.PathLike):
            OnPolicyAlgorithm.save(snapshot, path, exclude, include)
            return
        with replace_safely(path if Path(path).suffix else f"{Path(path)}.zip") as file:
            OnPolicyAlgorithm.save(snapshot, file, exclude, include)  # type: ignore[arg-type]

    @classmethod
    def load(cls, path: Any, *args: Any, **kwargs: Any) -> Self:  # type: ignore[override]
        """Load as SB3 does. Other keyword arguments replace the constructor's, and an unknown one is refused."""
        known = set(inspect.signature(OnPolicyAlgorithm.load).parameters)
        for ancestor in cls.__mro__[: cls.__mro__.index(AISModel)]:
            known |= set(inspect.signature(ancestor.__init__).parameters)  # type: ignore[misc]
        if unknown := sorted(set(kwargs) - known):
            raise ValueError(f"{cls.__name__} has no argument {unknown[0]!r}: check its spelling.")
        model = super().load(path, *args, **kwargs)
        upgrade_model(model)
        return model


def policy_of(model: AISModel | AISPolicy) -> AISPolicy:
    """A model's policy, with the statistics of the env's ``VecNormalize`` unless it was trained on fuller ones."""
    if isinstance(model, AISPolicy):
        return model
    if not isinstance(model, AISModel):
        raise TypeError(
            f"Expected a model of sb3_ais or its policy, not {model!r}. Open a file with AISPPO.load(path)."
        )
    live = Normaliser.of(model.env)
    if live.count and live.count >= model.policy.normaliser.count:
        model.policy.normaliser = live
    return model.policy
