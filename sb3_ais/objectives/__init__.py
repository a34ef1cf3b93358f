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

    weight: float
    value: th.Tensor
    unit: float = 1.0


def total(terms: dict[str, Term]) -> th.Tensor:
    """The weighted sum. A term of weight 0 is left out, so that it costs no backward pass."""
    first, *others = terms.values()
    loss = first.value if first.weight == 1 else first.weight * first.value
    for term in others:
        if term.weight:
            loss = loss.add(term.value, alpha=term.weight)
    return loss
