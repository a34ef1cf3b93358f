"""Each kind of action space: how its actions enter a network, reach the env, and are drawn when discrete."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_ais.networks.one_hot import OneHot

#: The logit of a masked action. It is finite, so that its probability times its logarithm is 0 and not NaN.
MASKED = -1e30


class Score(NamedTuple):
    """
    How a policy rates a batch of actions.

    :param log_prob: Of each action, (batch,)
    :param entropy: Of each action's law, or an estimate of it, (batch,)
    :param options: The log-probability of every option of discrete choices, (batch, choices, options)
    """

    log_prob: th.Tensor
    entropy: th.Tensor
    options: th.Tensor | None = None

    def barrier(self) -> th.Tensor:
        """
        The mean of -log π over the allowed options (Agarwal, Kakade, Lee and Mahajan, JMLR 2021).

        Its pull on an action stays as the probability nears 0, where the pull of the entropy vanishes.
        """
        assert self.options is not None
        allowed = self.options > MASKED / 2
        return -(self.options * allowed).sum() / allowed.sum()


class Actions(nn.Module, ABC):
    """Actions as the policy holds them: (batch,) indices from 0 for ``Discrete``, else (batch, entries)."""

    #: Size of the code of an action
    width: int

    @abstractmethod
    def encode(self, actions: th.Tensor) -> th.Tensor:
        """The network input that stands for each action, (batch, width)."""

    @abstractmethod
    def to_env(self, actions: Any) -> Any:
        """Convert an array, or a tensor, of actions to what the env takes."""

    @abstractmethod
    def from_env(self, actions: np.ndarray) -> np.ndarray:
        """Undo ``to_env``."""


class BoxActions(Actions):
    """
    Continuous actions.

    :param space: The space
    :param squashed: Whether the policy's actions lie in [-1, 1], to be stretched over the space
    """

    shift: th.Tensor
    gain: th.Tensor

    def __init__(self, space: spaces.Box, squashed: bool):
        super().__init__()
        if not space.is_bounded():
            raise ValueError(f"The action space {space} is unbounded: give it finite limits.")
        self.space, self.squashed, self.width = space, squashed, space.low.size
        self.low, self.high = space.low.ravel().astype(np.float32), space.high.ravel().astype(np.float32)
        self.centre, self.radius = (self.high + self.low) / 2, (self.high - self.low) / 2
        self.register_buffer("shift", th.as_tensor(self.centre), persistent=False)
        self.register_buffer("gain", th.as_tensor(1 / np.where(self.radius > 0, self.radius, 1)), persistent=False)

    def encode(self, actions: th.Tensor) -> th.Tensor:
        actions = actions.reshape(-1, self.width)
        return actions if self.squashed else ((actions - self.shift) * self.gain).clamp(-1, 1)

    def to_env(self, actions: Any) -> Any:
        convert: Any = th.as_tensor if isinstance(actions, th.Tensor) else np.asarray
        if self.squashed:
            actions = convert(self.centre) + convert(self.radius) * actions
        return actions.clip(convert(self.low), convert(self.high)).reshape(-1, *self.space.shape)

    def from_env(self, actions: np.ndarray) -> np.ndarray:
        actions = actions.reshape(-1, self.width).astype(np.float32)
        return (actions - self.centre) / np.where(self.radius > 0, self.radius, 1) if self.squashed else actions


class DiscreteActions(Actions):
    """
    One choice among ``n``. Subclasses make several at once; all take masks in sb3-contrib's layout.

    :param counts: Number of options of each choice
    :param first: The env's name for the first option of each
    :param shape: Shape of one action in the env
    """

    def __init__(self, counts: np.ndarray, first: np.ndarray, shape: tuple[int, ...]):
        super().__init__()
        self.counts, self.shape = counts, shape
        self.first = first.reshape(shape) if first.any() else None
        self.one_hot = OneHot(counts)
        self.width = self.one_hot.width

    def encode(self, actions: th.Tensor) -> th.Tensor:
        return self.one_hot(actions)

    def to_env(self, actions: Any) -> Any:
        if self.first is None:
            return actions
        return actions + (th.as_tensor(self.first) if isinstance(actions, th.Tensor) else self.first)

    def from_env(self, actions: np.ndarray) -> np.ndarray:
        indices = actions.reshape(-1, *self.shape) - (0 if self.first is None else self.first)
        indices = indices.reshape(len(indices), -1).astype(np.int64)
        if ((indices < 0) | (indices >= self.counts)).any():
            raise ValueError(f"The action {actions.tolist()} is outside the action space.")
        return indices if self.shape else indices[:, 0]

    def check_masks(self, masks: Any, n_envs: int) -> np.ndarray:
        """Return ``masks`` as booleans, (n_envs, width), or raise a ``ValueError`` that says what is wrong."""
        masks = np.asarray(masks, dtype=bool)
        if masks.size != n_envs * self.width:
            raise ValueError(f"The action masks have shape {masks.shape}; expected {(n_envs, self.width)}.")
        masks = masks.reshape(n_envs, -1)
        if not np.logical_or.reduceat(masks, self.counts.cumsum() - self.counts, axis=1).all():
            raise ValueError("An action mask rules out every action: action_masks() must leave at least one.")
        return masks

    def options(self, outputs: th.Tensor, masks: th.Tensor | None) -> th.Tensor:
        """Arrange the actor's outputs as logits, with each choice's options on the last axis."""
        return outputs if masks is None else outputs.masked_fill(~masks, MASKED)

    def choose(
        self, outputs: th.Tensor, masks: th.Tensor | None, deterministic: bool, generator: th.Generator | None
    ) -> th.Tensor:
        """Take the likeliest actions, or draw them by the Gumbel-max trick."""
        logits = self.options(outputs, masks)
        if not deterministic:
            # The floor keeps the noise finite, so that it can never outweigh a mask.
            noise = th.empty_like(logits).exponential_(generator=generator).clamp_(min=1e-30)
            logits = logits - noise.log_()
        return logits.argmax(-1)

    def score(self, outputs: th.Tensor, masks: th.Tensor | None, actions: th.Tensor) -> Score:
        """Score each action, and the law that it was drawn from."""
        log_probs = self.options(outputs, masks).log_softmax(-1).view(len(outputs), len(self.counts), -1)
        taken = log_probs.gather(2, actions.long().view(len(outputs), -1, 1))
        return Score(taken.sum((1, 2)), -(log_probs.exp() * log_probs).sum((1, 2)), log_probs)


class MultiDiscreteActions(DiscreteActions):
    """Several choices, padded to the same number of options."""

    columns: th.Tensor
    padding: th.Tensor

    def __init__(self, counts: np.ndarray, first: np.ndarray, shape: tuple[int, ...]):
        super().__init__(counts, first, shape)
        option = np.arange(counts.max())
        columns = (counts.cumsum() - counts)[:, None] + np.minimum(option, counts[:, None] - 1)
        self.register_buffer("columns", th.as_tensor(columns), persistent=False)
        self.register_buffer("padding", th.as_tensor(option >= counts[:, None]), persistent=False)

    def options(self, outputs: th.Tensor, masks: th.Tensor | None) -> th.Tensor:
        return super().options(outputs, masks)[:, self.columns].masked_fill(self.padding, MASKED)


class MultiBinaryActions(DiscreteActions):
    """Several switches, with one logit each."""

    def options(self, outputs: th.Tensor, masks: th.Tensor | None) -> th.Tensor:
        logits = th.stack([th.zeros_like(outputs), outputs], 2)
        return super().options(logits, None if masks is None else masks.view_as(logits))


def make_actions(space: spaces.Space, squashed: bool = False) -> Actions:
    """Choose the class for an action space."""
    if isinstance(space, spaces.Box):
        return BoxActions(space, squashed)
    if isinstance(space, spaces.Discrete):
        return DiscreteActions(np.array([space.n], np.int64), np.array([space.start]), ())
    if isinstance(space, spaces.MultiDiscrete) and len(space.shape) == 1:
        return MultiDiscreteActions(space.nvec.astype(np.int64), space.start, space.shape)
    if isinstance(space, spaces.MultiBinary) and isinstance(space.n, int):
        return MultiBinaryActions(np.full(space.n, 2), np.zeros(space.n), space.shape)
    raise ValueError(
        f"Unsupported action space {space}. Use Box, Discrete, or a flat MultiDiscrete or MultiBinary: convert it "
        "with a wrapper such as gymnasium.wrappers.TransformAction."
    )
