"""The gated memories on a tape."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sb3_ais.backends.cpu import operations as ops
from sb3_ais.backends.cpu.tape import Node, Tape, Weight, repeated, require
from sb3_ais.backends.kernels import recurrences
from sb3_ais.networks.memory import GRULayer, LSTMLayer, MinGRULayer


def _recur(
    tape: Tape, gates: Node, state: Node, width: int, kernels: tuple[Any, Any], own: Weight | None, *extras: Any
) -> tuple[Node, np.ndarray]:
    """
    Record a recurrence. Return its outputs, and the states that its steps began from.

    :param state: It becomes the last state. Any gradient that it has is taken for that one's, and becomes the first's.
    :param own: The weights of the state in the gates
    :param extras: The kernel's further arguments, and those on the way back
    """
    require(not own or own.value.shape == (width, gates.width))
    out, before, starts = tape.node(width, gates), tape.matrix(state.width), tape.input("starts", 1).value
    out.live |= state.live or bool(own and own.grad is not None)
    panels = [tape.panels(own.value, gates)] if own else []
    tape.call(kernels[0], state, tape.length, starts, state.value, gates.value, before, out.value, *panels, *extras[0])

    def back() -> None:
        if state.grad is None:
            ops.copy(tape, state, *tape.into(state))
        panels = tape.panels_back(own.value, gates) if own else []
        gates.grad = gates.value
        tape.call(kernels[1], state, tape.length, starts, state.grad, gates.grad, before, out.grad, *panels, *extras[1])

    tape.on_the_way_back(out, back)
    return out, before[:, :width]


def _sum_own(tape: Tape, out: Node, before: np.ndarray, grads: np.ndarray, own: Weight) -> None:
    if own.grad is not None:
        tape.on_the_way_back(out, lambda: tape.sum_outer(out, before, grads, own.grad, own))


def _lstm(tape: Tape, layer: LSTMLayer, inputs: list[Node], state: Node) -> Node:
    weight, width = tape.weight(layer.weight), layer.output_dim
    gates = ops.linear(tape, inputs, weight.rows(0, layer.input_dim), tape.weight(layer.bias))
    own, squashed, kernels = (
        weight.rows(layer.input_dim, width),
        tape.matrix(width),
        (recurrences.lstm, recurrences.lstm_back),
    )
    require((gates.width, state.width) == (4 * width, 2 * width))
    out, before = _recur(tape, gates, state, width, kernels, own, [squashed], [squashed, ops.zeros(width)])
    _sum_own(tape, out, before, gates.value, own)
    return out


def _gru(tape: Tape, layer: GRULayer, inputs: list[Node], state: Node) -> Node:
    cell, width = layer.cell, layer.output_dim
    weight, own = (tape.weight(part).view(np.transpose) for part in (cell.weight_ih, cell.weight_hh))
    bias, own_bias = (tape.weight(part) if cell.bias else None for part in (cell.bias_ih, cell.bias_hh))
    gates, shares = ops.linear(tape, inputs, weight, bias), tape.matrix(3 * width)
    start = repeated(own_bias.value) if own_bias else ops.zeros(3 * width)
    require(gates.width == start.shape[1] == 3 * state.width == 3 * width)
    out, before = _recur(
        tape, gates, state, width, (recurrences.gru, recurrences.gru_back), own, [shares, start], [shares]
    )
    out.live |= bool(own_bias and own_bias.grad is not None)
    _sum_own(tape, out, before, shares, own)
    tape.on_the_way_back(out, lambda: ops.sum_bias(tape, out, shares, own_bias))
    return out


def _min_gru(tape: Tape, layer: MinGRULayer, inputs: list[Node], state: Node) -> Node:
    gates = ops.linear(tape, inputs, tape.weight(layer.weight), tape.weight(layer.bias))
    require(gates.width == 2 * state.width == 2 * layer.output_dim)
    return _recur(tape, gates, state, layer.output_dim, (recurrences.min_gru, recurrences.min_gru_back), None, [], [])[
        0
    ]


#: For each class of layer, what records it: from its inputs and its state to its outputs
LAYERS: dict[type, Callable[[Tape, Any, list[Node], Node], Node]] = {
    LSTMLayer: _lstm,
    GRULayer: _gru,
    MinGRULayer: _min_gru,
}
