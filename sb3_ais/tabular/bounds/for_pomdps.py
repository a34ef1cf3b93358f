"""Approximations of a POMDP: a rounded belief, coarser observations, or any finite memory of the history."""

import itertools

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from sb3_ais.tabular.bounds.ais_errors import AISErrors
from sb3_ais.tabular.bounds.for_mdps import Approximation, Interval, rounding_loss
from sb3_ais.tabular.bounds.ipm import IPM, TOTAL_VARIATION
from sb3_ais.tabular.dynamic_programming import chain_values, solve_mdp
from sb3_ais.tabular.information.belief import Belief, Branches, Filter
from sb3_ais.tabular.information.controller import Controller, Memory
from sb3_ais.tabular.information.unfolding import Law, unfold
from sb3_ais.tabular.models import checks
from sb3_ais.tabular.models.mdp import MDP, POMDP, one_hot
from sb3_ais.tabular.solver.search import AlphaPolicy, Solution, solve


def _loss(model: POMDP, optimum: Solution | None, low: float, high: float) -> Interval:
    optimum = optimum or solve(model, time_limit=10.0)
    return Interval(max(0.0, optimum.lower - high), max(0.0, optimum.upper - low))


def _round_beliefs(children: Branches, resolution: int) -> tuple[list[Belief], float]:
    """Round each belief to the nearest grid point, by largest remainders. Also return the largest L1 error."""
    owner = np.repeat(np.arange(len(children.obs)), np.diff(children.pointers))
    exact = children.mass[: len(owner)] / children.probability[owner]
    # Rounding to 9 places first lets the state's index break ties, not the noise of floating point.
    counts, remainder = np.divmod(np.round(exact * resolution, 9), 1)
    order = np.lexsort((-np.round(remainder, 9), owner))
    rank = np.arange(len(owner)) - children.pointers[owner]
    counts[order] += rank < (resolution - np.bincount(owner, counts))[owner]
    kept = np.flatnonzero(counts)
    states, mass, cuts = children.states[kept], counts[kept] / resolution, kept.searchsorted(children.pointers).tolist()
    points = [Belief(states[first:last], mass[first:last]) for first, last in itertools.pairwise(cuts)]
    return points, float(np.bincount(owner, np.abs(counts / resolution - exact)).max())


def quantise_beliefs(
    model: POMDP, resolution: int, optimum: Solution | None = None, max_states: int = 20_000
) -> Approximation[Controller]:
    """
    Round the belief to multiples of ``1 / resolution`` after every step, and plan on the grid points that this reaches.

    With ``e`` the largest single rounding error in L1, the bound is ``e * span(r) / (1 - discount)^2``. It holds at
    the start. ``errors`` are those of one rounding: ``e * span(r) / 2`` and ``e``.

    :param model: The model
    :param resolution: The number of steps of the grid between 0 and 1
    :param optimum: The model's solution, for the true loss; by default up to 10 seconds are spent on it
    :param max_states: Refuse to visit more grid points
    """
    model.require_discount()
    # Beliefs that are closer than the finest of these grids count as one.
    if not 1 <= resolution <= 10**10 or resolution % 1:
        raise ValueError(f"The resolution must be a whole number, at least 1 and at most 1e10, not {resolution}.")
    beliefs, error = Filter(model), 0.0
    # The edges of the restarts, of the start, and then of each grid point in turn
    edges: list[tuple[np.ndarray, list[Belief]]] = []
    known: dict[Belief, Belief] = {}

    def follow(children: Branches) -> list[Law]:
        nonlocal error
        points, largest = _round_beliefs(children, resolution)
        points, error = [known.setdefault(point, point) for point in points], max(error, largest)
        edges.append((children.action * model.n_observations + children.obs, points))
        pairs = list(zip(points, children.probability.tolist(), strict=True))
        cuts = children.action.searchsorted(np.arange(model.n_actions + 1))
        return [pairs[first:last] for first, last in itertools.pairwise(cuts)]

    # Rounding can rule out the true state, and so what is seen next. The filter then restarts from that sight alone.
    restarts = follow(beliefs.branch(Belief.from_dense(np.full(model.n_states, 1 / model.n_states))))
    error = 0.0
    start = [*follow(beliefs.start())[0], *((point, 0.0) for law in restarts for point, _ in law)]
    grid = unfold(
        start,
        lambda point: zip(beliefs.reward(point), follow(beliefs.branch(point)), strict=True),
        model.discount,
        max_states=max_states,
    )

    checks.check_size(len(edges) * model.n_actions * model.n_observations, checks.MAX_ENTRIES, "edges of the grid")
    successor = np.zeros((len(edges), model.n_actions, model.n_observations), dtype=np.int64)
    for row, (cells, points) in enumerate(edges):
        successor[row] = successor[0]
        successor[row].flat[cells] = [grid.index[point] for point in points]
    plan = grid.solve()
    controller = Controller(Memory(successor[2:], successor[1, 0]), plan.policy)
    return Approximation(
        grid.mdp,
        controller,
        plan.value,
        AISErrors(error * float(np.ptp(model.reward)) / 2, error),
        error * model.trivial_bound / (1 - model.discount) + rounding_loss(grid.mdp, plan),
        model.trivial_bound,
        _loss(model, optimum, *controller.value_bounds(model)),
    )


def _merging_error(table: sparse.csr_array, merge: sparse.csr_array) -> float:
    """The L1 error of redrawing each observation from its code, in proportion to how common it is overall."""
    weight = table.sum(axis=0) + 1e-300
    spread = (sparse.diags_array(weight / (merge @ (weight @ merge))) @ merge).T
    return TOTAL_VARIATION.largest(table - table @ merge @ spread)


def compress_observations(
    model: POMDP, codes: ArrayLike, optimum: Solution | None = None, precision: float = 1e-3, time_limit: float = 10.0
) -> Approximation[AlphaPolicy]:
    """
    Plan for an agent that sees only a code of each observation. The policy acts on beliefs of the simpler model.

    ``errors.delta`` is kappa: how far, in L1, observations are from telling no more than their codes. The optimum
    falls by at most ``discount * kappa * span(r) / (2 (1 - discount)^2)``. The bound adds a like term for the
    observation at reset, and the solver's gap.

    :param model: The model
    :param codes: The code of each observation
    :param optimum: As for :func:`quantise_beliefs`
    :param precision: For solving the simpler model
    :param time_limit: Likewise
    """
    codes = checks.indices(codes, (model.n_observations,), "codes")
    merge = one_hot(codes, codes.max() + 1)
    simpler = POMDP(
        model.transition_rows,
        model.observation_rows @ merge,
        model.reward,
        model.discount,
        start=model.start,
        start_observation=model.start_observation @ merge,
        terminal=np.flatnonzero(model.is_terminal),
        states=model.states,
        actions=model.actions,
    )
    solution = solve(simpler, precision, time_limit)
    kappa = max(_merging_error(sights, merge) for sights in model.observation)
    at_reset = _merging_error(model.start_observation[np.flatnonzero(model.start)], merge)
    bound = (at_reset + model.discount * kappa / (1 - model.discount)) * model.trivial_bound / 2 + solution.gap
    loss = _loss(model, optimum, solution.lower, solution.upper)
    return Approximation(
        simpler, solution.policy, solution.lower, AISErrors(0.0, kappa), bound, model.trivial_bound, loss
    )


def history_errors(
    model: POMDP,
    memory: Memory,
    reward: ArrayLike,
    prediction: ArrayLike,
    ipm: IPM = TOTAL_VARIATION,
    max_histories: int = 2000,
) -> tuple[AISErrors, AISErrors]:
    """
    Bracket epsilon and delta, over all histories, for your own compression and its predictions.

    The lower ends are the worst over the shortest histories. The upper ends are the worst over every hidden state
    that a node can meet, which is safe by convexity. If the histories run out, both ends are exact.

    :param model: The model
    :param memory: The compression
    :param reward: The predicted reward ``[a, n]``
    :param prediction: The predicted law of the next observation ``[a, n, y]``
    :param ipm: A metric on the observations
    :param max_histories: How many distinct pairs of a belief and a node to visit
    :return: The lower and the upper ends
    """
    reward, (predicted, height) = np.asarray(reward, dtype=float), checks.stack(prediction, "prediction")
    shape = (model.n_actions, memory.n_nodes, model.n_observations)
    if reward.shape != shape[:2] or (predicted.shape[0] // max(height, 1), height, predicted.shape[1]) != shape:
        raise ValueError(f"`reward` must have shape {shape[:2]} and `prediction` shape {shape}.")
    if not np.isfinite(reward).all():
        raise ValueError("`reward` must be finite.")
    checks.normalise(predicted, "predicted", lambda row: f" for action {row // height} and node {row % height}")

    def worst(beliefs: sparse.csr_array, nodes: np.ndarray) -> AISErrors:
        laws = sparse.kron(sparse.eye_array(model.n_actions), beliefs, format="csr") @ model.next_observation_rows
        rows = (np.arange(model.n_actions)[:, None] * memory.n_nodes + nodes).ravel()
        epsilon = np.abs(model.reward @ beliefs.T - reward[:, nodes]).max()
        return AISErrors(float(epsilon), ipm.largest(laws - predicted[rows]))

    chain, beliefs = _explorer(memory).chain(model), Filter(model)
    first = beliefs.start()
    queue: list[tuple[Belief, int]] = []
    seen: set[tuple[bytes, int]] = set()

    def meet(children: Branches, nodes: np.ndarray) -> None:
        for child, node in enumerate(nodes):
            belief = children.belief(child)
            # Only rounding may part two beliefs that count as one, or a slow drift would pass for the end.
            if (key := (belief.key(4), node)) not in seen:
                seen.add(key)
                queue.append((belief, node))

    meet(first, memory.start[first.obs])
    for belief, node in queue:
        if len(queue) > max_histories:
            break
        children = beliefs.branch(belief)
        meet(children, memory.successor[node, children.action, children.obs])
    visited = worst(Belief.table([belief for belief, _ in queue], model.n_states), np.array([n for _, n in queue]))
    if len(queue) <= max_histories:
        return visited, visited
    return visited, worst(one_hot(chain.state, model.n_states), chain.node)


def _explorer(memory: Memory) -> Controller:
    n_nodes, n_actions, _ = memory.successor.shape
    return Controller(memory, np.full((n_nodes, n_actions), 1 / n_actions))


def compress_history(
    model: POMDP, memory: Memory, ipm: IPM = TOTAL_VARIATION, optimum: Solution | None = None
) -> Approximation[Controller]:
    """
    Plan on your own compression of the history, such as ``Memory.window(model, 3)``.

    Each node predicts what follows it on average under random actions. ``errors`` are the upper ends of
    :func:`history_errors`, so the bound is a guarantee.

    :param model: The model
    :param memory: The compression
    :param ipm: A metric on the observations
    :param optimum: As for :func:`quantise_beliefs`
    """
    model.require_discount()
    chain, size = _explorer(memory).chain(model), memory.n_nodes
    visits = chain_values(chain.transition.T, chain.start, model.discount).clip(min=1e-200)
    # A node that no history reaches still needs some prediction.
    idle = np.setdiff1d(np.arange(size), chain.node)
    node, state = np.append(chain.node, idle), np.append(chain.state, np.zeros_like(idle))
    visits = np.append(visits, np.ones(len(idle)))
    posterior = sparse.csr_array((visits / np.bincount(node, visits)[node], (node, state)), (size, model.n_states))
    reward = model.reward @ posterior.T
    prediction = [posterior @ t @ o for t, o in zip(model.transition, model.observation, strict=True)]
    transition = [
        sparse.csr_array((law.data, (law.row, memory.successor[law.row, a, law.col])), shape=(size, size))
        for a, law in enumerate(map(sparse.coo_array, prediction))
    ]
    simpler = MDP(transition, reward, model.discount, start=np.bincount(chain.node, chain.start, size))
    plan = solve_mdp(simpler)
    next_values = plan.values[memory.successor[np.unique(chain.node)]].reshape(-1, model.n_observations)

    def measure(ipm: IPM) -> tuple[AISErrors, float]:
        _, errors = history_errors(model, memory, reward, prediction, ipm)
        return errors, errors.loss_bound(max(map(ipm.rho, np.unique(next_values, axis=0))), model.discount)

    errors, bound = measure(ipm)
    if bound == np.inf:
        _, bound = measure(TOTAL_VARIATION)
    controller = Controller(memory, plan.policy)
    loss = _loss(model, optimum, *controller.value_bounds(model))
    bound += rounding_loss(simpler, plan)
    return Approximation(simpler, controller, plan.value, errors, bound, model.trivial_bound, loss)
