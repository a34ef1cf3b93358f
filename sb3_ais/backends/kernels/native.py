"""
What a kernel is: a C function of integers and pointers, so that one compiled loop can run any list of them.

A two-dimensional array reaches it as a ``Matrix`` and a flat one as a pointer. Nothing checks an index, and a kernel
cannot raise an error.
"""

import ctypes
import operator
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.ccallback import CFunc
from numba.extending import intrinsic, models, overload, overload_attribute, register_jitable, register_model

from sb3_ais._jit import with_cache

#: In a kernel, ``matrix[index]`` is a pointer to a row. It also has a ``width``, an ``address`` and a ``stride``.
Matrix: TypeAlias = Any
#: In a kernel, a pointer to numbers
Vector: TypeAlias = Any

#: The most arguments that a kernel may have after ``first`` and ``last``
MAX_ARGUMENTS = 12
I64 = ir.IntType(64)
_OPTIONS: Any = {"error_model": "numpy", "fastmath": {"contract", "reassoc"}, "_nrt": False}
#: Numba's cache notices a change only in a kernel's own file, or in its types. So these carry a digest of the rest.
_DIGEST = zlib.crc32(b"".join(Path(__file__).with_stem(name).read_bytes() for name in ("native", "maths", "product")))


class _MatrixType(types.Type):
    """A pointer to three integers: the address, the bytes from row to row, and the width."""

    def __init__(self, dtype: Any):
        self.dtype = dtype
        super().__init__(f"Matrix({dtype}, {_DIGEST})")


register_model(_MatrixType)(models.OpaqueModel)


def _read_field(builder: Any, matrix: Any, index: Any) -> Any:
    value = builder.load(builder.gep(builder.bitcast(matrix, I64.as_pointer()), [index]), typ=I64)
    value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return value


@intrinsic
def _field(_: Any, matrix: Any, index: Any) -> Any:
    return types.int64(matrix, types.int64), lambda _, builder, __, args: _read_field(builder, *args)


@intrinsic
def _row(_: Any, matrix: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, stride = (_read_field(builder, args[0], I64(field)) for field in (0, 1))
        address = builder.add(address, builder.mul(stride, args[1]))
        return builder.inttoptr(address, context.get_value_type(signature.return_type))

    return types.CPointer(matrix.dtype)(matrix, types.int64), generate


@intrinsic
def pointer(_: Any, address: Any, dtype: Any) -> Any:
    """In a kernel, the pointer to the numbers at an address."""
    kind = types.CPointer(dtype.dtype)
    return kind(types.int64, dtype), lambda context, builder, _, args: builder.inttoptr(
        args[0], context.get_value_type(kind)
    )


@intrinsic(prefer_literal=True)
def stack_space(_: Any, size: Any) -> Any:
    """In a kernel, the address of a constant number of bytes that are its own."""

    def generate(_: Any, builder: Any, __: Any, ___: Any) -> Any:
        with builder.goto_entry_block():
            space = builder.alloca(ir.ArrayType(ir.IntType(8), size.literal_value))
        space.align = 64
        return builder.ptrtoint(space, I64)

    return types.int64(size), generate


_INLINE: Any = {"forceinline": True, "_nrt": False}
overload_attribute(_MatrixType, "address", jit_options=_INLINE)(lambda matrix: lambda matrix: _field(matrix, 0))
overload_attribute(_MatrixType, "stride", jit_options=_INLINE)(lambda matrix: lambda matrix: _field(matrix, 1))
overload_attribute(_MatrixType, "width", jit_options=_INLINE)(lambda matrix: lambda matrix: _field(matrix, 2))


@overload(operator.getitem, jit_options=_INLINE)
def _get_row(matrix, index):  # type: ignore[no-untyped-def]  # Numba wants the very signature of the lambda
    return (lambda matrix, index: _row(matrix, index)) if isinstance(matrix, _MatrixType) else None


def helper(function: Callable[..., Any]) -> Any:
    """Let kernels use a function. Each gets it inlined."""
    return register_jitable(forceinline=True, **_OPTIONS)(function)


class Call(NamedTuple):
    """A kernel's address and its arguments as integers, and all that those point to."""

    words: list[int]
    kept: list[Any]


class Kernel:
    """Decorates a function, which is compiled when it is first given arguments of some types."""

    def __init__(self, function: Callable[..., None]):
        self.function = function
        self._versions: dict[tuple[Any, ...], Any] = {}

    def compiled(self, *kinds: tuple[int, Any] | None) -> Any:
        """The C function for arguments that are integers (None), or arrays of these numbers of axes and dtypes."""
        if kinds not in self._versions:
            wrap: Any = {1: types.CPointer, 2: _MatrixType}
            signature = [wrap[kind[0]](numba.from_dtype(kind[1])) if kind else types.int64 for kind in kinds]
            version = with_cache(CFunc(self.function, (tuple(signature), types.void), {}, _OPTIONS))
            version.compile()
            self._versions[kinds] = version
        return self._versions[kinds]

    def __call__(self, bounds: np.ndarray, *arguments: np.ndarray | int) -> Call:
        """
        Prepare a call, for a ``Job`` to make.

        :param bounds: A task for the items from i to j runs the kernel from ``bounds[i]`` to ``bounds[j]``
        :param arguments: The others. The entries of an array's row must be adjacent.
        """
        words: list[int] = []
        kept: list[Any] = [bounds, *arguments]
        kinds: list[Any] = [None, None]
        for argument in arguments:
            if not isinstance(argument, np.ndarray):
                words.append(argument)
                kinds.append(None)
                continue
            assert argument.shape[-1] < 2 or argument.strides[-1] == argument.itemsize
            words.append(argument.ctypes.data)
            kinds.append((argument.ndim, argument.dtype))
            if argument.ndim == 2:
                kept.append((ctypes.c_int64 * 3)(words[-1], argument.strides[0], argument.shape[1]))
                words[-1] = ctypes.addressof(kept[-1])
        assert len(words) <= MAX_ARGUMENTS
        padding = [0] * (MAX_ARGUMENTS - len(words))
        return Call([self.compiled(*kinds).address, bounds.ctypes.data, *words, *padding], kept)
