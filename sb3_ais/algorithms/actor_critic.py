"""The actor-critic algorithm of Subramanian, Sinha, Seraj and Mahajan (JMLR 2022)."""

import os
from typing import Any, ClassVar, Literal

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_ais._checks import flag
from sb3_ais.algorithms import settings
from sb3_ais.algorithms.on_policy import AISOnPolicy
from sb3_ais.data.rollout import Rollout
from sb3_ais.networks.ais import AIS
from sb3_ais.networks.policies import AISPolicy

#: The step size of each group of parameters, in the optimiser's order
RATES = ("learning_rate", "critic_learning_rate", "ais_learning_rate")


class AISActorCritic(AISOnPolicy):
    """
    A policy-gradient actor and a Q(z, a) critic on an AIS, each of the three with a step size of its own.

    The critic learns by SARSA(λ), with λ = ``gae_lambda``. The actor weights grad log π(a|z) by
    (1 - λ) Q(z, a) + λ G - V(z), where G is the λ-return; at λ = 0 that is the paper's Q(z, a), less a baseline.
    Each transition is used once. Arguments that are not listed here are those of ``AISPPO``.

    :param learning_rate: The actor's step size. On ``"auto"`` all three fall, as in ``AISPPO``.
    :param n_steps: Steps per env and rollout. ``"auto"`` gives about 64 transitions, and at least ``bptt_steps``.
    :param batch_size: Transitions per gradient step. ``"auto"`` is as in ``AISPPO``, and at most 256.
    :param critic_learning_rate: The critic's step size
    :param ais_learning_rate: The step size of the encoder, the memory and the heads
    :param stop_gradient: Stop the actor's and critic's gradients at z, so that only the AIS loss trains the memory
    :param monte_carlo: Use no critic: weight each action by the discounted rewards that follow it in the rollout
    """

    algorithm_name = "AISActorCritic"
    auto_batches = (64, 8, 64, 256)
    auto_values: ClassVar = {
        "learning_rate": (settings.FallingRate(1.5e-3), settings.FallingRate(1e-3)),
        "critic_learning_rate": (settings.FallingRate(1.8e-3), settings.FallingRate(1.5e-3)),
        "ais_learning_rate": (settings.FallingRate(1.8e-3), settings.FallingRate(1.5e-3)),
        "gae_lambda": (0.95, 0.88),
        "ent_coef": (0.002, 0.0),
        "barrier_coef": (0.02, 0.0),
    }
    action_values = True
    monte_carlo: bool
    stop_gradient: bool

    def __init__(
        self,
        policy: str | type[AISPolicy],
        env: GymEnv | str | None = None,
        learning_rate: float | Schedule | Literal["auto"] = "auto",
        n_steps: int | Literal["auto"] = "auto",
        batch_size: int | Literal["auto"] | None = "auto",
        gamma: float = 0.99,
        gae_lambda: float | Literal["auto"] = "auto",
        normalize_advantage: bool = True,
        ent_coef: float | Literal["auto"] = "auto",
        vf_coef: float = 0.35,
        max_grad_norm: float = 0.5,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        critic_learning_rate: float | Schedule | Literal["auto"] = "auto",
        ais_learning_rate: float | Schedule | Literal["auto"] = "auto",
        stop_gradient: bool = False,
        monte_carlo: bool = False,
        ais_coef: float = 3.0,
        ais_lambda: float = 0.5,
        ipm: str = "kl",
        transition_share: float = 1.0,
        bptt_steps: int | Literal["auto"] = "auto",
        normalize_value: bool = True,
        barrier_coef: float | Literal["auto"] = "auto",
        ais: AIS | str | os.PathLike[str] | None = None,
        freeze_ais: bool = False,
        backend: Literal["auto", "reference"] = "auto",
    ):
        super().__init__(**{name: value for name, value in locals().items() if name not in ("self", "__class__")})

    def _check_settings(self) -> None:
        super()._check_settings()
        self.stop_gradient = flag("stop_gradient", self.stop_gradient)
        self.monte_carlo = flag("monte_carlo", self.monte_carlo)
        if self.stop_gradient and not (self.ais_coef or self.freeze_ais):
            raise ValueError("With stop_gradient=True and ais_coef=0 nothing would train the memory: change one.")

    @property
    def learning_rate(self) -> float | Schedule:
        return vars(self)["learning_rate"]

    @learning_rate.setter
    def learning_rate(self, value: float | Schedule) -> None:
        # So that it can be changed on the way, like the other two
        vars(self)["learning_rate"] = value
        if value != settings.AUTO:
            self.lr_schedule = settings.schedule("learning_rate", value)

    def _rates(self) -> list[float]:
        schedules = [self.lr_schedule, *(settings.schedule(name, getattr(self, name)) for name in RATES[1:])]
        return [settings.rate(self, schedule) for schedule in schedules]

    def _setup_model(self) -> None:
        super()._setup_model()
        groups: list[list[th.nn.Parameter]] = [[], [], []]
        for name, parameter in self.policy.named_parameters():
            is_ais = name.startswith(("ais.generator.", "ais.heads."))
            is_actor = name.startswith(("mlp_extractor.policy_net.", "action_net.", "log_std"))
            groups[2 if is_ais else 0 if is_actor else 1].append(parameter)
        rates = self._rates()
        self.policy.make_optimizer(
            [{"params": group, "lr": rate} for group, rate in zip(groups, rates, strict=True)], rates[0]
        )

    def _update_schedules(self) -> None:
        for name, group, rate in zip(RATES, self.policy.optimizer.param_groups, self._rates(), strict=True):
            group["lr"] = rate
            self.logger.record(f"train/{name}", rate)

    def _fill_targets(self, buffer: Rollout, action_values: np.ndarray, bootstraps: np.ndarray) -> None:
        if self.monte_carlo:
            buffer.compute_returns(action_values, np.zeros_like(bootstraps), self.gamma, 1.0)
            buffer.advantages[:] = buffer.returns
        else:
            trace = self.gae_lambda
            buffer.compute_returns(action_values, bootstraps, self.gamma, trace)
            buffer.advantages[:] = (1 - trace) * action_values + trace * buffer.returns - buffer.values

    def _loss_options(self) -> dict[str, Any]:
        return {"critic": not self.monte_carlo, "stop_gradient": self.stop_gradient}
