"""The losses of the on-policy algorithms."""

from typing import NamedTuple

import torch as th
from torch.nn import functional as F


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
    logs: dict[str, float]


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


def approximate_kl(batch: Evaluation) -> float:
    """Schulman's estimate of how far the policy has moved from the rollout's."""
    log_ratio = batch.log_probs.detach() - batch.old_log_probs
    return (log_ratio.expm1() - log_ratio).mean().item()


def ppo_losses(batch: Evaluation, clip_range: float, clip_range_vf: float | None) -> Losses:
    """The clipped surrogate, and the squared error of values that may move ``clip_range_vf`` rewards at most."""
    ratio = th.exp(batch.log_probs - batch.old_log_probs)
    surrogate = th.min(batch.advantages * ratio, batch.advantages * ratio.clamp(1 - clip_range, 1 + clip_range))
    logs = {"clip_range": clip_range, "clip_fraction": float((abs(ratio.numpy(force=True) - 1) > clip_range).mean())}
    values = batch.values
    if clip_range_vf is not None:
        logs["clip_range_vf"], limit = clip_range_vf, clip_range_vf / batch.unit
        values = batch.old_values + (values - batch.old_values).clamp(-limit, limit)
    return Losses(-surrogate.mean(), F.mse_loss(values, batch.returns), logs)


def actor_critic_losses(batch: Evaluation, monte_carlo: bool) -> Losses:
    """The plain policy gradient, and the mean of the squared errors of Q and V unless there is no critic."""
    actor = -(batch.advantages * batch.log_probs).mean()
    if monte_carlo:
        return Losses(actor, th.zeros_like(actor), {})
    errors = F.mse_loss(batch.action_values, batch.returns) + F.mse_loss(batch.values, batch.returns)
    return Losses(actor, errors / 2, {})
