"""Stacks of layers, and the default encoder, on a tape."""

import math
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_ais.backends.cpu import operations as ops
from sb3_ais.backends.cpu.images import stock_parameters
from sb3_ais.backends.cpu.layers import is_plain
from sb3_ais.backends.cpu.tape import Node, Tape, Weight, repeated, require
from sb3_ais.backends.kernels import convolution, rows
from sb3_ais.layout import Leaf
from sb3_ais.networks.encoders import EPSILON, ImageCNN, ObservationEncoder
from sb3_ais.networks.one_hot import OneHotLinear
from sb3_ais.networks.scaling import Standardiser

ACTIVATIONS = {nn.Tanh: rows.TANH, nn.ReLU: rows.RELU}


def _layer_norm(tape: Tape, node: Node, norm: nn.LayerNorm) -> Node:
    affine = tape.weight(norm.weight), tape.weight(norm.bias)
    return ops.scale_and_shift(tape, ops.normalise(tape, node, norm.eps), *affine)


def dense(tape: Tape, parts: list[Node], *modules: Any, width: int | None = None) -> list[Node]:
    """Pass nodes through linear layers, norms and activations, which must end in one node if a ``width`` is given."""
    fresh = False
    for module in (inner for outer in modules for inner in (outer if is_plain(outer, nn.Sequential) else [outer])):
        if is_plain(module, nn.Linear):
            bias = None if module.bias is None else tape.weight(module.bias)
            parts = [ops.linear(tape, parts, tape.weight(module.weight).view(np.transpose), bias)]
        elif is_plain(module, nn.LayerNorm):
            require(fresh and module.bias is not None)
            parts = [_layer_norm(tape, parts[0], module)]
        else:
            require(fresh and is_plain(module, *ACTIVATIONS))
            ops.activate(tape, parts[0], ACTIVATIONS[type(module)])
        fresh = type(module) in (nn.Linear, nn.LayerNorm)
    require(width is None or [part.width for part in parts] == [width])
    return parts


def _numbers(tape: Tape, encoder: Any, bounds: np.ndarray) -> Node:
    size, scaler, first = encoder.weight.shape[1], encoder.standardiser, 0
    require(size == sum(leaf.size for leaf in encoder.numeric))
    mean, gain, clip = np.zeros(size), np.ones(size), np.inf
    if scaler is not None:
        mean, gain, clip = tape.array_of(scaler.mean, th.float64), tape.array_of(scaler.gain, th.float64), scaler.clip
    require(mean.shape == gain.shape == (size,))
    out = Node(tape.matrix(size), bounds)
    for leaf in encoder.numeric:
        given, own = (
            tape.input(("observation", leaf.key), leaf.size, np.float64, bounds),
            slice(first, first + leaf.size),
        )
        tape.call(rows.standardise, out, given.value, mean[own], gain[own], np.array([clip], float), out.value[:, own])
        first += leaf.size
    return out


def _numbers_and_ids(tape: Tape, encoder: Any) -> Node:
    # Ids repeat within a sequence, and all that depends on the observation alone need be worked out only once.
    bias, bounds = tape.weight(encoder.bias), tape.distinct if tape.learning and encoder.categorical else tape.steps
    if encoder.numeric:
        total = ops.linear(
            tape, [_numbers(tape, encoder, bounds)], tape.weight(encoder.weight).view(np.transpose), bias
        )
    else:
        total = Node(tape.matrix(len(bias.value)), bounds, bias.grad is not None)
        ops.copy(tape, total, repeated(bias.value), total.value)
        tape.on_the_way_back(total, lambda: ops.sum_bias(tape, total, total.grad, bias))
    for table in encoder.tables:
        ops.add_table(tape, total, ("observation", table.leaf.key), table)
    return ops.activate(tape, _layer_norm(tape, total, encoder.norm), rows.RELU)


def _with_channels_last(tape: Tape, weight: np.ndarray) -> np.ndarray:
    """A copy of (outputs, channels, height, width), flat after the first axis, that is renewed before each packing."""
    copy = np.ascontiguousarray(moved := weight.transpose(0, 2, 3, 1))
    tape.renewals.append(lambda: np.copyto(copy, moved))
    return copy.reshape(len(copy), -1)


def _padded(leaf: Leaf, margins: tuple[int, ...]) -> tuple[int, ...]:
    channels, height, width = leaf.image_shape
    return channels, height + sum(margins[2:]), width + sum(margins[:2])


def _image(tape: Tape, leaf: Leaf, cnn: Any, factor: float, margins: tuple[int, ...]) -> Node:
    shape, (left, _, above, _), (_, height, width) = _padded(leaf, margins), margins, leaf.shape
    node, pixels = Node(tape.matrix(math.prod(shape)), tape.steps), np.arange(math.prod(shape)).reshape(shape)
    given, lines = tape.input(("observation", leaf.key), leaf.size), pixels[:, above : above + height, left].flatten()
    tape.call(convolution.frame, node, given.value, np.array([factor], np.float32), lines, width, node.value)
    places = 4 * pixels.transpose(1, 2, 0)
    for index, layer in enumerate(cnn.cnn[:6:2]):
        weight, (side, _), (step, _) = tape.array_of(layer.weight), layer.kernel_size, layer.stride
        require(weight.shape[1:] == (places.shape[2], side, side) and layer.bias.shape == weight.shape[:1])
        corners = places[: 1 - side : step, : 1 - side : step, 0]
        runs = places[:side, 0, 0] if index else places[:side, 0].T.ravel()
        flat = _with_channels_last(tape, weight) if index else weight.reshape(len(weight), -1)
        out = tape.node(corners.size * len(weight), node)
        windows = corners.flatten(), corners.size, runs.copy(), len(runs), flat.shape[1] // len(runs)
        sums = tape.panels(flat.T, out), repeated(tape.array_of(layer.bias)), out.value
        tape.call(convolution.convolve, out, node.value, *windows, *sums)
        tape.cost += corners.size * flat.size
        node, places = ops.activate(tape, out, rows.RELU), 4 * np.arange(out.width).reshape(*corners.shape, -1)
    layer = cnn.linear[0]
    weight = _with_channels_last(tape, tape.array_of(layer.weight).reshape(layer.out_features, -1, *places.shape[:2]))
    return ops.activate(
        tape, ops.linear(tape, [node], Weight(layer.weight, weight.T, None), tape.weight(layer.bias)), rows.RELU
    )


def _has_kernels(tape: Tape, encoder: Any) -> bool:
    if not is_plain(encoder, ObservationEncoder) or (tape.learning and encoder.images):
        return False
    for leaf, cnn, channels, margins in zip(
        encoder.images, encoder.cnns, encoder.channels, encoder.margins, strict=True
    ):
        plain = is_plain(cnn, ImageCNN) and is_plain(channels, nn.Identity)
        stock = plain and stock_parameters(cnn, _padded(leaf, margins))
        if not stock or leaf.channels_last or max(part[0].numel() for part in stock[:3]) > convolution.MAX_WINDOW:
            return False
    return not (encoder.numeric or encoder.categorical) or (
        not any(leaf.holds_bytes for leaf in encoder.numeric)
        and is_plain(encoder.norm, nn.LayerNorm)
        and encoder.norm.bias is not None
        and all(is_plain(table, OneHotLinear) for table in encoder.tables)
        and (encoder.standardiser is None or is_plain(encoder.standardiser, Standardiser))
    )


def encode(tape: Tape, encoder: Any) -> list[Node] | None:
    """The features of the inputs ``("observation", key)``, or None if the encoder must run in torch."""
    if not _has_kernels(tape, encoder):
        return None
    parts = [_numbers_and_ids(tape, encoder)] if encoder.numeric or encoder.categorical else []
    for leaf, cnn, margins in zip(encoder.images, encoder.cnns, encoder.margins, strict=True):
        features = _image(tape, leaf, cnn, 1 / 255 if leaf.holds_bytes and encoder.normalize_images else 1, margins)
        parts.append(features if encoder.plain_images else ops.normalise(tape, features, EPSILON))
    return parts
