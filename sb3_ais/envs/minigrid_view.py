"""The compiled kernel that computes what MiniGrid agents see."""

import numpy as np
from numba import njit

# MiniGrid's ids. The tests compare every view with MiniGrid's own.
EMPTY, WALL, DOOR, GREY = 1, 2, 4, 5


@njit(cache=True)
def write_views(
    grids: np.ndarray, shapes: np.ndarray, agents: np.ndarray, carried: np.ndarray, size: int, out: np.ndarray
) -> None:
    """
    Write each agent's view and direction into the start of its row of ``out``.

    :param grids: Encoded cells, row by row, (n_envs, cells, 3)
    :param shapes: Width, height, and whether walls are transparent, (n_envs, 3)
    :param agents: x, y and direction, (n_envs, 3)
    :param carried: The encoded object in hand, (n_envs, 3)
    :param size: Tiles along each side of the view
    :param out: Flat observations, (n_envs, entries)
    """
    half = size // 2
    visible = np.empty((size, size), np.bool_)
    clear = np.empty(size, np.bool_)
    for env in range(len(agents)):
        width, height, transparent = shapes[env, 0], shapes[env, 1], shapes[env, 2] != 0
        direction = agents[env, 2]
        ahead_x, ahead_y = (1, 0, -1, 0)[direction], (0, 1, 0, -1)[direction]
        visible[:] = transparent
        visible[size - 1, half] = True
        out[env, : size * size * 3] = 0
        # The agent stands in the middle of the last row. Light spreads along a row, then into the next one.
        for row in range(size - 1, -1, -1):
            for column in range(size):
                x = agents[env, 0] + ahead_x * (size - 1 - row) - ahead_y * (column - half)
                y = agents[env, 1] + ahead_y * (size - 1 - row) + ahead_x * (column - half)
                at = (column * size + row) * 3
                if 0 <= x < width and 0 <= y < height:
                    for channel in range(3):
                        out[env, at + channel] = grids[env, y * width + x, channel]
                else:
                    out[env, at], out[env, at + 1] = WALL, GREY
                clear[column] = out[env, at] != WALL and (out[env, at] != DOOR or out[env, at + 2] == 0)
            for start, stop, step in ((0, size - 1, 1), (size - 1, 0, -1)):
                for column in range(start, stop, step):
                    if visible[row, column] and clear[column]:
                        visible[row, column + step] = True
                        if row > 0:
                            visible[row - 1, column] = visible[row - 1, column + step] = True
            for column in range(size):
                if not visible[row, column]:
                    at = (column * size + row) * 3
                    out[env, at] = out[env, at + 1] = out[env, at + 2] = 0
        for channel in range(3):
            out[env, (half * size + size - 1) * 3 + channel] = carried[env, channel]
        out[env, size * size * 3] = direction
