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
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.ccallback import CFunc
from numba.core.compiler import Compiler
from numba.core.compiler_machinery import register_pass
from numba.core.lowering import Lower
from numba.core.typed_passes import NativeLowering
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr, infer_global
from numba.extending import intrinsic, lower_builtin, lower_getattr_generic, models, register_jitable, register_model

from sb3_ais._jit import with_cache

#: In a kernel, ``matrix[index]`` is a pointer to a row. It also has a ``width``, an ``address`` and a ``stride``.
type Matrix = Any
#: In a kernel, a pointer to numbers
type Vector = Any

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


def _read_field(builder: Any, matrix: Any, name: str) -> Any:
    index = I64(_FIELDS.index(name))
    value = builder.load(builder.gep(builder.bitcast(matrix, I64.as_pointer()), [index]), typ=I64)
    value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return value


_FIELDS = "address", "stride", "width"


@infer_getattr
class _Fields(AttributeTemplate):
    key = _MatrixType

    def generic_resolve(self, _: Any, name: str) -> Any:
        return types.int64 if name in _FIELDS else None


@lower_getattr_generic(_MatrixType)
def _field(_: Any, builder: Any, __: Any, matrix: Any, name: str) -> Any:
    return _read_field(builder, matrix, name)


@infer_global(operator.getitem)
class _Rows(AbstractTemplate):
    def generic(self, args: Any, _: Any) -> Any:
        return types.CPointer(args[0].dtype)(args[0], types.int64) if isinstance(args[0], _MatrixType) else None


@lower_builtin(operator.getitem, _MatrixType, types.int64)
def _row(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    address, stride = (_read_field(builder, args[0], name) for name in _FIELDS[:2])
    address = builder.add(address, builder.mul(stride, args[1]))
    return builder.inttoptr(address, context.get_value_type(signature.return_type))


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


class _Lower(Lower):
    """Halves the time to compile: no second copy inside the C wrapper, and no loop unrolled beyond a vector."""

    def post_lower(self) -> None:
        super().post_lower()
        self.function.attributes.add("noinline")
        hints = ["llvm.loop.unroll.disable"], ["llvm.loop.interleave.count", ir.IntType(32)(1)]
        operands = [self.module.add_metadata(hint) for hint in hints]
        loop = ir.MDValue(self.module, [], str(len(self.module.metadata)))
        loop.operands = (loop, *operands)
        for block in self.function.blocks:
            if isinstance(block.terminator, ir.Branch):
                block.terminator.set_metadata("llvm.loop", loop)


@register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(NativeLowering):
    _name, lowering_class = "sb3_ais_lowering", _Lower


class _Compiler(Compiler):
    def define_pipelines(self) -> Any:
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [(_Lowering if step is NativeLowering else step, text) for step, text in pipeline.passes]
        pipeline.finalize()
        return [pipeline]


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
            version = with_cache(CFunc(self.function, (tuple(signature), types.void), {}, _OPTIONS, _Compiler))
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
