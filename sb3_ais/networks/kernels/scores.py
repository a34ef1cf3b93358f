"""The log score of many categorical laws, and its gradient, in one pass."""

import numpy as np

from sb3_ais._jit import njit

F = np.float32


@njit(error_model="numpy", fastmath={"contract"})
def log_score(
    logits: np.ndarray, outcomes: np.ndarray, sizes: np.ndarray, repeats: np.ndarray, grad: np.ndarray
) -> float:
    """
    Return the mean of -log q(outcome), and write its gradient.

    :param logits: A row per sample. It holds groups in turn, each a flattened (categories, entries) matrix.
    :param outcomes: Category indices, (samples, entries of all groups)
    :param sizes: Categories of each group
    :param repeats: Entries of each group
    :param grad: Shaped like ``logits``
    """
    total, weight = 0.0, F(1 / outcomes.size)
    top, sums = np.empty(repeats.max(), F), np.empty(repeats.max(), F)
    for sample in range(len(logits)):
        start = first = 0
        for size, n in zip(sizes, repeats):  # noqa: B905
            given, out = logits[sample, start : start + size * n], grad[sample, start : start + size * n]
            top[:], sums[:] = -np.inf, 0
            for category in range(size):
                row = given[category * n : (category + 1) * n]
                for entry in range(n):
                    top[entry] = row[entry] if row[entry] > top[entry] else top[entry]
            for category in range(size):
                row, shifted = given[category * n : (category + 1) * n], out[category * n : (category + 1) * n]
                for entry in range(n):
                    shifted[entry] = row[entry] - top[entry]
            for index in range(len(out)):
                # exp(x) = exp(x / 32)^32 by Taylor's series, which vectorises where libm's call does not.
                x = (out[index] if out[index] > F(-32) else F(-32)) * F(1 / 32)
                y = ((x * F(1 / 720) + F(1 / 120)) * x + F(1 / 24)) * x + F(1 / 6)
                out[index] = (((y * x + F(0.5)) * x + F(1)) * x + F(1)) ** 32
            for category in range(size):
                row = out[category * n : (category + 1) * n]
                for entry in range(n):
                    sums[entry] += row[entry]
            for category in range(size):
                row = out[category * n : (category + 1) * n]
                for entry in range(n):
                    row[entry] *= weight / sums[entry]
            for entry in range(n):
                outcome = outcomes[sample, first + entry]
                if not 0 <= outcome < size:
                    raise ValueError("An observation is outside its space. Fix the env's observation_space.")
                out[outcome * n + entry] -= weight
                total += np.log(sums[entry]) + top[entry] - given[outcome * n + entry]
            start, first = start + size * n, first + n
    return total / outcomes.size
