"""
Numba's ``njit``, with the choices that all of our kernels share.

A kernel that calls another gets its own copy of it, optimised a second time, and which copy runs depends on what was in
the cache. ``fastmath`` would let the copies round differently, and one seed give two runs. So it is only for a kernel
that no other calls, and whose own helpers are ``inline="always"``.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numba
import numpy as np
from numba.core.registry import cpu_target

#: False under ``NUMBA_DISABLE_JIT=1``. Kernels then run as plain Python, so prefer a torch twin where there is one.
COMPILING: bool = not numba.config.DISABLE_JIT


def cpu_features() -> list[str]:
    """What Numba compiles for, such as ``"+avx2"``. Its cache is keyed by these, so kernels may depend on them."""
    _, _, features = cpu_target.target_context.codegen().magic_tuple()
    return features.split(",")


def njit(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """
    Compile a function on first use, as ``@njit`` or ``@njit(**options)``, and cache the code if a folder is writable.

    :param function: The kernel
    :param options: Those of ``numba.njit``, except ``cache``
    """
    if function is None:
        return partial(njit, **options)
    if not COMPILING:
        # Compiled arithmetic wraps round and overflows silently, and hashes rely on it.
        return np.errstate(all="ignore")(function)
    try:
        kernel = numba.njit(function, cache=True, **options)
    except RuntimeError:  # Numba found nowhere to write
        return numba.njit(function, **options)
    # Nor may a full disk or another user's files stop a run. Numba has a hook for that, but uses it only on Windows.
    kernel._cache._guard_against_spurious_io_errors = partial(suppress, OSError)  # type: ignore[attr-defined]
    return kernel
