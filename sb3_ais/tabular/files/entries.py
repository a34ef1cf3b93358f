"""The entries of a ``.POMDP`` file, kept as rules so that a wildcard costs no more than the cells that matter."""

from array import array
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy import sparse

from sb3_ais.tabular.models import checks
from sb3_ais.tabular.models.mdp import entry_rows

ANY = -1
_BLOCK = 1 << 18


class Entries:
    """
    Rules that each give one value to a set of cells. Where they overlap, the one that comes later in the file wins.

    :param shape: The size of each axis
    :param what: The table's name, for errors
    """

    def __init__(self, shape: tuple[int, ...], what: str):
        self.shape, self.what = shape, what
        self._slots, self._values, self._positions = array("i"), array("d"), array("i")

    def add(self, slots: Sequence[int], value: float, position: int) -> None:
        """
        Add one rule.

        :param slots: An index or ``ANY`` for each axis
        :param value: The value of those cells
        :param position: Where the rule stands in the file
        """
        self._slots.extend(slots)
        self._values.append(value)
        self._positions.append(position)

    def replace(self, slots: list[int], cells: tuple[np.ndarray, ...], values: np.ndarray, position: int) -> None:
        """Replace a whole row or matrix: clear it, then set its non-zero ``cells``, which index the last axes."""
        checks.check_size(len(self._values) + len(values), checks.MAX_ENTRIES, f"{self.what} entries")
        self.add(slots + [ANY] * len(cells), 0.0, position)
        rules = np.empty((len(values), len(self.shape)), dtype=np.intc)
        rules[:, : len(slots)], rules[:, len(slots) :] = slots, np.transpose(cells)
        self._slots.frombytes(rules.tobytes())
        self._values.frombytes(values.tobytes())
        self._positions.extend(array("i", [position + 1]) * len(values))

    @cached_property
    def _rules(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        slots = np.frombuffer(self._slots, dtype=np.intc).reshape(-1, len(self.shape))
        return slots, np.frombuffer(self._values), np.frombuffer(self._positions, dtype=np.intc)

    @cached_property
    def _groups(self) -> list[tuple[list[int], np.ndarray, np.ndarray]]:
        """For each pattern of wildcards: the axes that it names, its sorted keys, and the last rule for each key."""
        slots = self._rules[0]
        patterns = np.packbits(slots != ANY, axis=1, bitorder="little")[:, 0]
        groups = []
        for pattern in np.unique(patterns):
            axes = [axis for axis in range(len(self.shape)) if pattern >> axis & 1]
            rules = np.flatnonzero(patterns == pattern)[::-1]
            keys, last = np.unique(self._keys(slots[rules].T, axes), return_index=True)
            groups.append((axes, keys, rules[last]))
        return groups

    def _keys(self, cells: Sequence[np.ndarray] | np.ndarray, axes: list[int]) -> np.ndarray:
        keys = np.zeros(len(cells[0]), dtype=np.int64)
        for axis in axes:
            keys = keys * self.shape[axis] + cells[axis]
        return keys

    def lookup(self, *cells: np.ndarray) -> np.ndarray:
        """The value of each cell, 0 if no rule sets it. If the last axis is left out, so are the rules that name it."""
        values = np.zeros(len(cells[0]))
        for first in range(0, len(values), _BLOCK):
            block = [index[first : first + _BLOCK] for index in cells]
            winner = np.full(len(block[0]), -1)
            for axes, keys, rules in self._groups:
                if max(axes, default=0) < len(cells):
                    wanted = self._keys(block, axes)
                    at = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
                    np.maximum(winner, rules[at], out=winner, where=keys[at] == wanted)
            values[first : first + _BLOCK][winner >= 0] = self._rules[1][winner[winner >= 0]]
        return values

    @property
    def names_last_axis(self) -> bool:
        """Whether any rule tells the cells of the last axis apart."""
        return bool((self._rules[0][:, -1] != ANY).any())

    def last_position(self, row: int) -> int | None:
        """Where the last rule that touches a row of :meth:`to_table` stands."""
        slots, _, positions = self._rules
        touches = ((slots[:, :2] == divmod(row, self.shape[1])) | (slots[:, :2] == ANY)).all(axis=1)
        return int(positions[touches][-1]) if touches.any() else None

    def to_table(self) -> sparse.csr_array:
        """The table with three axes, as a sparse matrix whose rows run over the first two."""
        n_actions, n_states, width = self.shape
        slots, values, _ = self._rules
        # A cell can be non-zero if the last rule for its whole row is, or if a non-zero rule names its column.
        full = self.lookup(*np.divmod(np.arange(n_actions * n_states), n_states)) != 0
        count = int(full.sum()) * width
        named = []
        for axes, _, rules in self._groups:
            if 2 in axes:
                chosen = slots[rules[values[rules] != 0]]
                actions = chosen[:, 0, None, None] if 0 in axes else np.arange(n_actions, dtype=np.intc)[:, None]
                states = chosen[:, 1, None, None] if 1 in axes else np.arange(n_states, dtype=np.intc)
                named.append(np.broadcast_arrays(actions, states, chosen[:, 2, None, None]))
                count += named[-1][0].size
        checks.check_size(count, checks.MAX_ENTRIES, f"non-zero {self.what} probabilities")

        pointers = np.append(0, np.cumsum(full * width)).astype(np.intc)
        columns = np.tile(np.arange(width, dtype=np.intc), int(full.sum()))
        support = sparse.csr_array((np.ones(len(columns), dtype=bool), columns, pointers), shape=(len(full), width))
        for actions, states, columns in named:
            cells = ((actions * n_states + states).ravel(), columns.ravel())
            support = support + sparse.csr_array((np.ones(columns.size, dtype=bool), cells), shape=support.shape)
        data = self.lookup(*np.divmod(entry_rows(support), n_states), support.indices)
        return sparse.csr_array((data, support.indices, support.indptr), shape=support.shape)
