"""The one form in which networks and losses get experience, wherever it came from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch as th

_ONE_PER_STEP = frozenset(["terminated", "starts", "valid", "followed", "reward_targets"])


def as_array(value: Any) -> np.ndarray:
    """An array as it is, or a tensor from any device."""
    return value.numpy(force=True) if isinstance(value, th.Tensor) else value


def each(function: Any, value: Any) -> Any:
    """Apply ``function`` to a tensor, or to each tensor of a ``Dict`` or ``Tuple`` observation."""
    return {key: function(part) for key, part in value.items()} if isinstance(value, dict) else function(value)


@dataclass
class Sequences:
    """
    A batch of equally long runs of steps. Tensors are (time, batch, ...).

    :param observations: A tensor, or a dict of them by key or index, as the env gave them
    :param actions: As the networks hold them. ``Discrete`` ones count from 0, and ``Box`` ones run from -1 to 1.
    :param rewards: What the agent maximises
    :param next_observations: What followed each action: at the end of an episode, its last observation
    :param terminated: Whether the step ended its episode for good; by default none did
    :param starts: Whether an episode begins with the step; by default none does, apart from the first by its ``state``
    :param valid: False for padding, which no loss counts but which must hold legal values; by default
        there is none. It may stay on the CPU, which saves waiting for another device.
    :param followed: Whether the next observation is known; by default it is
    :param reward_targets: The env's own rewards, which the AIS predicts; by default ``rewards``
    :param action_masks: True for each action that was allowed
    :param state: The state before each sequence, (batch, size); by default that of a new episode
    :param extras: Any other tensors that an objective needs
    """

    observations: Any
    actions: th.Tensor
    rewards: th.Tensor
    next_observations: Any
    terminated: Any = None
    starts: Any = None
    valid: th.Tensor | None = None
    followed: th.Tensor | None = None
    reward_targets: Any = None
    action_masks: th.Tensor | None = None
    state: th.Tensor | None = None
    extras: dict[str, th.Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        shape = self.rewards.shape
        if len(shape) != 2 or 0 in shape:
            raise ValueError(f"rewards has shape {tuple(shape)}; expected (time, batch), with at least one step.")
        for name, value in vars(self).items():
            for part in value.values() if isinstance(value, dict) else () if value is None else (value,):
                if not isinstance(part, th.Tensor):
                    raise ValueError(f"{name} must hold tensors, not a {type(part).__name__}.")
                if name in _ONE_PER_STEP and part.shape != shape:
                    raise ValueError(f"{name} has shape {tuple(part.shape)}; by the rewards it is {tuple(shape)}.")
                if part.shape[:2] != shape and name != "state":
                    raise ValueError(f"{name} has shape {tuple(part.shape)}; by the rewards it starts {tuple(shape)}.")
        for name in ("terminated", "starts"):
            if getattr(self, name) is None:
                setattr(self, name, th.zeros_like(self.rewards, dtype=th.bool))
        if self.reward_targets is None:
            self.reward_targets = self.rewards
        self._rows = None if self.valid is None else self.valid.flatten().nonzero()[:, 0].to(self.rewards.device)
        if self._rows is not None and not len(self._rows):
            raise ValueError("valid is False everywhere: a batch needs at least one step.")

    @property
    def n_steps(self) -> int:
        """How many are valid."""
        return self.rewards.numel() if self._rows is None else len(self._rows)

    def map(self, function: Callable[[th.Tensor], th.Tensor]) -> Sequences:
        """Apply a function to every tensor but ``valid``."""
        given = {name: value for name, value in vars(self).items() if value is not None and name != "_rows"}
        return Sequences(**{name: value if name == "valid" else each(function, value) for name, value in given.items()})

    def to(self, device: th.device) -> Sequences:
        """The same on a device."""
        return self if self.rewards.device == device else self.map(lambda part: part.to(device))

    def steps(self, value: Any) -> Any:
        """Lay out one of the fields, or any (time, batch, ...) tensor, as a row per valid step. None stays None."""
        return None if value is None else self.valid_rows(self.all_rows(value))

    def all_rows(self, value: Any) -> Any:
        """Likewise, with the padding: (time * batch, ...)."""
        return each(lambda part: part.flatten(0, 1), value)

    def valid_rows(self, value: Any) -> Any:
        """Drop the padding from (time * batch, ...) tensors."""
        return value if self._rows is None else each(lambda part: part[self._rows], value)

    def has_successor(self) -> th.Tensor:
        """Whether the batch holds the next step of the same episode, (time, batch)."""
        goes_on = ~self.starts.bool()
        if self._rows is not None:
            goes_on = goes_on & goes_on.new_zeros(goes_on.numel()).index_fill(0, self._rows, True).view_as(goes_on)
        return th.cat([goes_on[1:], th.zeros_like(goes_on[:1])])

    def needs_gradient(self) -> bool:
        """Whether autograd follows one of the tensors."""
        parts = (value.values() if isinstance(value, dict) else (value,) for value in vars(self).values())
        return any(part is not None and part.requires_grad for some in parts for part in some)


class Block(NamedTuple):
    """
    Several batches side by side, so that they are gathered, sent to a device and prepared at once.

    :param sequences: All of them
    :param edges: The first sequence of each, and then the number of sequences
    """

    sequences: Sequences
    edges: list[int]

    @classmethod
    def of(cls, batch: Sequences | Block) -> Block:
        return batch if isinstance(batch, Block) else cls(batch, [0, batch.rewards.shape[1]])

    @classmethod
    def even(cls, sequences: Sequences, count: int) -> Block:
        """Divide sequences into so many batches."""
        return cls(sequences, [sequences.rewards.shape[1] * index // count for index in range(count + 1)])

    def columns(self) -> list[slice]:
        return [slice(*pair) for pair in pairwise(self.edges)]

    def batches(self) -> Iterator[Sequences]:
        whole = self.sequences
        if len(self.edges) == 2:
            yield whole
            return
        given = {name: value for name, value in vars(whole).items() if value is not None and name != "_rows"}
        for some in self.columns():
            pick = {name: itemgetter(some if name == "state" else (slice(None), some)) for name in given}
            yield Sequences(**{name: each(pick[name], value) for name, value in given.items()})
