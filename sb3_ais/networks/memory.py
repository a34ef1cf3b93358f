"""Gated memories that run a whole batch of sequences, episode starts and all, in one fused call per layer."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_ais.networks import fast

#: A pre-activation that drives a gate to exactly 0 or 1 in float32
PINNED = 1e4


def erase(state: th.Tensor, episode_starts: th.Tensor) -> th.Tensor:
    """Zero the rows whose episode starts. A product with 0 would let a NaN live on."""
    return state.masked_fill(episode_starts.bool().reshape(-1, 1), 0.0)


class Memory(nn.Module, ABC):
    """A recurrence with a flat state, (batch, state_dim), that is all zeros when an episode starts."""

    state_dim: int
    output_dim: int

    @abstractmethod
    def step(self, inputs: th.Tensor, state: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """Take one step from inputs (batch, input_dim). Return the output and the next state."""

    @abstractmethod
    def forward(self, inputs: th.Tensor, state: th.Tensor, episode_starts: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """
        Run sequences.

        :param inputs: (time, batch, input_dim)
        :param state: The state before the first step
        :param episode_starts: True where the state is erased before the step, (time, batch)
        :return: Outputs, (time, batch, output_dim), and the last state
        """

    def parts(self, state: th.Tensor) -> tuple[th.Tensor, ...]:
        """Unpack a state into arrays of shape (layers, batch, width)."""
        return (state[None],)


class _Spacing:
    """
    Sequences stretched by one *reset* step before each episode start, then padded to one length by *hold* steps.

    Each kind of extra step sets an input channel of its own, whose pinned weights erase or keep the state.
    """

    def __init__(self, starts: th.Tensor):
        steps, batch = starts.shape
        time = th.arange(steps, device=starts.device)[:, None] + starts.cumsum(0)
        self.length = int(time[-1].max()) + 1
        self.rows = (time * batch + th.arange(batch, device=starts.device)).view(-1)
        hold = th.arange(self.length, device=starts.device)[:, None] > time[-1]
        self.channels = th.stack([~hold, hold], 2).view(-1, 2).float().index_fill_(0, self.rows, 0.0)

    def stretch(self, inputs: th.Tensor) -> th.Tensor:
        width = inputs.shape[2]
        spread = inputs.new_zeros(len(self.channels), width).index_copy_(0, self.rows, inputs.reshape(-1, width))
        return th.cat([spread, self.channels], 1).view(self.length, -1, width + 2)

    def squeeze(self, outputs: th.Tensor) -> th.Tensor:
        return outputs.flatten(0, 1).index_select(0, self.rows).view(-1, *outputs.shape[1:])


class GatedLayer(nn.Module, ABC):
    """
    One layer of an LSTM or GRU.

    :param input_dim: Size of an input
    :param width: Size of the output
    :param bias: Whether the gates have biases
    :param keep: For each unit, the initial logit of keeping its state
    """

    #: Tensors in the state, the output first
    n_parts: ClassVar[int]
    #: Which gates the reset channel and the hold channel shut (-1) or open (1)
    gate_signs: ClassVar[tuple[tuple[int, ...], tuple[int, ...]]]
    pinned: th.Tensor

    def __init__(self, input_dim: int, width: int, bias: bool, keep: th.Tensor):
        super().__init__()
        self.input_dim, self.width = input_dim, width
        pinned = PINNED * th.tensor(self.gate_signs).T.repeat_interleave(width, 0)
        self.register_buffer("pinned", pinned, persistent=False)

    @abstractmethod
    def step(self, inputs: th.Tensor, state: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """As ``Memory.step``."""

    @abstractmethod
    def _fused(self, inputs: th.Tensor, state: list[th.Tensor], spaced: bool) -> tuple[th.Tensor, ...]:
        """Torch's kernel for a whole sequence. Returns the outputs, then the parts of the state."""

    def forward(self, inputs: th.Tensor, state: th.Tensor, episode_starts: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """As ``Memory.forward``."""
        parts = [part[None].contiguous() for part in erase(state, episode_starts[0]).split(self.width, 1)]
        later_starts = episode_starts.clone()
        later_starts[0] = False
        if later_starts.any():
            spacing = _Spacing(later_starts)
            outputs, *parts = self._fused(spacing.stretch(inputs), parts, True)
            outputs = spacing.squeeze(outputs)
        else:
            outputs, *parts = self._fused(inputs, parts, False)
        # A hold step keeps the cell but not the output, which is therefore read at the last real step.
        return outputs, th.cat([outputs[-1], *(part[0] for part in parts[1:])], 1)


class LSTMLayer(GatedLayer):
    """The state is h beside c. The weights of the inputs and of h are one matrix, as the CPU kernel reads it."""

    n_parts = 2
    # Gates: input, forget, candidate, output. With input and forget shut, c and h are exactly 0.
    gate_signs = ((-1, -1, 0, 0), (-1, 1, 0, 0))
    bias: th.Tensor

    def __init__(self, input_dim: int, width: int, bias: bool, keep: th.Tensor):
        super().__init__(input_dim, width, bias, keep)
        self.weight = nn.Parameter(th.empty(input_dim + width, 4 * width).uniform_(-(width**-0.5), width**-0.5))
        if bias:
            self.bias = nn.Parameter(th.cat([-keep, keep, th.zeros(2 * width)]))
        else:
            self.register_buffer("bias", th.zeros(4 * width), persistent=False)

    def step(self, inputs: th.Tensor, state: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        if fast.suits(inputs, self.width):
            return fast.lstm(inputs, state, None, self.weight, self.bias)
        h, c = th.lstm_cell(inputs, state.chunk(2, 1), *self._weights())
        return h, th.cat([h, c], 1)

    def forward(self, inputs: th.Tensor, state: th.Tensor, episode_starts: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        if not fast.suits(inputs, self.width):
            return super().forward(inputs, state, episode_starts)
        outputs, state = fast.lstm(inputs.flatten(0, 1), state, episode_starts, self.weight, self.bias)
        return outputs.view(*episode_starts.shape, -1), state

    def _weights(self) -> list[th.Tensor]:
        return [self.weight[: self.input_dim].T, self.weight[self.input_dim :].T, self.bias, th.zeros_like(self.bias)]

    def _fused(self, inputs: th.Tensor, state: list[th.Tensor], spaced: bool) -> tuple[th.Tensor, ...]:
        weights = [weight.contiguous() for weight in self._weights()]
        if spaced:
            weights[0] = th.cat([weights[0], self.pinned], 1)
        return th.lstm(inputs, state, weights, True, 1, 0.0, th.is_grad_enabled(), False, False)


class GRULayer(GatedLayer):
    """The state is h."""

    n_parts = 1
    # Gates: reset, update, candidate. With the first two shut, h = tanh(the candidate's input bias).
    gate_signs = ((-1, -1, 0), (0, 0, 0))

    def __init__(self, input_dim: int, width: int, bias: bool, keep: th.Tensor):
        super().__init__(input_dim, width, bias, keep)
        self.cell = nn.GRUCell(input_dim, width, bias)
        if bias:
            self.cell.bias_ih.data[width : 2 * width] = keep

    def step(self, inputs: th.Tensor, state: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        state = self.cell(inputs, state)
        return state, state

    def _fused(self, inputs: th.Tensor, state: list[th.Tensor], spaced: bool) -> tuple[th.Tensor, ...]:
        cell, pinned = self.cell, self.pinned
        weights = [cell.weight_ih, cell.weight_hh, *([cell.bias_ih, cell.bias_hh] if cell.bias else [])]
        if spaced:
            if cell.bias:
                # The reset channel cancels that bias, and its gradient with it.
                pinned = pinned - F.pad(cell.bias_ih[2 * self.width :, None], (0, 1, 2 * self.width, 0))
            weights[0] = th.cat([weights[0], pinned], 1)
        return th.gru(inputs, state[0], weights, cell.bias, 1, 0.0, th.is_grad_enabled(), False, False)


class GatedMemory(Memory):
    """
    A stack of gated layers. The state holds that of each layer in turn.

    :param input_dim: Size of an input
    :param hidden_size: Width of a layer
    :param n_layers: Number of layers
    :param horizon: Gates start with time constants of 1 to this many steps (Tallec and Ollivier, ICLR 2018)
    :param bias: Whether the gates have biases
    :param dropout: Dropout between layers, in training
    """

    layer_class: ClassVar[type[LSTMLayer | GRULayer]]

    def __init__(
        self,
        input_dim: int,
        hidden_size: int,
        n_layers: int = 1,
        horizon: int = 16,
        bias: bool = True,
        dropout: float = 0.0,
    ):
        super().__init__()
        self.output_dim, self.n_layers, self.dropout = hidden_size, n_layers, dropout
        self.state_dim = self.layer_class.n_parts * n_layers * hidden_size
        self.layers = nn.ModuleList(
            self.layer_class(size, hidden_size, bias, th.empty(hidden_size).uniform_(1, horizon).log())
            for size in [input_dim] + [hidden_size] * (n_layers - 1)
        )

    def parts(self, state: th.Tensor) -> tuple[th.Tensor, ...]:
        return state.reshape(len(state), self.n_layers, -1, self.output_dim).permute(2, 1, 0, 3).unbind()

    def _run(self, inputs: th.Tensor, state: th.Tensor, starts: th.Tensor | None) -> tuple[th.Tensor, th.Tensor]:
        after: list[th.Tensor] = []
        layer: Any
        for layer, part in zip(
            self.layers, state.chunk(self.n_layers, 1) if self.n_layers > 1 else [state], strict=True
        ):
            if after and self.dropout:
                inputs = F.dropout(inputs, self.dropout, self.training)
            inputs, part = layer.step(inputs, part) if starts is None else layer(inputs, part, starts)
            after.append(part)
        return inputs, th.cat(after, 1) if self.n_layers > 1 else after[0]

    def step(self, inputs: th.Tensor, state: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        return self._run(inputs, state, None)

    def forward(self, inputs: th.Tensor, state: th.Tensor, episode_starts: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        return self._run(inputs, state, episode_starts)


class LSTMMemory(GatedMemory):
    """An LSTM."""

    layer_class = LSTMLayer


class GRUMemory(GatedMemory):
    """A GRU."""

    layer_class = GRULayer
