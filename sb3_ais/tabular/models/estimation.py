"""
Estimating a model with hidden states from logged steps, by expectation-maximisation (Baum and Welch).

A step's *outcome* is a class of its reward together with whether it ended the episode. It depends on the action and
the state before, and the next observation on the action and the state after.
"""

from typing import NamedTuple

import numpy as np

from sb3_ais._jit import njit

#: Added to every count, so that nothing is impossible
FLOOR = 1e-3
#: The estimation stops when a round gains less log-likelihood than this, or after so many rounds or steps.
LEAST_GAIN, MAX_ROUNDS, MAX_STEPS = 0.03, 300, 10_000_000
#: Forwards and backwards, an episode is cut after this many steps. The belief is carried over.
STRETCH = 2048


class Steps(NamedTuple):
    """
    Episodes end to end, as integer arrays with a row for each observation.

    :param observations: That of each row
    :param actions: The action taken on it; -1 on an episode's last observation
    :param outcomes: The outcome of that action
    """

    observations: np.ndarray
    actions: np.ndarray
    outcomes: np.ndarray

    @property
    def firsts(self) -> np.ndarray:
        """The rows that begin an episode."""
        return np.flatnonzero(np.append(True, self.actions[:-1] < 0))

    @property
    def rows(self) -> np.ndarray:
        """Those that are steps."""
        return np.flatnonzero(self.actions[:-1] >= 0)

    def part(self, rows: slice) -> Steps:
        return Steps(*(array[rows] for array in self))


class Counts(NamedTuple):
    """How often each thing happened: ``start[s, y]``, ``outcome[a, s, k]``, ``move[a, s, s']``, ``sight[a, s', y]``."""

    start: np.ndarray
    outcome: np.ndarray
    move: np.ndarray
    sight: np.ndarray

    @classmethod
    def of(cls, steps: Steps, states: np.ndarray, sizes: tuple[int, int, int, int]) -> Counts:
        """Count with a known state in each row. The sizes are those of ``s``, ``a``, ``y`` and ``k``."""
        (s, a, y, k), (seen, actions, outcomes) = sizes, steps
        counts = cls(*map(np.zeros, ((s, y), (a, s, k), (a, s, s), (a, s, y))))
        firsts, rows = steps.firsts, steps.rows
        np.add.at(counts.start, (states[firsts], seen[firsts]), 1)
        np.add.at(counts.outcome, (actions[rows], states[rows], outcomes[rows]), 1)
        np.add.at(counts.move, (actions[rows], states[rows], states[rows + 1]), 1)
        np.add.at(counts.sight, (actions[rows], states[rows + 1], seen[rows + 1]), 1)
        return counts

    def laws(self, blur: float = 0.0, least: float = 0.0) -> Counts:
        """The probabilities, with a share ``blur`` spread evenly and 0 below ``least``. ``start`` is a joint one."""
        parts = [part + FLOOR for part in self]
        for _ in range(2):
            parts = [part / part.sum(None if part.ndim == 2 else 2, keepdims=True) for part in parts]
            parts = [part * (part >= min(least, 0.5 / part.shape[-1] / part.shape[-2])) for part in parts]
        return Counts(*((1 - blur) * p + blur * p.mean(None if p.ndim == 2 else 2, keepdims=True) for p in parts))


@njit(fastmath=True)
def _expect(steps: Steps, laws: Counts, counts: Counts, backwards: bool) -> float:
    """Return the log-likelihood. If ``backwards``, add the expected counts. All but ``move`` have the state last."""
    seen, actions, outcomes = steps
    size = laws.move.shape[1]
    beliefs, totals = np.empty((STRETCH + 1, size)), np.empty(STRETCH + 1)
    later, joint = np.empty(size), np.empty(size)
    score, first, fresh = 0.0, 0, True
    while first < len(seen):
        if fresh:
            total = laws.start[seen[first]].sum()
            for s in range(size):
                beliefs[0, s] = laws.start[seen[first], s] / total
            score += np.log(total)
        length = 0
        while length < STRETCH and first + length + 1 < len(seen) and actions[first + length] >= 0:
            a, k, y = actions[first + length], outcomes[first + length], seen[first + length + 1]
            for t in range(size):
                joint[t] = 0.0
            for s in range(size):
                weight = beliefs[length, s] * laws.outcome[a, k, s]
                if weight > 1e-12:
                    for t in range(size):
                        joint[t] += weight * laws.move[a, s, t]
            total, length = 1e-100, length + 1
            for t in range(size):
                joint[t] = joint[t] * laws.sight[a, y, t] + 1e-100
                total += joint[t]
            for t in range(size):
                beliefs[length, t] = joint[t] / total
            totals[length], score = total, score + np.log(total)
        for s in range(size):
            later[s] = 1.0
        for time in range(length - 1 if backwards else -1, -1, -1):
            a, k, y = actions[first + time], outcomes[first + time], seen[first + time + 1]
            for t in range(size):
                counts.sight[a, y, t] += beliefs[time + 1, t] * later[t]
                joint[t] = later[t] * laws.sight[a, y, t] / totals[time + 1]
            for s in range(size):
                weight, total = beliefs[time, s] * laws.outcome[a, k, s], 0.0
                if weight > 1e-12:
                    for t in range(size):
                        share = laws.move[a, s, t] * joint[t]
                        counts.move[a, s, t] += weight * share
                        total += share
                later[s] = total * laws.outcome[a, k, s]
                counts.outcome[a, k, s] += weight * total
        for s in range(size):
            if fresh and backwards:
                counts.start[seen[first], s] += beliefs[0, s] * later[s]
            beliefs[0, s] = beliefs[length, s]
        fresh = length < STRETCH or actions[first + length] < 0 or first + length + 1 == len(seen)
        first += length + fresh
    return score


def _turned(tables: Counts) -> Counts:
    """Swap the last two axes of all but ``move``."""
    return Counts(*(np.ascontiguousarray(part if part is tables.move else part.mT) for part in tables))


def held_out_score(steps: Steps, counts: Counts) -> float:
    """The log-likelihood of the outcomes and observations, given the actions."""
    laws = _turned(counts.laws(blur=1e-5))
    return _expect(steps, laws, laws, False)


def expected_counts(steps: Steps, laws: Counts) -> tuple[Counts, float]:
    """The counts under a model, and its log-likelihood."""
    laws = _turned(laws)
    counts = Counts(*map(np.zeros_like, laws))
    score = _expect(steps, laws, counts, True)
    return _turned(counts), score


def refit(steps: Steps, laws: Counts) -> Counts:
    """Climb from a model to the nearest peak of the likelihood."""
    before = -np.inf
    for _ in range(min(MAX_ROUNDS, MAX_STEPS // len(steps.actions) + 1)):
        counts, score = expected_counts(steps, laws)
        if score - before < LEAST_GAIN:
            break
        laws, before = counts.laws(), score
    return counts
