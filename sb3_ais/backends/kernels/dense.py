"""
An LSTM layer, forward and backward, and a dense layer, with the matrix product that they share.

A step of a recurrence multiplies a few rows by a whole weight matrix. BLAS libraries repack that matrix on every call,
which then costs more than the product; ``add_product`` reads it in place. It is in this file because Numba's cache
does not notice a change in another one.

These kernels call each other, so they take no ``fastmath`` (see ``sb3_ais._jit``). They spell out which products are
fused and in what order sums are taken, and the tiles' width changes no bit of a result.
"""

from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sb3_ais._jit import cpu_features, njit

#: Columns of a tile. Four wide rows fill half of the vector registers; narrow tiles serve the edge of a matrix.
WIDE, NARROW = (64, 16) if "+avx512f" in cpu_features() else (16, 8)
#: Terms summed per pass over a tile, so that its slice of the right-hand matrix stays in cache
DEPTH = 128

compiled = njit(error_model="numpy")
F = np.float32
IDENTITY, TANH, RELU = range(3)


def _fuse(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """Emit ``a * b + c`` on floats or vectors of them: one instruction, where the CPU has it."""
    name = "llvm.fmuladd." + (f"v{a.type.count}f32" if isinstance(a.type, ir.VectorType) else "f32")
    return builder.call(
        cgutils.get_or_insert_function(builder.module, ir.FunctionType(a.type, [a.type] * 3), name), [a, b, c]
    )


def _load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=4, typ=kind)


@intrinsic
def _fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """``a * b + c`` in float32."""
    return types.float32(*[types.float32] * 3), lambda _, builder, __, args: _fuse(builder, *args)


def _make_tile(n_rows: int, lanes: int) -> Any:
    """``c[:n_rows, :lanes] += a[:n_rows, :depth] @ b[:depth, :lanes]``, from addresses and strides in bytes."""

    @intrinsic
    def tile(_: Any, a: Any, a_row: Any, a_term: Any, b: Any, b_term: Any, c: Any, c_row: Any, depth: Any) -> Any:
        def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
            a, a_row, a_term, b, b_term, c, c_row, depth = args
            vector = ir.VectorType(ir.FloatType(), lanes)
            load = partial(_load, builder)

            def offset(address: Any, stride: Any, index: Any) -> Any:
                return builder.add(address, builder.mul(stride, index))

            rows = [a.type(row) for row in range(n_rows)]
            sums = [cgutils.alloca_once_value(builder, load(offset(c, c_row, row), vector)) for row in rows]
            with cgutils.for_range(builder, depth) as term:
                right = load(offset(b, b_term, term.index), vector)
                for row, total in zip(rows, sums, strict=True):
                    left = load(offset(offset(a, a_row, row), a_term, term.index), ir.FloatType())
                    first = builder.insert_element(vector(None), left, ir.IntType(32)(0))
                    spread = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), lanes)(None))
                    builder.store(_fuse(builder, spread, right, builder.load(total)), total)
            for row, total in zip(rows, sums, strict=True):
                builder.store(
                    builder.load(total), builder.inttoptr(offset(c, c_row, row), vector.as_pointer()), align=4
                )

        return types.void(*[types.int64] * 8), generate

    return tile


_wide_4, _wide_1, _narrow_4, _narrow_1 = (_make_tile(rows, lanes) for lanes in (WIDE, NARROW) for rows in (4, 1))


@compiled
def _empty(rows: int, columns: int) -> np.ndarray:
    """A matrix that starts on a cache line; vector loads that straddle two run at half speed."""
    store = np.empty(rows * columns + 16, F)
    skip = (-np.int64(store.ctypes.data) % 64) // 4
    return store[skip : skip + rows * columns].reshape(rows, columns)


@compiled
def _zeros(rows: int, columns: int) -> np.ndarray:
    matrix = _empty(rows, columns)
    matrix.fill(0)
    return matrix


# The tiles know only addresses. Their arrays are arguments here, which the caller keeps alive.
@compiled
def _add_tiles(a: np.ndarray, flip: bool, b: np.ndarray, c: np.ndarray) -> None:
    """``add_product`` for the columns that fill whole tiles."""
    a_row, a_term = (4, a.strides[0]) if flip else (a.strides[0], 4)
    b_term, c_row = b.strides[0], c.strides[0]
    for start in range(0, len(b), DEPTH):
        depth = min(DEPTH, len(b) - start)
        for top in range(0, len(c), 64):
            bottom = min(top + 64, len(c))
            column = 0
            while column + NARROW <= c.shape[1]:
                wide = column + WIDE <= c.shape[1]
                right = np.int64(b.ctypes.data) + start * b_term + 4 * column
                row = top
                while row < bottom:
                    left = np.int64(a.ctypes.data) + start * a_term + row * a_row
                    out = np.int64(c.ctypes.data) + row * c_row + 4 * column
                    four = row + 4 <= bottom
                    if wide and four:
                        _wide_4(left, a_row, a_term, right, b_term, out, c_row, depth)
                    elif wide:
                        _wide_1(left, a_row, a_term, right, b_term, out, c_row, depth)
                    elif four:
                        _narrow_4(left, a_row, a_term, right, b_term, out, c_row, depth)
                    else:
                        _narrow_1(left, a_row, a_term, right, b_term, out, c_row, depth)
                    row += 4 if four else 1
                column += WIDE if wide else NARROW


@compiled
def add_product(a: np.ndarray, flip: bool, b: np.ndarray, c: np.ndarray) -> None:
    """``c += (a.T if flip else a) @ b``, for C-contiguous float32 matrices."""
    if (a.shape[::-1] if flip else a.shape) != (len(c), len(b)) or b.shape[1] != c.shape[1]:
        raise ValueError("The shapes of a matrix product do not match.")
    _add_tiles(a, flip, b, c)
    rest = c.shape[1] % NARROW
    if rest:
        done = c.shape[1] - rest
        right, out = _zeros(len(b), NARROW), _zeros(len(c), NARROW)
        for term in range(len(b)):
            for column in range(rest):
                right[term, column] = b[term, done + column]
        for row in range(len(c)):
            for column in range(rest):
                out[row, column] = c[row, done + column]
        _add_tiles(a, flip, right, out)
        for row in range(len(c)):
            for column in range(rest):
                c[row, done + column] = out[row, column]


@compiled
def _transposed(matrix: np.ndarray) -> np.ndarray:
    rows, columns = matrix.shape
    out = _empty(columns, rows)
    source, target = matrix.reshape(-1), out.reshape(-1)
    # In square blocks, so that each cache line is fetched once. Unsigned indices skip Numba's test for negative ones.
    for top in range(0, rows, 16):
        for left in range(0, columns, 16):
            for column in range(left, min(left + 16, columns)):
                for row in range(top, min(top + 16, rows)):
                    target[np.uint64(column * rows + row)] = source[np.uint64(row * columns + column)]
    return out


@njit(inline="always")
def _tanh(x: Any) -> Any:
    """Lambert's continued fraction, which vectorises where libm's call does not. Its error is below 1e-6."""
    x = F(-9) if x < F(-9) else F(9) if x > F(9) else x
    s = x * x
    top = _fma(_fma(_fma(F(78), s, F(75075)), s, F(18378360)), s, F(1571349780))
    top = _fma(_fma(top, s, F(45831035250)), s, F(316234143225))
    low = _fma(_fma(_fma(s + F(3003), s, F(1351350)), s, F(192972780)), s, F(9820936125))
    low = _fma(_fma(low, s, F(151242416325)), s, F(316234143225))
    return x * top / low


@njit(inline="always")
def _sigmoid(x: Any) -> Any:
    return _fma(F(0.5), _tanh(F(0.5) * x), F(0.5))


@compiled
def _affine(inputs: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    out = _empty(len(inputs), len(bias))
    for index in range(len(out)):
        row = out[index]
        for column in range(len(bias)):
            row[column] = bias[column]
    add_product(inputs, False, weight, out)
    return out


@compiled
def _product(a: np.ndarray, flip: bool, b: np.ndarray) -> np.ndarray:
    out = _zeros(a.shape[1] if flip else len(a), b.shape[1])
    add_product(a, flip, b, out)
    return out


@compiled
def _column_sums(matrix: np.ndarray) -> np.ndarray:
    sums = np.zeros(matrix.shape[1], F)
    for index in range(len(matrix)):
        row = matrix[index]
        for column in range(len(row)):
            sums[column] += row[column]
    return sums


@compiled
def linear_forward(inputs: np.ndarray, weight: np.ndarray, bias: np.ndarray, activation: int) -> np.ndarray:
    """``activation(inputs @ weight + bias)``, for C-contiguous float32 matrices."""
    out = _affine(inputs, weight, bias)
    flat = out.reshape(-1)
    if activation == TANH:
        for index in range(len(flat)):
            flat[index] = _tanh(flat[index])
    elif activation == RELU:
        for index in range(len(flat)):
            flat[index] = F(0) if flat[index] < 0 else flat[index]
    return out


@compiled
def _cell(gates: np.ndarray, before: np.ndarray, h: np.ndarray, c: np.ndarray) -> None:
    """Apply the gates' activations in place, and write h and c. Gates: input, forget, candidate, output."""
    width = len(h)
    i, f, g, o = gates[:width], gates[width : 2 * width], gates[2 * width : 3 * width], gates[3 * width :]
    for gate in (i, f, o):
        for unit in range(width):
            gate[unit] = _sigmoid(gate[unit])
    for unit in range(width):
        g[unit] = _tanh(g[unit])
    for unit in range(width):
        c[unit] = f[unit] * before[unit] + i[unit] * g[unit]
    for unit in range(width):
        h[unit] = o[unit] * _tanh(c[unit])


@compiled
def lstm_forward(
    inputs: np.ndarray, state: np.ndarray, weight: np.ndarray, bias: np.ndarray, starts: np.ndarray
) -> tuple[np.ndarray, ...]:
    """
    Run a layer over sequences.

    :param inputs: Time-major and flat, (time * batch, input_dim)
    :param state: h and c side by side, (batch, 2 * width)
    :param weight: The inputs' weights above those of h, (input_dim + width, 4 * width)
    :param bias: (4 * width,)
    :param starts: True where the state is erased first, (time * batch,)
    :return: The outputs, the last state, then what ``lstm_backward`` needs: the gates, and h and c before each step
    """
    batch, width, input_dim = len(state), state.shape[1] // 2, inputs.shape[1]
    if state.shape[1] * 2 != len(bias) or len(starts) != len(inputs) or len(inputs) % batch:
        raise ValueError("The state does not fit the LSTM or the batch.")
    gates = _affine(inputs, weight[:input_dim], bias)
    outputs, hs, cs = _empty(len(inputs), width), _zeros(len(inputs), width), _zeros(len(inputs), width)
    state = state.copy()
    for first in range(0, len(inputs), batch):
        for env in range(batch):
            if not starts[first + env]:
                h, c, h_now, c_now = hs[first + env], cs[first + env], state[env, :width], state[env, width:]
                for unit in range(width):
                    h[unit], c[unit] = h_now[unit], c_now[unit]
        add_product(hs[first : first + batch], False, weight[input_dim:], gates[first : first + batch])
        for env in range(batch):
            output, h_now = outputs[first + env], state[env, :width]
            _cell(gates[first + env], cs[first + env], h_now, state[env, width:])
            for unit in range(width):
                output[unit] = h_now[unit]
    return outputs, state, gates, hs, cs


@compiled
def _cell_backward(gates: np.ndarray, before: np.ndarray, dh: np.ndarray, dc: np.ndarray, out: np.ndarray) -> None:
    """Write the gradient of the pre-activations, and carry ``dc`` one step back. ``dh`` is used up."""
    width = len(dh)
    i, f, g, o = gates[:width], gates[width : 2 * width], gates[2 * width : 3 * width], gates[3 * width :]
    di, df, dg, do = out[:width], out[width : 2 * width], out[2 * width : 3 * width], out[3 * width :]
    for unit in range(width):
        do[unit] = _tanh(f[unit] * before[unit] + i[unit] * g[unit])
    for unit in range(width):
        squashed = do[unit]
        dc[unit] += dh[unit] * o[unit] * (F(1) - squashed * squashed)
        do[unit] = dh[unit] * squashed * o[unit] * (F(1) - o[unit])
    for unit in range(width):
        di[unit] = dc[unit] * g[unit] * i[unit] * (F(1) - i[unit])
        dg[unit] = dc[unit] * i[unit] * (F(1) - g[unit] * g[unit])
    for unit in range(width):
        df[unit] = dc[unit] * before[unit] * f[unit] * (F(1) - f[unit])
        dc[unit] *= f[unit]
        dh[unit] = 0


@compiled
def lstm_backward(
    grad: np.ndarray,
    state_grad: np.ndarray,
    inputs: np.ndarray,
    weight: np.ndarray,
    starts: np.ndarray,
    gates: np.ndarray,
    hs: np.ndarray,
    cs: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """From the gradients of the outputs and the last state, those of the inputs, first state, weight and bias."""
    batch, width, input_dim = len(state_grad), hs.shape[1], inputs.shape[1]
    recurrent = _transposed(weight[input_dim:])
    gate_grad, weight_grad = _empty(len(gates), 4 * width), _zeros(len(weight), 4 * width)
    dh, dc = state_grad[:, :width].copy(), state_grad[:, width:].copy()
    for first in range(len(inputs) - batch, -1, -batch):
        for env in range(batch):
            carried, direct = dh[env], grad[first + env]
            for unit in range(width):
                carried[unit] += direct[unit]
            _cell_backward(gates[first + env], cs[first + env], carried, dc[env], gate_grad[first + env])
        add_product(gate_grad[first : first + batch], False, recurrent, dh)
        for env in range(batch):
            if starts[first + env]:
                dh[env], dc[env] = 0, 0
    add_product(hs, True, gate_grad, weight_grad[input_dim:])
    add_product(inputs, True, gate_grad, weight_grad[:input_dim])
    input_grad = _product(gate_grad, False, _transposed(weight[:input_dim]))
    return input_grad, np.hstack((dh, dc)), weight_grad, _column_sums(gate_grad)
