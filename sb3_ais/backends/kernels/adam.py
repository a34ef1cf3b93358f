"""Adam with clipped gradients, on the *pieces* of parameters from ``first`` to ``last``."""

import math

from sb3_ais.backends.kernels.maths import F
from sb3_ais.backends.kernels.native import Kernel, Matrix, Vector, pointer

#: A piece has five addresses, the bytes from a parameter's start to its own, a size, and the index of its group.
WEIGHT, MEAN, SQUARE, GRAD, STEP, OFFSET, SIZE, GROUP = range(8)
#: A group has Adam's options, and the largest norm of its gradient.
RATE, BETA1, BETA2, EPSILON, MAX_NORM = range(5)


@Kernel
def square_up(first: int, last: int, pieces: Matrix, squares: Vector) -> None:
    """The sum of the squares of each piece's gradient."""
    for index in range(first, last):
        piece, total = pieces[index], 0.0
        grad = pointer(piece[GRAD] + piece[OFFSET], F)
        for place in range(piece[SIZE]):
            total += (grad[place] + 0.0) * grad[place]
        squares[index] = total


@Kernel
def prepare(first: int, last: int, pieces: Matrix, squares: Vector, groups: Matrix, factors: Matrix) -> None:
    """
    For all pieces at once, count the step, and find the factors of the gradient, of the move and of the root.

    If the gradient is not finite, it only makes the first of them negative.
    """
    whole = 0.0
    for index in range(first, last):
        whole += squares[index]
    stop, scale = first, 0.0
    for index in range(first, last):
        piece = pieces[index]
        group, step, factor = groups[piece[GROUP]], pointer(piece[STEP], F), factors[index]
        if index == stop:
            total = 0.0
            while stop < last and pieces[stop][GROUP] == piece[GROUP]:
                total, stop = total + squares[stop], stop + 1
            scale = min(1.0, group[MAX_NORM] / (math.sqrt(total) + 1e-6))
        if whole < math.inf and not piece[OFFSET]:
            step[0] += F(1)
        factor[0] = scale if whole < math.inf else -1.0
        factor[1] = group[RATE] / (1 - math.pow(group[BETA1], step[0] + 0.0))
        factor[2] = 1 / math.sqrt(1 - math.pow(group[BETA2], step[0] + 0.0))


@Kernel
def move(first: int, last: int, pieces: Matrix, groups: Matrix, factors: Matrix) -> None:
    for index in range(first, last):
        piece, offset = pieces[index], pieces[index][OFFSET]
        weight, grad = pointer(piece[WEIGHT] + offset, F), pointer(piece[GRAD] + offset, F)
        means, squares, group = (
            pointer(piece[MEAN] + offset, F),
            pointer(piece[SQUARE] + offset, F),
            groups[piece[GROUP]],
        )
        scale, rate, gain = factors[index][0], factors[index][1], factors[index][2]
        fast, slow, epsilon = F(1 - group[BETA1]), F(1 - group[BETA2]), F(group[EPSILON])
        for place in range(piece[SIZE] if scale >= 0 else 0):
            value = scale * grad[place]
            mean, square = means[place], squares[place]
            mean, square = mean + fast * (value - mean), square + slow * (value * value - square)
            means[place], squares[place] = mean, square
            weight[place] -= rate * mean / (gain * math.sqrt(square) + epsilon)
