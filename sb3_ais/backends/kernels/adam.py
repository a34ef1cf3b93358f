"""Compiled loops of a clipped Adam step, on flat arrays."""

import numpy as np

from sb3_ais._jit import njit


@njit(fastmath={"contract", "reassoc"})
def sum_of_squares(values: np.ndarray) -> float:
    total = np.float32(0)
    for index in range(len(values)):
        total += values[index] * values[index]
    return float(total)


@njit(error_model="numpy")
def adam_step(
    weight: np.ndarray, grad: np.ndarray, mean: np.ndarray, square: np.ndarray, steps: np.ndarray, options: np.ndarray
) -> None:
    """Update a weight and Adam's state in place. ``options`` are the gradient's scale, the step size, β1, β2 and ε."""
    scale, rate, beta1, beta2, epsilon = options
    steps[0] += 1
    size, root = np.float32(rate / (1 - beta1 ** steps[0])), np.float32((1 - beta2 ** steps[0]) ** -0.5)
    pull1, pull2, gain, floor = np.float32(1 - beta1), np.float32(1 - beta2), np.float32(scale), np.float32(epsilon)
    for index in range(len(weight)):
        value = gain * grad[index]
        first = mean[index] + pull1 * (value - mean[index])
        second = square[index] + pull2 * (value * value - square[index])
        # The moments of a row that is rarely used would decay into denormal numbers, on which CPUs crawl.
        mean[index] = first if abs(first) > np.float32(1e-30) else np.float32(0)
        square[index] = second if second > np.float32(1e-30) else np.float32(0)
        weight[index] -= size * first / (np.sqrt(second) * root + floor)
