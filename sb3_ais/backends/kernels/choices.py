"""
Drawing and rating actions. A *slope* is the derivative of a row's figure by each of its inputs.

Discrete choices lie side by side, with ``counts[0]`` options each.
"""

import math

from sb3_ais.backends.kernels.maths import F, exp, log, softplus, tanh
from sb3_ais.backends.kernels.native import Kernel, Matrix, Vector


@Kernel
def weigh(first: int, last: int, logits: Matrix, masks: Matrix, counts: Matrix, probs: Matrix, logs: Matrix) -> None:
    """Each option's probability and its logarithm. Both are 0 for one that is not allowed."""
    for row in range(first, last):
        logit, allowed, prob, logarithm, stop = logits[row], masks[row], probs[row], logs[row], 0
        for choice in range(counts.width):
            start, stop, top, total = stop, stop + counts[0][choice], F(-math.inf), F(0)
            for option in range(start, stop):
                top = logit[option] if allowed[option] and logit[option] > top else top
            for option in range(start, stop):
                prob[option] = exp(logit[option] - top) if allowed[option] else F(0)
                total += prob[option]
            shift = log(total)
            for option in range(start, stop if total != 0 else start):
                prob[option] /= total
            for option in range(start, stop):
                logarithm[option] = logit[option] - top - shift if allowed[option] else F(0)


@Kernel
def draw(first: int, last: int, probs: Matrix, counts: Matrix, noise: Matrix, choices: Matrix, codes: Matrix) -> None:
    """Turn uniform noise into choices and their one-hot codes. With no option allowed it takes the first."""
    for row in range(first, last):
        prob, code, stop = probs[row], codes[row], 0
        for choice in range(counts.width):
            start, stop, left = stop, stop + counts[0][choice], noise[row][choice]
            taken = start
            for option in range(start, stop):
                taken = option if left >= 0 and prob[option] > 0 else taken
                left -= prob[option]
                code[option] = F(0)
            choices[row][choice], code[taken] = taken - start, F(1)


@Kernel
def rate(
    first: int, last: int, probs: Matrix, logs: Matrix, masks: Matrix, counts: Matrix, widest: int, codes: Matrix,
    figures: Matrix, of_taken: Matrix, of_entropy: Matrix, of_barrier: Matrix,
) -> None:  # fmt: skip
    """
    Three figures with their slopes: the log-probability of the choices, the entropy, and the sum of -log π.

    As in the reference, a choice with no option allowed is a constant: an even one among ``widest`` options.
    """
    even = log(F(widest))
    for row in range(first, last):
        prob, logarithm, allowed, code = probs[row], logs[row], masks[row], codes[row]
        taken, entropy, barrier, stop = F(0), F(0), F(0), 0
        for choice in range(counts.width):
            start, stop, own, n_allowed = stop, stop + counts[0][choice], F(0), F(0)
            for option in range(start, stop):
                taken += code[option] * (logarithm[option] if allowed[option] else F(0))
                own -= prob[option] * logarithm[option]
                barrier -= logarithm[option]
                n_allowed += allowed[option]
            for option in range(start, stop):
                of_taken[row][option] = code[option] * allowed[option] - prob[option]
                of_entropy[row][option] = -prob[option] * (logarithm[option] + own)
                of_barrier[row][option] = n_allowed * prob[option] - allowed[option]
            entropy += own
            if not n_allowed:
                taken, entropy, barrier = taken - even, entropy + even, barrier + F(widest) * even
        figures[row][0], figures[row][1], figures[row][2] = taken, entropy, barrier


@Kernel
def draw_normal(
    first: int, last: int, means: Matrix, log_std: Vector, noise: Matrix, gain: Vector, shift: Vector, actions: Matrix,
    codes: Matrix,
) -> None:  # fmt: skip
    """Turn standard normal noise into actions and their codes."""
    for row in range(first, last):
        for entry in range(means.width):
            action = actions[row][entry] = means[row][entry] + math.exp(log_std[entry]) * noise[row][entry]
            code = action * gain[entry] + shift[entry]
            codes[row][entry] = F(-1) if code < F(-1) else F(1) if code > F(1) else code


@Kernel
def rate_normal(
    first: int, last: int, means: Matrix, log_std: Vector, actions: Matrix, log_volume: Vector, figures: Matrix,
    of_mean: Matrix, of_log_std: Matrix,
) -> None:  # fmt: skip
    """The log-density of the actions, with its slopes, and the entropy."""
    for row in range(first, last):
        size, square = log_volume[0], F(0)
        for entry in range(means.width):
            precision = math.exp(-log_std[entry])
            error = (actions[row][entry] - means[row][entry]) * precision
            size, square = size + log_std[entry] + F(0.9189385332), square + error * error
            of_mean[row][entry], of_log_std[row][entry] = error * precision, error * error - F(1)
        figures[row][0], figures[row][1] = -size - F(0.5) * square, size + F(0.5 * means.width)


@Kernel
def squash(
    first: int, last: int, means: Matrix, spreads: Matrix, noise: Matrix, options: Vector, actions: Matrix,
    log_probs: Matrix, slopes: Matrix,
) -> None:  # fmt: skip
    """
    Turn standard normal noise into squashed actions and their log-density. The options give a log deviation's range.

    The slopes are those of the actions by the means and by the spreads, and then those of the log-density.
    """
    n = means.width
    for row in range(first, last):
        slope, total = slopes[row], F(0)
        for entry in range(n):
            width, drawn = tanh(spreads[row][entry]), noise[row][entry]
            log_std, of_spread = options[0] + options[1] * width, options[1] * (F(1) - width * width)
            offset = math.exp(log_std) * drawn
            place = means[row][entry] + offset
            action = actions[row][entry] = tanh(place)
            squeeze = F(2) * (F(0.6931471806) - place - softplus(F(-2) * place))
            total -= F(0.5) * drawn * drawn + log_std + F(0.9189385332) + squeeze
            slope[entry] = F(1) - action * action
            slope[n + entry] = slope[entry] * offset * of_spread
            slope[2 * n + entry], slope[3 * n + entry] = F(2) * action, (F(2) * action * offset - F(1)) * of_spread
        log_probs[row][0] = total
