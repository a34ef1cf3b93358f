"""Functions of one float32 that vectorise, as libm's do not."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from sb3_ais.backends.kernels.native import helper

F = np.float32


@helper
def tanh(x: Any) -> Any:
    """Lambert's continued fraction. Its error is below 1e-6."""
    x = F(-9) if x < F(-9) else F(9) if x > F(9) else x
    s = x * x
    top = ((((F(78) * s + F(75075)) * s + F(18378360)) * s + F(1571349780)) * s + F(45831035250)) * s
    low = (((((s + F(3003)) * s + F(1351350)) * s + F(192972780)) * s + F(9820936125)) * s + F(151242416325)) * s
    return x * (top + F(316234143225)) / (low + F(316234143225))


@helper
def sigmoid(x: Any) -> Any:
    return F(0.5) * tanh(F(0.5) * x) + F(0.5)


@intrinsic
def _power_of_two(_: Any, exponent: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        integer = context.get_value_type(types.int32)
        biased = builder.add(builder.fptosi(args[0], integer), integer(127))
        return builder.bitcast(builder.shl(biased, integer(23)), args[0].type)

    return types.float32(types.float32), generate


@helper
def exp(x: Any) -> Any:
    """For x up to 0. It stops at 1e-20, far from the denormal numbers on which CPUs crawl."""
    x = F(-46) if x < F(-46) else x
    whole = np.rint(x * F(1.442695041))
    r = x - whole * F(0.6931471806)
    series = ((((F(1 / 720) * r + F(1 / 120)) * r + F(1 / 24)) * r + F(1 / 6)) * r + F(0.5)) * r
    return ((series + F(1)) * r + F(1)) * _power_of_two(whole)


@intrinsic
def _split(_: Any, x: Any) -> Any:
    """A factor between 0.7 and 1.4, and the exponent of two."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        integer, real = context.get_value_type(types.int32), args[0].type
        bits = builder.bitcast(args[0], integer)
        exponent = builder.ashr(builder.sub(bits, integer(0x3F3504F3)), integer(23))
        factor = builder.bitcast(builder.sub(bits, builder.shl(exponent, integer(23))), real)
        return context.make_tuple(builder, signature.return_type, [factor, builder.sitofp(exponent, real)])

    return types.UniTuple(types.float32, 2)(types.float32), generate


@helper
def log(x: Any) -> Any:
    """For x above 0."""
    factor, exponent = _split(x)
    r = (factor - F(1)) / (factor + F(1))
    s = r * r
    return (((F(2 / 7) * s + F(2 / 5)) * s + F(2 / 3)) * s + F(2)) * r + exponent * F(0.6931471806)


@helper
def softplus(x: Any) -> Any:
    return (x if x > F(0) else F(0)) + log(F(1) + exp(-abs(x)))
