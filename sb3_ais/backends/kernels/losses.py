"""Each row's loss, and its slope: the derivative by each of the row's inputs."""

import math

from sb3_ais.backends.kernels.maths import F, exp, log, sigmoid, softplus
from sb3_ais.backends.kernels.native import Kernel, Matrix, Vector


@Kernel
def surrogate(
    first: int, last: int, log_probs: Matrix, old: Matrix, advantages: Matrix, clip: Vector, figures: Matrix,
    slopes: Matrix,
) -> None:  # fmt: skip
    """
    PPO's loss or, if ``clip`` is negative, the plain one. Then the approximate KL, and whether it was clipped.

    The slopes are those of the first two.
    """
    for row in range(first, last):
        change, advantage = log_probs[row][0] - old[row][0], advantages[row][0]
        growth = math.expm1(change)
        held = -clip[0] if growth < -clip[0] else clip[0] if growth > clip[0] else growth
        if clip[0] < 0:
            loss, slope = -advantage * log_probs[row][0], -advantage
        elif advantage * held < advantage * growth:
            loss, slope = -advantage * (F(1) + held), F(0)
        else:
            loss = slope = -advantage * (F(1) + growth)
        figures[row][0], figures[row][1], figures[row][2] = loss, growth - change, held != growth
        slopes[row][0], slopes[row][1] = slope, growth


@Kernel
def squared_error(
    first: int, last: int, outputs: Matrix, targets: Matrix, old: Matrix, options: Vector, losses: Matrix,
    slopes: Matrix,
) -> None:  # fmt: skip
    """The options are a factor on the outputs, and how far from ``old`` the result may be."""
    factor, limit = options[0], options[1]
    for row in range(first, last):
        value = factor * outputs[row][0]
        move = value - old[row][0]
        held = abs(move) > limit
        error = (old[row][0] + math.copysign(limit, move) if held else value) - targets[row][0]
        losses[row][0], slopes[row][0] = error * error, F(0) if held else F(2) * factor * error


@Kernel
def logistic(first: int, last: int, logits: Matrix, targets: Matrix, losses: Matrix, slopes: Matrix) -> None:
    for row in range(first, last):
        logit, target = logits[row][0], targets[row][0]
        loss = softplus(logit)
        losses[row][0], slopes[row][0] = loss - logit * target, exp(logit - loss) - target


@Kernel
def softmax(first: int, last: int, logits: Matrix, probs: Matrix, totals: Matrix, tops: Matrix) -> None:
    """A row is (categories, entries). ``totals`` gets each entry's log of the sum of exponentials."""
    width, n = logits.width, totals.width
    for row in range(first, last):
        logit, prob, total, top = logits[row], probs[row], totals[row], tops[row]
        if n == 1:  # The loops over entries would be all overhead
            high, whole = logit[0], F(0)
            for place in range(width):
                high = logit[place] if logit[place] > high else high
            for place in range(width):
                prob[place] = exp(logit[place] - high)
                whole += prob[place]
            for place in range(width):
                prob[place] /= whole
            total[0] = high + log(whole)
            continue
        for entry in range(n):
            top[entry], total[entry] = logit[entry], F(0)
        for start in range(n, width, n):
            for entry in range(n):
                top[entry] = logit[start + entry] if logit[start + entry] > top[entry] else top[entry]
        for start in range(0, width, n):
            for entry in range(n):
                power = prob[start + entry] = exp(logit[start + entry] - top[entry])
                total[entry] += power
        for start in range(0, width, n):
            for entry in range(n):
                prob[start + entry] /= total[entry]
        for entry in range(n):
            total[entry] = top[entry] + log(total[entry])


@Kernel
def log_score(
    first: int, last: int, logits: Matrix, totals: Matrix, outcomes: Matrix, losses: Matrix, probs: Matrix
) -> None:
    """After ``softmax``, the sum of the entries' log scores. The probabilities become its slope."""
    n = totals.width
    for row in range(first, last):
        logit, total, outcome, prob, loss = logits[row], totals[row], outcomes[row], probs[row], F(0)
        for entry in range(n):
            place = outcome[entry] * n + entry
            if 0 <= place < logits.width:
                loss += total[entry] - logit[place]
                prob[place] -= F(1)
        losses[row][0] = loss


@Kernel
def mixture_parts(
    first: int, last: int, laws: Matrix, outcomes: Matrix, spread: Vector, options: Vector, joints: Matrix,
    slopes: Matrix,
) -> None:  # fmt: skip
    """
    Each component's logit plus its log-density, short of a constant, and the slopes of that by its mean and width.

    A law is (logit, mean and width; components; entries). The options are the least deviation, and the widths' shift.
    """
    size, n, least, shift = joints.width, outcomes.width, options[0], options[1]
    for row in range(first, last):
        law, outcome, joint, slope = laws[row], outcomes[row], joints[row], slopes[row]
        for start in range(0, size, n):
            for entry in range(n):
                joint[start + entry] = spread[start // n] - outcome[entry]
        for place in range(size):
            width = law[2 * size + place] + shift
            std = least + softplus(width)
            error = (law[size + place] + joint[place]) / std
            joint[place] = law[place] - F(0.5) * error * error - log(std)
            slope[size + place], slope[2 * size + place] = error / std, (F(1) - error * error) / std * sigmoid(width)


@Kernel
def mixture_score(
    first: int, last: int, prior_totals: Matrix, joint_totals: Matrix, posteriors: Matrix, options: Vector,
    losses: Matrix, slopes: Matrix,
) -> None:  # fmt: skip
    """Finish the sum of log scores, each above the least possible. The slopes come with the priors at their start."""
    size, best = posteriors.width, log(options[0])
    for row in range(first, last):
        prior, joint, posterior, slope, loss = prior_totals[row], joint_totals[row], posteriors[row], slopes[row], F(0)
        for entry in range(prior_totals.width):
            loss += prior[entry] - joint[entry] - best
        losses[row][0] = loss
        for place in range(size):
            slope[place] -= posterior[place]
            slope[size + place] *= posterior[place]
            slope[2 * size + place] *= posterior[place]
