"""Each kind of action space: how its actions enter a network, reach the env, and are drawn when discrete."""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_ais.layout import ACTION_MASK, require_finite
from sb3_ais.networks.one_hot import OneHot

#: The logit of a masked action. It is finite, so that its probability times its logarithm is 0 and not NaN.
MASKED = -1e30
#: Gymnasium's envs often write "no limit" as the largest number of their dtype.
NO_LIMIT = 1e30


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

    space: spaces.Space
    #: Size of the code of an action
    width: int
    #: What a log-density loses from the policy's own units to the env's
    log_volume = 0.0

    def in_env_units(self, actions: Any) -> Any:
        """Convert an array or tensor of actions to what an SB3 policy would return: not yet clipped, nor unsquashed."""
        return actions

    def in_own_units(self, actions: Any) -> Any:
        """Undo ``in_env_units``."""
        return actions

    @abstractmethod
    def encode(self, actions: th.Tensor) -> th.Tensor:
        """The network input that stands for each action, (batch, width)."""

    @abstractmethod
    def to_env(self, actions: Any) -> Any:
        """Convert an array, or a tensor, of actions to what the env takes."""

    @abstractmethod
    def from_env(self, actions: th.Tensor) -> th.Tensor:
        """Undo ``to_env``."""

    def check_masks(self, masks: Any, n_envs: int) -> np.ndarray:
        """Return ``masks`` as booleans, (n_envs, width), or raise a ``ValueError`` that says what is wrong."""
        raise ValueError("Action masks need a Discrete, MultiDiscrete or MultiBinary action space.")

    def masks(self, observation: Any, given: Any = None) -> Any:
        """Combine checked masks with any that a batch of observations holds; all arrays, or all tensors."""
        return None

    def require_allowed(self, actions: th.Tensor, masks: th.Tensor) -> None:
        """Raise a ``ValueError`` if an action was ruled out by its mask, which left another."""
        self.check_masks(masks, len(masks))

    def read(self, actions: Any) -> th.Tensor:
        """Check what a user passed as actions of the env, one or a batch, and convert it."""
        array, shape = np.array(actions), self.space.shape
        assert shape is not None
        if array.dtype.kind not in "biuf" or not array.size or array.size % math.prod(shape):
            raise ValueError(f"The action {array.tolist()!r} does not fit the action space {self.space}.")
        require_finite(array, "action", "that was passed")
        if not isinstance(self, BoxActions) and (array % 1).any():
            raise ValueError(f"The action {array.tolist()} is outside the action space.")
        converted = self.from_env(th.as_tensor(array.reshape(-1, *shape)))
        if not isinstance(self, BoxActions):
            self.check(converted.numpy())
        return converted

    @abstractmethod
    def check(self, actions: np.ndarray) -> None:
        """Raise a ``ValueError`` unless a batch of actions is as the policy holds them."""


def _like(actions: Any, values: np.ndarray) -> Any:
    return th.as_tensor(values, device=actions.device) if isinstance(actions, th.Tensor) else values


def _as_dtype(actions: Any, dtype: Any) -> Any:
    if isinstance(actions, th.Tensor):
        return actions.to(getattr(th, np.dtype(dtype).name))
    return actions.astype(dtype, copy=False)


class BoxActions(Actions):
    """
    Continuous actions. The policy's -1 and 1 are the limits of the space, so its units make no difference.

    :param space: The space
    :param squashed: Whether the policy's actions have gone through a tanh
    """

    space: spaces.Box
    to_code: th.Tensor

    def __init__(self, space: spaces.Box, squashed: bool):
        super().__init__()
        if not space.is_bounded():
            raise ValueError(f"The action space {space} is unbounded: give it finite limits.")
        self.space, self.squashed, self.width = space, squashed, space.low.size
        self.low, self.high = space.low.ravel().astype(np.float64), space.high.ravel().astype(np.float64)
        self.register_buffer("to_code", th.zeros(0), persistent=False)
        self.use_units(of_range=True)

    def use_units(self, of_range: bool) -> None:
        """Have the policy act in units of the range, or in the env's own."""
        middle, half = self.low / 2 + self.high / 2, self.high / 2 - self.low / 2
        half = np.where(half > 0, half, 1.0)
        dtype: Any = self.space.dtype
        largest = np.iinfo(dtype).max if dtype.kind in "iu" and dtype.itemsize >= 4 else NO_LIMIT
        self.centre, self.radius = np.zeros(self.width), np.ones(self.width)
        if of_range or self.squashed:
            limited = np.maximum(-self.low, self.high) < largest
            self.centre = middle = np.where(limited, middle, self.centre.clip(self.low, self.high))
            self.radius = half = np.where(limited, half, 1.0)
        self.log_volume = 0.0 if self.squashed else float(np.log(self.radius).sum())
        #: The code of an action is ``action * gain + shift``, its place in the range
        self.gain, self.shift = np.array([self.radius / half, (self.centre - middle) / half], np.float32)
        self.to_code = self.to_code.new_tensor(np.array([self.gain, self.shift]))

    def encode(self, actions: th.Tensor) -> th.Tensor:
        return (actions.reshape(-1, self.width) * self.to_code[0] + self.to_code[1]).clamp(-1, 1)

    def check(self, actions: np.ndarray) -> None:
        # A Gaussian policy's draws do pass the limits, though not by far.
        if (
            actions[0].size != self.width
            or not (abs(actions.reshape(-1, self.width) * self.gain + self.shift) < 10).all()
        ):
            raise ValueError(f"The actions must run from -1 to 1 for the limits of {self.space}.")

    def _stretch(self, actions: Any) -> Any:
        return _like(actions, self.centre) + _like(actions, self.radius) * actions

    def in_env_units(self, actions: Any) -> Any:
        if self.squashed:
            return actions
        return _as_dtype(self._stretch(actions), np.float64 if self.space.dtype == np.float64 else np.float32)

    def in_own_units(self, actions: Any) -> Any:
        return actions if self.squashed else self.from_env(actions)

    def to_env(self, actions: Any) -> Any:
        # The limits are exact in the space's dtype, so rounding to it cannot pass them.
        actions = self._stretch(actions).clip(_like(actions, self.low), _like(actions, self.high))
        dtype: Any = self.space.dtype
        return _as_dtype(actions if dtype.kind == "f" else actions.round(), dtype).reshape(-1, *self.space.shape)

    def from_env(self, actions: th.Tensor) -> th.Tensor:
        actions = actions.reshape(-1, self.width).double()
        return ((actions - _like(actions, self.centre)) / _like(actions, self.radius)).float()


class DiscreteActions(Actions):
    """
    One choice among ``n``. Subclasses make several at once; all take masks in sb3-contrib's layout.

    :param space: The space
    :param counts: Number of options of each choice
    :param first: The env's name for the first option of each
    """

    def __init__(self, space: spaces.Space, counts: np.ndarray, first: np.ndarray):
        super().__init__()
        assert space.shape is not None
        self.space, self.counts, self.shape = space, counts, space.shape
        self.first = first.reshape(self.shape).astype(np.int64) if first.any() else None
        self.one_hot = OneHot(counts)
        self.width = self.one_hot.width

    def encode(self, actions: th.Tensor) -> th.Tensor:
        return self.one_hot(actions)

    def to_env(self, actions: Any) -> Any:
        return _as_dtype(actions if self.first is None else actions + _like(actions, self.first), self.space.dtype)

    def from_env(self, actions: th.Tensor) -> th.Tensor:
        return actions.long() if self.first is None else actions.long() - _like(actions, self.first)

    def check(self, actions: np.ndarray) -> None:
        given = actions.reshape(len(actions), -1)
        if given.shape[1] != len(self.counts) or not ((given >= 0) & (given < self.counts) & (given % 1 == 0)).all():
            raise ValueError(f"An action is outside the action space, {self.space}.")

    def check_masks(self, masks: Any, n_envs: int) -> np.ndarray:
        masks = np.asarray(masks, dtype=bool)
        if masks.size != n_envs * self.width:
            raise ValueError(f"The action masks have shape {masks.shape}; expected {(n_envs, self.width)}.")
        return masks.reshape(n_envs, -1)

    def ruled_out(self, actions: th.Tensor, allowed: np.ndarray) -> np.ndarray:
        """Whether each choice went against its mask, which left another option, (batch, choices)."""
        taken = allowed[self.encode(actions).numpy(force=True) > 0].reshape(len(allowed), -1)
        return ~taken & np.logical_or.reduceat(allowed, self.counts.cumsum() - self.counts, 1)

    def require_allowed(self, actions: th.Tensor, masks: th.Tensor) -> None:
        if self.ruled_out(actions, masks.numpy(force=True)).any():
            raise ValueError("An action was taken that action_masks rules out.")

    def masks(self, observation: Any, given: Any = None) -> Any:
        if not (isinstance(observation, dict) and ACTION_MASK in observation):
            return given
        shown = observation[ACTION_MASK]
        n_frames, rest = divmod(math.prod(shown.shape[1:]), self.width)
        if rest or shown.shape[-1] % n_frames:
            return given
        # ``VecFrameStack`` puts the newest last. ``VecNormalize`` moves a 0 or a 1, but never across 0.
        shown = (shown[..., -(shown.shape[-1] // n_frames) :] > 0).reshape(-1, self.width)
        return shown if given is None else given & shown

    def options(self, outputs: th.Tensor, masks: th.Tensor | None) -> th.Tensor:
        """
        Arrange the actor's outputs as logits, with each choice's options on the last axis.

        A choice with no legal option, such as that of a unit which is out of the game, takes its first.
        """
        return outputs if masks is None else outputs.masked_fill(~masks, MASKED)

    def outputs(self, logits: th.Tensor) -> th.Tensor:
        """Undo ``options``, for logits of (batch, choices, options)."""
        return logits[:, 0]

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

    def __init__(self, space: spaces.Space, counts: np.ndarray, first: np.ndarray):
        super().__init__(space, counts, first)
        option = np.arange(counts.max())
        columns = (counts.cumsum() - counts)[:, None] + np.minimum(option, counts[:, None] - 1)
        self.register_buffer("columns", th.as_tensor(columns), persistent=False)
        self.register_buffer("padding", th.as_tensor(option >= counts[:, None]), persistent=False)

    def options(self, outputs: th.Tensor, masks: th.Tensor | None) -> th.Tensor:
        return super().options(outputs, masks)[:, self.columns].masked_fill(self.padding, MASKED)

    def outputs(self, logits: th.Tensor) -> th.Tensor:
        return logits[:, ~self.padding]


class MultiBinaryActions(DiscreteActions):
    """Several switches, with one logit each."""

    def options(self, outputs: th.Tensor, masks: th.Tensor | None) -> th.Tensor:
        logits = th.stack([th.zeros_like(outputs), outputs], 2)
        return super().options(logits, None if masks is None else masks.view_as(logits))

    def outputs(self, logits: th.Tensor) -> th.Tensor:
        return logits[..., 1] - logits[..., 0]


def make_actions(space: spaces.Space, squashed: bool = False) -> Actions:
    """Choose the class for an action space."""
    if isinstance(space, spaces.Box):
        return BoxActions(space, squashed)
    if isinstance(space, spaces.Discrete):
        return DiscreteActions(space, np.array([space.n], np.int64), np.array([space.start]))
    if isinstance(space, spaces.MultiDiscrete) and len(space.shape) == 1:
        return MultiDiscreteActions(space, space.nvec.astype(np.int64), space.start)
    if isinstance(space, spaces.MultiBinary) and len(space.shape) == 1:
        return MultiBinaryActions(space, np.full(space.shape, 2), np.zeros(space.shape))
    raise ValueError(
        f"Unsupported action space {space}. Use Box, Discrete, or a flat MultiDiscrete or MultiBinary: convert it "
        "with a wrapper such as gymnasium.wrappers.TransformAction."
    )
