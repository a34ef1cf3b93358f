"""What the on-policy algorithms share: rollouts, their targets, and the updates on them."""

from abc import abstractmethod
from collections import defaultdict
from functools import partial
from typing import Any, ClassVar

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import explained_variance
from stable_baselines3.common.vec_env import VecEnv

from sb3_ais.algorithms import settings
from sb3_ais.algorithms.base import POLICY_NAMES, AISAlgorithm
from sb3_ais.algorithms.lessons import OnPolicyLesson
from sb3_ais.data.rollout import Rollout
from sb3_ais.layout import require_finite
from sb3_ais.networks.actions import BoxActions
from sb3_ais.networks.policies import AISPolicy
from sb3_ais.objectives.policy_gradient import PolicyGradient
from sb3_ais.training.callback_locals import WithRolloutLocals
from sb3_ais.training.course import Course
from sb3_ais.training.return_scale import ReturnScale
from sb3_ais.training.rollouts import fill_rollout

#: A minibatch's advantages are divided by at least this share of their deviation over the last rollouts.
LEAST_SPREAD = 0.5


class AISOnPolicy(AISAlgorithm, OnPolicyAlgorithm):  # type: ignore[misc]
    """A subclass supplies the targets and the losses."""

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = dict.fromkeys(POLICY_NAMES, AISPolicy)
    #: Transitions and minibatches per rollout that ``"auto"`` aims at, and the least and most size of a minibatch
    auto_batches: tuple[int, int, int, int]
    #: What ``"auto"`` means for other arguments, with discrete actions and with a ``Box``
    auto_values: ClassVar[dict[str, tuple[Any, Any]]]
    #: Whether the critic estimates Q(z, a)
    action_values: ClassVar[bool] = False

    rollout_buffer: Rollout  # type: ignore[assignment]
    n_epochs = 1
    target_kl: float | None = None
    _advantage_scale = ReturnScale()

    normalize_advantage: bool
    normalize_value: bool
    barrier_coef: float

    @abstractmethod
    def _fill_targets(self, buffer: Rollout, action_values: np.ndarray, bootstraps: np.ndarray) -> None:
        """Fill the buffer's returns and advantages. See ``Rollout.compute_returns``."""

    @abstractmethod
    def _loss_options(self) -> dict[str, Any]:
        """The arguments of ``PolicyGradient`` that make it this algorithm's."""

    def _check_settings(self) -> None:
        self._left_to_us = settings.check_shared(self) | settings.settle_batches(self)
        self.lr_schedule = settings.schedule("learning_rate", self.learning_rate)

    def _policy_arguments(self) -> dict[str, Any]:
        return super()._policy_arguments() | {"action_values": self.action_values}

    def _make_buffer(self) -> None:
        if self.policy.ais.slow_generator is not None and self.bptt_steps == 1:
            raise ValueError("ais_target='z' compares neighbouring steps of a sequence: make bptt_steps at least 2.")
        shape = self.n_steps, self.n_envs, self.bptt_steps, sum(self.policy.state_sizes)
        self.rollout_buffer = Rollout(self.policy.layout, *shape, self.policy.actions.in_env_units)

    def _imitation(self, course: Course) -> OnPolicyLesson:
        return OnPolicyLesson(self, course)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        steps, callback = super()._setup_learn(*args, **kwargs)
        settings.renew(self)
        return steps, WithRolloutLocals(callback)

    def collect_rollouts(  # type: ignore[override]
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: Rollout, n_rollout_steps: int
    ) -> bool:
        """Fill the buffer, targets included. Return False if a callback stopped the training."""
        if not fill_rollout(self._collector_of(env), rollout_buffer, callback):
            return False
        rollout_buffer.fill_targets = partial(self._rescale_and_fill, rollout_buffer, self._return_scale)
        rollout_buffer.fill_targets()
        rollout_buffer.full = True
        callback.on_rollout_end()
        return True

    def _rescale_and_fill(self, buffer: Rollout, scale_before: ReturnScale) -> None:
        """Set the critic's unit to the typical size of a return, and fill the returns and advantages."""
        require_finite(buffer.rewards, "reward", "after a callback changed it")
        if self.normalize_value:
            self._return_scale = scale_before.after(buffer.rewards, self.gamma * ~buffer.episode_starts)
            if self._return_scale.square:
                before = self.policy.value_scale.item()
                growth = self.policy.value_scale.fill_(self._return_scale.lasting).item() / before
                for estimates in (buffer.values, buffer.action_values, buffer.bootstraps):
                    estimates *= np.float64(growth)
        self._fill_targets(buffer, buffer.action_values, buffer.bootstraps)

    def _update_schedules(self) -> None:
        settings.rate(self, self.lr_schedule)
        self._update_learning_rate(self.policy.optimizer)

    def _objective(self) -> PolicyGradient:
        scale, returns = self.policy.value_scale.item(), self._return_scale
        least_spread = LEAST_SPREAD * scale * max(self._advantage_scale.lasting, 1e-6)
        weights = self.vf_coef, self.ent_coef, self.barrier_coef
        units = scale * returns.present / returns.lasting, least_spread if self.normalize_advantage else None
        return PolicyGradient(self.policy, *weights, *units, **self._loss_options())

    def train(self) -> None:
        """Update the networks from the rollout in the buffer."""
        policy, buffer, rng = self.policy, self.rollout_buffer, self.randomness.rng
        self._update_schedules()
        settings.renew(self)
        advantages = buffer.advantages / np.float64(policy.value_scale.item())
        self._advantage_scale = self._advantage_scale.after_single_terms(advantages - advantages.mean())
        if self.ais_coef:
            policy.ais.observe(buffer.sequences(rows[:, None], self.device) for rows in buffer.blocks())
        batches = buffer.epochs(self.batch_size, self.n_epochs, rng, self.device)
        limit = self.target_kl
        stop = None if limit is None else lambda logs: logs.get("approx_kl", 0) > 1.5 * limit
        self._record(self.make_learner().train(batches, stop, observe=False))

    def _record(self, history: list[dict[str, float]]) -> None:
        """Log an update as SB3 does: means, but the last epoch's ``approx_kl`` and the last ``loss``."""
        policy, buffer, columns = self.policy, self.rollout_buffer, defaultdict(list)
        for logs in history:
            for name, value in logs.items():
                columns[name].append(value)
        whole_epochs, rest = divmod(len(history) - 1, buffer.n_minibatches(self.batch_size))
        self._n_updates += whole_epochs + 1
        for name, values in columns.items():
            values = values[{"approx_kl": -1 - rest, "loss": -1}.get(name, 0) :]
            self.logger.record(f"train/{name}", sum(values) / len(values))
        values_and_returns = (array.ravel().astype(np.float64) for array in (buffer.values, buffer.returns))
        self.logger.record("train/explained_variance", explained_variance(*values_and_returns))
        if isinstance(policy.actions, BoxActions):
            std = policy.log_std.exp().numpy(force=True) * (1.0 if policy.squash_output else policy.actions.radius)
            self.logger.record("train/std", float(std.mean()))
        for name in self._left_to_us.keys() & {"n_epochs", "batch_size", "gae_lambda", "barrier_coef"}:
            self.logger.record(f"train/{name}", getattr(self, name))
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
