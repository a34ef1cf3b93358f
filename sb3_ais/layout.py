"""An observation space as a list of typed arrays. Encoders, heads, the buffer and the bonus all read this."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.vec_env import VecTransposeImage

#: A ``Dict`` key or ``Tuple`` index; ``None`` for a space that is a single array
type Key = str | int | None
type Arrays = dict[Key, np.ndarray]

PREVIOUS_REWARD = "previous_reward"
ACTION_MASK = "action_mask"
#: The key under which the networks add the changes of an observation's numbers
CHANGES = "<changes>"

#: One-hot inputs and logits grow with the number of categories; a million already take gigabytes to train.
MAX_CATEGORIES = 1_000_000
#: The smallest side that ``NatureCNN``'s kernels fit into. Smaller images go through the dense layer.
MIN_CNN_SIDE = 36


@dataclass(frozen=True)
class Leaf:
    """
    One array of an observation.

    :param key: Where it is in the observation
    :param space: Its space
    :param kind: What its numbers are
    :param counts: Number of categories of each entry, flat; empty unless categorical
    :param first: Lowest category of each entry, flat
    :param n_changing: How many leading entries tell something new about the world from step to step
    :param channels_last: Whether it is an image with its channels last. SB3 transposes only those made of bytes.
    """

    key: Key
    space: spaces.Space
    kind: Literal["categorical", "vector", "image"]
    counts: np.ndarray
    first: np.ndarray
    n_changing: int
    channels_last: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        assert self.space.shape is not None
        return self.space.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def image_shape(self) -> tuple[int, ...]:
        """The channels, height and width of an image."""
        return (self.shape[2], *self.shape[:2]) if self.channels_last else self.shape

    @cached_property
    def holds_bytes(self) -> bool:
        """Whether SB3 would take it for pixels from 0 to 255."""
        return is_image_space(self.space)

    def channels_first(self, images: Any) -> Any:
        """Arrange a batch of images, as a tensor, for a CNN."""
        return images.permute(0, 3, 1, 2) if self.channels_last else images

    @property
    def name(self) -> str:
        return "observation" if self.key is None else f"observation[{self.key!r}]"

    @cached_property
    def top_ids(self) -> np.ndarray | None:
        """For ids that may go beyond their categories, as MiniGrid's do, the last category of each entry."""
        if self.kind == "categorical" and isinstance(self.space, spaces.Box):
            return (self.counts - 1).clip(max=255).astype(np.uint8).reshape(self.shape)
        return getattr(self.space, "top_ids", None)

    def require_in_space(self, ids: th.Tensor) -> None:
        """Raise a ``ValueError`` that names an entry of a batch of categories which is out of range, if any is."""
        if th.compiler.is_compiling() or not ids.is_cpu:  # Reading another device would hold it up
            return
        places = ids.reshape(len(ids), -1).numpy(force=True) - self.first
        for entry in ((places < 0) | (places >= self.counts)).any(0).nonzero()[0]:
            raise ValueError(
                f"Entry {entry} of the {self.name} is outside its space, which runs from {self.first[entry]} to "
                f"{self.first[entry] + self.counts[entry] - 1}. Fix the env's observation_space."
            )

    def of(self, observation: Any) -> Any:
        """Pick this array out of an observation, or out of a batch of them."""
        whole = self.key is None and not (type(observation) is dict and None in observation)
        values = observation if whole else observation[self.key]
        if (top := self.top_ids) is not None and getattr(values, "shape", ())[-top.ndim :] == top.shape:
            return fold_ids(values, top)
        return values


def _make_leaf(
    key: Key, space: spaces.Space, id_counts: np.ndarray | None, scaled_images: bool, float_images: bool
) -> Leaf:
    kind: Literal["categorical", "vector", "image"] = "categorical"
    counts: Any
    first: Any = 0
    channels_last = False
    if isinstance(space, spaces.Discrete):
        counts, first = space.n, space.start
    elif isinstance(space, spaces.MultiDiscrete):
        counts, first = space.nvec, space.start
    elif isinstance(space, spaces.MultiBinary):
        counts = np.full(space.shape, 2)
    elif isinstance(space, spaces.Box) and id_counts is not None:
        counts = id_counts
    elif isinstance(space, spaces.Box):
        counts, kind = [], "image" if is_image_space(space, normalized_image=scaled_images) else "vector"
        if float_images and len(space.shape) == 3 and not is_image_space(space):
            channels, height, width = space.shape
            if min(height, max(channels, width)) >= MIN_CNN_SIDE:
                kind, channels_last = "image", width < min(channels, MIN_CNN_SIDE)
    else:
        raise ValueError(
            f"Unsupported observation space {space}. Use Box, Discrete, MultiDiscrete, MultiBinary, or one level of "
            "Dict or Tuple of those: convert it with a wrapper such as gymnasium.wrappers.FlattenObservation."
        )
    counts = np.array(counts, dtype=np.int64).ravel()
    if counts.sum() > MAX_CATEGORIES:
        raise ValueError(
            f"The observation space has {counts.sum():,} categories, and the limit is {MAX_CATEGORIES:,}. "
            "Split it into factors with MultiDiscrete, or declare quantities as a Box."
        )
    first = np.zeros_like(counts) + np.ravel(first).astype(np.int64)
    # A space may declare that its last entries, such as a mission, stay the same all through an episode.
    n_changing = math.prod(space.shape) - getattr(space, "n_constant", 0)  # type: ignore[arg-type]
    n_changing = 0 if key in (PREVIOUS_REWARD, ACTION_MASK) else n_changing
    return Leaf(key, space, kind, counts, first, n_changing, channels_last)


class Layout:
    """
    The arrays that make up an observation.

    :param space: The observation space
    :param id_counts: For ``Box`` arrays that really hold category ids, the number of categories of each entry
    :param scaled_images: Take every three-dimensional ``Box`` for an image that is already scaled
    :param float_images: Take one with two sides that a CNN fits into for an image, whatever its dtype and limits
    """

    def __init__(
        self,
        space: spaces.Space,
        id_counts: Mapping[Key, np.ndarray] | None = None,
        scaled_images: bool = False,
        float_images: bool = True,
    ):
        self.space = space
        self.leaves = [
            _make_leaf(key, part, (id_counts or {}).get(key), scaled_images, float_images)
            for key, part in parts_of(space).items()
        ]
        # By kind and not by dtype: ``VecNormalize`` hands on floats under a space of integers.
        self._numbers = [leaf for leaf in self.leaves if leaf.kind != "categorical"]

    def split(self, observation: Any) -> dict[Key, Any]:
        """Key the arrays of an observation."""
        return {leaf.key: leaf.of(observation) for leaf in self.leaves}

    def join(self, arrays: dict[Key, Any]) -> Any:
        """Undo ``split``, for arrays or tensors. A ``Tuple`` stays a dict, which its indices read just as well."""
        return arrays.get(None, arrays) if len(arrays) == 1 else arrays

    def require_finite(self, observation: Any, when: str) -> None:
        """Raise a ``ValueError`` that names the array with a NaN or an infinity, if there is one."""
        for leaf in self._numbers:
            if (values := np.asarray(leaf.of(observation))).dtype.kind == "f":
                require_finite(values, leaf.name, when)

    def require_in_space(self, arrays: Arrays) -> None:
        """Raise a ``ValueError`` that names an id in a batch that is out of range, if any is."""
        for leaf in self.leaves:
            if leaf.kind == "categorical" and len(arrays[leaf.key]):
                leaf.require_in_space(th.tensor(np.array(leaf.of(self.join(arrays)), np.int64)).reshape(-1, leaf.size))

    def as_batch(self, observation: Any) -> tuple[Arrays, bool]:
        """
        Check what a user passed as one observation or a batch.

        :return: The arrays, each with a batch axis, and whether they came with one
        """
        if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
            raise ValueError("Got the (observation, info) pair that a Gymnasium reset() returns: pass the observation.")
        if hasattr(self.space, "encode"):
            observation = self.space.encode(observation)
        arrays, batches = {}, set()
        for leaf in self.leaves:
            try:
                array = np.asarray(leaf.of(observation))
            except (KeyError, IndexError, TypeError) as error:
                raise ValueError(f"There is no {leaf.name}: the model was built for {self.space}.") from error
            shape = leaf.shape
            if array.shape != shape and array.shape[1:] != shape:
                untransposed = array.shape[-3:] == (*shape[1:], *shape[:1]) and array.ndim in (3, 4)
                if untransposed and (leaf.kind == "image" or leaf.holds_bytes):
                    array = np.ascontiguousarray(np.moveaxis(array, -1, -3))
                else:
                    raise ValueError(
                        f"The {leaf.name} has shape {array.shape}; expected {shape}, or a batch of that. "
                        "Wrap the env as it was wrapped in training."
                    )
            batches.add(None if array.shape == shape else len(array))
            arrays[leaf.key] = array[None] if array.shape == shape else array
        if len(batches) > 1:
            raise ValueError(f"The parts of the observation have different batch sizes: {batches}.")
        return self.split(self.join(arrays)), None not in batches


def fold_ids(ids: Any, top: Any) -> Any:
    """Let the ids above ``top`` share the categories, from the last one down and sparing 0. Takes a tensor too."""
    if isinstance(ids, th.Tensor):
        top = th.as_tensor(top, device=ids.device)
        if ids.is_cpu and not (th.compiler.is_compiling() or (ids > top).any()):
            return ids
        return th.where(ids > top, top - (ids.long() - top - 1) % top, ids).to(ids.dtype)
    if not np.count_nonzero(ids > top):
        return ids
    return fold_ids(th.tensor(ids.astype(np.int64)), top).numpy().astype(ids.dtype)


def parts_of(space: spaces.Space) -> dict[Key, spaces.Space]:
    """Key the members of a ``Dict`` or ``Tuple`` space; any other space is its own single member."""
    if isinstance(space, spaces.Dict):
        return dict(space.spaces.items())
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space.spaces))
    return {None: space}


def with_channels_first(space: spaces.Space) -> spaces.Space:
    """The space as SB3's algorithms see it: with the images of bytes transposed."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, with_channels_first(part)) for key, part in space.spaces.items()])
    if isinstance(space, spaces.Box) and is_image_space(space) and not is_image_space_channels_first(space):
        return VecTransposeImage.transpose_space(space)
    return space


def require_finite(values: np.ndarray, name: str, when: str) -> None:
    """Raise a ``ValueError`` that says whether ``values`` holds a NaN or an infinity, if it does."""
    if np.count_nonzero(np.isfinite(values)) != np.size(values):
        fault = "NaN" if np.isnan(values).any() else "infinite"
        raise ValueError(f"The {name} is {fault} {when}. Fix the env or its wrappers; VecCheckNan can find the step.")
