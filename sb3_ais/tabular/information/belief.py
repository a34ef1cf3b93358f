"""The Bayes filter: what the history says about the hidden state."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from sb3_ais.tabular.models import checks
from sb3_ais.tabular.models.mdp import POMDP
from sb3_ais.tabular.solver import backups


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
    def from_dense(cls, belief: np.ndarray) -> "Belief":
        states = np.flatnonzero(belief)
        return cls(states, belief[states])

    @staticmethod
    def table(beliefs: "list[Belief]", n_states: int) -> sparse.csr_array:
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
    def table(self) -> backups.Table:
        return self.pointers, self.states, self.mass

    def belief(self, child: int) -> Belief:
        span = slice(self.pointers[child], self.pointers[child + 1])
        return Belief(self.states[span].copy(), self.mass[span] / self.probability[child])


def _arrays(table: sparse.csr_array) -> backups.Table:
    # One index type, so that each kernel is compiled once.
    return table.indptr.astype(np.int32, copy=False), table.indices.astype(np.int32, copy=False), table.data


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
            sights.data[model.is_terminal[checks.entry_rows(sights) % model.n_states]] = 0
            sights.eliminate_zeros()
        self.model = model
        self.moves, self.sights = _arrays(model.transition_rows), _arrays(sights)
        self._sizes = model.n_states, model.n_actions, model.n_observations

    def start(self) -> Branches:
        """The beliefs after each observation at reset."""
        stay = _arrays(sparse.eye_array(self.model.n_states, format="csr"))
        prior, sights = Belief.from_dense(self.model.start), _arrays(self.model.start_observation)
        return Branches(*backups.branch(prior.states, prior.mass, stay, sights, self._sizes[0], 1, self._sizes[2]))

    def branch(self, belief: Belief) -> Branches:
        """The beliefs after each action and observation."""
        return Branches(*backups.branch(belief.states, belief.mass, self.moves, self.sights, *self._sizes))

    def reward(self, belief: Belief) -> np.ndarray:
        """The expected reward of each action."""
        return self.model.reward.take(belief.states, axis=1) @ belief.mass
