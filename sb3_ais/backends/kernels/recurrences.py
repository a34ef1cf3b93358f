"""
The gated memories, on the sequences from ``first`` to ``last``. Step t of sequence s is row ``s * length + t``.

``gates`` comes with the inputs' share, is left activated, and is turned into its own gradient on the way back.
``state`` has a row per sequence, and goes from the first state to the last. ``carry`` is its gradient, which goes the
other way. ``before`` keeps the state that each step began from, which is 0 where ``starts`` is not.
"""

from sb3_ais.backends.kernels.maths import F, sigmoid, tanh
from sb3_ais.backends.kernels.native import Kernel, Matrix, Vector, helper
from sb3_ais.backends.kernels.product import multiply_rows, rows_of


@helper
def _begin(first: int, last: int, length: int, step: int, starts: Matrix, state: Matrix, before: Matrix) -> None:
    for sequence in range(first, last):
        row = sequence * length + step
        source, target, erased = state[sequence], before[row], starts[row][0] != 0
        for unit in range(before.width):
            target[unit] = F(0) if erased else source[unit]


@helper
def _cut(first: int, last: int, length: int, step: int, starts: Matrix, carry: Matrix) -> None:
    for sequence in range(first, last):
        grad = carry[sequence]
        for unit in range(carry.width if starts[sequence * length + step][0] else 0):
            grad[unit] = F(0)


@Kernel
def lstm(
    first: int, last: int, lengths: Vector, starts: Matrix, state: Matrix, gates: Matrix, before: Matrix, out: Matrix,
    panels: Matrix, squashed: Matrix,
) -> None:  # fmt: skip
    length, n = lengths[0], out.width
    for step in range(length):
        _begin(first, last, length, step, starts, state, before)
        sums = rows_of(gates, first * length + step, length)
        multiply_rows(last - first, rows_of(before, first * length + step, length), panels, sums, sums, 4 * n, False)
        for sequence in range(first, last):
            row = sequence * length + step
            gate, old, new, shown, h = gates[row], before[row], state[sequence], squashed[row], out[row]
            for unit in range(4 * n):
                half = F(1) if 2 * n <= unit < 3 * n else F(0.5)  # A tanh for the candidate, and else a sigmoid
                gate[unit] = half * tanh(half * gate[unit]) + (F(1) - half)
            for unit in range(n):
                cell = gate[n + unit] * old[n + unit] + gate[unit] * gate[2 * n + unit]
                size = tanh(cell)
                output = gate[3 * n + unit] * size
                new[unit], new[n + unit], shown[unit], h[unit] = output, cell, size, output


@Kernel
def lstm_back(
    first: int, last: int, lengths: Vector, starts: Matrix, carry: Matrix, gates: Matrix, before: Matrix, grads: Matrix,
    panels: Matrix, rounded: int, squashed: Matrix, zeros: Matrix,
) -> None:  # fmt: skip
    length, n = lengths[0], grads.width
    for step in range(length - 1, -1, -1):
        for sequence in range(first, last):
            row = sequence * length + step
            gate, old, carried, shown, grad = gates[row], before[row], carry[sequence], squashed[row], grads[row]
            for unit in range(n):
                write, keep, candidate, show = gate[unit], gate[n + unit], gate[2 * n + unit], gate[3 * n + unit]
                of_h, size, cell = carried[unit] + grad[unit], shown[unit], old[n + unit]
                of_cell = carried[n + unit] + of_h * show * (F(1) - size * size)
                gate[unit] = of_cell * candidate * write * (F(1) - write)
                gate[n + unit] = of_cell * cell * keep * (F(1) - keep)
                gate[2 * n + unit] = of_cell * write * (F(1) - candidate * candidate)
                gate[3 * n + unit] = of_h * size * show * (F(1) - show)
                carried[n + unit] = of_cell * keep
        of_gates = rows_of(gates, first * length + step, length)
        multiply_rows(last - first, of_gates, panels, rows_of(zeros, 0, 0), rows_of(carry, first, 1), n, rounded)
        _cut(first, last, length, step, starts, carry)


@Kernel
def gru(
    first: int, last: int, lengths: Vector, starts: Matrix, state: Matrix, gates: Matrix, before: Matrix, out: Matrix,
    panels: Matrix, own: Matrix, bias: Matrix,
) -> None:  # fmt: skip
    """``own`` gets the state's share of the gates, and then its gradient."""
    length, n = lengths[0], out.width
    for step in range(length):
        _begin(first, last, length, step, starts, state, before)
        states, sums = rows_of(before, first * length + step, length), rows_of(own, first * length + step, length)
        multiply_rows(last - first, states, panels, rows_of(bias, 0, 0), sums, 3 * n, False)
        for sequence in range(first, last):
            row = sequence * length + step
            gate, share, old, new, h = gates[row], own[row], before[row], state[sequence], out[row]
            for unit in range(2 * n):
                gate[unit] = sigmoid(gate[unit] + share[unit])
            for unit in range(n):
                candidate = tanh(gate[2 * n + unit] + gate[unit] * share[2 * n + unit])
                output = candidate + gate[n + unit] * (old[unit] - candidate)
                gate[2 * n + unit], new[unit], h[unit] = candidate, output, output


@Kernel
def gru_back(
    first: int, last: int, lengths: Vector, starts: Matrix, carry: Matrix, gates: Matrix, before: Matrix, grads: Matrix,
    panels: Matrix, rounded: int, own: Matrix,
) -> None:  # fmt: skip
    length, n = lengths[0], grads.width
    for step in range(length - 1, -1, -1):
        for sequence in range(first, last):
            row = sequence * length + step
            gate, share, old, carried, grad = gates[row], own[row], before[row], carry[sequence], grads[row]
            for unit in range(n):
                reset, keep, candidate, of_h = (
                    gate[unit],
                    gate[n + unit],
                    gate[2 * n + unit],
                    carried[unit] + grad[unit],
                )
                of_candidate = of_h * (F(1) - keep) * (F(1) - candidate * candidate)
                gate[unit] = of_candidate * share[2 * n + unit] * reset * (F(1) - reset)
                gate[n + unit] = of_h * (old[unit] - candidate) * keep * (F(1) - keep)
                gate[2 * n + unit], share[2 * n + unit], carried[unit] = of_candidate, of_candidate * reset, of_h * keep
            for unit in range(2 * n):
                share[unit] = gate[unit]
        sums = rows_of(carry, first, 1)
        multiply_rows(last - first, rows_of(own, first * length + step, length), panels, sums, sums, n, rounded)
        _cut(first, last, length, step, starts, carry)


@Kernel
def min_gru(
    first: int, last: int, lengths: Vector, starts: Matrix, state: Matrix, gates: Matrix, before: Matrix, out: Matrix
) -> None:
    length, n = lengths[0], out.width
    for sequence in range(first, last):
        for step in range(length):
            _begin(sequence, sequence + 1, length, step, starts, state, before)
            row = sequence * length + step
            gate, old, new, h = gates[row], before[row], state[sequence], out[row]
            for unit in range(n):
                keep, candidate = sigmoid(gate[unit]), tanh(gate[n + unit])
                output = candidate + keep * (old[unit] - candidate)
                gate[unit], gate[n + unit], new[unit], h[unit] = keep, candidate, output, output


@Kernel
def min_gru_back(
    first: int, last: int, lengths: Vector, starts: Matrix, carry: Matrix, gates: Matrix, before: Matrix, grads: Matrix
) -> None:
    length, n = lengths[0], grads.width
    for sequence in range(first, last):
        for step in range(length - 1, -1, -1):
            row = sequence * length + step
            gate, old, carried, grad = gates[row], before[row], carry[sequence], grads[row]
            for unit in range(n):
                keep, candidate, of_h = gate[unit], gate[n + unit], carried[unit] + grad[unit]
                gate[unit] = of_h * (old[unit] - candidate) * keep * (F(1) - keep)
                gate[n + unit], carried[unit] = of_h * (F(1) - keep) * (F(1) - candidate * candidate), of_h * keep
            _cut(sequence, sequence + 1, length, step, starts, carry)
