"""Gated memories that run a whole batch of sequences, episode starts and all, in one fused call per layer."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch as th
from torch import nn
from torch.nn import functional as F

#: A pre-activation that drives a gate to exactly 0 or 1 in float32
PINNED = 1e4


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


class GatedMemory(Memory):
    """
    A stack of torch's recurrent cells.

    :param input_dim: Size of an input
    :param hidden_size: Width of a layer
    :param n_layers: Number of layers
    :param horizon: Gates start with time constants of 1 to this many steps (Tallec and Ollivier, ICLR 2018)
    :param bias: Whether the cells have biases
    :param dropout: Dropout between layers, in training
    """

    cell_class: ClassVar[Any]
    #: Tensors in the state of one layer, the output first
    n_parts: ClassVar[int]
    #: Which gates the reset channel and the hold channel shut (-1) or open (1)
    gate_signs: ClassVar[tuple[tuple[int, ...], tuple[int, ...]]]
    pinned: th.Tensor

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
        self.output_dim, self.dropout = hidden_size, dropout
        self.state_dim = self.n_parts * n_layers * hidden_size
        sizes = [input_dim] + [hidden_size] * (n_layers - 1)
        self.cells = nn.ModuleList(self.cell_class(size, hidden_size, bias=bias) for size in sizes)
        pinned = PINNED * th.tensor(self.gate_signs).T.repeat_interleave(hidden_size, 0)
        self.register_buffer("pinned", pinned, persistent=False)
        if bias:
            for cell in self.cells:
                keep = th.empty(hidden_size).uniform_(1, max(horizon, 1)).log()
                self._open_gates(cell.bias_ih.data.view(-1, hidden_size), keep)

    @abstractmethod
    def _open_gates(self, bias: th.Tensor, keep: th.Tensor) -> None:
        """Set the initial biases, (gates, width), given the logits of keeping the state."""

    def _channel_weights(self, cell: Any) -> th.Tensor:
        """Weights of the reset and hold channels, (gates * width, 2)."""
        return self.pinned

    @abstractmethod
    def _step(self, cell: Any, inputs: th.Tensor, state: tuple[th.Tensor, ...]) -> tuple[th.Tensor, ...]:
        """One step of one layer."""

    @abstractmethod
    def _fused(self, inputs: th.Tensor, state: list[th.Tensor], *options: Any) -> tuple[th.Tensor, ...]:
        """Torch's kernel for a whole sequence. Returns the outputs, then the parts of the state."""

    def parts(self, state: th.Tensor) -> tuple[th.Tensor, ...]:
        return state.reshape(len(state), -1, self.n_parts, self.output_dim).permute(2, 1, 0, 3).unbind()

    def step(self, inputs: th.Tensor, state: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        before = state.chunk(self.state_dim // self.output_dim, 1)
        after: tuple[th.Tensor, ...] = ()
        for cell in self.cells:
            if after and self.dropout:
                inputs = F.dropout(inputs, self.dropout, self.training)
            layer = self._step(cell, inputs, before[len(after) : len(after) + self.n_parts])
            inputs = layer[0]
            after += layer
        return inputs, th.cat(after, 1)

    def forward(self, inputs: th.Tensor, state: th.Tensor, episode_starts: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        before = (state * ~episode_starts[0, :, None]).split(self.output_dim, 1)
        later_starts = episode_starts.clone()
        later_starts[0] = False
        spacing = _Spacing(later_starts) if later_starts.any() else None
        after: list[th.Tensor] = []
        for cell in self.cells:
            if after and self.dropout:
                inputs = F.dropout(inputs, self.dropout, self.training)
            weights = [cell.weight_ih, cell.weight_hh, *([cell.bias_ih, cell.bias_hh] if cell.bias else [])]
            if spacing:
                inputs = spacing.stretch(inputs)
                weights[0] = th.cat([weights[0], self._channel_weights(cell)], 1)
            layer = [part[None].contiguous() for part in before[len(after) : len(after) + self.n_parts]]
            inputs, *layer = self._fused(inputs, layer, weights, cell.bias, 1, 0.0, th.is_grad_enabled(), False, False)
            if spacing:
                inputs = spacing.squeeze(inputs)
            # A hold step keeps the cell but not the output, which is therefore read at the last real step.
            after += [inputs[-1], *(part[0] for part in layer[1:])]
        return inputs, th.cat(after, 1)


class LSTMMemory(GatedMemory):
    """An LSTM. The state holds (h, c) of each layer in turn."""

    cell_class = nn.LSTMCell
    n_parts = 2
    # Gates: input, forget, candidate, output. With input and forget shut, c and h are exactly 0.
    gate_signs = ((-1, -1, 0, 0), (-1, 1, 0, 0))

    def _open_gates(self, bias: th.Tensor, keep: th.Tensor) -> None:
        bias[0], bias[1] = -keep, keep

    def _step(self, cell: Any, inputs: th.Tensor, state: tuple[th.Tensor, ...]) -> tuple[th.Tensor, ...]:
        return th.lstm_cell(inputs, state, cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh)

    def _fused(self, inputs: th.Tensor, state: list[th.Tensor], *options: Any) -> tuple[th.Tensor, ...]:
        return th.lstm(inputs, state, *options)


class GRUMemory(GatedMemory):
    """A GRU. The state holds h of each layer in turn."""

    cell_class = nn.GRUCell
    n_parts = 1
    # Gates: reset, update, candidate. With the first two shut, h = tanh(the candidate's input bias).
    gate_signs = ((-1, -1, 0), (0, 0, 0))

    def _open_gates(self, bias: th.Tensor, keep: th.Tensor) -> None:
        bias[1] = keep

    def _channel_weights(self, cell: Any) -> th.Tensor:
        if not cell.bias:
            return self.pinned
        # The reset channel cancels that bias, and its gradient with it.
        gates = 2 * self.output_dim
        return self.pinned - F.pad(cell.bias_ih[gates:, None], (0, 1, gates, 0))

    def _step(self, cell: Any, inputs: th.Tensor, state: tuple[th.Tensor, ...]) -> tuple[th.Tensor, ...]:
        return (th.gru_cell(inputs, state[0], cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh),)

    def _fused(self, inputs: th.Tensor, state: list[th.Tensor], *options: Any) -> tuple[th.Tensor, ...]:
        return th.gru(inputs, state[0], *options)
