"""Draw the steps of a finite model, for one episode or many at once."""

import hashlib
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from scipy import sparse

from sb3_ais.tabular.models.mdp import MDP, POMDP, entry_rows


class _Rows:
    """Inverts the CDF of any row of a table. Row ``i`` covers [i, i + 1], so one search serves a whole batch."""

    def __init__(self, table: sparse.csr_array):
        self.first, self.last, self.columns = table.indptr[:-1], table.indptr[1:] - 1, table.indices
        rows, total = entry_rows(table), np.cumsum(table.data)
        self.edges = rows + (total - np.append(0, total)[self.first][rows]).clip(max=1)
        self.edges[self.last] = np.arange(1, len(self.last) + 1)

    def draw(self, row: Any, uniform: Any) -> Any:
        """The position in the table of the entry drawn."""
        return np.minimum(self.edges.searchsorted(row + uniform, "right"), self.last[row])


class Simulator:
    """
    Turns uniform numbers into steps. Each argument is a scalar or an array. Of an MDP, the state is observed.

    :param model: The model
    """

    def __init__(self, model: MDP):
        self.is_terminal, self._payoffs, self._n_states = model.is_terminal, model.payoffs, model.n_states
        self._payoff_shift = None
        self._start, self._moves = _Rows(sparse.csr_array(model.start[None])), _Rows(model.transition_rows)
        self._sights = self._first_sights = None
        if isinstance(model, POMDP):
            self._sights, self._first_sights = _Rows(model.observation_rows), _Rows(model.start_observation)
        if model.pays_by_observation:
            rows = entry_rows(model.transition_rows)
            after = rows - rows % model.n_states + self._moves.columns
            assert self._sights is not None
            counts = (self._sights.last - self._sights.first + 1)[after]
            self._payoff_shift = np.cumsum(counts) - counts - self._sights.first[after]

    @cached_property
    def fingerprint(self) -> bytes:
        """Equal for two simulators that draw the same steps."""
        digest = hashlib.sha256(self.is_terminal.tobytes() + self._payoffs.tobytes())
        for rows in filter(None, (self._start, self._moves, self._sights, self._first_sights)):
            digest.update(rows.edges.tobytes() + rows.columns.tobytes())
        return digest.digest()

    def reset(self, for_state: Any, for_obs: Any) -> tuple[Any, Any]:
        """Draw the first state and observation from two uniform numbers."""
        state = self._start.columns[self._start.draw(0, for_state)]
        if self._first_sights is None:
            return state, state
        return state, self._first_sights.columns[self._first_sights.draw(state, for_obs)]

    def step(self, state: Any, action: Any, for_state: Any, for_obs: Any) -> tuple[Any, Any, Any]:
        """Draw the next state, the observation and the reward from two uniform numbers."""
        block = action * self._n_states
        move = self._moves.draw(block + state, for_state)
        state = self._moves.columns[move]
        if self._sights is None:
            return state, state, self._payoffs[move]
        sight = self._sights.draw(block + state, for_obs)
        paid = move if self._payoff_shift is None else self._payoff_shift[move] + sight
        return state, self._sights.columns[sight], self._payoffs[paid]


_SIMULATORS: WeakKeyDictionary[MDP, Simulator] = WeakKeyDictionary()


def simulator_of(model: MDP) -> Simulator:
    """The one simulator that all the envs of a model share."""
    if model not in _SIMULATORS:
        _SIMULATORS[model] = Simulator(model)
    return _SIMULATORS[model]
