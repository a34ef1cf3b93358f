"""The loop in which threads take tasks from a board, and make their calls."""

import platform
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sb3_ais.backends.kernels.native import I64, MAX_ARGUMENTS, Kernel

#: A board counts the tasks that were ever taken, posted and done. It has the address of the present ones, and how many
#: came before those. What different threads write lies in different cache lines.
TAKEN, DONE, POSTED, TASKS, BEFORE, BOARD_SIZE = 0, 16, 32, 33, 34, 48
#: A call is a kernel, its bounds and its arguments.
CALL_SIZE = 2 + MAX_ARGUMENTS
#: A task is the address and number of its calls, its first and last item, and how many tasks must be done before it.
TASK_SIZE = 5
NOT_NOW, TO_THE_END = 0, -1
_X86 = platform.machine() in ("x86_64", "AMD64")


def _place(builder: Any, address: Any, index: Any) -> Any:
    return builder.gep(builder.inttoptr(address, I64.as_pointer()), [index])


def _call_llvm(builder: Any, name: str, *args: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in args])
    builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), args)


@intrinsic
def _read(_: Any, address: Any, index: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.load_atomic(_place(builder, *args), "acquire", 8, typ=I64)

    return types.int64(types.int64, types.int64), generate


@intrinsic
def _swap(_: Any, address: Any, index: Any, old: Any, new: Any) -> Any:
    """Replace a number if it is ``old``, and tell whether it was."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(_place(builder, *args[:2]), *args[2:], "seq_cst"), 1)

    return types.boolean(*[types.int64] * 4), generate


@intrinsic
def _write(_: Any, address: Any, index: Any, value: Any, add: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
        builder.atomic_rmw("add" if add.literal_value else "xchg", _place(builder, *args[:2]), args[2], "seq_cst")

    return (types.void(*[types.int64] * 3, add), generate) if isinstance(add, types.Literal) else None


@intrinsic
def _pause(_: Any) -> Any:
    """Leave the core to its other hyperthread for a moment."""

    def generate(_: Any, builder: Any, __: Any, ___: Any) -> None:
        if _X86:
            _call_llvm(builder, "x86.sse2.pause")

    return types.void(), generate


@intrinsic
def _set_float_mode(_: Any, kept: Any, added: Any) -> Any:
    """Change the bits of x86's control register, and return what they were."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        if not _X86:
            return I64(0)
        slot = cgutils.alloca_once(builder, ir.IntType(32))
        _call_llvm(builder, "x86.sse.stmxcsr", slot)
        before = builder.zext(builder.load(slot), I64)
        builder.store(builder.trunc(builder.or_(builder.and_(before, args[0]), args[1]), ir.IntType(32)), slot)
        _call_llvm(builder, "x86.sse.ldmxcsr", slot)
        return before

    return types.int64(types.int64, types.int64), generate


@intrinsic
def _make_call(_: Any, call: Any, first: Any, last: Any) -> Any:
    """In C the caller clears the stack, so a function may get more arguments than it takes."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
        words = [builder.load(_place(builder, args[0], I64(index)), typ=I64) for index in range(CALL_SIZE)]
        rows = [builder.load(_place(builder, words[1], item), typ=I64) for item in args[1:]]
        kind = ir.FunctionType(ir.VoidType(), [I64] * CALL_SIZE)
        builder.call(builder.inttoptr(words[0], kind.as_pointer()), [*rows, *words[2:]])

    return types.void(*[types.int64] * 3), generate


@Kernel
def work(board: int, tasks: int, n_tasks: int, patience: int) -> None:
    """
    Post any tasks, and then work as ``patience`` says.

    :param patience: ``NOT_NOW``, ``TO_THE_END`` of all tasks, or until so many looks in a row have found none
    """
    if n_tasks:
        _write(board, TASKS, tasks, False)
        _write(board, BEFORE, _read(board, POSTED), False)
        _write(board, POSTED, n_tasks, True)
    mode = _set_float_mode(-1, 0x8040)  # Denormal numbers count as 0, or some CPUs would crawl through fading gradients
    looks = 0
    while _read(board, DONE) < _read(board, POSTED) if patience == TO_THE_END else looks < patience:
        ticket = _read(board, TAKEN)
        if ticket < _read(board, POSTED) and _swap(board, TAKEN, ticket, ticket + 1):
            task = _read(board, TASKS) + 8 * TASK_SIZE * (ticket - _read(board, BEFORE))
            while _read(board, DONE) < _read(board, BEFORE) + _read(task, 4):
                _pause()
            for index in range(_read(task, 1)):
                _make_call(_read(task, 0) + 8 * CALL_SIZE * index, _read(task, 2), _read(task, 3))
            _write(board, DONE, 1, True)
            looks = 0
        else:
            _pause()
            looks += 1
    _set_float_mode(0, mode)
