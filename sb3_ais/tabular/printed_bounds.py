"""Print bounds so that they stay bounds."""

import math
from decimal import MAX_PREC, ROUND_CEILING, ROUND_FLOOR, Context, Decimal


def decimals(scale: float, digits: int) -> int:
    """The decimal places that show a number of this size to so many significant digits."""
    return min(15, max(0, digits - 1 - math.floor(math.log10(scale)))) if 0 < scale < math.inf else digits


def _fixed(value: float, places: int, rounding: str) -> str:
    if not math.isfinite(value):
        return str(value)
    return f"{Context(MAX_PREC, rounding).quantize(Decimal(str(float(value))), Decimal(1).scaleb(-places)):zf}"


def span(low: float, high: float, places: int) -> str:
    """``low to high``, each rounded outwards."""
    return f"{_fixed(low, places, ROUND_FLOOR)} to {_fixed(high, places, ROUND_CEILING)}"


def at_most(value: float, digits: int) -> str:
    """An upper bound, rounded up to so many significant digits."""
    return f"{float(Context(digits, ROUND_CEILING).create_decimal(str(float(value)))):z.{digits}g}"


def at_least(value: float, digits: int) -> str:
    """A lower bound, rounded down to so many significant digits."""
    return f"{-float(at_most(-value, digits)):z.{digits}g}"
