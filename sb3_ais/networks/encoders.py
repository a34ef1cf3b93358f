"""Encoders of a single observation. They take tensors as the env gave them, in their own dtype."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, NatureCNN
from torch import nn
from torch.nn import functional as F

from sb3_ais.layout import CHANGES, MIN_CNN_SIDE, Layout, Leaf
from sb3_ais.networks.changes import has_changes
from sb3_ais.networks.one_hot import OneHot, OneHotLinear
from sb3_ais.networks.scaling import Standardiser

#: Pixels of a batch from which the statistics of an image's channels are taken
SAMPLED_PIXELS = 16_384
#: Added to the variance of a CNN's output before that is normalised
EPSILON = 1e-5


def as_floats(leaf: Leaf, values: th.Tensor, scale_images: bool = True, dtype: th.dtype = th.float32) -> th.Tensor:
    """Convert a ``Box`` array as SB3 does: bytes of an image go to [0, 1]."""
    return values.to(dtype) / 255.0 if leaf.holds_bytes and scale_images else values.to(dtype)


def margins(leaf: Leaf) -> tuple[int, ...]:
    """The pixels to add left, right, above and below. ``NatureCNN`` never reads what is past a side of 8 n + 4."""
    missing = [(4 - side) % 8 for side in leaf.image_shape[:0:-1]]
    return tuple(part for pixels in missing for part in (pixels // 2, pixels - pixels // 2))


class ImageCNN(NatureCNN):
    """SB3's CNN on images of any dtype. It scales them itself, so that a backend can read the bytes."""

    def forward(self, observations: th.Tensor, divisor: float = 1.0) -> th.Tensor:
        return super().forward(observations.float() if divisor == 1 else observations.float() / divisor)


class ObservationEncoder(BaseFeaturesExtractor):
    """
    The default encoder, chosen from the space alone.

    Images go through SB3's ``NatureCNN``, padded so that it reads them whole, and its output is normalised. Everything
    else goes through one layer with LayerNorm and ReLU: categories as one-hot codes, and numbers standardised by
    running statistics. So is each channel of an image that is not bytes.

    :param observation_space: The space
    :param features_dim: Width of that layer (128), or the CNN's output if the space is a single image (512)
    :param cnn_output_dim: The output of the CNN of each image in a ``Dict`` or ``Tuple``
    :param standardise: Whether to keep running statistics; they gather data only in ``observe``
    :param layout: The space's layout, if it differs from the one that the space implies
    :param normalize_images: Whether to divide images by 255
    :param normalized_image: As in SB3, images that are not bytes are already scaled
    :param plain_images: Neither pad images nor normalise what the CNN makes of them
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        features_dim: int | None = None,
        cnn_output_dim: int = 256,
        standardise: bool = True,
        layout: Layout | None = None,
        normalize_images: bool = True,
        normalized_image: bool = False,
        plain_images: bool = False,
    ):
        leaves = (layout or Layout(observation_space)).leaves
        images = [leaf for leaf in leaves if leaf.kind == "image" and min(leaf.image_shape[1:]) >= MIN_CNN_SIDE]
        categorical = [leaf for leaf in leaves if leaf.kind == "categorical"]
        numeric = [
            leaf for leaf in leaves if leaf.size and leaf.key not in {other.key for other in images + categorical}
        ]
        if images and images[0].key is None:
            cnn_output_dim = features_dim or 512
        width = (features_dim or 128) if categorical or numeric else 0
        super().__init__(observation_space, width + cnn_output_dim * len(images))
        self.images, self.categorical, self.numeric = images, categorical, numeric
        self.normalize_images, self.plain_images = normalize_images, plain_images
        self.margins = [(0, 0, 0, 0) if plain_images else margins(leaf) for leaf in images]
        self.cnns = nn.ModuleList()
        for leaf, (left, right, above, below) in zip(images, self.margins, strict=True):
            space = spaces.Box(0, 1, tuple(np.add(leaf.image_shape, (0, above + below, left + right)).tolist()))
            self.cnns.append(ImageCNN(space, cnn_output_dim, normalized_image=True))
        unscaled = standardise and normalize_images and not normalized_image
        self.channels = nn.ModuleList(
            Standardiser(leaf.image_shape[0]) if unscaled and not leaf.holds_bytes else nn.Identity() for leaf in images
        )

        n_numbers = sum(leaf.size for leaf in numeric)
        std = 0.5 / math.sqrt(max(1, n_numbers + sum(leaf.size for leaf in categorical)))
        self.tables = nn.ModuleList(OneHotLinear(leaf, width, std) for leaf in categorical)
        self.standardiser = Standardiser(n_numbers) if standardise and numeric else None
        if numeric:
            self.weight = nn.Parameter(std * th.randn(width, n_numbers))
        if width:
            # With no bias LayerNorm would keep only the direction of the inputs, and lose their size.
            self.bias = nn.Parameter((0.5 if numeric else std) * th.randn(width))
            self.norm = nn.LayerNorm(width)

    def _numbers(self, observation: Any) -> th.Tensor:
        if self.numeric[-1].key == CHANGES and not (isinstance(observation, dict) and CHANGES in observation):
            raise ValueError(
                "This encoder also reads the changes of the observation: call ais.step, or ais.read first."
            )
        dtype = th.float32 if self.standardiser is None else th.float64
        parts = [
            as_floats(leaf, leaf.of(observation), self.normalize_images, dtype).reshape(-1, leaf.size)
            for leaf in self.numeric
        ]
        return parts[0] if len(parts) == 1 else th.cat(parts, 1)

    def _drop_wild_changes(self, numbers: th.Tensor) -> None:
        """Zero each change to or from a wild value. Such changes differ from each other, and so would not look wild."""
        assert self.standardiser is not None
        *leaves, last = self.numeric
        (columns,) = np.repeat([has_changes(leaf) for leaf in leaves], [leaf.size for leaf in leaves]).nonzero()
        values, changes = numbers[:, columns], numbers[:, -last.size :]
        changes.masked_fill_(self.standardiser.wild(columns, values, values + changes), 0.0)

    def observe(self, observation: Any) -> None:
        """Gather a batch for the running statistics."""
        if self.standardiser is not None:
            numbers = self._numbers(observation)
            if self.numeric[-1].key == CHANGES:
                self._drop_wild_changes(numbers)
            self.standardiser.update(numbers)
        for leaf, channels in zip(self.images, self.channels, strict=True):
            if isinstance(channels, Standardiser):
                pixels = leaf.channels_first(leaf.of(observation)).movedim(1, 3).flatten(0, 2)
                # Steps of the golden ratio fall on every row and column, as a fixed stride would not.
                sample = (th.arange(SAMPLED_PIXELS, dtype=th.float64) * (5**0.5 - 1) / 2).frac() * len(pixels)
                channels.update(pixels[sample.long()])

    def _see(self, index: int, images: th.Tensor) -> th.Tensor:
        leaf, cnn, channels = self.images[index], self.cnns[index], self.channels[index]
        if isinstance(channels, Standardiser):
            images = channels(images.movedim(1, 3)).movedim(3, 1)
        if not isinstance(cnn, ImageCNN):  # The user has put another network in its place
            return cnn(as_floats(leaf, images, self.normalize_images))
        padded = F.pad(images, self.margins[index]) if any(self.margins[index]) else images
        return cnn(padded, 255.0 if leaf.holds_bytes and self.normalize_images else 1.0)

    def forward(self, observation: Any) -> th.Tensor:
        parts = []
        if self.numeric or self.categorical:
            total: th.Tensor = self.bias
            if self.numeric:
                numbers, standardiser = self._numbers(observation), self.standardiser
                total = F.linear(numbers if standardiser is None else standardiser(numbers), self.weight, total)
            if self.categorical:
                for leaf, table in zip(self.categorical, self.tables, strict=True):
                    total = table(leaf.of(observation)) + total
            parts.append(self.norm(total).relu_())
        for index, leaf in enumerate(self.images):
            features = self._see(index, leaf.channels_first(leaf.of(observation)))
            # On a dark image they would start far fainter than the memory and the previous action.
            parts.append(features if self.plain_images else F.layer_norm(features, features.shape[1:], eps=EPSILON))
        return parts[0] if len(parts) == 1 else th.cat(parts, 1)


class Preprocessed(BaseFeaturesExtractor):
    """
    Any SB3 features extractor, behind the preprocessing that SB3 gives it.

    :param extractor: The extractor
    :param observation_space: Its space
    :param normalize_images: Whether to divide images by 255
    """

    def __init__(self, extractor: BaseFeaturesExtractor, observation_space: spaces.Space, normalize_images: bool):
        super().__init__(observation_space, extractor.features_dim)
        self.extractor = extractor
        self.layout = Layout(observation_space)
        self.normalize_images = normalize_images
        self.one_hots = nn.ModuleDict(
            {
                str(index): OneHot(leaf.counts, leaf.first)
                for index, leaf in enumerate(self.layout.leaves)
                if isinstance(leaf.space, spaces.Discrete | spaces.MultiDiscrete)
            }
        )

    def forward(self, observation: Any) -> th.Tensor:
        for index in self.one_hots:
            leaf = self.layout.leaves[int(index)]
            leaf.require_in_space(leaf.of(observation))
        parts = {
            leaf.key: self.one_hots[str(index)](leaf.of(observation))
            if str(index) in self.one_hots
            else as_floats(leaf, leaf.of(observation), self.normalize_images)
            for index, leaf in enumerate(self.layout.leaves)
        }
        return self.extractor(self.layout.join(parts))


def input_statistics(networks: nn.Module) -> dict[ObservationEncoder, list[Standardiser]]:
    """The running statistics of each encoder that keeps any. A frozen one keeps them only until it has seen data."""
    found, modules = {}, [networks]
    for encoder in modules:  # This runs every rollout, and ``modules()`` takes several times as long
        if isinstance(encoder, ObservationEncoder):
            parts = [part for part in (encoder.standardiser, *encoder.channels) if isinstance(part, Standardiser)]
            if parts and (next(encoder.parameters()).requires_grad or parts[0].blank):
                found[encoder] = parts
        if encoder is not None:
            modules += encoder._modules.values()  # type: ignore[arg-type]
    return found


def observe_inputs(networks: nn.Module, observations: Iterable[Any], settle: bool) -> None:
    """Gather batches of observations into the encoders' statistics, and put those to use at once if ``settle``."""
    statistics = input_statistics(networks)
    for observation in observations if statistics else ():
        for encoder in statistics:
            encoder.observe(observation)
    for parts in statistics.values() if settle else ():
        for part in parts:
            part.settle()
