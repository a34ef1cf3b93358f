"""Soft actor-critic on an approximate information state."""

import math
import os
from typing import Any, ClassVar, Literal

import torch as th
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_ais._checks import count, number
from sb3_ais.algorithms import settings
from sb3_ais.algorithms.base import POLICY_NAMES
from sb3_ais.algorithms.off_policy import AISOffPolicy
from sb3_ais.data.replay import Replay
from sb3_ais.networks.ais import AIS
from sb3_ais.networks.replay_policies import SoftPolicy
from sb3_ais.objectives.values import SoftActorCritic

#: The first weight of the entropy, in typical rewards, and how much faster than the networks its logarithm moves
FIRST_ENT_COEF, ENT_COEF_HASTE = 0.1, 2.0


class AISSAC(AISOffPolicy):
    """
    SAC with a memory, for ``Box`` actions where every step is dear. It takes the arguments of SB3's ``SAC``.

    Those of ``AISPPO`` that are not listed here mean the same as there.

    :param learning_rate: A number, or a function of the progress that remains (1 to 0). ``"auto"`` starts at
        1.5e-3, has halved after 12,000 gradient steps, and ends at 15% of that start.
    :param buffer_size: The observations to keep; an episode has one more than steps. ``"auto"`` is a million, or what
        fits into a quarter of the machine's memory.
    :param learning_starts: Steps before the first update. They are random, unless the model has had updates.
    :param batch_size: Transitions per gradient step, to the nearest whole sequence
    :param tau: The share of the way that the slow copy moves each time
    :param train_freq: Steps of all envs between updates, or ``(n, "episode")``. ``"auto"`` gives about 16 transitions,
        or one for each of the ``gradient_steps`` that you give.
    :param gradient_steps: Those of an update; -1 for one per transition. ``"auto"`` is that too.
    :param action_noise: Added to the actions, which run from -1 to 1, in training
    :param replay_buffer_class: A subclass of ``Replay``
    :param replay_buffer_kwargs: ``priority`` and ``correction``; see ``Replay``
    :param optimize_memory_usage: Changes nothing, since each observation is stored once anyway
    :param n_steps: Rewards in a return before the critics' estimate
    :param ent_coef: The weight of the entropy. ``"auto"`` learns it, and ``"auto_0.1"`` does from 0.1.
    :param target_update_interval: Gradient steps between moves of the slow copy
    :param target_entropy: What a learnt weight aims at. ``"auto"`` is minus the number of entries of an action.
    :param use_sde_at_warmup: Explore with gSDE, not at random, before ``learning_starts``
    :param policy_kwargs: Arguments of ``SoftPolicy``
    :param bptt_steps: The length of a sequence: a multiple of 8
    :param burn_in: The least steps before a sequence through which a stored state is brought up to date
    """

    algorithm_name = "AISSAC"
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = dict.fromkeys(POLICY_NAMES, SoftPolicy)
    default_timesteps = 20_000
    auto_steps = (16, 1)
    first_rate = 1.5e-3
    cloning_weights = (5.0, 20.0)
    ent_coef: Any
    target_entropy: Any
    target_update_interval: int
    #: The logarithm of a learnt weight of the entropy, in the critics' units
    log_ent_coef: float | None = None

    def __init__(
        self,
        policy: str | type[SoftPolicy],
        env: GymEnv | str | None = None,
        learning_rate: float | Schedule | Literal["auto"] = "auto",
        buffer_size: int | Literal["auto"] = "auto",
        learning_starts: int = 400,
        batch_size: int = 128,
        tau: float = 0.02,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] | Literal["auto"] = "auto",
        gradient_steps: int | Literal["auto"] = "auto",
        action_noise: ActionNoise | None = None,
        replay_buffer_class: type[Replay] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        ent_coef: str | float = "auto",
        target_update_interval: int = 1,
        target_entropy: str | float = "auto",
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        use_sde_at_warmup: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        ais_coef: float = 1.0,
        ais_lambda: float = 0.5,
        ipm: str = "kl",
        transition_share: float = 0.5,
        bptt_steps: int = 8,
        burn_in: int = 8,
        max_grad_norm: float = 10.0,
        ais: AIS | str | os.PathLike[str] | None = None,
        freeze_ais: bool = False,
        backend: Literal["auto", "reference"] = "auto",
    ):
        super().__init__(**{name: value for name, value in locals().items() if name not in ("self", "__class__")})

    @property
    def actor(self) -> SoftPolicy:  # type: ignore[override]
        """Where SB3 looks for gSDE's deviation."""
        return self.policy

    def _check_settings(self) -> None:
        super()._check_settings()
        self.tau = number("tau", self.tau, high=1)
        self.target_update_interval = count("target_update_interval", self.target_update_interval)
        if self.target_entropy == settings.AUTO:
            self.target_entropy = -math.prod(self.action_space.shape or ())
        self.target_entropy = number("target_entropy", self.target_entropy, low=-math.inf)
        self._given_ent_coef()

    def _given_ent_coef(self) -> tuple[bool, float | None]:
        """Whether the weight is learnt, and its given value in rewards."""
        if self.ent_coef == settings.AUTO:
            return True, None
        if isinstance(self.ent_coef, str) and self.ent_coef.startswith("auto_"):
            return True, number("The start of ent_coef", self.ent_coef.removeprefix("auto_"), low=1e-30)
        return False, number("ent_coef", self.ent_coef)

    def _objective(self) -> SoftActorCritic:
        learnt, given = self._given_ent_coef()
        if learnt and self.log_ent_coef is not None:
            return SoftActorCritic(self.policy, math.exp(self.log_ent_coef))
        return SoftActorCritic(self.policy, FIRST_ENT_COEF if given is None else given / self.policy.value_scale.item())

    def _after_steps(self, n_taken: int, figures: dict[str, Any]) -> None:
        self._excess = float(figures["entropy"]) - self.target_entropy
        if self._given_ent_coef()[0]:
            rate = ENT_COEF_HASTE * n_taken * self.lr_schedule(self._current_progress_remaining)
            self.log_ent_coef = math.log(self._objective().ent_coef) - rate * min(max(self._excess, -1), 1)
        interval = self.target_update_interval
        if moves := self._n_updates // interval - (self._n_updates - n_taken) // interval:
            self._follow(1 - (1 - self.tau) ** moves)

    def _logs(self, means: dict[str, float]) -> dict[str, float]:
        """As in SB3 they are in the units of the reward, and the actor's loss holds the entropy."""
        unit, weight = self.policy.value_scale.item(), self._objective().ent_coef
        logs = means | {"ent_coef": unit * weight, "critic_loss": unit**2 * means["critic_loss"]}
        logs["actor_loss"] = unit * (means["actor_loss"] + weight * means["entropy_loss"])
        return logs | ({"ent_coef_loss": math.log(unit * weight) * self._excess} if self._given_ent_coef()[0] else {})
