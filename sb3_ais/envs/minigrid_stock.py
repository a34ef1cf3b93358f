"""Telling MiniGrid's own code, as the shortcuts were written for it, from a patch, an edit or another release."""

import inspect
import zlib
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple


@lru_cache
def _digest(functions: tuple[Any, ...]) -> int | None:
    # From the code, as ``inspect`` would see through ``functools.wraps`` to the original
    try:
        return zlib.crc32("".join(inspect.getsource(function.__code__) for function in functions).encode())
    except AttributeError, OSError:
        return None


class Originals(NamedTuple):
    """
    The methods whose work a shortcut does.

    :param methods: Classes or modules, each with the names of methods, separated by spaces
    :param expected: Their ``digest`` in MiniGrid 3.4
    """

    methods: dict[Any, str]
    expected: int

    def pairs(self) -> Iterable[tuple[Any, str]]:
        return [(cls, name) for cls, names in self.methods.items() for name in names.split()]

    def digest(self) -> int | None:
        """A checksum of their source, if they have any."""
        functions = tuple(getattr(cls, name, None) for cls, name in self.pairs())
        return _digest(functions) if all(map(inspect.isfunction, functions)) else None

    def intact(self) -> bool:
        return self.digest() == self.expected
