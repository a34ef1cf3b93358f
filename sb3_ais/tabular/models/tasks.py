"""The five small POMDPs of Subramanian, Sinha, Seraj and Mahajan (JMLR 2022), written from their descriptions."""

import itertools
from collections.abc import Callable

import numpy as np

from sb3_ais.tabular.models.mdp import POMDP

_SIDE = 5
_CELLS = list(itertools.product(range(_SIDE), repeat=2))
_MOVES = {"south": (1, 0), "east": (0, 1), "north": (-1, 0), "west": (0, -1)}

Cell = tuple[int, ...]


def _ask_or_commit(
    start: list[float], hears_first: list[float], payoffs: list[list[float]], **names: list[str]
) -> POMDP:
    """Two states. Action 0 costs 1 and gives a hint; the others commit to an answer and start again."""
    restart, coin = np.tile(start, (2, 1)), np.full((2, 2), 0.5)
    hint = np.array([[p, 1 - p] for p in hears_first])
    return POMDP(
        [np.eye(2), restart, restart],
        [hint, coin, coin],
        [[-1.0, -1.0], *payoffs],
        0.95,
        start=start,
        start_observation=coin,
        **names,
    )


def tiger() -> POMDP:
    """Listen for the tiger, then open the other door."""
    return _ask_or_commit(
        [0.5, 0.5],
        [0.85, 0.15],
        [[-100, 10], [10, -100]],
        states=["tiger-left", "tiger-right"],
        actions=["listen", "open-left", "open-right"],
        observations=["hear-left", "hear-right"],
    )


def voicemail() -> POMDP:
    """Ask what the user wants done with a message, then do it."""
    return _ask_or_commit(
        [0.65, 0.35],
        [0.8, 0.3],
        [[5, -10], [-20, 5]],
        states=["wants-save", "wants-delete"],
        actions=["ask", "save", "delete"],
        observations=["hear-save", "hear-delete"],
    )


def cheese_maze() -> POMDP:
    """Find the cheese in a maze whose cells look alike. The first cell is seen before the first move."""
    moves = {
        "north": [0, 1, 2, 3, 4, 0, 2, 4, 5, 7],
        "south": [5, 1, 6, 3, 7, 8, 10, 9, 8, 9],
        "east": [1, 2, 3, 4, 4, 5, 6, 7, 8, 9],
        "west": [0, 0, 1, 2, 3, 5, 6, 7, 8, 9],
    }
    cheese = 10
    start = np.append(np.full(10, 0.1), 0)
    view = np.eye(7)[[0, 1, 2, 1, 3, 4, 4, 4, 5, 5, 6]]
    reward = np.zeros((4, 11, 11))
    reward[:, :, cheese] = 1
    transition = [np.vstack([np.eye(11)[targets], start]) for targets in moves.values()]
    return POMDP(transition, [view] * 4, reward, 0.7, start=start, start_observation=view, actions=list(moves))


def _moved(cell: Cell, step: Cell) -> Cell:
    target = (cell[0] + step[0], cell[1] + step[1])
    return target if min(target) >= 0 and max(target) < _SIDE else cell


def rock_sample() -> POMDP:
    """RockSample(5, 3): sample the good rocks, then leave by the east side. One extra state stands for having left."""
    rocks: list[Cell] = [(2, 1), (3, 3), (1, 3)]
    states: list[tuple[Cell, Cell]] = list(itertools.product(_CELLS, itertools.product((0, 1), repeat=3)))
    index = {state: s for s, state in enumerate(states)}
    left = len(states)
    sample, none = 4, 2
    target = np.tile(np.arange(left + 1), (8, 1))
    reward = np.zeros((8, left + 1))
    observation = np.tile(np.eye(3)[none], (8, left + 1, 1))
    for s, (cell, good) in enumerate(states):
        for a, step in enumerate(_MOVES.values()):
            target[a, s] = index[_moved(cell, step), good]
        if cell[1] == _SIDE - 1:
            target[1, s], reward[1, s] = left, 10
        for i, rock in enumerate(rocks):
            if cell == rock:
                target[sample, s] = index[cell, (*good[:i], 0, *good[i + 1 :])]
                reward[sample, s] = 20 if good[i] else -10
            right = (1 + np.exp(-np.hypot(cell[0] - rock[0], cell[1] - rock[1]) / 20)) / 2
            observation[5 + i, s] = (right, 1 - right, 0) if good[i] else (1 - right, right, 0)
    return POMDP(
        np.eye(left + 1)[target],
        observation,
        reward,
        0.99,
        start=[(cell == (0, 0)) / 8 for cell, _ in states] + [0],
        start_observation=observation[0],
        terminal=[left],
        states=[f"r{row}c{col}-{''.join('bg'[g] for g in good)}" for (row, col), good in states] + ["left"],
        actions=[*_MOVES, "sample", "check-0", "check-1", "check-2"],
        observations=["good", "bad", "none"],
    )


def drone_surveillance() -> POMDP:
    """Fly across the grid without passing over a robot that wanders on the ground and is seen only from nearby."""
    home, goal = _CELLS[0], _CELLS[-1]
    states: list[tuple[Cell, Cell]] = list(itertools.product(_CELLS, _CELLS[1:-1]))
    index = {state: s for s, state in enumerate(states)}
    steps = [*_MOVES.values(), (0, 0)]
    transition = np.zeros((5, len(states), len(states)))
    view = np.zeros((len(states), 10))
    for s, (drone, robot) in enumerate(states):
        walks = {_moved(robot, step) for step in steps} - {home, goal}
        for a, step in enumerate(steps):
            transition[a, s, [index[_moved(drone, step), walk] for walk in walks]] = 1 / len(walks)
        down, right = robot[0] - drone[0], robot[1] - drone[1]
        view[s, 5 + 3 * down + right if max(abs(down), abs(right)) <= 1 else 0] = 1
    arrival = np.array([1.0 if drone == goal else -float(drone == robot) for drone, robot in states])
    start = np.array([drone == home and max(robot) > 1 for drone, robot in states])
    return POMDP(
        transition,
        [view] * 5,
        np.broadcast_to(arrival, transition.shape),
        0.99,
        start=start / start.sum(),
        terminal=np.flatnonzero(arrival),
        states=[f"drone-r{drone[0]}c{drone[1]}-robot-r{robot[0]}c{robot[1]}" for drone, robot in states],
        actions=[*_MOVES, "hover"],
        observations=["unseen", "NW", "N", "NE", "W", "below", "E", "SW", "S", "SE"],
    )


TASKS: dict[str, Callable[[], POMDP]] = {
    "Tiger": tiger,
    "Voicemail": voicemail,
    "CheeseMaze": cheese_maze,
    "RockSample": rock_sample,
    "DroneSurveillance": drone_surveillance,
}
