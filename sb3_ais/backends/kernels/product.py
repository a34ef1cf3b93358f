"""
The matrix product.

BLAS libraries repack the right-hand matrix on every call, which for the few rows of a recurrence's step costs more than
the product, and they sum in an order that depends on the threads. Here weights are packed once into *panels* of
``LANES`` columns, and each entry is summed from its first term to its last, whatever the tiles.

Where the CPU multiplies bfloat16 twice as fast, the factors of a *gradient* are rounded to that, and summed in float32.
Two terms then share the place of one float, so the same loops serve.
"""

from functools import partial, reduce
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from sb3_ais.backends.kernels.native import I64, Kernel, Matrix, Vector, helper, pointer, stack_space

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
#: Two vectors of the CPU that Numba compiles for, and keys its cache by
LANES = 32 if "+avx512f" in _FEATURES else 16
#: AMD's have twice the rate. Intel's, which also have AMX, gain nothing.
FAST_BFLOAT16 = "+avx512bf16" in _FEATURES and "+amx-bf16" not in _FEATURES
#: Rows that share a pass over the panels, so that they stay in the second cache
BLOCK = 144
_I32, _FLOAT = ir.IntType(32), ir.FloatType()


def _load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=4, typ=kind)


def _store(builder: Any, value: Any, address: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=4)


def _offset(builder: Any, address: Any, stride: Any, index: Any) -> Any:
    return builder.add(address, builder.mul(stride, I64(index) if isinstance(index, int) else index))


def _add_pairs(builder: Any, left: Any, right: Any, total: Any) -> Any:
    """Add to each float the dot product of two pairs of bfloat16."""
    floats, pairs = ir.VectorType(_FLOAT, 16), ir.VectorType(_I32, 16)
    kind = ir.FunctionType(floats, [floats, pairs, pairs])
    function, halves = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx512bf16.dpbf16ps.512"), []
    for start in (0, 16):
        lanes = ir.VectorType(_I32, 16)(list(range(start, start + 16)))
        a, b, c = (builder.shuffle_vector(vector, vector, lanes) for vector in (left, right, total))
        halves.append(builder.call(function, [c, builder.bitcast(a, pairs), builder.bitcast(b, pairs)]))
    return builder.shuffle_vector(halves[0], halves[1], ir.VectorType(_I32, 32)(list(range(32))))


def _emit_tile(builder: Any, n_rows: int, n_panels: int, paired: int, args: Any) -> None:
    depth, a, a_row, a_term, b, b_panel, b_term, start, start_row, c, c_row = args
    vector, at = ir.VectorType(_FLOAT, LANES), partial(_offset, builder)
    kind = ir.FunctionType(vector, [vector] * 3)
    fuse = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{LANES}f32")
    places = [(row, panel) for row in range(n_rows) for panel in range(n_panels)]
    firsts = [_load(builder, at(at(start, start_row, row), I64(4 * LANES), panel), vector) for row, panel in places]
    sums = [cgutils.alloca_once_value(builder, first) for first in firsts]
    with cgutils.for_range(builder, depth) as term:
        for (row, panel), total in zip(places, sums, strict=True):
            left = _load(builder, at(at(a, a_row, row), a_term, term.index), _FLOAT)
            left = builder.insert_element(vector(None), left, _I32(0))
            left = builder.shuffle_vector(left, left, ir.VectorType(_I32, LANES)(None))
            right = _load(builder, at(at(b, b_panel, panel), b_term, term.index), vector)
            operands = left, right, builder.load(total)
            builder.store(_add_pairs(builder, *operands) if paired else builder.call(fuse, operands), total)
    for (row, panel), total in zip(places, sums, strict=True):
        _store(builder, builder.load(total), at(at(c, c_row, row), I64(4 * LANES), panel))


@intrinsic
def _tile(_: Any, n_rows: Any, n_panels: Any, paired: Any, arguments: Any) -> Any:
    """``_product`` in registers. Eight sums or more keep the CPU busy, and twelve are all that fit."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
        for shape in ((6, 1), (4, 1), (1, 4), (1, 1)):
            for form in [(*shape, 0), (*shape, 1)][: 1 + FAST_BFLOAT16]:
                fits = (builder.icmp_signed("==", given, I64(own)) for given, own in zip(args, form, strict=False))
                with builder.if_then(reduce(builder.and_, fits)):
                    _emit_tile(builder, *form, cgutils.unpack_tuple(builder, args[3]))

    return types.void(*[types.int64] * 3, types.UniTuple(types.int64, 11)), generate


@intrinsic
def copy_floats(_: Any, source: Any, target: Any, count: Any) -> Any:
    """Copy floats from one address to another."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
        source, target = (builder.inttoptr(address, _FLOAT.as_pointer()) for address in args[:2])
        cgutils.raw_memcpy(builder, target, source, args[2], 4)

    return types.void(*[types.int64] * 3), generate


@Kernel
def _product(
    m: int, n: int, k: int, a: int, a_row: int, a_term: int, b: int, b_panel: int, b_term: int,
    start: int, start_row: int, c: int, c_row: int, paired: int,
) -> None:  # fmt: skip
    """``c = start + a @ b``, (m, k) by (k, n), from addresses and strides in bytes. It reads whole panels of b."""
    spare = stack_space(6 * 4 * 32)
    passes = 1 + k // (288 if a_term == 4 else 160)  # So that a panel's share stays in the first cache
    for turn in range(passes):
        term = k * turn // passes
        depth = k * (turn + 1) // passes - term
        top = 0
        while top < m:
            bottom = top + 1 if m - top < 4 else min(top + BLOCK, m - m % 2)
            column = 0
            while column < n:
                panels = 4 if bottom == top + 1 and column + 4 * LANES <= n else 1
                right, row = b + term * b_term + column // LANES * b_panel, top
                while row < bottom:
                    rows = 1 if bottom - row < 4 else 4 if bottom - row == 4 or bottom - row == 8 else 6
                    left, out = a + term * a_term + row * a_row, c + row * c_row + 4 * column
                    sums, stride = (out, c_row) if turn else (start + row * start_row + 4 * column, start_row)
                    target, target_row, edge = out, c_row, rows if column + LANES > n else 0
                    for index in range(edge):
                        copy_floats(sums + index * stride, spare + index * 4 * LANES, n - column)
                    if edge:
                        sums, stride, target, target_row = spare, 4 * LANES, spare, 4 * LANES
                    _tile(
                        rows, panels, paired,
                        (depth, left, a_row, a_term, right, b_panel, b_term, sums, stride, target, target_row),
                    )  # fmt: skip
                    for index in range(edge):
                        copy_floats(spare + index * 4 * LANES, out + index * c_row, n - column)
                    row += rows
                column += panels * LANES
            top = bottom


def _by_name(kernel: Kernel, n_arguments: int) -> Any:
    """Kernels call a product by its name, or each would compile a copy."""
    name = f"sb3_ais{kernel.function.__name__}"
    binding.add_symbol(name, kernel.compiled(*[None] * n_arguments).address)
    return types.ExternalFunction(name, types.void(*[types.int64] * n_arguments))


product = _by_name(_product, 14)


@helper
def _rounded(bits: Any) -> Any:
    return np.uint32(bits + np.uint32(0x8000))


@helper
def _pair_rows(source: int, stride: int, height: int, width: int, target: int, target_stride: int) -> None:
    """Round rows to bfloat16, and put each two side by side. The target may be the source."""
    for row in range(0, height, 2):
        low, out = pointer(source + row * stride, np.uint32), pointer(target + row // 2 * target_stride, np.uint32)
        high, kept = pointer(source + min(row + 1, height - 1) * stride, np.uint32), 0xFFFF0000 * (row + 1 < height)
        for column in range(width):
            out[column] = _rounded(low[column]) >> np.uint32(16) | _rounded(high[column]) & np.uint32(kept)


@Kernel
def _rounded_product(
    m: int, n: int, k: int, a: int, a_row: int, a_term: int, b: int, b_panel: int, b_term: int,
    start: int, start_row: int, c: int, c_row: int, by_rows: int,
) -> None:  # fmt: skip
    """``_product`` in bfloat16. The terms of a and b are rows and n is at most 128, or else b is paired already."""
    left, right = stack_space(4 * 144 * 144), stack_space(4 * 144 * 144)
    for term in range(0, max(k, 1), 256):
        depth = min(256, k - term)
        for top in range(0, m, BLOCK):
            rows, first, out = min(BLOCK, m - top), a + top * a_row + term * a_term, c + top * c_row
            sums, stride = (out, c_row) if term else (start + top * start_row, start_row)
            if by_rows:
                _pair_rows(first, a_term, depth, rows, left, 4 * 144)
                _pair_rows(b + term * b_term, b_term, depth, n, right, 4 * 144)
                product(
                    rows, n, (depth + 1) // 2, left, 4, 4 * 144, right, b_panel, 4 * 144, sums, stride, out, c_row, 1
                )
                continue
            for row in range(rows):
                source, target = pointer(first + row * a_row, np.uint32), pointer(left + 4 * 144 * row, np.uint16)
                for column in range(depth):
                    target[column] = _rounded(source[column]) >> np.uint32(16)
                target[depth] = 0
            panels = b + term // 2 * b_term
            product(rows, n, (depth + 1) // 2, left, 4 * 144, 4, panels, b_panel, b_term, sums, stride, out, c_row, 1)


rounded_product = _by_name(_rounded_product, 14) if FAST_BFLOAT16 else product


@helper
def multiply_rows(count: int, a: Any, panels: Matrix, start: Any, out: Any, width: int, rounded: int) -> None:
    """``out = start + a @ panels`` for ``count`` rows. Each of the others is the address of a row and a stride."""
    left, right, sums = (a[0], a[1], 4), (panels.address, panels.stride, 4 * LANES), start + out
    if rounded:
        rounded_product(count, width, panels.width // LANES, *left, *right, *sums, 0)
    else:
        product(count, width, panels.width // LANES, *left, *right, *sums, 0)


@helper
def rows_of(matrix: Matrix, first: int, step: int) -> tuple[int, int]:
    return matrix.address + first * matrix.stride, step * matrix.stride


@Kernel
def multiply(first: int, last: int, inputs: Matrix, panels: Matrix, start: Matrix, out: Matrix, rounded: int) -> None:
    """``out = start + inputs @ panels``."""
    a, sums, c = rows_of(inputs, first, 1), rows_of(start, first, 1), rows_of(out, first, 1)
    multiply_rows(last - first, a, panels, sums, c, out.width, rounded)


@Kernel
def add_outer(
    first: int, last: int, a: Matrix, b: Matrix, out: Matrix, zeros: Matrix, going_on: Vector, rounded: int
) -> None:
    """``out = a.T @ b`` over these rows, or ``+=`` if ``going_on``. The memory of b must fill whole panels."""
    start, left, right = out if going_on[0] else zeros, rows_of(a, first, 1), rows_of(b, first, 1)
    shape, sums = (a.width, b.width, last - first), (start.address, start.stride, out.address, out.stride)
    if rounded:
        rounded_product(*shape, left[0], 4, left[1], right[0], 4 * LANES, right[1], *sums, 1)
    else:
        product(*shape, left[0], 4, left[1], right[0], 4 * LANES, right[1], *sums, 0)


@intrinsic
def _copy_square(_: Any, source: Any, stride: Any, target: Any, flip: Any) -> Any:
    """Copy eight rows of eight floats into a panel, transposed if ``flip``."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
        def interleave(a: Any, b: Any, places: list[int]) -> Any:
            return builder.shuffle_vector(a, b, ir.VectorType(_I32, 8)(places))

        rows = [_load(builder, _offset(builder, args[0], args[1], row), ir.VectorType(_FLOAT, 8)) for row in range(8)]
        turned = list(rows)
        for size in (1, 2, 4):  # Swap the corners of ever larger squares
            for row in (row for row in range(8) if not row & size):
                pair = turned[row], turned[row + size]
                turned[row] = interleave(*pair, [8 + i - size if i & size else i for i in range(8)])
                turned[row + size] = interleave(*pair, [8 + i if i & size else i + size for i in range(8)])
        with builder.if_else(builder.icmp_signed("!=", args[3], I64(0))) as branches:
            for branch, vectors in zip(branches, (turned, rows), strict=True):
                with branch:
                    for row, vector in enumerate(vectors):
                        _store(builder, vector, _offset(builder, args[2], I64(4 * LANES), row))

    return types.void(*[types.int64] * 4), generate


@Kernel
def pack(first: int, last: int, weight: Matrix, height: int, flip: int, panels: Matrix, rounded: int) -> None:
    """Lay out these panels of a matrix with ``height`` rows, or of its transpose if ``flip``."""
    depth, width = (weight.width, height) if flip else (height, weight.width)
    for index in range(first, last):
        panel, left = panels[index], index * LANES
        for top in range(0, depth, 8):
            for lane in range(0, min(LANES, width - left), 8):
                row, column = (left + lane, top) if flip else (top, left + lane)
                if top + 8 <= depth and left + lane + 8 <= width:
                    target = panels.address + index * panels.stride + 4 * (top * LANES + lane)
                    _copy_square(weight.address + row * weight.stride + 4 * column, weight.stride, target, flip)
                    continue
                for entry in range(8 * min(8, depth - top)):
                    down, along = entry >> 3, entry & 7
                    if left + lane + along < width:
                        value = weight[row + along][column + down] if flip else weight[row + down][column + along]
                        panel[(top + down) * LANES + lane + along] = value
        if rounded:
            start = panels.address + index * panels.stride
            _pair_rows(start, 4 * LANES, depth, LANES, start, 4 * LANES)
