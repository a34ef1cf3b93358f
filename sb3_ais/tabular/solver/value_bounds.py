"""Lower and upper bounds on the optimal value of every belief. Each is valid after every update."""

import numpy as np

from sb3_ais.tabular.information.belief import Belief, Table
from sb3_ais.tabular.solver import backups


def _with_room(array: np.ndarray, size: int) -> np.ndarray:
    """``array``, with its last axis grown if that is shorter than ``size``."""
    if size <= array.shape[-1]:
        return array
    grown = np.empty((*array.shape[:-1], size + size // 2), dtype=array.dtype)
    grown[..., : array.shape[-1]] = array
    return grown


class LowerBound:
    """
    The best of a set of vectors, each the value in every state of a plan that starts with a known action.

    Only a vector that another beats in every state is dropped. So each plan's continuations stay in the set, and
    acting greedily earns at least the bound. Vectors have serial numbers, which lets a caller skip those it has seen.

    :param blind: The value ``[a, s]`` of repeating each action
    """

    def __init__(self, blind: np.ndarray):
        n_states = blind.shape[1]
        self.vectors = np.empty((n_states, 0))
        self.actions, self.serials, self.alive = np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, bool)
        self.count = self.issued = self._dead = 0
        # Neighbouring states have like values, so a shuffled scan finds a difference sooner.
        self._order = np.random.default_rng(0).permutation(n_states)
        for action, vector in enumerate(blind):
            self.add(vector, action)

    def find(self, serials: np.ndarray) -> np.ndarray:
        """The columns of ``vectors`` that have these serial numbers."""
        return self.serials[: self.count].searchsorted(serials)

    def tighten(self, beliefs: Table, seen: int, value: np.ndarray, best: np.ndarray) -> None:
        """Raise ``value`` and update the serial numbers ``best`` in place, with the vectors from serial ``seen`` on."""
        if seen < self.issued:
            begin = int(self.serials[: self.count].searchsorted(seen))
            backups.raise_to_vectors(beliefs, self.vectors, self.serials, begin, self.count, value, best)

    def add(self, vector: np.ndarray, action: int) -> None:
        self._dead += backups.retire_dominated(vector, self.vectors, self.alive, self.count, self._order)
        if self._dead > 16 + self.count // 4:
            self.compact()
        if self.count == len(self.alive):
            self.vectors, self.actions, self.serials, self.alive = (
                _with_room(array, self.count + 1) for array in (self.vectors, self.actions, self.serials, self.alive)
            )
        at = self.count
        self.vectors[:, at], self.actions[at], self.serials[at], self.alive[at] = vector, action, self.issued, True
        self.count += 1
        self.issued += 1

    def compact(self) -> None:
        """Close the gaps that dominated vectors left."""
        keep = np.flatnonzero(self.alive[: self.count])
        for array in (self.vectors, self.actions, self.serials, self.alive):
            array[..., : len(keep)] = array.take(keep, axis=-1)
        self.count, self._dead = len(keep), 0


class UpperBound:
    """
    The informed bound, lowered by sawtooth interpolation between beliefs whose value is known to be smaller.

    :param informed: The informed bound ``[a, s]``
    """

    def __init__(self, informed: np.ndarray):
        self._informed, self._corners = informed.T.copy(), informed.max(axis=0)
        self._pointers, self._states, self._inverse = np.zeros(1, np.int64), np.empty(0, np.int64), np.empty(0)
        self._drops, self._serials = np.empty(0), np.empty(0, np.int64)
        self._points: dict[Belief, tuple[float, int]] = {}
        self._count = self.issued = self._next_rebuild = 0

    def initial(self, beliefs: Table) -> np.ndarray:
        """The informed bound of each belief."""
        return backups.best_products(beliefs, self._informed)

    def tighten(self, beliefs: Table, seen: int, value: np.ndarray) -> None:
        """Lower ``value`` in place, with the points from serial number ``seen`` on."""
        if seen < self.issued:
            begin = int(self._serials[: self._count].searchsorted(seen))
            points = self._pointers, self._states, self._inverse
            backups.lower_to_sawtooth(beliefs, points, self._drops, begin, self._count, self._corners, value)

    def add(self, belief: Belief, value: float) -> None:
        """Record that ``belief`` is worth at most ``value``."""
        if belief in self._points:
            self._drops[self._points[belief][1]] = 0.0
        self._append(belief, value, self.issued)
        self.issued += 1
        if self._count > self._next_rebuild:
            self._rebuild()

    def _append(self, belief: Belief, value: float, serial: int) -> None:
        at, first = self._count, self._pointers[self._count]
        last = first + len(belief.states)
        if last > len(self._states):
            self._states, self._inverse = _with_room(self._states, last), _with_room(self._inverse, last)
        if at + 2 > len(self._drops):
            self._pointers, self._drops, self._serials = (
                _with_room(array, at + 2) for array in (self._pointers, self._drops, self._serials)
            )
        # The likeliest states come first, since they are the likeliest to end the search for the smallest ratio.
        order = belief.mass.argsort()[::-1]
        self._states[first:last], self._inverse[first:last] = belief.states[order], 1 / belief.mass[order]
        self._pointers[at + 1], self._serials[at] = last, serial
        self._drops[at] = self._corners[belief.states] @ belief.mass - value
        self._points[belief] = value, at
        self._count += 1

    def _rebuild(self) -> None:
        """Drop the points that were replaced, and move the corners down to what is known of them."""
        points = sorted(self._points.items(), key=lambda point: point[1][1])
        serials = self._serials.copy()
        for belief, (value, _) in points:
            if len(belief.states) == 1:
                self._corners[belief.states] = np.minimum(self._corners[belief.states], value)
        self._count = 0
        for belief, (value, at) in points:
            self._append(belief, value, serials[at])
        self._next_rebuild = 2 * self._count + 64
