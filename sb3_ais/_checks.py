"""Reading the numbers, switches and options that users pass."""

import math
from typing import Any

import numpy as np


def number(name: str, value: Any, low: float = 0.0, high: float = math.inf) -> float:
    """Read a number in [low, high]. It may be a string, since YAML takes ``1e-3`` for one."""
    try:
        parsed = float(value)
    except TypeError, ValueError:
        parsed = math.nan
    if not (low <= parsed <= high and math.isfinite(parsed)):
        bounds = f"of at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
        raise ValueError(f"{name} must be a number {bounds}, not {value!r}.")
    return parsed


def count(name: str, value: Any, low: int = 1, high: float = math.inf) -> int:
    """Read an integer in [low, high]."""
    parsed = number(name, value, low, high)
    if not parsed.is_integer():
        raise ValueError(f"{name} must be a whole number, not {value!r}.")
    return int(parsed)


def flag(name: str, value: Any) -> bool:
    """Read a switch. A string such as ``"false"`` would otherwise count as true."""
    if np.ndim(value) or value not in (True, False):
        raise ValueError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def own_copy(options: Any) -> Any:
    """Copy nested dicts and lists. A file would otherwise get what the user has made of them by the time of saving."""
    if type(options) is dict:
        return {name: own_copy(value) for name, value in options.items()}
    return list(map(own_copy, options)) if type(options) is list else options
