"""Q-learning on an approximate information state."""

import os
from typing import Any, ClassVar, Literal

import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_ais._checks import count, number
from sb3_ais.algorithms import settings
from sb3_ais.algorithms.base import POLICY_NAMES
from sb3_ais.algorithms.off_policy import AISOffPolicy
from sb3_ais.data.replay import Replay
from sb3_ais.networks.ais import AIS
from sb3_ais.networks.replay_policies import QPolicy
from sb3_ais.objectives.values import QLearning

#: If both are left to us, the slow copy moves this share of the way after each gradient step.
TAU = 0.02


class AISDQN(AISOffPolicy):
    """
    Double, dueling DQN with a memory, for discrete actions where steps are dear. It takes ``DQN``'s arguments.

    Those that are not listed here mean the same as in ``AISSAC``.

    :param learning_rate: ``"auto"`` starts at 5e-4
    :param tau: The share of the way that the slow copy moves each time. ``"auto"`` is 1 if the interval is given.
    :param train_freq: ``"auto"`` gives about 64 transitions between updates, or four for each given gradient step
    :param gradient_steps: ``"auto"`` is one per four transitions, or one each if ``train_freq`` is in episodes
    :param target_update_interval: Transitions between moves of the slow copy. ``"auto"`` moves it a little with each
        gradient step.
    :param exploration_fraction: The share of the budget over which the chance of a random action falls
    :param exploration_initial_eps: That chance at first
    :param exploration_final_eps: That chance from then on. ``predict`` has it too, unless it is ``deterministic``.
    :param policy_kwargs: Arguments of ``QPolicy``
    """

    algorithm_name = "AISDQN"
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = dict.fromkeys(POLICY_NAMES, QPolicy)
    default_timesteps = 100_000
    auto_steps = (64, 4)
    first_rate = 5e-4
    cloning_weights = (1.0, 10.0)
    tau: Any
    target_update_interval: Any
    exploration_fraction: float
    exploration_initial_eps: float
    exploration_final_eps: float
    #: Transitions since the slow copy last moved
    _n_waited = 0

    def __init__(
        self,
        policy: str | type[QPolicy],
        env: GymEnv | str | None = None,
        learning_rate: float | Schedule | Literal["auto"] = "auto",
        buffer_size: int | Literal["auto"] = "auto",
        learning_starts: int = 400,
        batch_size: int = 128,
        tau: float | Literal["auto"] = "auto",
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] | Literal["auto"] = "auto",
        gradient_steps: int | Literal["auto"] = "auto",
        replay_buffer_class: type[Replay] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        target_update_interval: int | Literal["auto"] = "auto",
        exploration_fraction: float = 0.1,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.05,
        max_grad_norm: float = 10.0,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        ais_coef: float = 3.0,
        ais_lambda: float = 0.5,
        ipm: str = "kl",
        transition_share: float = 0.5,
        bptt_steps: int = 16,
        burn_in: int = 8,
        ais: AIS | str | os.PathLike[str] | None = None,
        freeze_ais: bool = False,
        backend: Literal["auto", "reference"] = "auto",
    ):
        super().__init__(**{name: value for name, value in locals().items() if name not in ("self", "__class__")})

    @property
    def exploration_rate(self) -> float:
        """The present chance of a random action."""
        return self.policy.exploration_rate.item()

    @exploration_rate.setter
    def exploration_rate(self, rate: float) -> None:
        self.policy.exploration_rate.fill_(number("exploration_rate", rate, high=1))

    def _check_settings(self) -> None:
        super()._check_settings()
        for name in ("exploration_fraction", "exploration_initial_eps", "exploration_final_eps"):
            setattr(self, name, number(name, getattr(self, name), high=1))
        if self.target_update_interval != settings.AUTO:
            self.target_update_interval = count("target_update_interval", self.target_update_interval)
        if self.tau != settings.AUTO:
            self.tau = number("tau", self.tau, high=1)

    def _objective(self) -> QLearning:
        return QLearning(self.policy)

    def _on_step(self) -> None:
        super()._on_step()
        done, first = 1 - self._current_progress_remaining, self.exploration_initial_eps
        share = done / self.exploration_fraction if done < self.exploration_fraction else 1.0
        self.exploration_rate = rate = first + share * (self.exploration_final_eps - first)
        self.logger.record("rollout/exploration_rate", rate)

    def _after_transitions(self, n_taken: int) -> None:
        if self.target_update_interval != settings.AUTO:
            self._n_waited += n_taken
            if self._n_waited + self.n_envs > self.target_update_interval:
                self._n_waited = 0
                self._follow(1.0 if self.tau == settings.AUTO else self.tau)

    def _after_steps(self, n_taken: int, figures: dict[str, Any]) -> None:
        if self.target_update_interval == settings.AUTO:
            self._follow(1 - (1 - (TAU if self.tau == settings.AUTO else self.tau)) ** n_taken)

    def _logs(self, means: dict[str, float]) -> dict[str, float]:
        return means | {"q_loss": self.policy.value_scale.item() ** 2 * means["q_loss"]}
