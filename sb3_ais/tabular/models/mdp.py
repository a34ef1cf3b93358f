"""
Finite MDPs and POMDPs, validated once and stored as sparse tables with a row per action and state.

Axes mean the same everywhere: ``a`` is an action, ``s`` the state before it, ``s'`` the state after it and ``y`` an
observation. The action comes first, as in a ``.POMDP`` file.
"""

import copy
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from sb3_ais.tabular.models import checks


class Payoff(NamedTuple):
    """
    A reward that depends on the outcome of a step, for models too large to write it as an array.

    :param function: Takes index arrays ``(a, s, s')`` and returns the rewards. Only possible outcomes are asked for.
    :param by_observation: Whether the function takes ``y`` as a fourth argument
    """

    function: Callable[..., np.ndarray]
    by_observation: bool = False


def check_discount(discount: float) -> float:
    """Refuse a discount outside [0, 1]."""
    if not 0 <= discount <= 1:
        raise ValueError(f"The discount must lie between 0 and 1, not {discount}.")
    return float(discount)


def entry_rows(table: sparse.csr_array) -> np.ndarray:
    """The row of each stored entry."""
    return np.repeat(np.arange(table.shape[0], dtype=np.int32), np.diff(table.indptr))


def _gather(pointers: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """
    List the entries of some rows of a CSR table, row after row.

    :param pointers: The table's ``indptr``
    :param rows: The rows, which may repeat
    :return: For each entry, the position of its row in ``rows``, and its own position in the table
    """
    counts = pointers[rows + 1] - pointers[rows]
    checks.check_size(int(counts.sum()), checks.MAX_ENTRIES, "combinations of a transition and an observation")
    owner = np.repeat(np.arange(len(rows)), counts)
    return owner, np.arange(len(owner)) + (pointers[rows] - (np.cumsum(counts) - counts))[owner]


def one_hot(columns: np.ndarray, width: int) -> sparse.csr_array:
    """The table whose row ``i`` is certain of ``columns[i]``."""
    return sparse.csr_array((np.ones(len(columns)), columns, np.arange(len(columns) + 1)), shape=(len(columns), width))


class MDP:
    """
    A finite Markov decision process.

    :param transition: ``transition[a][s, s']``: a dense or sparse matrix per action, or one sparse matrix that
        stacks them
    :param reward: ``reward[a, s]``, ``reward[a, s, s']`` or a :class:`Payoff`. The attribute ``reward[a, s]`` is its
        mean; a simulator pays the reward of the outcome that it drew.
    :param discount: Between 0 and 1. A discount of 1 serves for finite horizons only.
    :param start: The distribution of the first state; by default uniform over those that are not terminal
    :param terminal: Indices of the states that end an episode. They absorb and pay nothing, whatever their rows say.
    :param states: Names of the states
    :param actions: Names of the actions
    """

    def __init__(
        self,
        transition: Any,
        reward: ArrayLike | Payoff,
        discount: float,
        *,
        start: ArrayLike | None = None,
        terminal: ArrayLike = (),
        states: Sequence[str] | None = None,
        actions: Sequence[str] | None = None,
    ):
        self._set_dynamics(transition, discount, start, terminal, states, actions)
        self._set_reward(reward)

    def _set_dynamics(
        self,
        transition: Any,
        discount: float,
        start: ArrayLike | None,
        terminal: ArrayLike,
        states: Sequence[str] | None,
        actions: Sequence[str] | None,
    ) -> None:
        self.discount = check_discount(discount)
        table, height = checks.stack(transition, "transition")
        self.n_states: int = table.shape[1]
        self.n_actions: int = table.shape[0] // self.n_states
        if height not in (0, self.n_states) or table.shape[0] % self.n_states:
            raise ValueError(f"Transition matrices must be square, not {(height or table.shape[0], self.n_states)}.")
        checks.check_counts(self.n_states, self.n_actions)
        self.states = checks.names(states, self.n_states, "states")
        self.actions = checks.names(actions, self.n_actions, "actions")

        #: Whether each state is terminal
        self.is_terminal = np.zeros(self.n_states, dtype=bool)
        if count := np.size(terminal):
            self.is_terminal[checks.indices(terminal, (count,), "terminal", self.n_states)] = True
            ends = np.tile(self.is_terminal, self.n_actions)
            table.data[ends[entry_rows(table)]] = 0
            rows = np.flatnonzero(ends)
            table = table + sparse.csr_array((np.ones(len(rows)), (rows, rows % self.n_states)), shape=table.shape)
        #: ``transition[a][s]`` is row ``a * n_states + s``
        self.transition_rows = checks.normalise(table, "transition", self._describe_row)

        if start is None:
            start = ~self.is_terminal / max(1, np.count_nonzero(~self.is_terminal))
        self.start = checks.distribution(start, self.n_states, "start")
        if self.start[self.is_terminal].any():
            raise ValueError("`start` gives weight to a terminal state, where no episode can begin.")

    def _describe_row(self, row: int) -> str:
        action, state = divmod(row, self.n_states)
        return f" for action {self.actions[action]!r} and state {self.states[state]!r}"

    def _set_reward(self, reward: ArrayLike | Payoff, *observation_axis: int) -> None:
        if not isinstance(reward, Payoff):
            array = np.asarray(reward, dtype=float)
            axes = (self.n_actions, self.n_states, self.n_states, *observation_axis)
            if array.ndim < 2 or array.shape != axes[: array.ndim]:
                shapes = " or ".join(str(axes[:n]) for n in range(2, len(axes) + 1))
                raise ValueError(f"`reward` must have shape {shapes}, with the action first, not {array.shape}.")
            reward = Payoff(lambda *index: array[index[: array.ndim]], array.ndim == 4)
        self.pays_by_observation = reward.by_observation
        rows, probability, outcome = self.paid_outcomes()
        action, state = np.divmod(rows, self.n_states)
        #: The reward of each entry of ``transition_rows``; of each observation after it if ``pays_by_observation``
        self.payoffs = np.where(self.is_terminal[state], 0.0, reward.function(action, state, *outcome))
        bad = np.flatnonzero(~np.isfinite(self.payoffs))
        if bad.size:
            raise ValueError(f"The reward{self._describe_row(rows[bad[0]])} is {self.payoffs[bad[0]]}.")
        mean = np.bincount(rows, probability * self.payoffs, self.n_actions * self.n_states)
        self.reward = mean.reshape(self.n_actions, self.n_states)

    def paid_outcomes(self) -> tuple[np.ndarray, np.ndarray, tuple[np.ndarray, ...]]:
        """The row, the probability and the indices of each outcome that has its own reward."""
        if self.pays_by_observation:
            raise ValueError("An MDP has no observations for its reward to depend on.")
        return entry_rows(self.transition_rows), self.transition_rows.data, (self.transition_rows.indices,)

    def per_action(self, table: sparse.csr_array) -> tuple[sparse.csr_array, ...]:
        """Split a table with a row per action and state into one matrix per action."""
        return tuple(table[first : first + self.n_states] for first in range(0, table.shape[0], self.n_states))

    @cached_property
    def transition(self) -> tuple[sparse.csr_array, ...]:
        """``transition[a][s, s']``"""
        return self.per_action(self.transition_rows)

    @property
    def trivial_bound(self) -> float:
        """The most that any policy can lose: span(r) / (1 - discount)."""
        return float(np.ptp(self.reward)) / (1 - self.discount) if self.discount < 1 else np.inf

    def with_discount(self, discount: float) -> Self:
        """The same model with another discount."""
        model = copy.copy(self)
        model.discount = check_discount(discount)
        return model

    def require_discount(self) -> None:
        """Refuse an infinite horizon that is not discounted, or whose values floating point cannot hold."""
        if self.discount == 1:
            raise ValueError(
                "The discount is 1, so the sum of rewards over an infinite horizon need not converge. "
                "Choose a smaller one: `model.with_discount(0.95)`, or `--discount 0.95` on the command line."
            )
        if self.discount > 1 - 1e-13:
            raise ValueError(f"The discount {self.discount} is within 1e-13 of 1, where rounding swamps the values.")
        if not np.abs(self.reward).max() < 1e300 * (1 - self.discount):
            raise ValueError("The rewards are too large to add up in floating point: scale them down.")

    def __repr__(self) -> str:
        return f"MDP({self.n_states} states, {self.n_actions} actions, discount {self.discount:.15g})"


class POMDP(MDP):
    """
    A finite partially observed MDP. Arguments that are not listed are those of :class:`MDP`.

    :param observation: ``observation[a][s', y]``, laid out like ``transition``. It depends on the state after the
        action.
    :param reward: As for an MDP, or ``reward[a, s, s', y]``
    :param start_observation: ``start_observation[s, y]``, seen before the first action. By default it is always
        observation 0, which tells the agent nothing.
    :param observations: Names of the observations
    """

    def __init__(
        self,
        transition: Any,
        observation: Any,
        reward: ArrayLike | Payoff,
        discount: float,
        *,
        start: ArrayLike | None = None,
        start_observation: Any = None,
        terminal: ArrayLike = (),
        states: Sequence[str] | None = None,
        actions: Sequence[str] | None = None,
        observations: Sequence[str] | None = None,
    ):
        self._set_dynamics(transition, discount, start, terminal, states, actions)
        table, height = checks.stack(observation, "observation")
        if height not in (0, self.n_states) or table.shape[0] != self.n_actions * self.n_states:
            raise ValueError(f"`observation` must hold {self.n_actions} matrices of {self.n_states} rows each.")
        self.n_observations: int = table.shape[1]
        checks.check_counts(self.n_states, self.n_actions, self.n_observations)
        self.observations = checks.names(observations, self.n_observations, "observations")
        #: ``observation[a][s']`` is row ``a * n_states + s'``
        self.observation_rows = checks.normalise(table, "observation", self._describe_row)

        shape = (self.n_states, self.n_observations)
        if start_observation is None:
            start_observation = one_hot(np.zeros(self.n_states, dtype=np.int32), self.n_observations)
        if np.shape(start_observation) != shape:
            raise ValueError(f"`start_observation` must have shape {shape}, not {np.shape(start_observation)}.")
        self.start_observation = checks.normalise(
            checks.stack([start_observation], "start_observation")[0],
            "start observation",
            lambda row: f" for state {self.states[row]!r}",
        )
        self._set_reward(reward, self.n_observations)

    def paid_outcomes(self) -> tuple[np.ndarray, np.ndarray, tuple[np.ndarray, ...]]:
        if not self.pays_by_observation:
            return super().paid_outcomes()
        rows, probability, next_state, obs = self.outcomes(np.arange(self.n_actions * self.n_states))
        return rows, probability, (next_state, obs)

    def outcomes(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """
        List everything that can follow some pairs of an action and a state.

        :param rows: ``a * n_states + s`` for each pair
        :return: For each outcome: the position of its pair in ``rows``, its probability, ``s'`` and ``y``
        """
        moves, sights = self.transition_rows, self.observation_rows
        owner, move = _gather(moves.indptr, rows)
        next_state = moves.indices[move]
        which, sight = _gather(sights.indptr, (rows - rows % self.n_states)[owner] + next_state)
        return owner[which], moves.data[move][which] * sights.data[sight], next_state[which], sights.indices[sight]

    @cached_property
    def observation(self) -> tuple[sparse.csr_array, ...]:
        """``observation[a][s', y]``"""
        return self.per_action(self.observation_rows)

    @cached_property
    def next_observation_rows(self) -> sparse.csr_array:
        """P(y | s, a), in row ``a * n_states + s``."""
        return sparse.vstack([t @ o for t, o in zip(self.transition, self.observation, strict=True)], format="csr")

    def __repr__(self) -> str:
        sizes = f"{self.n_states} states, {self.n_actions} actions, {self.n_observations} observations"
        return f"POMDP({sizes}, discount {self.discount:.15g})"
