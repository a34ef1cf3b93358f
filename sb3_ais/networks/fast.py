"""The CPU kernels as torch operations, and when to use them."""

from typing import Any

import numpy as np
import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_ais.networks.kernels import dense

#: Wider layers are better served by torch, which can spread them over threads.
MAX_WIDTH = 512
#: A linear layer needs this many rows and multiplications to repay a call through Python.
MIN_ROWS, MIN_WORK = 64, 1_000_000


def suits(tensor: th.Tensor, width: int = 0) -> bool:
    """Whether a kernel can take ``tensor``, for a layer of this width. Compilers and exporters must see torch's twin."""
    return (
        tensor.is_cpu
        and tensor.dtype is th.float32
        and width <= MAX_WIDTH
        and not th.compiler.is_compiling()
        and not th.jit.is_tracing()
    )


def _arrays(*tensors: th.Tensor) -> list[np.ndarray]:
    return [np.ascontiguousarray((tensor.detach() if tensor.requires_grad else tensor).numpy()) for tensor in tensors]


class _LSTM(th.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: th.Tensor, state: th.Tensor, weight: th.Tensor, bias: th.Tensor, starts: Any) -> Any:
        outputs, last, *ctx.trace = dense.lstm_forward(*_arrays(inputs, state, weight, bias), starts)
        ctx.starts = starts
        ctx.save_for_backward(inputs, weight)
        return th.from_numpy(outputs), th.from_numpy(last)

    @staticmethod
    @th.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: th.Tensor) -> Any:
        results = dense.lstm_backward(*_arrays(*grads, *ctx.saved_tensors), ctx.starts, *ctx.trace)
        return *map(th.from_numpy, results), None


def lstm(
    inputs: th.Tensor, state: th.Tensor, starts: th.Tensor | None, weight: th.Tensor, bias: th.Tensor
) -> tuple[th.Tensor, th.Tensor]:
    """Run ``dense.lstm_forward``, with gradients if they are on. Return the outputs and the last state."""
    flags = np.zeros(len(inputs), bool) if starts is None else starts.numpy().ravel()
    if th.is_grad_enabled():
        return _LSTM.apply(inputs, state, weight, bias, flags)
    outputs, last, *_ = dense.lstm_forward(*_arrays(inputs, state, weight, bias), flags)
    return th.from_numpy(outputs), th.from_numpy(last)


class _Linear(th.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: th.Tensor, weight: th.Tensor, bias: th.Tensor) -> th.Tensor:
        ctx.save_for_backward(inputs, weight)
        return th.from_numpy(dense.linear_forward(*_arrays(inputs, weight, bias)))

    @staticmethod
    @th.autograd.function.once_differentiable
    def backward(ctx: Any, grad: th.Tensor) -> Any:
        return tuple(map(th.from_numpy, dense.linear_backward(*_arrays(grad, *ctx.saved_tensors))))


class Linear(nn.Linear):
    """``nn.Linear``, through the kernel where that is faster."""

    def forward(self, input: th.Tensor) -> th.Tensor:
        if suits(input, self.in_features) and input.dim() == 2:
            rows = len(input)
            if rows >= MIN_ROWS and rows * self.in_features * self.out_features >= MIN_WORK:
                return _Linear.apply(input, self.weight, self.bias)
        return F.linear(input, self.weight, self.bias)


def speed_up_linear_layers(*networks: nn.Module) -> None:
    """Turn the plain linear layers of these networks into ``Linear``."""
    for network in networks:
        for module in network.modules():
            if type(module) is nn.Linear and module.bias is not None:
                module.__class__ = Linear
