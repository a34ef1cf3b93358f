"""The Bayes filter: what the history says about the hidden state."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from sb3_ais._jit import njit
from sb3_ais.tabular.models.mdp import POMDP, entry_rows

Array = np.ndarray
#: A CSR matrix as a kernel takes it: pointers, columns and entries. Each row of a table of beliefs is one belief.
Table = tuple[Array, Array, Array]


def start_belief(model: POMDP, obs: int | None = None) -> np.ndarray:
    """The belief before the first action, given the observation at reset if there is one."""
    if obs is None:
        return model.start.copy()
    _check_index(obs, model.n_observations, "observation")
    joint = model.start * model.start_observation[:, [obs]].toarray()[:, 0]
    if not joint.any():
        raise ValueError(f"No episode starts with observation {model.observations[obs]!r}.")
    return joint / joint.sum()


def update_belief(model: POMDP, belief: ArrayLike, action: int, obs: int) -> np.ndarray:
    """Condition ``belief`` on one step: ``action`` was taken, and then ``obs`` was seen."""
    _check_index(action, model.n_actions, "action")
    _check_index(obs, model.n_observations, "observation")
    belief = np.asarray(belief, dtype=float)
    if belief.shape != (model.n_states,):
        raise ValueError(f"The belief must have shape ({model.n_states},), not {belief.shape}.")
    likelihood = model.observation[action] @ (np.arange(model.n_observations) == obs)
    joint = (belief @ model.transition[action]) * likelihood
    if not joint.any():
        raise ValueError(
            f"Observation {model.observations[obs]!r} cannot follow action {model.actions[action]!r}: "
            "check the belief and the model."
        )
    return joint / joint.sum()


def _check_index(index: int, size: int, what: str) -> None:
    if not 0 <= index < size:
        raise ValueError(f"There is no {what} {index}: they are numbered 0 to {size - 1}.")


class Belief:
    """
    A sparse belief. Two are equal if they agree to about 10 significant digits, so that a search meets itself again.

    :param states: The possible states, in increasing order
    :param mass: Their probabilities
    """

    __slots__ = ("_key", "mass", "states")

    def __init__(self, states: np.ndarray, mass: np.ndarray):
        self.states, self.mass = states, mass
        self._key = self.key(16)

    def key(self, bits: int) -> bytes:
        """Equal for beliefs that agree but for the last ``bits`` of each probability."""
        # A relative tolerance keeps small probabilities apart, as the sawtooth bound needs.
        return self.states.tobytes() + ((self.mass.view(np.int64) + (1 << bits - 1)) >> bits).tobytes()

    @classmethod
    def from_dense(cls, belief: np.ndarray) -> Belief:
        states = np.flatnonzero(belief)
        return cls(states, belief[states])

    @staticmethod
    def table(beliefs: list[Belief], n_states: int) -> sparse.csr_array:
        """The matrix with one belief per row."""
        pointers = np.cumsum([0, *(len(belief.states) for belief in beliefs)])
        states, mass = np.concatenate([b.states for b in beliefs]), np.concatenate([b.mass for b in beliefs])
        return sparse.csr_array((mass, states, pointers), shape=(len(beliefs), n_states))

    def dense(self, n_states: int) -> np.ndarray:
        return np.bincount(self.states, self.mass, n_states)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Belief) and self._key == other._key


class Branches(NamedTuple):
    """The beliefs that can come next, sorted by action and observation. Each is scaled by its probability."""

    pointers: np.ndarray
    states: np.ndarray
    mass: np.ndarray
    action: np.ndarray
    obs: np.ndarray
    probability: np.ndarray

    @property
    def table(self) -> Table:
        return self.pointers, self.states, self.mass

    def belief(self, child: int) -> Belief:
        span = slice(self.pointers[child], self.pointers[child + 1])
        return Belief(self.states[span].copy(), self.mass[span] / self.probability[child])


def _arrays(table: sparse.csr_array) -> Table:
    # One index type, so that each kernel is compiled once.
    return table.indptr.astype(np.int32, copy=False), table.indices.astype(np.int32, copy=False), table.data


@njit
def _branch(
    states: Array, mass: Array, moves: Table, sights: Table, n_states: int, n_actions: int, n_observations: int
) -> tuple[Array, ...]:
    """
    Everything that can follow one belief. The mass of each child is the probability of reaching it.

    :return: The children's pointers, states and mass; then the action, observation and probability of each
    """
    move_start, move_to, move_p = moves
    sight_start, sight_of, sight_p = sights
    # First predict the next state under each action, which also counts the entries of the children.
    bound = 0
    for a in range(n_actions):
        for s in states:
            bound += move_start[a * n_states + s + 1] - move_start[a * n_states + s]
    bound = min(bound, n_actions * n_states)
    rows, weight = np.empty(bound, np.int64), np.empty(bound, np.float64)
    first = np.empty(n_actions + 1, np.int64)
    predicted = np.zeros(n_states, np.float64)
    n_rows = size = 0
    for a in range(n_actions):
        first[a] = n_rows
        low, high = n_states, -1
        for i in range(len(states)):
            row = a * n_states + states[i]
            for k in range(move_start[row], move_start[row + 1]):
                predicted[move_to[k]] += mass[i] * move_p[k]
            low, high = min(low, move_to[move_start[row]]), max(high, move_to[move_start[row + 1] - 1])
        for s in range(low, high + 1):
            if predicted[s] > 0:
                row = a * n_states + s
                rows[n_rows], weight[n_rows] = row, predicted[s]
                predicted[s] = 0.0
                n_rows += 1
                size += sight_start[row + 1] - sight_start[row]
    first[n_actions] = n_rows

    # Then sort each prediction by observation, with a counting sort.
    most = min(size, n_actions * n_observations)
    pointers, action, obs = np.empty(most + 1, np.int64), np.empty(most, np.int64), np.empty(most, np.int64)
    new_states, new_mass, total = np.empty(size, np.int64), np.empty(size, np.float64), np.zeros(most, np.float64)
    cursor = np.empty(n_observations, np.int64)
    n = pointers[0] = 0
    for a in range(n_actions):
        for y in range(n_observations):
            cursor[y] = 0
        for i in range(first[a], first[a + 1]):
            for k in range(sight_start[rows[i]], sight_start[rows[i] + 1]):
                if weight[i] * sight_p[k] > 1e-300:
                    cursor[sight_of[k]] += 1
        for y in range(n_observations):
            if cursor[y]:
                action[n], obs[n], pointers[n + 1] = a, y, pointers[n] + cursor[y]
                cursor[y] = pointers[n]
                n += 1
        for i in range(first[a], first[a + 1]):
            for k in range(sight_start[rows[i]], sight_start[rows[i] + 1]):
                if weight[i] * sight_p[k] > 1e-300:
                    at = cursor[sight_of[k]]
                    new_states[at], new_mass[at] = rows[i] - a * n_states, weight[i] * sight_p[k]
                    cursor[sight_of[k]] += 1
    for child in range(n):
        for k in range(pointers[child], pointers[child + 1]):
            total[child] += new_mass[k]
    return pointers[: n + 1], new_states, new_mass, action[:n], obs[:n], total[:n]


class Filter:
    """
    The belief update for every action and observation at once, on sparse beliefs.

    :param model: The model
    :param drop_terminal: Condition on the episode going on. An action's probabilities then sum to the chance that
        it does.
    """

    def __init__(self, model: POMDP, drop_terminal: bool = False):
        sights = model.observation_rows
        if drop_terminal and model.is_terminal.any():
            sights = sights.copy()
            sights.data[model.is_terminal[entry_rows(sights) % model.n_states]] = 0
            sights.eliminate_zeros()
        self.model = model
        self.moves, self.sights = _arrays(model.transition_rows), _arrays(sights)
        self._sizes = model.n_states, model.n_actions, model.n_observations

    def start(self) -> Branches:
        """The beliefs after each observation at reset."""
        stay = _arrays(sparse.eye_array(self.model.n_states, format="csr"))
        prior, sights = Belief.from_dense(self.model.start), _arrays(self.model.start_observation)
        return Branches(*_branch(prior.states, prior.mass, stay, sights, self._sizes[0], 1, self._sizes[2]))

    def branch(self, belief: Belief) -> Branches:
        """The beliefs after each action and observation."""
        return Branches(*_branch(belief.states, belief.mass, self.moves, self.sights, *self._sizes))

    def reward(self, belief: Belief) -> np.ndarray:
        """The expected reward of each action."""
        return self.model.reward.take(belief.states, axis=1) @ belief.mass
