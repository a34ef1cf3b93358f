"""
Numba's ``njit``, with the choices that all of our compiled functions share. Numba is imported on first use.

A function that calls another gets its own copy of it, optimised a second time, and which copy runs depends on what was
in the cache. ``fastmath`` would let the copies round differently, and one seed give two runs. So it is only for a
function that no other calls, and whose own helpers are ``inline="always"``.
"""

import gc
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property, partial, update_wrapper
from typing import Any

import numpy as np


@cache
def compiling() -> bool:
    """False under ``NUMBA_DISABLE_JIT=1``. Compiled functions then run as plain Python, so prefer a torch twin."""
    import numba

    return not numba.config.DISABLE_JIT


def _without_collections(compile_: Callable[..., Any], *args: Any) -> Any:
    """The compiler makes so many objects that Python would search all of torch's for garbage again and again."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        return compile_(*args)
    finally:
        if collecting:
            gc.enable()


def with_cache(compiled: Any) -> Any:
    """Have Numba keep a function's code on disk. No lack of a folder, full disk or other user's file stops a run."""
    with suppress(RuntimeError):  # Numba found nowhere to write
        compiled.enable_caching()
        # Numba has this hook, but uses it only on Windows.
        compiled._cache._guard_against_spurious_io_errors = partial(suppress, OSError)
    compiled.compile = partial(_without_collections, compiled.compile)
    return compiled


class _Lazy:
    """Stands in for what ``numba.njit`` returns, to Python and to other compiled functions."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]):
        self._function, self._options = function, options
        update_wrapper(self, function)

    @cached_property
    def _dispatcher(self) -> Any:
        import numba

        if not compiling():
            # Compiled arithmetic wraps round and overflows silently, and hashes rely on it.
            return np.errstate(all="ignore")(self._function)
        return with_cache(numba.njit(self._function, **self._options))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._dispatcher(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._dispatcher, name)


def njit(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """
    Compile a function on first use, as ``@njit`` or ``@njit(**options)``, and cache the code if a folder is writable.

    :param function: The function
    :param options: Those of ``numba.njit``, except ``cache``
    """
    return partial(njit, **options) if function is None else _Lazy(function, options)
