"""An anytime point-based solver: heuristic search value iteration (Smith and Simmons 2004) on a graph of beliefs."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sb3_ais.tabular.information.belief import Belief, Branches, Filter
from sb3_ais.tabular.models.mdp import POMDP
from sb3_ais.tabular.models.tasks import tiger
from sb3_ais.tabular.printed_bounds import at_least, at_most
from sb3_ais.tabular.solver import backups
from sb3_ais.tabular.solver.first_bounds import blind_bound, informed_bound, model_rounding
from sb3_ais.tabular.solver.value_bounds import LowerBound, UpperBound

Stop = Literal["precision", "time", "memory", "rounding"]
# Each trial aims to shrink the gap to this fraction. A smaller one walks deeper.
_AIM = 0.7


@dataclass(frozen=True)
class AlphaPolicy:
    """
    A policy on beliefs. It takes the action of the best vector, and earns at least :meth:`value`.

    :param vectors: ``vectors[i, s]`` is the value of plan ``i`` in state ``s``
    :param actions: The first action of each plan
    """

    vectors: np.ndarray
    actions: np.ndarray

    def value(self, belief: ArrayLike) -> np.ndarray:
        """A lower bound on the optimal value of a belief, or of each row of a batch."""
        return (np.asarray(belief) @ self.vectors.T).max(axis=-1)

    def __call__(self, belief: ArrayLike) -> np.ndarray:
        """The action for a belief, or for each row of a batch."""
        return self.actions[(np.asarray(belief) @ self.vectors.T).argmax(axis=-1)]


class Progress(NamedTuple):
    """The bounds at the start after some seconds of search."""

    seconds: float
    lower: float
    upper: float


@dataclass(frozen=True)
class Solution:
    """
    Bounds on the optimal value at the start, and a policy that earns at least the lower one.

    :param stopped_by: The limit that ended the search; ``"rounding"`` if floating point cannot resolve the precision
    :param seconds: The time that the search took
    :param n_beliefs: The number of beliefs that it visited
    """

    lower: float
    upper: float
    policy: AlphaPolicy
    stopped_by: Stop
    seconds: float
    n_beliefs: int

    @property
    def gap(self) -> float:
        """The most that the policy can lose."""
        return self.upper - self.lower

    def __repr__(self) -> str:
        return (
            f"Solution(lower={at_least(self.lower, 8)}, upper={at_most(self.upper, 8)}, stopped_by={self.stopped_by!r})"
        )


class _Node:
    """
    A visited belief. It remembers the bounds of its children, so a later visit needs only the newer vectors and points.

    The children's beliefs would take far more room, and are quick to compute again.
    """

    __slots__ = "belief", "best", "lower", "lowers", "points_seen", "reward", "size", "upper", "uppers", "vectors_seen"

    def __init__(self, belief: Belief, reward: np.ndarray, size: np.ndarray, uppers: np.ndarray):
        self.belief, self.reward, self.size, self.uppers = belief, reward, size, uppers
        self.lowers, self.best = np.full(len(uppers), -np.inf), np.zeros(len(uppers), np.int64)
        self.lower, self.upper = -np.inf, np.inf
        self.vectors_seen = self.points_seen = 0


class _Search:
    def __init__(self, model: POMDP, precision: float, time_limit: float, memory_limit: float):
        self.deadline = time.perf_counter() + time_limit
        self.model, self.memory_limit = model, memory_limit
        self.filter = Filter(model, drop_terminal=True)
        self.lower = LowerBound(blind_bound(model, precision / 10, time_limit / 10))
        informed = informed_bound(model, precision / 10, time_limit / 3)
        self.upper = UpperBound(informed)
        # No plan beats `informed` in any state. So the terms of a backup add up in size to at most its result and
        # twice `sizes[a, s]`, which bounds its rounding. Every backup is moved outwards by that much.
        self.rate, gains = model_rounding(model), informed.max(axis=0).clip(min=0)
        self.sizes = np.abs(model.reward) + model.discount * (model.transition_rows @ gains).reshape(informed.shape)
        self.start_size = model.start @ gains
        # With a discount near 1 a full trial could outlast the time limit, so the first ones are cut short.
        self.max_depth = 1000
        self.nodes: dict[Belief, _Node] = {}
        self.node_bytes = 0
        self.starts = self.filter.start()
        self.root = _Node(
            Belief.from_dense(model.start), np.empty(0), np.empty(0), self.upper.initial(self.starts.table)
        )

    def noise(self, size: Any, value: Any) -> Any:
        return self.rate * (2 * size + abs(value))

    def limit_reached(self) -> Stop | None:
        if self.node_bytes + 3 * self.lower.count * self.model.n_states * 8 > self.memory_limit:
            return "memory"
        return "time" if time.perf_counter() >= self.deadline else None

    def bounds(self) -> tuple[float, float]:
        self.refresh(self.root, self.starts)
        lower, upper = self.root.lowers.sum(), self.root.uppers.sum()
        return float(lower - self.noise(self.start_size, lower)), float(upper + self.noise(self.start_size, upper))

    def refresh(self, node: _Node, children: Branches) -> None:
        self.lower.tighten(children.table, node.vectors_seen, node.lowers, node.best)
        self.upper.tighten(children.table, node.points_seen, node.uppers)
        node.vectors_seen, node.points_seen = self.lower.issued, self.upper.issued

    def visit(self, parent: _Node, siblings: Branches, child: int) -> tuple[_Node, Branches]:
        belief = siblings.belief(child)
        node = self.nodes.get(belief)
        children = self.filter.branch(node.belief if node else belief)
        if node is None:
            reward, size = self.filter.reward(belief), self.sizes.take(belief.states, axis=1) @ belief.mass
            node = self.nodes[belief] = _Node(belief, reward, size, self.upper.initial(children.table))
            self.node_bytes += 1350 + 80 * len(belief.states) + 24 * len(children.obs)
        # This only decides whether a backup is worth keeping, so it does no harm that the beliefs differ by rounding.
        node.lower = max(node.lower, parent.lowers[child] / siblings.probability[child])
        return node, children

    def best_action(self, node: _Node, children: Branches, values: np.ndarray, rate: float) -> tuple[int, float]:
        return backups.best_action(node.reward, self.model.discount, children.action, values, node.size, rate)

    def improve(self, node: _Node, children: Branches) -> None:
        """A Bellman backup of both bounds at one belief."""
        self.refresh(node, children)
        action, value = self.best_action(node, children, node.uppers, self.rate)
        # Gains smaller than the noise are rounding, not progress.
        if value < node.upper - self.noise(node.size[action], value):
            node.upper = value
            self.upper.add(node.belief, value)
        action, value = self.best_action(node, children, node.lowers, 0.0)
        if value > node.lower + 2 * self.noise(node.size[action], value):
            node.lower = value
            taken = children.action == action
            columns = self.lower.find(node.best[taken])
            # After an observation that this belief rules out, any plan will do.
            follow = np.full(self.model.n_observations, columns[0] if len(columns) else self.lower.count - 1)
            follow[children.obs[taken]] = columns
            tables = self.filter.moves, self.filter.sights
            vector = backups.plan_vector(
                action, follow, self.lower.vectors, *tables, self.model.reward[action], self.model.discount
            )
            self.lower.add(vector - self.noise(self.sizes[action], vector), action)

    def trial(self, target: float) -> bool:
        """
        Walk optimistically to the beliefs that do most to keep the gap above ``target``, then back up the path.

        :return: Whether another trial can help
        """
        updates = self.lower.issued + self.upper.issued
        path: list[_Node] = []
        node, children = self.root, self.starts
        excess = node.uppers - node.lowers - target * children.probability
        while excess.size and excess.max() > 0 and len(path) < self.max_depth and not self.limit_reached():
            node, children = self.visit(node, children, int(excess.argmax()))
            path.append(node)
            self.refresh(node, children)
            action, _ = self.best_action(node, children, node.uppers, 0.0)
            target = target / self.model.discount if self.model.discount else np.inf
            excess = (node.uppers - node.lowers - target * children.probability) * (children.action == action)
        for node in reversed(path):
            if self.limit_reached():
                break
            self.improve(node, self.filter.branch(node.belief))
        if cut := len(path) == self.max_depth:
            self.max_depth *= 2
        return cut or self.lower.issued + self.upper.issued > updates


@cache
def _compile() -> None:
    """Compile the kernels, or load them from disk, before the clock starts."""
    search = _Search(tiger().with_discount(0.5), 1.0, np.inf, np.inf)
    search.bounds()
    search.trial(0.1)


def solve(
    model: POMDP,
    precision: float = 1e-3,
    time_limit: float | None = 60.0,
    *,
    memory_limit: float = 2e9,
    progress: Callable[[Progress], None] | None = None,
) -> Solution:
    """
    Bound the optimal discounted value at the start. The bounds hold whenever the search stops.

    :param model: The model, with a discount below 1
    :param precision: Stop when the bounds are this close
    :param time_limit: Stop after this many seconds, or never if None. Compiling, on first use, is not counted.
    :param memory_limit: Stop when the search holds about this many bytes
    :param progress: Called with the bounds after every trial
    """
    if not isinstance(model, POMDP):
        raise ValueError(
            f"`solve` takes a POMDP, not {type(model).__name__}: see `read_pomdp`, or `solve_mdp` for an MDP."
        )
    model.require_discount()
    time_limit = np.inf if time_limit is None else time_limit
    for name, limit in (("precision", precision), ("time limit", time_limit), ("memory limit", memory_limit)):
        if not limit >= 0:
            raise ValueError(f"The {name} must be zero or more, not {limit}.")
    _compile()
    began = time.perf_counter()
    search = _Search(model, precision, time_limit, memory_limit)
    stop: Stop | None = None
    while stop is None:
        lower, upper = search.bounds()
        if progress:
            progress(Progress(time.perf_counter() - began, lower, upper))
        if upper - lower <= precision:
            stop = "precision"
        elif not (stop := search.limit_reached()) and not search.trial(max(0.99 * precision, _AIM * (upper - lower))):
            stop = search.limit_reached() or "rounding"
    kept = np.flatnonzero(search.lower.alive[: search.lower.count])
    policy = AlphaPolicy(search.lower.vectors.take(kept, axis=1).T, search.lower.actions[kept])
    return Solution(lower, upper, policy, stop, time.perf_counter() - began, len(search.nodes))
