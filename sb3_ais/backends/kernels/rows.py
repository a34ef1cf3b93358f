"""Arithmetic on rows. Where there is a ``start``, the result is added to it, and it may be ``out`` itself."""

import math

from sb3_ais.backends.kernels.maths import F, tanh
from sb3_ais.backends.kernels.native import Kernel, Matrix, Vector

RELU, TANH = range(2)


@Kernel
def add_product(first: int, last: int, start: Matrix, a: Matrix, b: Matrix, out: Matrix) -> None:
    """``out = start + a * b``, where a may have one column."""
    for row in range(first, last):
        before, left, right, result = start[row], a[row], b[row], out[row]
        if start.address != out.address:
            for column in range(out.width):
                result[column] = before[column]
        if a.width == 1:
            factor = left[0]
            for column in range(out.width):
                result[column] += factor * right[column]
        else:
            for column in range(out.width):
                result[column] += left[column] * right[column]


@Kernel
def dot(first: int, last: int, start: Matrix, a: Matrix, b: Matrix, out: Matrix) -> None:
    for row in range(first, last):
        left, right, total = a[row], b[row], start[row][0]
        for column in range(a.width):
            total += left[column] * right[column]
        out[row][0] = total


@Kernel
def activate(first: int, last: int, kind: int, values: Matrix) -> None:
    for row in range(first, last):
        x = values[row]
        for column in range(values.width):
            # A choice between 0 and x itself would become a masked store, which is slow on AMD's CPUs.
            x[column] = tanh(x[column]) if kind == TANH else F(0.5) * (x[column] + abs(x[column]))


@Kernel
def activate_back(first: int, last: int, kind: int, outputs: Matrix, grads: Matrix) -> None:
    for row in range(first, last):
        y, grad = outputs[row], grads[row]
        for column in range(grads.width):
            grad[column] *= F(1) - y[column] * y[column] if kind == TANH else F(1) if y[column] > F(0) else F(0)


@Kernel
def normalise(first: int, last: int, inputs: Matrix, epsilon: Vector, out: Matrix, gains: Matrix) -> None:
    """Give each row mean 0 and variance 1, and keep the factor."""
    for row in range(first, last):
        x, y, mean, square = inputs[row], out[row], F(0), F(0)
        for column in range(out.width):
            mean += x[column]
        mean /= F(out.width)
        for column in range(out.width):
            square += (x[column] - mean) * (x[column] - mean)
        gain = gains[row][0] = F(1) / math.sqrt(square / F(out.width) + epsilon[0])
        for column in range(out.width):
            y[column] = (x[column] - mean) * gain


@Kernel
def normalise_back(first: int, last: int, outputs: Matrix, gains: Matrix, grads: Matrix) -> None:
    for row in range(first, last):
        y, grad, gain, mean, along = outputs[row], grads[row], gains[row][0], F(0), F(0)
        for column in range(grads.width):
            mean += grad[column]
            along += grad[column] * y[column]
        mean, along = mean / F(grads.width), along / F(grads.width)
        for column in range(grads.width):
            grad[column] = gain * (grad[column] - mean - along * y[column])


@Kernel
def standardise(first: int, last: int, inputs: Matrix, mean: Vector, gain: Vector, clip: Vector, out: Matrix) -> None:
    """``(inputs - mean) * gain`` in float64, clipped."""
    limit = clip[0]
    for row in range(first, last):
        x, y = inputs[row], out[row]
        for column in range(out.width):
            value = (x[column] - mean[column]) * gain[column]
            y[column] = -limit if value < -limit else limit if value > limit else value


@Kernel
def gather(first: int, last: int, places: Vector, source: Matrix, out: Matrix, back: int) -> None:
    """``out = source[places]`` or, going ``back``, ``source[places] += out``."""
    for row in range(first, last):
        there, here = source[places[row]], out[row]
        if back:
            for column in range(out.width):
                there[column] += here[column]
        else:
            for column in range(out.width):
                here[column] = there[column]
