"""What a memory is, and the gated ones."""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any, ClassVar, cast

import torch as th
from torch import nn
from torch.nn import functional as F


def erase(state: th.Tensor, episode_starts: th.Tensor) -> th.Tensor:
    """Zero the rows whose episode starts. A product with 0 would let a NaN live on."""
    return state.masked_fill(episode_starts.bool().reshape(-1, 1), 0.0)


def scan(step: Any, inputs: th.Tensor, state: th.Tensor, episode_starts: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """Do ``Memory.forward`` by calling ``step(inputs, state)`` once for each time."""
    outputs = []
    for step_inputs, starts in zip(inputs, episode_starts, strict=True):
        output, state = step(step_inputs, erase(state, starts))
        outputs.append(output)
    return th.stack(outputs), state


class Memory(nn.Module, ABC):
    """
    A recurrence with a flat state, (batch, state_dim), that is all zeros when an episode starts.

    A subclass is built as ``cls(input_dim, hidden_size, **lstm_kwargs)``. It sets the two sizes, and defines ``step``.
    """

    state_dim: int
    output_dim: int

    @abstractmethod
    def step(self, inputs: th.Tensor, state: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """Take one step from inputs (batch, input_dim). Return the output and the next state."""

    def forward(self, inputs: th.Tensor, state: th.Tensor, episode_starts: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """
        Run sequences, one step at a time unless a subclass knows better.

        :param inputs: (time, batch, input_dim)
        :param state: The state before the first step
        :param episode_starts: True where the state is erased before the step, (time, batch)
        :return: Outputs, (time, batch, output_dim), and the last state
        """
        return scan(self.step, inputs, state, episode_starts)

    def parts(self, state: th.Tensor) -> tuple[th.Tensor, ...]:
        """Unpack a state into arrays of shape (layers, batch, width)."""
        return (state[None],)


class LSTMLayer(Memory):
    """
    The state is h beside c. The weights of the inputs and of h are one matrix.

    :param keep: For each unit, the initial logit of keeping its state
    """

    bias: th.Tensor

    def __init__(self, input_dim: int, width: int, bias: bool, keep: th.Tensor):
        super().__init__()
        self.input_dim, self.output_dim, self.state_dim = input_dim, width, 2 * width
        self.weight = nn.Parameter(th.empty(input_dim + width, 4 * width).uniform_(-(width**-0.5), width**-0.5))
        if bias:  # Of the input gate, the forget gate, the candidate and the output gate
            self.bias = nn.Parameter(th.cat([-keep, keep, th.zeros(2 * width)]))
        else:
            self.register_buffer("bias", th.zeros(4 * width), persistent=False)

    def step(self, inputs: th.Tensor, state: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        of_inputs, of_h = self.weight.split([self.input_dim, self.output_dim])
        return self._cell(of_h, th.addmm(self.bias, inputs, of_inputs), state)

    def forward(self, inputs: th.Tensor, state: th.Tensor, episode_starts: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        of_inputs, of_h = self.weight.split([self.input_dim, self.output_dim])
        return scan(partial(self._cell, of_h), inputs @ of_inputs + self.bias, state, episode_starts)

    def _cell(self, weight: th.Tensor, gates: th.Tensor, state: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        h, c = state.chunk(2, 1)
        write, keep, candidate, show = th.addmm(gates, h, weight).chunk(4, 1)
        c = th.addcmul(keep.sigmoid() * c, write.sigmoid(), candidate.tanh())
        h = show.sigmoid() * c.tanh()
        return h, th.cat([h, c], 1)


class GRULayer(Memory):
    """The state is h. The arguments are those of ``LSTMLayer``."""

    def __init__(self, input_dim: int, width: int, bias: bool, keep: th.Tensor):
        super().__init__()
        self.input_dim, self.output_dim, self.state_dim = input_dim, width, width
        self.cell = nn.GRUCell(input_dim, width, bias)
        if bias:
            self.cell.bias_ih.data[width : 2 * width] = keep

    def step(self, inputs: th.Tensor, state: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        state = self.cell(inputs, state)
        return state, state

    def forward(self, inputs: th.Tensor, state: th.Tensor, episode_starts: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        return scan(self._cell, F.linear(inputs, self.cell.weight_ih, self.cell.bias_ih), state, episode_starts)

    def _cell(self, gates: th.Tensor, h: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        sizes = [2 * self.state_dim, self.state_dim]
        new, old = gates.split(sizes, 1), F.linear(h, self.cell.weight_hh, self.cell.bias_hh).split(sizes, 1)
        reset, keep = (new[0] + old[0]).sigmoid().chunk(2, 1)
        h = th.addcmul(new[1], reset, old[1]).tanh().lerp(h, keep)
        return h, h


class MinGRULayer(Memory):
    """
    A GRU whose gates see only the inputs (Feng et al., "Were RNNs All We Needed?", 2024), with a bounded candidate.

    The state is h. The arguments are those of ``LSTMLayer``.
    """

    bias: th.Tensor

    def __init__(self, input_dim: int, width: int, bias: bool, keep: th.Tensor):
        super().__init__()
        self.input_dim, self.output_dim, self.state_dim = input_dim, width, width
        self.weight = nn.Parameter(th.empty(input_dim, 2 * width).uniform_(-(width**-0.5), width**-0.5))
        if bias:  # Of the gate and the candidate
            self.bias = nn.Parameter(th.cat([keep, th.zeros(width)]))
        else:
            self.register_buffer("bias", th.zeros(2 * width), persistent=False)

    def step(self, inputs: th.Tensor, state: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        keep, candidate = th.addmm(self.bias, inputs, self.weight).chunk(2, 1)
        state = candidate.tanh().lerp(state, keep.sigmoid())
        return state, state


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

    layer_class: ClassVar[type[LSTMLayer | GRULayer | MinGRULayer]]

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
        self.layers: Any = nn.ModuleList(
            self.layer_class(size, hidden_size, bias, th.empty(hidden_size).uniform_(1, horizon).log())
            for size in [input_dim] + [hidden_size] * (n_layers - 1)
        )
        self.state_dim = n_layers * cast(Memory, self.layers[0]).state_dim

    def parts(self, state: th.Tensor) -> tuple[th.Tensor, ...]:
        return state.reshape(len(state), self.n_layers, -1, self.output_dim).permute(2, 1, 0, 3).unbind()

    def _run(self, inputs: th.Tensor, state: th.Tensor, starts: th.Tensor | None) -> tuple[th.Tensor, th.Tensor]:
        after: list[th.Tensor] = []
        for layer, part in zip(self.layers, state.chunk(self.n_layers, 1), strict=True):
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


class MinGRUMemory(GatedMemory):
    """A minimal GRU."""

    layer_class = MinGRULayer
