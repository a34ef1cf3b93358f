"""The losses of the on-policy algorithms."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch as th
from torch.nn import functional as F

from sb3_ais.objectives import Term


class Evaluation(NamedTuple):
    """
    Steps as the current networks see them, beside what the rollout recorded. Each tensor is (steps,).

    Values and returns are in units of ``unit`` rewards, so that their squares fit a float32 at any scale.
    """

    log_probs: th.Tensor
    values: th.Tensor
    action_values: th.Tensor
    old_log_probs: th.Tensor
    old_values: th.Tensor
    returns: th.Tensor
    advantages: th.Tensor
    unit: float


class Losses(NamedTuple):
    """The actor's loss, the critic's, and other figures to log."""

    actor: th.Tensor
    critic: th.Tensor
    logs: dict[str, th.Tensor]


def standardised(advantages: th.Tensor, least_spread: float) -> th.Tensor:
    """
    Centre and scale advantages. A single one can only be scaled.

    :param least_spread: The least divisor. With none, the batches that happen to lack a rare large reward would be
        blown up to the size of those that hold it, and outvote them.
    """
    advantages = advantages.double()
    if len(advantages) == 1:
        return (advantages / advantages.abs().clamp(min=least_spread)).float()
    spread, mean = th.std_mean(advantages)
    return ((advantages - mean) / spread.clamp(min=least_spread)).float()


def approximate_kl(batch: Evaluation) -> th.Tensor:
    """Schulman's estimate of how far the policy has moved from the rollout's."""
    log_ratio = batch.log_probs - batch.old_log_probs
    return (log_ratio.expm1() - log_ratio).mean()


def ppo_losses(batch: Evaluation, clip_range: float, clip_range_vf: float | None) -> Losses:
    """The clipped surrogate, and the squared error of values that may move ``clip_range_vf`` rewards at most."""
    ratio = th.exp(batch.log_probs - batch.old_log_probs)
    surrogate = th.min(batch.advantages * ratio, batch.advantages * ratio.clamp(1 - clip_range, 1 + clip_range))
    logs = {"clip_fraction": ((ratio.detach() - 1).abs() > clip_range).double().mean()}
    values = batch.values
    if clip_range_vf is not None:
        limit = clip_range_vf / batch.unit
        values = batch.old_values + (values - batch.old_values).clamp(-limit, limit)
    return Losses(-surrogate.mean(), F.mse_loss(values, batch.returns), logs)


def actor_critic_losses(batch: Evaluation, monte_carlo: bool) -> Losses:
    """The plain policy gradient, and the mean of the squared errors of Q and V unless there is no critic."""
    actor = -(batch.advantages * batch.log_probs).mean()
    if monte_carlo:
        return Losses(actor, th.zeros_like(actor), {})
    errors = F.mse_loss(batch.action_values, batch.returns) + F.mse_loss(batch.values, batch.returns)
    return Losses(actor, errors / 2, {})


@dataclass(frozen=True)
class PolicyGradient:
    """
    The objective of one update. A backend may know it, and do the same faster. ``AISPPO`` documents the other settings.

    :param policy: The policy
    :param unit: The rewards that are 1 in the critic's loss
    :param least_spread: See ``standardised``; None leaves the advantages as they are
    :param clip_range: None for the plain policy gradient
    :param kl_coef: Weight of ``approximate_kl``
    :param critic: Whether there is a critic to train
    :param stop_gradient: Keep all of it from training the AIS
    """

    policy: Any
    vf_coef: float
    ent_coef: float
    barrier_coef: float
    unit: float
    least_spread: float | None
    clip_range: float | None = None
    clip_range_vf: float | None = None
    kl_coef: float = 0.0
    critic: bool = True
    stop_gradient: bool = False

    def weights(self) -> dict[str, float]:
        weights = {"policy_gradient_loss": 1.0, "value_loss": self.vf_coef, "entropy_loss": self.ent_coef}
        return (
            weights | ({"barrier_loss": self.barrier_coef} if self.barrier_coef else {}) | {"approx_kl": self.kl_coef}
        )

    def settings_to_log(self) -> dict[str, float]:
        return {name: value for name in ("clip_range", "clip_range_vf") if (value := getattr(self, name)) is not None}

    def scaled(self, advantages: th.Tensor) -> th.Tensor:
        return advantages if self.least_spread is None else standardised(advantages, self.least_spread)

    def losses(self, seen: Evaluation) -> Losses:
        if self.clip_range is None:
            return actor_critic_losses(seen, not self.critic)
        return ppo_losses(seen, self.clip_range, self.clip_range_vf)

    def __call__(self, summary: Any, batch: Any) -> dict[str, Any]:
        policy, (z, critic), unit = self.policy, summary, self.unit
        if self.stop_gradient:
            z, critic = z.detach(), critic.detach() if policy.critic_layout == "trains" else critic
        actions, old = batch.steps(batch.actions), batch.steps(batch.extras)
        score = policy.score(z, actions, batch.steps(batch.action_masks))
        new = (estimate / unit for estimate in policy.appraise(critic, actions))
        before = old["log_probs"], old["values"] / unit, old["returns"] / unit
        seen = Evaluation(score.log_prob, *new, *before, self.scaled(old["advantages"]), unit)  # type: ignore[call-arg]
        actor, critic, logs = self.losses(seen)
        values = (
            actor,
            critic,
            -score.entropy.mean(),
            *([score.barrier()] if self.barrier_coef else []),
            approximate_kl(seen),
        )
        terms = {
            name: Term(weight, value, unit**2 if name == "value_loss" else 1.0)
            for (name, weight), value in zip(self.weights().items(), values, strict=True)
        }
        return terms | logs | self.settings_to_log()
