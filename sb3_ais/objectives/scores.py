"""
The reward loss and the proper scores of the AIS loss (Subramanian et al., JMLR 2022, section 6).

A score compares a predicted law with one observed outcome. It is proper if the true law has the lowest mean score,
so that one sample per history gives an unbiased gradient. Every function returns one score per entry.
"""

import math

import torch as th
from torch.nn import functional as F

IPMS = ("kl", "mmd", "energy")


def check_ipm(ipm: str) -> None:
    """Raise a ``ValueError`` unless ``ipm`` names one of the scores."""
    if str(ipm).lower() == "wasserstein":
        raise ValueError(
            "ipm='wasserstein' cannot be trained: it has no proper one-sample score, and collapses the prediction to "
            "a median. The paper trains with ipm='kl' for it, since KL bounds the Wasserstein distance on a bounded "
            "space (Pinsker's inequality). Use 'kl', or 'energy'."
        )
    if ipm not in IPMS:
        raise ValueError(f"Unknown ipm {ipm!r}: choose one of {', '.join(map(repr, IPMS))}.")


def reward_loss(predicted: th.Tensor, rewards: th.Tensor) -> th.Tensor:
    """Mean squared error, which the expected reward minimises (property P1)."""
    return F.mse_loss(predicted, rewards)


def categorical_score(ipm: str, logits: th.Tensor, outcome: th.Tensor) -> th.Tensor:
    """
    Score categorical laws. Categories have no order, so distances are those between one-hot vectors.

    :param ipm: ``"kl"`` is the log score; ``"mmd"`` the Brier score, the squared MMD from a point mass at the outcome
    :param logits: (batch, categories, ...)
    :param outcome: Category indices, (batch, ...)
    :return: Non-negative scores, (batch, ...)
    """
    if ipm == "kl":
        return -logits.log_softmax(1).gather(1, outcome.unsqueeze(1)).squeeze(1)
    probs = logits.softmax(1)
    brier = probs.square().sum(1) - 2 * probs.gather(1, outcome.unsqueeze(1)).squeeze(1) + 1
    # Distinct one-hot vectors are sqrt(2) apart, so 2 E|X - y| - E|X - X'| is a multiple of the Brier score.
    return brier if ipm == "mmd" else math.sqrt(2) * brier


def _mean_rbf(mean: th.Tensor, variance: th.Tensor) -> th.Tensor:
    """E exp(-X^2 / 2) for a normal X."""
    spread = 1 + variance
    return th.exp(-0.5 * mean.square() / spread) * spread.rsqrt()


def _mean_abs(mean: th.Tensor, variance: th.Tensor) -> th.Tensor:
    """E |X| for a normal X."""
    width = (2 * variance).sqrt()
    ratio = mean / width
    return mean * th.erf(ratio) + width * th.exp(-ratio.square()) / math.sqrt(math.pi)


def mixture_score(ipm: str, logits: th.Tensor, mean: th.Tensor, std: th.Tensor, outcome: th.Tensor) -> th.Tensor:
    """
    Score one-dimensional Gaussian mixtures, in closed form. X and X' are independent draws from the mixture.

    :param ipm: ``"kl"`` is -log q(y); ``"mmd"`` is E k(X, X') - 2 E k(X, y) + k(y, y), for an RBF kernel of
        width 1; ``"energy"`` is 2 E|X - y| - E|X - X'|
    :param logits: Unnormalised log weights, (batch, components, ...)
    :param mean: Component means, same shape
    :param std: Component standard deviations, same shape
    :param outcome: (batch, ...)
    :return: Scores, (batch, ...)
    """
    error = mean - outcome.unsqueeze(1)
    if ipm == "kl":
        log_density = logits.log_softmax(1) - 0.5 * (error / std).square() - std.log()
        return 0.5 * math.log(2 * math.pi) - log_density.logsumexp(1)
    expectation = _mean_rbf if ipm == "mmd" else _mean_abs
    weight, variance = logits.softmax(1), std.square()
    to_outcome = (weight * expectation(error, variance)).sum(1)
    pairs = expectation(mean.unsqueeze(1) - mean.unsqueeze(2), variance.unsqueeze(1) + variance.unsqueeze(2))
    to_itself = (weight.unsqueeze(1) * weight.unsqueeze(2) * pairs).sum((1, 2))
    return to_itself - 2 * to_outcome + 1 if ipm == "mmd" else 2 * to_outcome - to_itself
