"""
SB3's ``NatureCNN`` as torch's fastest CPU calls, on chunks of a batch that stay in cache. It has no second derivative.

Channels come last. A strided layer is *folded*: the pixels of a row that one stride covers count as the channels of one
pixel, which is the same sum in a form that oneDNN runs faster. Nothing is kept between calls, so weights may be changed
in any way. A chunk runs on one thread and gradients are summed in order, so the number of threads changes no bit.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch as th
from stable_baselines3.common.torch_layers import NatureCNN
from torch import nn

from sb3_ais.backends.kernels import product
from sb3_ais.backends.shelf import is_altered
from sb3_ais.networks.encoders import ImageCNN
from sb3_ais.threads import share_out

#: Fewer images than the first take the plain layers. Fewer than the second repay folding only with gradients.
FEWEST_IMAGES, FEWEST_FOLDED = 3, 16
_LAYERS = [nn.Conv2d, nn.ReLU] * 3 + [nn.Flatten, nn.Linear, nn.ReLU]
#: The kernel, stride, padding, dilation and groups of each convolution
_GEOMETRY = [((side, side), (stride, stride), (0, 0), (1, 1), 1) for side, stride in ((8, 4), (4, 2), (3, 1))]
_FOLDED_STRIDES = (4, 1), (2, 1), (1, 1)
_ONEDNN = th.backends.mkldnn.is_available() and th.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def _product(a: th.Tensor, b: th.Tensor) -> th.Tensor:
    """``a @ b``. On AMD's CPUs oneDNN takes half the time of MKL, to which torch would pass it."""
    if _ONEDNN and th.backends.mkldnn.enabled:
        return th.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")
    return a @ b


def _gradient_dtype() -> th.dtype:
    """That of the factors of a gradient; see ``kernels.product``."""
    return th.bfloat16 if product.FAST_BFLOAT16 and _ONEDNN and th.backends.mkldnn.enabled else th.float32


def _dense(inputs: th.Tensor, weight: th.Tensor) -> th.Tensor:
    """The right-hand matrix of a product is repacked, so that is the inputs once they are enough to fill a vector."""
    return _product(inputs, weight.T) if len(inputs) <= 8 else _product(weight, inputs.T).T


def _folded_images(images: th.Tensor) -> th.Tensor:
    """The part of a batch that the layers read, as (batch, height, width / 4, 4 * channels). Bytes stay bytes."""
    height, width = ((side - 4) // 8 * 8 + 4 for side in images.shape[2:])
    # Torch moves one number at a time, so it is told that four pixels are one number.
    dtype, four = (th.uint8, th.int32) if images.dtype is th.uint8 else (th.float32, th.complex128)
    images = images[:, :, :height, :width].to(dtype, copy=True, memory_format=th.contiguous_format)
    return images.view(four).permute(0, 2, 3, 1).flatten(2).view(dtype).unflatten(2, (width // 4, -1))


def _folded_weights(first: th.Tensor, second: th.Tensor, third: th.Tensor) -> list[th.Tensor]:
    """The weights for folded inputs, with channels last."""
    first = first.unflatten(3, (2, 4)).permute(0, 2, 3, 1, 4).flatten(3)
    second = second.permute(0, 2, 3, 1).reshape(len(second), 4, 2, -1)
    return [weight.contiguous().permute(0, 3, 1, 2) for weight in (first, second, third.permute(0, 2, 3, 1))]


def _refold(values: th.Tensor, channels: int) -> th.Tensor:
    """View a batch with channels last as one with another number of channels, and the same rows."""
    return values.permute(0, 2, 3, 1).reshape(len(values), values.shape[2], -1, channels).permute(0, 3, 1, 2)


def _forward(
    weights: Sequence[th.Tensor], keep: bool, images: th.Tensor, flat: th.Tensor, out: th.Tensor
) -> list[th.Tensor]:
    """Write a chunk's inputs to the dense layer, and its outputs. With ``keep``, return each convolution's input."""
    values = _folded_images(images).permute(0, 3, 1, 2)
    inputs = []
    for weight, bias, stride in zip(weights[:3], weights[4:7], _FOLDED_STRIDES, strict=True):
        inputs.append(_refold(values, weight.shape[1]))
        values = th.conv2d(inputs[-1].float(), weight, bias, stride).relu_()
    flat.view(values.shape).copy_(values)
    th.add(_dense(flat, weights[3]), weights[7], out=out).relu_()
    return [inputs[0], *(part.to(_gradient_dtype()) for part in inputs[1:])] if keep else []


def _backward(
    weights: Sequence[th.Tensor], inputs: Sequence[th.Tensor], flat: th.Tensor, grad: th.Tensor
) -> list[th.Tensor]:
    """A chunk's gradients of the convolutions' weights and then biases, from that of the dense layer's sums."""
    grad = th.ops.aten.threshold_backward(_product(grad, weights[3]), flat, 0)
    grad = grad.view(len(flat), len(weights[2]), inputs[2].shape[2] - 2, -1).contiguous(memory_format=th.channels_last)
    grads: list[Any] = [None] * 6
    for layer in (2, 1, 0):
        weight, values = weights[layer], inputs[layer].to(grad.dtype)
        options = [len(weight)], _FOLDED_STRIDES[layer], (0, 0), (1, 1), False, (0, 0), 1, (layer > 0, True, True)
        grad, *grads[layer::3] = th.ops.aten.convolution_backward(_refold(grad, len(weight)), values, weight, *options)
        if layer:
            th.ops.aten.threshold_backward(grad, values, 0, grad_input=grad)
    return [part.float() for part in grads]


def _chunks(*batches: th.Tensor) -> list[tuple[th.Tensor, ...]]:
    """Cut batches alike. Larger chunks take fewer calls, and smaller ones can keep more threads busy."""
    size = 64 if len(batches[0]) >= 256 else 32
    return [batches] if len(batches[0]) <= size else list(zip(*(batch.split(size) for batch in batches), strict=True))


def _run(images: th.Tensor, weights: Sequence[th.Tensor], keep: bool) -> tuple[th.Tensor, th.Tensor, list[Any]]:
    """The outputs, the dense layer's inputs, and what ``_forward`` returns for each chunk."""
    out, flat = (weights[3].new_empty(len(images), size) for size in weights[3].shape)
    return out, flat, share_out([partial(_forward, weights, keep, *chunk) for chunk in _chunks(images, flat, out)])


class _CNN(th.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: th.Tensor, *weights: th.Tensor) -> th.Tensor:
        out, flat, inputs = _run(images, weights, True)
        ctx.save_for_backward(out, flat, *weights, *(values for chunk in inputs for values in chunk))
        return out

    @staticmethod
    @th.autograd.function.once_differentiable
    def backward(ctx: Any, grad: th.Tensor) -> Any:
        out, flat, *saved = ctx.saved_tensors
        dtype, inputs = _gradient_dtype(), [saved[start : start + 3] for start in range(8, len(saved), 3)]
        grad = th.ops.aten.threshold_backward(grad.contiguous(), out, 0)
        bias, (grad, flat, *weights) = grad.sum(0), (part.to(dtype) for part in (grad, flat, *saved[:4]))
        tasks: list[Any] = [lambda: _product(grad.T, flat).float()]
        tasks += [partial(_backward, weights, x, *chunk) for x, chunk in zip(inputs, _chunks(flat, grad), strict=True)]
        dense, *parts = share_out(tasks)
        sums = [reduce(th.Tensor.add_, terms) for terms in zip(*parts, strict=True)]
        return None, *sums[:3], dense, *sums[3:], bias


def _parameters(cnn: NatureCNN, images: th.Tensor) -> list[th.Tensor] | None:
    """``stock_parameters``, or None if the call needs the plain layers: for an exporter, say."""
    if (
        th.compiler.is_compiling()
        or th.jit.is_tracing()
        or th.is_autocast_enabled("cpu")
        or th._C._are_functorch_transforms_active()
        or not (images.is_cpu and images.ndim == 4 and len(images) >= FEWEST_IMAGES)
        or images.requires_grad
    ):
        return None
    return stock_parameters(cnn, images.shape[1:])


def stock_parameters(cnn: NatureCNN, shape: Sequence[int]) -> list[th.Tensor] | None:
    """The four weights and then biases, if the CNN is as SB3 builds it for images of this shape."""
    if (type(cnn.cnn), type(cnn.linear)) != (nn.Sequential, nn.Sequential):
        return None
    layers: list[Any] = [*cnn.cnn, *cnn.linear]
    if list(map(type, layers)) != _LAYERS or any(map(is_altered, (cnn.cnn, cnn.linear, *layers))):
        return None
    convolutions, dense = layers[:6:2], layers[7]
    parameters = [getattr(layer, name) for name in ("weight", "bias") for layer in (*convolutions, dense)]
    height, width = ((side - 28) // 8 for side in shape[1:])
    suits = (
        [(c.kernel_size, c.stride, c.padding, c.dilation, c.groups) for c in convolutions] == _GEOMETRY
        and all(p is not None and p.is_cpu and p.dtype is th.float32 for p in parameters)
        and shape[0] == convolutions[0].in_channels
        and height > 0
        and height * width * convolutions[2].out_channels == dense.in_features
    )
    return parameters if suits else None


def _encode(images: th.Tensor, divisor: float, weights: list[th.Tensor]) -> th.Tensor:
    weights[0] = weights[0] / divisor
    learning = th.is_grad_enabled() and any(weight.requires_grad for weight in weights)
    if learning or len(images) >= FEWEST_FOLDED:
        weights[:3] = _folded_weights(*weights[:3])
        return _CNN.apply(images, *weights) if learning else _run(images, weights, False)[0]
    values = images.float()
    for weight, bias, (_, stride, *_) in zip(weights[:3], weights[4:7], _GEOMETRY, strict=True):
        values = th.conv2d(values, weight, bias, stride).relu_()
    return _dense(values.flatten(1), weights[3]).contiguous().add_(weights[7]).relu_()


class KernelImageCNN(ImageCNN):
    """Reads bytes as they are, and divides the first layer's weights instead."""

    shares_out_its_work = True

    def forward(self, observations: th.Tensor, divisor: float = 1.0) -> th.Tensor:
        parameters = _parameters(self, observations)
        return _encode(observations, divisor, parameters) if parameters else super().forward(observations, divisor)


class KernelNatureCNN(NatureCNN):
    """For a user who names SB3's extractors."""

    shares_out_its_work = True

    def forward(self, observations: th.Tensor) -> th.Tensor:
        parameters = _parameters(self, observations)
        return _encode(observations, 1.0, parameters) if parameters else super().forward(observations)


IMAGE_CLASSES: dict[type, type] = {ImageCNN: KernelImageCNN, NatureCNN: KernelNatureCNN}
