"""Finite-state controllers: policies whose memory is one node of a graph, and their exact values."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from sb3_ais.tabular.dynamic_programming import chain_values, policy_table, value_error
from sb3_ais.tabular.models import checks
from sb3_ais.tabular.models.mdp import POMDP


class Memory:
    """
    A recursive compression of the history into one of finitely many nodes.

    :param successor: ``successor[n, a, y]`` is the node that follows ``n`` after action ``a`` and observation ``y``
    :param start: The first node, or one for each observation at reset
    """

    def __init__(self, successor: ArrayLike, start: ArrayLike = 0):
        shape = np.shape(successor)
        if len(shape) != 3:
            raise ValueError(f"`successor` must have the axes (node, action, observation), not shape {shape}.")
        self.n_nodes: int = shape[0]
        self.successor = checks.indices(successor, shape, "successor", self.n_nodes)
        start = np.full(shape[2], start) if np.ndim(start) == 0 else start
        self.start = checks.indices(start, shape[2:], "start", self.n_nodes)

    @classmethod
    def window(cls, model: POMDP, length: int) -> Memory:
        """Frame stacking: remember the last ``length`` observations. At reset, the first one fills the window."""
        if not 1 <= length <= 64:
            raise ValueError(f"The length of a window must lie between 1 and 64, not {length}.")
        base, size = model.n_observations, model.n_observations**length
        checks.check_size(size * model.n_actions * base, checks.MAX_ENTRIES, "edges of the window's graph")
        shifted = (np.arange(size)[:, None, None] * base + np.arange(base)) % size
        return cls(shifted.repeat(model.n_actions, axis=1), np.arange(base) * sum(base**k for k in range(length)))


class Chain(NamedTuple):
    """The Markov chain on the reachable pairs of a node and a hidden state. Every field is indexed by the pair."""

    node: np.ndarray
    state: np.ndarray
    start: np.ndarray
    reward: np.ndarray
    transition: sparse.csr_array


@dataclass(frozen=True)
class Controller:
    """
    A finite-state controller.

    :param memory: How the node changes
    :param policy: ``policy[n, a]`` is the probability of action ``a`` at node ``n``. One action per node is accepted.
    """

    memory: Memory
    policy: np.ndarray

    def __post_init__(self) -> None:
        table = policy_table(self.policy, *self.memory.successor.shape[:2])
        object.__setattr__(self, "policy", table.toarray())

    @property
    def n_nodes(self) -> int:
        return self.memory.n_nodes

    def chain(self, model: POMDP) -> Chain:
        """Run the controller on a model, visiting only the pairs that it reaches."""
        successor, size = self.memory.successor, model.n_states
        if successor.shape[1:] != (model.n_actions, model.n_observations):
            raise ValueError(f"The controller has {successor.shape[1:]} actions and observations, unlike {model}.")
        first = model.start_observation.multiply(model.start[:, None]).tocoo()
        first.eliminate_zeros()
        first_keys = self.memory.start[first.col] * size + first.row
        number: dict[int, int] = {}
        pairs: list[int] = []

        def numbers(keys: np.ndarray) -> np.ndarray:
            distinct, inverse = np.unique(keys, return_inverse=True)
            pairs.extend(key for key in distinct.tolist() if key not in number)
            return np.array([number.setdefault(key, len(number)) for key in distinct.tolist()])[inverse]

        first_pairs = numbers(first_keys)
        # Expand a block of pairs at a time, since their outcomes can outnumber the chain's entries by far.
        widest = np.diff(model.transition_rows.indptr).max() * np.diff(model.observation_rows.indptr).max()
        block = max(1, 2**20 // int(widest * np.count_nonzero(self.policy, axis=1).max()))
        blocks: list[sparse.csr_array] = []
        done = entries = 0
        while done < len(pairs):
            node, state = np.divmod(pairs[done : done + block], size)
            pair, action = self.policy[node].nonzero()
            owner, probability, next_state, obs = model.outcomes(action * size + state[pair])
            pair, action = pair[owner], action[owner]
            targets = numbers(successor[node[pair], action, obs] * size + next_state)
            probability *= self.policy[node[pair], action]
            blocks.append(sparse.csr_array((probability, (pair, targets)), shape=(len(node), len(pairs))))
            done, entries = done + len(node), entries + blocks[-1].nnz
            checks.check_size(entries, checks.MAX_ENTRIES, "transitions between pairs of a node and a state")
        for rows in blocks:
            rows.resize(rows.shape[0], done)
        node, state = np.divmod(pairs, size)
        reward = np.einsum("pa,ap->p", self.policy[node], model.reward[:, state])
        return Chain(node, state, np.bincount(first_pairs, first.data, done), reward, sparse.vstack(blocks, "csr"))

    def value(self, model: POMDP, horizon: int | None = None) -> float:
        """The exact discounted value from the start, over ``horizon`` steps or for ever."""
        if horizon is None:
            model.require_discount()
        chain = self.chain(model)
        return float(chain.start @ chain_values(chain.transition, chain.reward, model.discount, horizon))

    def value_bounds(self, model: POMDP) -> tuple[float, float]:
        """Two numbers that hold the value for ever, however :meth:`value` was rounded."""
        model.require_discount()
        chain = self.chain(model)
        values = chain_values(chain.transition, chain.reward, model.discount)
        value, error = float(chain.start @ values), value_error(chain.transition, chain.reward, model.discount, values)
        return value - 2 * error, value + 2 * error

    def used_edges(self, model: POMDP) -> tuple[np.ndarray, np.ndarray]:
        """Masks of the entries of ``memory.successor`` and of ``memory.start`` that a run on the model can use."""
        chain = self.chain(model)
        going = ~model.is_terminal[chain.state]
        present = sparse.csr_array((going * 1.0, (chain.node, chain.state)), shape=(self.n_nodes, model.n_states))
        live = sparse.diags_array(~model.is_terminal * 1.0)
        laws = [(present @ t @ live @ o).toarray() for t, o in zip(model.transition, model.observation, strict=True)]
        return np.stack(laws, axis=1) * self.policy[:, :, None] > 0, model.start @ model.start_observation > 0

    def minimised(self, model: POMDP) -> Controller:
        """A controller that acts the same on the model, without unused nodes and with equivalent ones merged."""
        edges, starts = self.used_edges(model)
        used = np.unique(np.append(self.memory.successor[edges], self.memory.start[starts]))
        successor, edges = used.searchsorted(self.memory.successor[used]).clip(max=len(used) - 1), edges[used]
        start = used.searchsorted(np.where(starts, self.memory.start, self.memory.start[starts][0]))
        # Moore's refinement: split groups until the members of each agree on where their used edges lead.
        signature, count = self.policy[used], 0
        while True:
            _, members, group = np.unique(signature, axis=0, return_index=True, return_inverse=True)
            if len(members) == count:
                break
            count = len(members)
            signature = np.column_stack([group, np.where(edges, group[successor], -1).reshape(len(used), -1)])
        members = np.sort(members)
        renamed = np.argsort(group[members])[group]
        return Controller(Memory(renamed[successor[members]], renamed[start]), self.policy[used[members]])
