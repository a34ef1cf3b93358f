"""From an AIS and its logs to a finite model, and from that model's solution to an agent."""

import math
import os
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from scipy import sparse

from sb3_ais import backends
from sb3_ais._checks import count, number
from sb3_ais.data.log import Log
from sb3_ais.logs.summaries import summarise
from sb3_ais.networks.ais import AIS, as_ais
from sb3_ais.networks.planned import PlannedAgent, nearest
from sb3_ais.tabular import MDP, POMDP, solve, solve_mdp
from sb3_ais.tabular.models.estimation import Counts, Steps, held_out_score, refit
from sb3_ais.threads import few_threads
from sb3_ais.training.fitting import policy_round

#: The most rows of a log to use, actions of a model, and observations for which to look for hidden states
MAX_ROWS, MAX_ACTIONS, MAX_OBSERVATIONS = 400_000, 1_000, 1_000
#: By default a cell has about this many steps for each action, up to so many cells.
STEPS_PER_PAIR, MAX_CELLS = 100, 2_000
#: The numbers of hidden states to try, the rows to try them on, and the share of those that judges them
HIDDEN_SIZES, TRIAL_ROWS, HELD_OUT = (2, 3, 4, 6, 8, 12, 16, 24, 32), 25_000, 0.2
#: Rewards with more values than this fall into as many classes of equal size.
REWARD_CLASSES = 16


def _cells(z: th.Tensor, centres: th.Tensor) -> np.ndarray:
    return th.cat([nearest(part, centres) for part in z.split(8192)]).numpy()


def _centres(z: th.Tensor, size: int, rng: np.random.Generator) -> th.Tensor:
    """Lloyd's k-means on a sample, from distinct points. It may find fewer than were asked for."""
    z = z[rng.permutation(len(z))[: max(100 * size, 4096)]]
    distinct = np.unique((z @ z.new_tensor(rng.normal(size=z.shape[1]))).numpy().round(3), return_index=True)[1]
    centres = z[np.sort(distinct)[:size]]
    for _ in range(10):
        cells = th.from_numpy(_cells(z, centres))
        counts = th.bincount(cells, minlength=len(centres))
        centres = (th.zeros_like(centres).index_add_(0, cells, z) / counts[:, None])[counts > 0]
    return centres


def _pessimistic(visits: np.ndarray, rewards: np.ndarray, moves: Any, worst: float) -> dict[str, Any]:
    """
    The dynamics of a model with one more state, the end. A pair that was tried n times ends at the worst value with
    a chance of 1 / (1 + n)².

    :param visits: ``visits[a, s]``
    :param rewards: Their sums, in the same shape
    :param moves: The counts of next states, in row ``a * n_states + s``. A step that ended its episode has none.
    """
    (n_actions, size), doubt = visits.shape, 1 / (1 + visits) ** 2
    share = (1 - doubt) / visits.clip(min=1e-300)
    moves = sparse.diags_array(share.ravel()) @ sparse.csr_array(moves)
    table = sparse.hstack([moves, (1 - moves.sum(1))[:, None].clip(min=0)], "csr")
    transition = [
        sparse.vstack([table[a * size : (a + 1) * size], np.eye(1, size + 1, size)]) for a in range(n_actions)
    ]
    return {
        "transition": transition,
        "reward": np.pad(share * rewards + doubt * worst, ((0, 0), (0, 1))),
        "terminal": [size],
    }


def _model_of_cells(
    steps: Steps, cells: np.ndarray, rewards: np.ndarray, n_actions: int, worst: float
) -> dict[str, Any]:
    rows, size = steps.rows, cells.max() + 1
    pairs, goes_on = steps.actions[rows] * size + cells[rows], steps.outcomes[rows] % 2 == 0
    visits, sums = (
        np.bincount(pairs, weights, n_actions * size).reshape(-1, size) for weights in (None, rewards[rows])
    )
    moves = sparse.coo_array((goes_on * 1.0, (pairs, cells[rows + 1])), (n_actions * size, size))
    start = np.bincount(cells[steps.firsts], minlength=size + 1) / len(steps.firsts)
    return _pessimistic(visits, sums, moves, worst) | {"start": start}


def _model_of_hidden_states(counts: Counts, payoffs: np.ndarray, worst: float) -> dict[str, Any]:
    start, _, move, sight = counts.laws(least=1e-4)
    going_on = counts.outcome[:, :, ::2].sum(2, keepdims=True)
    moves, rewards = np.concatenate(move * going_on), counts.outcome @ payoffs.repeat(2)
    start = np.vstack([start, np.zeros(start.shape[1])])
    first = start + (start.sum(1, keepdims=True) == 0)
    return _pessimistic(counts.outcome.sum(2), rewards, moves, worst) | {
        "observation": np.concatenate([sight, np.full_like(sight[:, :1], 1 / sight.shape[2])], 1),
        "start": start.sum(1),
        "start_observation": first / first.sum(1, keepdims=True),
    }


def _hidden_states(
    steps: Steps, z: th.Tensor, cells: np.ndarray, sizes: tuple[int, int, int], rng: Any
) -> Counts | None:
    """The counts of the model with hidden states that predicts held-out steps best, unless the cells do better."""
    total = min(len(z), TRIAL_ROWS)
    cut = total - round(HELD_OUT * total)
    training, others = steps.part(slice(cut)), steps.part(slice(cut, total))
    best, best_score, idle = None, -math.inf, 0
    for size in HIDDEN_SIZES:
        guess = Counts.of(training, _cells(z[:cut], _centres(z[:cut], size, rng)), (size, *sizes))
        counts = refit(training, guess.laws(blur=0.1))
        # One more state must pay for itself by more than luck would.
        if (score := held_out_score(others, counts)) > best_score + 2:
            best, best_score, idle = counts, score, 0
        elif (idle := idle + 1) == 2:
            break
    if best is None or best_score < _score_of_cells(steps, cells, slice(cut, total), sizes):
        return None
    return refit(steps, best.laws())


def _score_of_cells(steps: Steps, cells: np.ndarray, held_out: slice, sizes: tuple[int, int, int]) -> float:
    """Like ``held_out_score``, if each cell and action predict by their counts on all other steps."""
    rows, score = steps.rows, 0.0
    pairs, judged = cells[rows] * sizes[0] + steps.actions[rows], (rows >= held_out.start) & (rows < held_out.stop)
    for events, size in ((steps.observations[rows + 1], sizes[1]), (steps.outcomes[rows], sizes[2])):
        usual = (np.bincount(events, minlength=size) / len(rows))[events]
        keys = [np.unique(key, return_inverse=True)[1] for key in (pairs * size + events, pairs)]
        hits, visits = (np.bincount(key, ~judged)[key] for key in keys)
        score += np.log((hits + usual) / (visits + 1))[judged].sum()
    return score


def _reward_classes(rewards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The class of each reward, and the mean of each class."""
    values, classes = np.unique(rewards, return_inverse=True)
    if len(values) > REWARD_CLASSES:
        edges = np.quantile(rewards, np.linspace(0, 1, REWARD_CLASSES + 1)[1:-1])
        classes = np.unique(edges.searchsorted(rewards) + edges.searchsorted(rewards, "right"), return_inverse=True)[1]
    return classes, np.bincount(classes, rewards) / np.bincount(classes)


def plan(
    ais: AIS | str | os.PathLike[str],
    episodes: Any,
    discount: float,
    *,
    n_cells: int | None = None,
    time_limit: float = 3.0,
    seed: int | None = 0,
) -> PlannedAgent:
    """
    Turn a fitted AIS into a finite model of its logs, solve that, and return an agent that follows the solution.

    The model's states are cells of z. With ``Discrete`` observations and actions, coarser cells also start a search
    for a few hidden states, and those are used if they predict held-out steps better.

    :param ais: One that was fitted to such episodes, or the path of its file
    :param episodes: See ``AIS.fit``. They need rewards.
    :param discount: From 0 to below 1
    :param n_cells: By default as many as have about a hundred steps for each action
    :param time_limit: The most seconds to spend on solving a model with hidden states
    :param seed: That of the cells
    """
    ais, rng = as_ais(ais), np.random.default_rng(seed)
    if isinstance(ais.action_space, spaces.Box):
        raise ValueError("plan needs discrete actions. For a Box, use AISSAC's learn_offline.")
    if (discount := number("discount", discount, high=1)) == 1:
        raise ValueError("The discount must be below 1.")
    if not ais.heads.trained.any():
        raise ValueError("The AIS has not been trained: call ais.fit(episodes) first.")
    policy: Any = policy_round(ais)
    if (n_actions := math.prod(policy.actions.counts.tolist())) > MAX_ACTIONS:
        raise ValueError(f"There are {n_actions:,} joint actions, and plan takes at most {MAX_ACTIONS:,}.")
    log = Log(episodes, policy.layout, policy.actions)
    if not log.has_rewards:
        raise ValueError("The episodes have no rewards, so there is nothing to plan for.")
    with few_threads(policy.is_small):
        seen = summarise(policy, log, MAX_ROWS)
        size = min(MAX_CELLS, max(2, len(seen.steps) // (STEPS_PER_PAIR * n_actions)))
        centres: Any = _centres(seen.z, size if n_cells is None else count("n_cells", n_cells, high=100_000), rng)
        used, cells = np.unique(_cells(seen.z, centres), return_inverse=True)
        actions, outcomes, observations = np.zeros((3, len(cells)), np.int64)
        actions[:] = -1
        actions[seen.steps] = np.ravel_multi_index(
            seen.actions[seen.steps].reshape(len(seen.steps), -1).T, policy.actions.counts
        )
        classes, payoffs = _reward_classes(seen.rewards[seen.steps].astype(np.float64))
        outcomes[seen.steps] = 2 * classes + seen.terminated[seen.steps]
        steps, space, hidden = Steps(observations, actions, outcomes), ais.observation_space, None
        if isinstance(space, spaces.Discrete) and space.n <= MAX_OBSERVATIONS and ais.action_space.shape == ():
            observations[:] = log.replay.arrays["observation", None][: len(cells), 0] - space.start
            hidden = _hidden_states(steps, seen.z, cells, (n_actions, int(space.n), 2 * len(payoffs)), rng)
    # Strictly below any true value, so that an action which was never tried loses even a tie
    worst = min(payoffs.min(), 0) / (1 - discount) - (np.abs(payoffs).max() or 1)
    if hidden is None:
        arguments: dict[str, Any] = _model_of_cells(steps, cells, seen.rewards, n_actions, worst) | {
            "discount": discount
        }
        solved = solve_mdp(MDP(**arguments))
        vectors, firsts, centres, value = solved.q, np.arange(n_actions), centres.numpy()[used], solved.value
    else:
        arguments = _model_of_hidden_states(hidden, payoffs, worst) | {"discount": discount}
        solution = solve(POMDP(**arguments), 1e-4 * np.abs(payoffs).max(), time_limit)
        # A mask may leave only actions that start no plan.
        spare = np.full((n_actions, solution.policy.vectors.shape[1]), 2 * worst)
        vectors, firsts = (
            np.vstack([solution.policy.vectors, spare]),
            np.append(solution.policy.actions, np.arange(n_actions)),
        )
        centres, value = None, solution.lower
    choices = np.stack(np.unravel_index(firsts, policy.actions.counts), 1).reshape(-1, *ais.action_space.shape or ())
    with th.random.fork_rng([]):
        agent = PlannedAgent(
            ais.observation_space, ais.action_space, arguments, vectors[:, :-1], choices, centres, value, **ais.options
        )
    agent.ais.load_state_dict(ais.state_dict())
    agent.trained_with_masks.fill_(log.has_masks)
    backends.select(agent.to(ais.device))
    return agent
