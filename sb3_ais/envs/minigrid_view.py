"""
The compiled kernel that computes what MiniGrid agents see.

It reads MiniGrid's own objects through Python's stable C API, so there is no copy of a level that could go stale. An
object is its address here, and 0 is a missing one. The kernel holds the GIL and runs no Python code, so what it has
borrowed stays alive.
"""

import sys
from typing import Any

import numpy as np
from minigrid.core.constants import COLOR_TO_IDX, OBJECT_TO_IDX
from minigrid.core.grid import Grid
from minigrid.core.world_object import Ball, Box, Door, Floor, Goal, Key, Lava, Wall
from numba import types

from sb3_ais._jit import njit

#: The classes whose ``encode`` and ``see_behind`` the kernel knows
OBJECTS = (Wall, Door, Key, Ball, Box, Goal, Floor, Lava)
_NAMES = (
    "type color is_open is_locked encode see_behind grid width height agent_pos agent_dir agent_view_size "
    "see_through_walls carrying empty wall grey"
)
#: A wall or a grid with more attributes than these may have had a method replaced.
_PLAIN = vars(Wall()), vars(Grid(3, 3))
_KNOWN = (*map(sys.intern, _NAMES.split()), None, Grid, OBJECT_TO_IDX, COLOR_TO_IDX, *_PLAIN, *OBJECTS)
#: Addresses differ between processes, so they are an argument: Numba would cache a global with the code.
ADDRESSES = np.array([id(value) for value in _KNOWN], np.uintp)
# Positions in ``ADDRESSES``
TYPE, COLOR, IS_OPEN, IS_LOCKED, ENCODE, SEE_BEHIND, GRID, WIDTH, HEIGHT, AGENT_POS, AGENT_DIR, VIEW_SIZE = range(12)
SEE_THROUGH, CARRYING, EMPTY, WALL, GREY, NONE, GRID_CLASS, TYPE_IDS, COLOR_IDS = range(12, 21)
PLAIN_WALL, PLAIN_GRID, WALL_CLASS, DOOR_CLASS = range(21, 25)
#: A tile of a view is out of sight, in sight and not yet read, or read.
DARK, LIT, OPAQUE, CLEAR = range(4)

_OBJECT, _ADDRESS = types.voidptr, types.uintp
_new_type = types.ExternalFunction("PyObject_Type", _ADDRESS(_OBJECT))
_new_dict = types.ExternalFunction("PyObject_GenericGetDict", _ADDRESS(_OBJECT, _OBJECT))
_new_item = types.ExternalFunction("PySequence_GetItem", _ADDRESS(_OBJECT, types.intp))
_drop = types.ExternalFunction("Py_DecRef", types.void(_OBJECT))
_get = types.ExternalFunction("PyDict_GetItem", _ADDRESS(_OBJECT, _OBJECT))
_dict_size = types.ExternalFunction("PyDict_Size", types.intp(_OBJECT))
_list_item = types.ExternalFunction("PyList_GetItem", _ADDRESS(_OBJECT, types.intp))
_as_index = types.ExternalFunction("PyNumber_AsSsize_t", types.intp(_OBJECT, _OBJECT))
_is_true = types.ExternalFunction("PyObject_IsTrue", types.intc(_OBJECT))
_clear_error = types.ExternalFunction("PyErr_Clear", types.void())
NULL = np.uintp(0)


@njit
def _class_of(item: Any) -> Any:
    cls = _new_type(item)
    _drop(cls)
    return cls


@njit
def _vars(item: Any) -> Any:
    attributes = _new_dict(item, NULL)
    _drop(attributes)
    return attributes


@njit
def _integer(item: Any) -> int:
    """The value of an integer; -1 for anything else."""
    value = _as_index(item, NULL) if item else -1
    if value == -1:
        _clear_error()
    return value


@njit
def _coordinate(position: Any, axis: int) -> int:
    item = _new_item(position, axis) if position else NULL
    value = _integer(item)
    _drop(item)
    return value


@njit
def _id(table: Any, name: Any) -> int:
    """The integer that a dict holds under ``name``, or -1."""
    return _integer(_get(table, name)) if name else -1


@njit
def _truth(item: Any) -> int:
    """``bool(item)`` as 1 or 0; -1 if it has none."""
    value = _is_true(item) if item else -1
    if value == -1:
        _clear_error()
    return value


@njit
def _read(cell: Any, known: np.ndarray, wall: tuple[int, int]) -> tuple[int, int, int, bool]:
    """An object's ``encode()`` and ``see_behind()``. An id is -1 if only the object itself can say."""
    cls, kind = _class_of(cell), WALL_CLASS
    while kind < len(known) and cls != known[kind]:
        kind += 1
    if kind == len(known):
        return -1, -1, -1, False
    fields = _vars(cell)
    has_more = _dict_size(fields) != _dict_size(known[PLAIN_WALL])
    if has_more and (_get(fields, known[ENCODE]) or _get(fields, known[SEE_BEHIND])):
        return -1, -1, -1, False
    name, color = _get(fields, known[TYPE]), _get(fields, known[COLOR])
    type_id = wall[0] if name == known[WALL] else _id(known[TYPE_IDS], name)
    color_id = wall[1] if color == known[GREY] else _id(known[COLOR_IDS], color)
    if kind != DOOR_CLASS:
        return type_id, color_id, 0, kind != WALL_CLASS
    is_open, is_locked = _truth(_get(fields, known[IS_OPEN])), _truth(_get(fields, known[IS_LOCKED]))
    return type_id, color_id, -1 if min(is_open, is_locked) < 0 else 0 if is_open else 1 + is_locked, is_open == 1


@njit
def _write_view(game: Any, known: np.ndarray, counts: np.ndarray, lit: np.ndarray, out: np.ndarray) -> bool:
    """Write one agent's view and direction, and return whether that could be done."""
    size, env = len(lit), _vars(game)
    half, grid, carried = size // 2, _get(env, known[GRID]), _get(env, known[CARRYING])
    if not (grid and carried and _class_of(grid) == known[GRID_CLASS]):
        return False
    level, position = _vars(grid), _get(env, known[AGENT_POS])
    cells, width, height = _get(level, known[GRID]), _id(level, known[WIDTH]), _id(level, known[HEIGHT])
    agent_x, agent_y, direction = _coordinate(position, 0), _coordinate(position, 1), _id(env, known[AGENT_DIR])
    transparent = _truth(_get(env, known[SEE_THROUGH]))
    if min(width, height, agent_x, agent_y, direction, 3 - direction, transparent) < 0 or not cells:
        return False
    if _dict_size(level) != _dict_size(known[PLAIN_GRID]) or _id(env, known[VIEW_SIZE]) != size:
        return False
    empty = _id(known[TYPE_IDS], known[EMPTY])
    wall = _id(known[TYPE_IDS], known[WALL]), _id(known[COLOR_IDS], known[GREY])
    ahead_x, ahead_y = (1, 0, -1, 0)[direction], (0, 1, 0, -1)[direction]
    out[: size * size * 3] = 0
    lit[:] = DARK if transparent == 0 else LIT
    lit[size - 1, half] = LIT
    # The agent stands in the middle of the last row. Light spreads along a row, then into the next one.
    for row in range(size - 1, -1, -1):
        for start, stop, step in ((0, size, 1), (size - 1, -1, -1)):
            for column in range(start, stop, step):
                if lit[row, column] == LIT:
                    x = agent_x + ahead_x * (size - 1 - row) - ahead_y * (column - half)
                    y = agent_y + ahead_y * (size - 1 - row) + ahead_x * (column - half)
                    type_id, color_id, state, clear = wall[0], wall[1], 0, False
                    if 0 <= x < width and 0 <= y < height:
                        cell = _list_item(cells, y * width + x)
                        if not cell:
                            _clear_error()
                            return False
                        if cell == known[NONE]:
                            type_id, color_id, clear = empty, 0, True
                        else:
                            type_id, color_id, state, clear = _read(cell, known, wall)
                    if not _put(out, (column * size + row) * 3, type_id, color_id, state, counts):
                        return False
                    lit[row, column] = CLEAR if clear else OPAQUE
                if lit[row, column] == CLEAR and column + step != stop:
                    lit[row, column + step] = max(lit[row, column + step], LIT)
                    if row > 0:
                        lit[row - 1, column] = lit[row - 1, column + step] = LIT
    type_id, color_id, state, _ = (empty, 0, 0, True) if carried == known[NONE] else _read(carried, known, wall)
    out[size * size * 3] = direction
    return _put(out, (half * size + size - 1) * 3, type_id, color_id, state, counts)


@njit
def _put(out: np.ndarray, at: int, type_id: int, color_id: int, state: int, counts: np.ndarray) -> bool:
    out[at], out[at + 1], out[at + 2] = type_id, color_id, state
    return 0 <= type_id < counts[0] and 0 <= color_id < counts[1] and 0 <= state < counts[2]


@njit
def write_views(
    games: np.ndarray, known: np.ndarray, counts: np.ndarray, size: int, out: np.ndarray, left: np.ndarray
) -> int:
    """
    Write each agent's view and direction into the start of its row of ``out``.

    :param games: The addresses of unwrapped envs
    :param known: ``ADDRESSES``
    :param counts: Categories of a cell's object, colour and state
    :param size: Tiles along each side of the view
    :param out: Flat observations, (n_envs, entries)
    :param left: Takes the indices of the envs that must compute their own views, as one with a custom object in it
    :return: How many those are
    """
    lit, n_left = np.empty((size, size), np.uint8), 0
    for index in range(len(games)):
        if not _write_view(games[index], known, counts, lit, out[index]):
            left[n_left] = index
            n_left += 1
    return n_left
