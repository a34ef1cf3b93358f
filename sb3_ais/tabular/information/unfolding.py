"""Exact information states: compressions of the history that lose nothing, each built as a finite MDP."""

from array import array
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from scipy import sparse

from sb3_ais.tabular.dynamic_programming import Plan, check_horizon, solve_mdp
from sb3_ais.tabular.information.belief import Belief, Branches, Filter
from sb3_ais.tabular.models import checks
from sb3_ais.tabular.models.mdp import MDP, POMDP

MAX_STATES = 100_000

Law = Iterable[tuple[Any, float]]
Queue = tuple[int, ...]


@dataclass(frozen=True)
class InformationState:
    """
    The MDP on the reachable values of an information state.

    :param mdp: The model. With a horizon, one more state stands for everything beyond it.
    :param index: The MDP's state for each value of the information state
    :param horizon: The number of steps for which the model is exact; None if there is no limit
    """

    mdp: MDP
    index: dict[Hashable, int]
    horizon: int | None = None

    def solve(self) -> Plan:
        """The optimal plan, over the horizon if there is one."""
        return solve_mdp(self.mdp, self.horizon)


def unfold(
    start: Law,
    step: Callable[[Any], Iterable[tuple[float, Law]]],
    discount: float,
    horizon: int | None = None,
    max_states: int = MAX_STATES,
) -> InformationState:
    """
    Build the MDP of any information state by visiting every value that it can take.

    :param start: Pairs of a hashable value and its probability at the start. Those of probability 0 are visited too.
    :param step: Given a value, returns for each action the expected reward and the pairs for the next value
    :param discount: The discount
    :param horizon: Visit only what this many steps can reach
    :param max_states: Refuse to visit more values
    """
    if horizon is not None:
        check_horizon(horizon)
    index: dict[Hashable, int] = {}
    queue: list[tuple[Hashable, int]] = []

    def number(value: Hashable, depth: int) -> int:
        if value not in index:
            if depth == horizon:
                return -1
            if len(index) == max_states:
                raise ValueError(
                    f"The information state takes more than {max_states:,} values: "
                    "use a shorter horizon or a coarser state, or raise `max_states`."
                )
            index[value] = len(index)
            queue.append((value, depth))
        return index[value]

    first = [(number(value, 0), p) for value, p in start]
    rewards, cells, mass = [], array("i"), array("d")
    for z, (value, depth) in enumerate(queue):
        outcomes = list(step(value))
        rewards.append([reward for reward, _ in outcomes])
        for a, (_, law) in enumerate(outcomes):
            for successor, p in law:
                cells.extend((a, z, number(successor, depth + 1)))
                mass.append(p)
        checks.check_size(len(mass), checks.MAX_ENTRIES, "transitions between information states")

    size = len(index) + (horizon is not None)
    reward = np.pad(np.transpose(rewards), ((0, 0), (0, size - len(index))))
    action, state, next_state = np.frombuffer(cells, dtype=np.intc).reshape(-1, 3).T
    transition = sparse.csr_array((mass, (action * size + state, next_state % size)), shape=(reward.size, size))
    law_at_start = np.bincount([z for z, _ in first], [p for _, p in first], size)
    mdp = MDP(transition, reward, discount, start=law_at_start, terminal=range(len(index), size))
    return InformationState(mdp, index, horizon)


def _rewards_after(model: MDP) -> Callable[[Queue], np.ndarray]:
    """The expected reward ``[s, a]`` of acting after a queue of earlier actions that began in ``s``."""

    @cache
    def rewards(queue: Queue) -> np.ndarray:
        return model.transition[queue[0]] @ rewards(queue[1:]) if queue else model.reward.T

    return rewards


def _check_delay(model: MDP, delay: int, per_queue: int, max_states: int) -> None:
    if not 0 <= delay <= 100:
        raise ValueError(f"The delay must lie between 0 and 100, not {delay}.")
    checks.check_size(per_queue * model.n_actions**delay, max_states, "information states")


def delayed_mdp(model: MDP, delay: int = 0, max_states: int = MAX_STATES) -> InformationState:
    """
    An MDP whose state is seen ``delay`` steps late. With no delay, the state itself is the information state.

    A value is ``(state, actions since)``, oldest action first. The state is None until the first one arrives.
    """
    _check_delay(model, delay, model.n_states, max_states)
    rewards, moves = _rewards_after(model), model.transition_rows

    def arrive(state: int | None, queue: Queue) -> Law:
        if len(queue) < delay:
            return [((None, queue), 1.0)]
        if state is None:
            return [((int(s), queue), model.start[s]) for s in np.flatnonzero(model.start)]
        row = queue[0] * model.n_states + state
        span = slice(moves.indptr[row], moves.indptr[row + 1])
        return [((s, queue[1:]), p) for s, p in zip(moves.indices[span].tolist(), moves.data[span], strict=True)]

    def step(value: tuple[int | None, Queue]) -> list[tuple[float, Law]]:
        state, queue = value
        expected = model.start @ rewards(queue) if state is None else rewards(queue)[state]
        return [(reward, arrive(state, (*queue, a))) for a, reward in enumerate(expected)]

    return unfold(arrive(None, ()), step, model.discount, max_states=max_states)


def belief_mdp(
    model: POMDP, horizon: int | None = None, delay: int = 0, max_states: int = MAX_STATES
) -> InformationState:
    """
    A POMDP whose observations arrive ``delay`` steps late. With no delay, the belief is the information state.

    A value is ``(belief, actions since)``, where the :class:`Belief` is about the state of ``delay`` steps ago.
    Few models reach finitely many beliefs, so most need a ``horizon``; :func:`solve` has no such limit.
    """
    _check_delay(model, delay, 1, max_states)
    rewards, beliefs = _rewards_after(model), Filter(model)
    prior, first = Belief.from_dense(model.start), beliefs.start()

    def law(children: Branches, action: int, queue: Queue) -> Law:
        taken = np.flatnonzero(children.action == action).tolist()
        return [((children.belief(c), queue), children.probability[c]) for c in taken]

    def fill(queue: Queue) -> Law:
        return law(first, 0, queue) if len(queue) == delay else [((prior, queue), 1.0)]

    def step(value: tuple[Belief, Queue]) -> list[tuple[float, Law]]:
        belief, queue = value
        children = beliefs.branch(belief)
        longer = [(*queue, a) for a in range(model.n_actions)]
        laws = [fill(q) if len(queue) < delay else law(children, q[0], q[1:]) for q in longer]
        return list(zip(belief.mass @ rewards(queue)[belief.states], laws, strict=True))

    return unfold(fill(()), step, model.discount, horizon, max_states)


def machine_maintenance(model: MDP, max_age: int, max_states: int = MAX_STATES) -> InformationState:
    """
    A machine that wears unseen while it runs (action 0); any other action maintains it and reveals the state it leaves.

    A value is ``(last revealed state, steps run since)``. The first state is revealed too.

    A machine that runs on at ``max_age`` is never maintained again: its value is then ``(true state, max_age + 1)``,
    where every action runs it. So each plan earns just what the MDP says, and the best one is optimal among those that
    maintain by ``max_age`` or never.

    :param model: The machine
    :param max_age: The most steps that the machine may run before it is maintained
    :param max_states: Refuse more values than this
    """
    if max_age < 0:
        raise ValueError(f"`max_age` must be zero or more, not {max_age}.")
    checks.check_size(max_age + 1, max_states, "information states")
    # For each revealed state, the belief at the latest age. The search visits ages in order.
    latest: dict[int, np.ndarray] = {}
    forward = [moves.T for moves in model.transition]

    def law(belief: np.ndarray, age: int = 0) -> Law:
        return [((int(s), age), belief[s]) for s in np.flatnonzero(belief)]

    def step(value: tuple[int, int]) -> list[tuple[float, Law]]:
        state, age = value
        certain = 1.0 * (np.arange(model.n_states) == state)
        if age > max_age:
            return [(model.reward[0, state], law(forward[0] @ certain, age))] * model.n_actions
        belief = latest[state] = forward[0] @ latest[state] if age else certain
        run = [((state, age + 1), 1.0)] if age < max_age else law(forward[0] @ belief, age + 1)
        return list(zip(model.reward @ belief, [run, *(law(moves @ belief) for moves in forward[1:])], strict=True))

    return unfold(law(model.start), step, model.discount, max_states=max_states)
