"""The CPU kernels as torch operations, and when to use them."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_ais._jit import COMPILING
from sb3_ais.networks.kernels import dense, scores
from sb3_ais.networks.runtime import has_hooks

#: Wider layers are better served by torch, which can spread them over threads.
MAX_WIDTH = 512
ACTIVATIONS = {nn.Tanh: dense.TANH, nn.ReLU: dense.RELU}


def suits(tensor: th.Tensor, width: int = 0) -> bool:
    """Whether a kernel can take ``tensor``, for a layer of this width. An exporter must see torch's twin."""
    return (
        COMPILING
        and tensor.is_cpu
        and tensor.dtype is th.float32
        and width <= MAX_WIDTH
        and not th.compiler.is_compiling()
        and not th.jit.is_tracing()
    )


def arrays(*tensors: th.Tensor) -> list[np.ndarray]:
    """The tensors as the kernels take them; views, unless they are not contiguous."""
    return [np.ascontiguousarray((tensor.detach() if tensor.requires_grad else tensor).numpy()) for tensor in tensors]


class _LSTM(th.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: th.Tensor, state: th.Tensor, weight: th.Tensor, bias: th.Tensor, starts: Any) -> Any:
        outputs, last, *ctx.trace = dense.lstm_forward(*arrays(inputs, state, weight, bias), starts)
        ctx.starts = starts
        ctx.save_for_backward(inputs, weight)
        return th.from_numpy(outputs), th.from_numpy(last)

    @staticmethod
    @th.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: th.Tensor) -> Any:
        results = dense.lstm_backward(*arrays(*grads, *ctx.saved_tensors), ctx.starts, *ctx.trace)
        return *map(th.from_numpy, results), None


def lstm(
    inputs: th.Tensor, state: th.Tensor, starts: th.Tensor | None, weight: th.Tensor, bias: th.Tensor
) -> tuple[th.Tensor, th.Tensor]:
    """Run ``dense.lstm_forward``, with gradients if they are on. Return the outputs and the last state."""
    flags = np.zeros(len(inputs), bool) if starts is None else starts.numpy().ravel()
    if th.is_grad_enabled():
        return _LSTM.apply(inputs, state, weight, bias, flags)
    outputs, last, *_ = dense.lstm_forward(*arrays(inputs, state, weight, bias), flags)
    return th.from_numpy(outputs), th.from_numpy(last)


def mlp_layers(modules: Iterable[nn.Module]) -> list[tuple[th.Tensor, th.Tensor, int]] | None:
    """The weight, bias and activation of each layer, or None if the kernels cannot run these modules."""
    layers: list[tuple[th.Tensor, th.Tensor, int]] = []
    for module in modules:
        if not isinstance(module, nn.Module) or has_hooks(module):
            return None
        if type(module) is nn.Linear and module.bias is not None and module.in_features <= 2 * MAX_WIDTH:
            layers.append((module.weight, module.bias, dense.IDENTITY))
        elif type(module) in ACTIVATIONS and layers and layers[-1][2] == dense.IDENTITY:
            layers[-1] = (*layers[-1][:2], ACTIVATIONS[type(module)])
        else:
            return None
    return layers


class _MLP(th.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activations: list[int], *tensors: th.Tensor) -> th.Tensor:
        values, *parameters = arrays(*tensors)
        ctx.layers = []
        for weight, bias, activation in zip(parameters[::2], parameters[1::2], activations, strict=True):
            inputs, values = values, dense.linear_forward(values, weight, bias, activation)
            ctx.layers.append((inputs, values, weight, activation))
        return th.from_numpy(values)

    @staticmethod
    @th.autograd.function.once_differentiable
    def backward(ctx: Any, output_grad: th.Tensor) -> Any:
        grads = arrays(output_grad)
        for layer in reversed(ctx.layers):
            grads[:1] = dense.linear_backward(grads[0], *layer)
        return None, *map(th.from_numpy, grads)


def mlp(modules: Iterable[nn.Module], inputs: th.Tensor) -> th.Tensor:
    """Apply modules in turn to (batch, size) inputs: as one operation, if they are linear layers, tanh and ReLU."""
    # For a few rows, handing the weights to a kernel takes longer than torch does.
    layers = mlp_layers(modules) if suits(inputs) and len(inputs) >= 16 else None
    if layers:
        return _MLP.apply([layer[2] for layer in layers], inputs, *(part for layer in layers for part in layer[:2]))
    for module in modules:
        inputs = module(inputs)
    return inputs


class LogScore(th.autograd.Function):
    """``scores.log_score`` of a tensor of logits."""

    @staticmethod
    def forward(ctx: Any, logits: th.Tensor, outcomes: th.Tensor, sizes: list[int], repeats: list[int]) -> th.Tensor:
        ctx.grad = th.empty(logits.shape)
        groups = np.array([sizes, repeats])
        return th.tensor(scores.log_score(*arrays(logits, outcomes), *groups, ctx.grad.numpy()))

    @staticmethod
    @th.autograd.function.once_differentiable
    def backward(ctx: Any, grad: th.Tensor) -> Any:
        return ctx.grad * grad, None, None, None
