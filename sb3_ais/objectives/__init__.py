"""Pure functions from tensors to the terms of a loss."""

from typing import NamedTuple

import torch as th


class Term(NamedTuple):
    """
    One part of a loss.

    :param weight: Its factor in the loss
    :param value: A scalar
    :param unit: The factor with which it is logged
    """

    weight: float | th.Tensor
    value: th.Tensor
    unit: float | th.Tensor = 1.0


def total(terms: dict[str, Term]) -> th.Tensor:
    """The weighted sum. A term of weight 0 is left out, so that it costs no backward pass."""
    first, *others = terms.values()
    kept = (term for term in others if isinstance(term.weight, th.Tensor) or term.weight)
    return sum((term.weight * term.value for term in kept), first.weight * first.value)
