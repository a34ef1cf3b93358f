"""A confidence interval for a bounded mean that holds for every law and every size of sample."""

import numpy as np
from scipy import optimize

#: The chance that one end of the interval is wrong
MISS = 0.025
#: The most of its capital that one bet may lose
_STAKE = 0.9
_TOLERANCE = 1e-13


def _lowest_mean(sample: np.ndarray) -> float:
    """Bet on each number of [0, 1] in turn being above a mean. If it is the true one, the game is fair."""
    seen = np.arange(1, len(sample) + 1)
    squares = (sample - sample.cumsum() / seen) ** 2
    # A bet may use only the numbers before its own.
    variance = np.append(0.25, 0.25 + squares[:-1].cumsum()) / seen
    bets = np.sqrt(-2 * np.log(MISS) / (len(sample) * variance))

    def evidence(mean: float) -> float:
        return np.log1p(np.minimum(bets, _STAKE / mean) * (sample - mean)).sum() + np.log(MISS)

    if evidence(_TOLERANCE) <= 0:
        return 0.0
    return optimize.brentq(evidence, _TOLERANCE, 1, xtol=_TOLERANCE) - 2 * _TOLERANCE


def mean_interval(sample: np.ndarray, least: float, most: float) -> tuple[float, float]:
    """
    A 95% interval by betting (Waudby-Smith and Ramdas 2024): a fair game multiplies a capital by 40 once in 40 at most.

    Unlike Student's interval, it leaves room for outcomes too rare to be in the sample.

    :param sample: Independent draws, in the order in which they were made
    :param least: No draw can be lower
    :param most: Nor higher
    """
    if not (width := most - least):
        return least, most
    scaled = ((sample - least) / width).clip(0, 1)
    return least + width * _lowest_mean(scaled), most - width * _lowest_mean(1 - scaled)
