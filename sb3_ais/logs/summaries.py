"""A log as an AIS sees it: z before and after each step."""

from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_ais.data.log import Log
from sb3_ais.data.replay import ACTED, START, TERMINATED
from sb3_ais.training.course import Course

#: The steps of a sequence while playing back. It changes no result.
LENGTH = 64


class Summaries(NamedTuple):
    """
    Some rows of a log, in its order: the observation after the step of row ``t`` is in row ``t + 1``.

    :param z: That of each row, on the CPU
    :param actions: As the networks hold them
    :param rewards: In the env's units
    :param allowed: The masks of each row, or None if there are none
    :param steps: The rows that are steps
    :param starts: Those that begin an episode
    :param terminated: Whether each row's step ended its episode for good
    """

    z: th.Tensor
    actions: np.ndarray
    rewards: np.ndarray
    allowed: np.ndarray | None
    steps: np.ndarray
    starts: np.ndarray
    terminated: np.ndarray


@th.no_grad()
def summarise(policy: Any, log: Log, most: int) -> Summaries:
    """Play back the log, or ``most`` of its rows."""
    rows, course = log.rows[:most], Course(log, policy, LENGTH, np.random.default_rng(0))
    z, own, flags = th.zeros(len(rows), policy.ais.z_dim), log.replay.arrays, log.flags[:most]
    policy.set_training_mode(False)
    for runs in course.walk(rows, to_the_end=True):
        places, within = runs.rows(LENGTH)
        batch = course.reader.sequences(runs.firsts, 0 * runs.firsts, LENGTH, runs.state)
        z[places[within.numpy()]] = policy.unroll(batch).z.cpu()[within.flatten()]
    allowed = ~own["forbidden"][: len(rows), 0] if "forbidden" in own else None
    steps, starts = np.flatnonzero(flags[:-1] & ACTED), np.flatnonzero(flags & START)
    return Summaries(
        z, own["actions"][: len(rows), 0], log.rewards[:most], allowed, steps, starts, flags & TERMINATED != 0
    )
