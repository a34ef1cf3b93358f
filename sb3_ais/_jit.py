"""Numba's ``njit``, with the choices that all of our kernels share."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np

#: False under ``NUMBA_DISABLE_JIT=1``. Kernels then run as plain Python, so prefer a torch twin where there is one.
COMPILING: bool = not numba.config.DISABLE_JIT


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
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # Numba found nowhere to write
        return numba.njit(function, **options)
