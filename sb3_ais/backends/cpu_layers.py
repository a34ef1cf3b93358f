"""Subclasses of two layers that run on the CPU kernels. They have no second derivative."""

from typing import Any

import numpy as np
import torch as th

from sb3_ais.backends.cpu_images import IMAGE_CLASSES
from sb3_ais.backends.kernels import dense
from sb3_ais.backends.kernels.rows import spread_rows, sum_rows
from sb3_ais.networks.memory import LSTMLayer
from sb3_ais.networks.one_hot import OneHotLinear

#: Wider layers are better served by torch, which can spread them over threads.
MAX_WIDTH = 512


def suits(tensor: th.Tensor, width: int = 0) -> bool:
    """Whether a kernel can take ``tensor``, for a layer of this width. An exporter must see torch's twin."""
    return (
        tensor.is_cpu
        and tensor.dtype is th.float32
        and width <= MAX_WIDTH
        and not th.compiler.is_compiling()
        and not th.jit.is_tracing()
    )


def views(*tensors: th.Tensor) -> list[np.ndarray]:
    """The tensors as the kernels take them; views, unless they are not contiguous."""
    return [np.ascontiguousarray((tensor.detach() if tensor.requires_grad else tensor).numpy()) for tensor in tensors]


class _LSTM(th.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: th.Tensor, state: th.Tensor, weight: th.Tensor, bias: th.Tensor, starts: Any) -> Any:
        outputs, last, *ctx.trace = dense.lstm_forward(*views(inputs, state, weight, bias), starts)
        ctx.starts = starts
        ctx.save_for_backward(inputs, weight)
        return th.from_numpy(outputs), th.from_numpy(last)

    @staticmethod
    @th.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: th.Tensor) -> Any:
        results = dense.lstm_backward(*views(*grads, *ctx.saved_tensors), ctx.starts, *ctx.trace)
        return *map(th.from_numpy, results), None


def lstm(
    inputs: th.Tensor, state: th.Tensor, starts: th.Tensor | None, weight: th.Tensor, bias: th.Tensor
) -> tuple[th.Tensor, th.Tensor]:
    """Run ``dense.lstm_forward``, with gradients if they are on. Return the outputs and the last state."""
    flags = np.zeros(len(inputs), bool) if starts is None else starts.numpy().ravel()
    if th.is_grad_enabled():
        return _LSTM.apply(inputs, state, weight, bias, flags)
    outputs, last, *_ = dense.lstm_forward(*views(inputs, state, weight, bias), flags)
    return th.from_numpy(outputs), th.from_numpy(last)


class KernelLSTMLayer(LSTMLayer):
    """Runs a whole batch of sequences, episode starts and all, in one call."""

    def step(self, inputs: th.Tensor, state: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        if not suits(inputs, self.output_dim):
            return super().step(inputs, state)
        return lstm(inputs, state, None, self.weight, self.bias)

    def forward(self, inputs: th.Tensor, state: th.Tensor, episode_starts: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        if not suits(inputs, self.output_dim):
            return super().forward(inputs, state, episode_starts)
        outputs, state = lstm(inputs.flatten(0, 1), state, episode_starts, self.weight, self.bias)
        return outputs.view(*episode_starts.shape, -1), state


class _SumRows(th.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: th.Tensor, ids: np.ndarray, layer: "KernelOneHotLinear") -> th.Tensor:
        out = np.zeros((len(ids), table.shape[1]), np.float32)
        ctx.ids, ctx.layer = layer.add_rows(table.detach().numpy(), ids, out), layer
        return th.from_numpy(out)

    @staticmethod
    def backward(ctx: Any, grad: th.Tensor) -> tuple[th.Tensor, None, None]:  # type: ignore[override]
        layer = ctx.layer
        table = th.zeros_like(layer.table)
        spread_rows(grad.contiguous().numpy(), ctx.ids, layer.leaf.first, layer.starts, layer.skipped, table.numpy())
        return table, None, None


class KernelOneHotLinear(OneHotLinear):
    """Adds up rows of the table, and never builds the codes."""

    def forward(self, ids: th.Tensor) -> th.Tensor:
        return _SumRows.apply(self.table, ids.numpy(), self) if suits(self.table) else super().forward(ids)

    def add_rows(self, table: np.ndarray, ids: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Add the layer's output to ``out``. Return the ids as the kernels take them."""
        leaf = self.leaf
        ids = ids.reshape(len(ids), -1)
        if ids.dtype != np.uint8:
            ids = ids.astype(np.int64, copy=False)
        if ids.shape[1] != len(leaf.counts):
            raise ValueError(f"The {leaf.name} has {ids.shape[1]} entries; expected {len(leaf.counts)}.")
        if sum_rows(table, ids, leaf.first, leaf.counts, self.starts, self.skipped, out) >= 0:
            leaf.require_in_space(th.tensor(ids))
        return ids


KERNEL_CLASSES: dict[type, type] = {LSTMLayer: KernelLSTMLayer, OneHotLinear: KernelOneHotLinear, **IMAGE_CLASSES}
