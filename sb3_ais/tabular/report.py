"""Print bounds so that they stay bounds."""

import math


def decimals(scale: float, digits: int) -> int:
    """The decimal places that show a number of this size to so many significant digits."""
    return min(15, max(0, digits - 1 - math.floor(math.log10(scale)))) if scale else digits


def span(low: float, high: float, places: int) -> str:
    """``low to high``, each rounded outwards."""
    unit = 10**places
    # The slack keeps a value such as 20.000000000000004 from gaining a digit.
    return f"{math.floor(low * unit + 1e-6) / unit:.{places}f} to {math.ceil(high * unit - 1e-6) / unit:.{places}f}"
