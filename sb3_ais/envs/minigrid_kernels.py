"""
The compiled kernels that take MiniGrid's commonest steps, and compute what its agents see.

They use MiniGrid's own objects through Python's stable C API, so there is no copy of a level that could go stale. An
object is its address here, and 0 is a missing one. A kernel holds the GIL and runs no Python code, so what it has
borrowed stays alive.
"""

import sys
from typing import Any

import numpy as np
from minigrid.core.actions import Actions
from minigrid.core.constants import COLOR_TO_IDX, OBJECT_TO_IDX
from minigrid.core.grid import Grid
from minigrid.core.world_object import Ball, Box, Door, Floor, Goal, Key, Lava, Wall
from numba import types

from sb3_ais._jit import njit

#: The classes whose ``encode`` and ``see_behind`` the kernels know
OBJECTS = (Wall, Door, Key, Ball, Box, Goal, Floor, Lava)
#: MiniGrid's positions are pairs of NumPy's integers, which are slow to make. Larger grids are left to MiniGrid.
SIDE = 64
INTEGERS = list(np.arange(SIDE))
PLACES = [(x, y) for y in INTEGERS for x in INTEGERS]
_NAMES = (
    "type color is_open is_locked encode see_behind grid width height agent_pos agent_dir agent_view_size "
    "see_through_walls carrying step_count max_steps actions render_mode human empty wall door grey"
)
_KNOWN = (*map(sys.intern, _NAMES.split()), None, False, True, 0.0, Actions, Grid, OBJECT_TO_IDX, COLOR_TO_IDX, PLACES)
#: Addresses differ between processes, so they are an argument: Numba would cache a global with the code.
ADDRESSES = np.array([id(value) for value in (*_KNOWN, *range(4), *INTEGERS[:4], *OBJECTS)], np.uintp)
# Positions in ``ADDRESSES``
TYPE, COLOR, IS_OPEN, IS_LOCKED, ENCODE, SEE_BEHIND, GRID, WIDTH, HEIGHT, AGENT_POS, AGENT_DIR, VIEW_SIZE = range(12)
SEE_THROUGH, CARRYING, STEP_COUNT, MAX_STEPS, ACTIONS, RENDER_MODE, HUMAN, EMPTY, WALL, DOOR, GREY = range(12, 23)
NONE, FALSE, TRUE, ZERO, ACTIONS_CLASS, GRID_CLASS, TYPE_IDS, COLOR_IDS, PLACE_LIST = range(23, 32)
DIRECTIONS, WALL_CLASS, DOOR_CLASS, END = 32, 40, 41, len(ADDRESSES)
#: An object with more attributes than these may have had a method replaced.
WALL_FIELDS, DOOR_FIELDS, GRID_FIELDS = 5, 7, 3
LEFT, RIGHT, FORWARD, PICKUP, DROP, TOGGLE, DONE = map(int, Actions)

_OBJECT = types.uintp
_new_type = types.ExternalFunction("PyObject_Type", _OBJECT(_OBJECT))
_new_dict = types.ExternalFunction("PyObject_GenericGetDict", _OBJECT(_OBJECT, _OBJECT))
_new_item = types.ExternalFunction("PySequence_GetItem", _OBJECT(_OBJECT, types.intp))
_new_integer = types.ExternalFunction("PyLong_FromSsize_t", _OBJECT(types.intp))
_drop = types.ExternalFunction("Py_DecRef", types.void(_OBJECT))
_get = types.ExternalFunction("PyDict_GetItemWithError", _OBJECT(_OBJECT, _OBJECT))
_set = types.ExternalFunction("PyDict_SetItem", types.intc(_OBJECT, _OBJECT, _OBJECT))
_dict_size = types.ExternalFunction("PyDict_Size", types.intp(_OBJECT))
_list_item = types.ExternalFunction("PyList_GetItem", _OBJECT(_OBJECT, types.intp))
_append = types.ExternalFunction("PyList_Append", types.intc(_OBJECT, _OBJECT))
_as_index = types.ExternalFunction("PyNumber_AsSsize_t", types.intp(_OBJECT, _OBJECT))
_is_true = types.ExternalFunction("PyObject_IsTrue", types.intc(_OBJECT))
_compare = types.ExternalFunction("PyObject_RichCompareBool", types.intc(_OBJECT, _OBJECT, types.intc))
_clear_error = types.ExternalFunction("PyErr_Clear", types.void())
NULL, EQUAL = np.uintp(0), 2
#: No kernel allocates, and Python calls few. Without reference counts and wrappers they compile far sooner.
OUTER = {"no_cfunc_wrapper": True, "_nrt": False, "error_model": "numpy"}
_INNER = {"no_cpython_wrapper": True, **OUTER}


@njit(**_INNER)
def _integer(item: Any) -> int:
    """The value of an integer; -1 for anything else."""
    value = _as_index(item, NULL) if item != NULL else -1
    if value == -1:
        _clear_error()
    return value


@njit(**_INNER)
def _truth(item: Any) -> int:
    """``bool(item)`` as 1 or 0; -1 if it has none."""
    value = _is_true(item) if item != NULL else -1
    if value == -1:
        _clear_error()
    return value


@njit(**_INNER)
def _borrow(item: Any) -> Any:
    """Give up a new reference to something that has another."""
    _drop(item)
    return item


@njit(**_INNER)
def _scene(env: Any, known: np.ndarray) -> tuple[Any, int, int, int, int, int]:
    """From an env's attributes its cells, width and height, and the agent's x, y and direction. No cells if unusual."""
    grid, position = _get(env, known[GRID]), _get(env, known[AGENT_POS])
    if grid == NULL or position == NULL or _borrow(_new_type(grid)) != known[GRID_CLASS]:
        return NULL, 0, 0, 0, 0, 0
    level, direction = _borrow(_new_dict(grid, NULL)), _integer(_get(env, known[AGENT_DIR]))
    width, height = _integer(_get(level, known[WIDTH])), _integer(_get(level, known[HEIGHT]))
    first = _new_item(position, 0)
    x = _integer(first)
    second = _new_item(position, 1)
    y = _integer(second)
    _drop(first)
    _drop(second)
    usual = (width | height | x | y | direction | (3 - direction) >= 0) & (_dict_size(level) == GRID_FIELDS)
    return _get(level, known[GRID]) if usual else NULL, width, height, x, y, direction


@njit(**OUTER)
def leaves_step(game: Any, action: int, ruled: int, rewards: Any, known: np.ndarray) -> bool:
    """
    Take a step of ``MiniGridEnv``, unless it could end the episode or move an object.

    :param game: An unwrapped env
    :param action: One of ``Actions``
    :param ruled: Steps not to take: a bit for each action with empty hands, and from bit 8 on with full ones
    :param rewards: A list that gets the reward of 0, if any
    :param known: ``ADDRESSES``
    :return: Whether the step is left to MiniGrid, with nothing done
    """
    env = _borrow(_new_dict(game, NULL))
    cells, width, height, x, y, direction = _scene(env, known)
    x, y = x + (direction == 0) - (direction == 2), y + (direction == 1) - (direction == 3)
    carrying, mode = _get(env, known[CARRYING]) != known[NONE], _get(env, known[RENDER_MODE])
    count, limit = _integer(_get(env, known[STEP_COUNT])), _integer(_get(env, known[MAX_STEPS]))
    if (
        (cells == NULL)
        | (ruled >> (action + 8 * carrying) & 1 == 1)
        | (x | y | (width - 1 - x) | (height - 1 - y) | (SIDE - 1 - (x | y)) | count | (limit - count - 2) < 0)
        | (_get(env, known[ACTIONS]) != known[ACTIONS_CLASS])
        | (mode == NULL)
    ) or _compare(mode, known[HUMAN], EQUAL) != 0:
        return True
    cell, passable = _list_item(cells, y * width + x), True
    if cell == NULL:
        _clear_error()
        return True
    if cell == known[NONE]:
        if carrying & (action == DROP):
            return True
    elif (action >= FORWARD) & (action <= TOGGLE):
        cls, passable = _borrow(_new_type(cell)), False
        is_door = cls == known[DOOR_CLASS]
        if not is_door | (cls == known[WALL_CLASS]):
            return True
        fields = _borrow(_new_dict(cell, NULL))
        size = WALL_FIELDS + is_door * (DOOR_FIELDS - WALL_FIELDS)
        if (_dict_size(fields) != size) | (_get(fields, known[TYPE]) != known[WALL + is_door]):
            return True
        if is_door:
            is_open, is_locked = _truth(_get(fields, known[IS_OPEN])), _truth(_get(fields, known[IS_LOCKED]))
            if (is_open | is_locked < 0) | (action == TOGGLE) & carrying & (is_locked == 1):
                return True
            if (action == TOGGLE) & (is_locked == 0):
                _set(fields, known[IS_OPEN], known[TRUE - is_open])
            passable = is_open == 1
    if action <= RIGHT:
        is_plain = _get(env, known[AGENT_DIR]) == known[DIRECTIONS + direction]
        _set(env, known[AGENT_DIR], known[DIRECTIONS + 4 - 4 * is_plain + ((direction + 2 * action - 1) & 3)])
    elif passable & (action == FORWARD):
        _set(env, known[AGENT_POS], _list_item(known[PLACE_LIST], y * SIDE + x))
    counted = _new_integer(count + 1)
    _set(env, known[STEP_COUNT], counted)
    _drop(counted)
    if rewards != NULL:
        _append(rewards, known[ZERO])
    return False


@njit(**_INNER)
def _read(cell: Any, known: np.ndarray, wall: int, grey: int) -> tuple[int, int, int, bool]:
    """An object's ``encode()`` and ``see_behind()``. An id is -1 if only the object itself can say."""
    if cell == NULL:
        _clear_error()
        return -1, -1, -1, False
    cls, kind = _borrow(_new_type(cell)), WALL_CLASS
    while cls != known[kind]:
        kind += 1
        if kind == END:
            return -1, -1, -1, False
    fields = _borrow(_new_dict(cell, NULL))
    name, color = _get(fields, known[TYPE]), _get(fields, known[COLOR])
    if (name == NULL) | (color == NULL) or (
        _dict_size(fields) != WALL_FIELDS and _get(fields, known[ENCODE]) | _get(fields, known[SEE_BEHIND]) != NULL
    ):
        return -1, -1, -1, False
    type_id = wall if name == known[WALL] else _integer(_get(known[TYPE_IDS], name))
    color_id = grey if color == known[GREY] else _integer(_get(known[COLOR_IDS], color))
    if kind != DOOR_CLASS:
        return type_id, color_id, 0, kind != WALL_CLASS
    is_open, is_locked = _truth(_get(fields, known[IS_OPEN])), _truth(_get(fields, known[IS_LOCKED]))
    return type_id, color_id, -1 if is_open | is_locked < 0 else (1 - is_open) * (1 + is_locked), is_open == 1


@njit(**OUTER)
def write_views(
    games: np.ndarray, index: int, last: int, known: np.ndarray, shape: tuple[int, int, int, int], out: np.ndarray
) -> int:
    """
    Write each agent's view and direction into the start of its row of ``out``.

    :param games: The addresses of unwrapped envs
    :param index: The first to write
    :param last: The index at which to stop
    :param known: ``ADDRESSES``
    :param shape: Tiles along each side of the view, and the categories of a cell's object, colour and state
    :param out: Flat observations, (n_envs, entries)
    :return: Where it stopped: ``last``, or an env that must compute its own view, as one with a custom object in it
    """
    size, n_types, n_colors, n_states = shape
    empty = _integer(_get(known[TYPE_IDS], known[EMPTY]))
    wall, grey = _integer(_get(known[TYPE_IDS], known[WALL])), _integer(_get(known[COLOR_IDS], known[GREY]))
    half, whole = size >> 1, (1 << size) - 1  # Sets of columns are bits
    while index < last:
        env = _borrow(_new_dict(games[index], NULL))
        cells, width, height, agent_x, agent_y, direction = _scene(env, known)
        carried, transparent = _get(env, known[CARRYING]), _truth(_get(env, known[SEE_THROUGH]))
        same_size = _integer(_get(env, known[VIEW_SIZE])) == size
        if (cells == NULL) | (carried == NULL) | (transparent < 0) | (size > 60) | ~same_size:
            return index
        ahead_x, ahead_y = (direction == 0) - (direction == 2), (direction == 1) - (direction == 3)
        at = 0
        while at < 3 * size * size:
            out[index, at], at = 0, at + 1
        out[index, at] = direction
        # Light spreads along a row, then into the next one. Last of all, the agent's tile shows what it carries.
        distance, column, unread, lit, next_row, finished = 0, 0, 1 << half | whole * transparent, 0, 0, False
        while not finished:
            if unread == 0:
                distance, column, unread, lit, next_row = distance + 1, 0, next_row | whole * transparent, 0, 0
                finished = (unread == 0) | (distance == size)
            if finished:
                distance, column, cell = 0, half, carried
            else:
                while unread >> column & 1 == 0:
                    column += 1
                x = agent_x + ahead_x * distance - ahead_y * (column - half)
                y = agent_y + ahead_y * distance + ahead_x * (column - half)
                inside = x | y | (width - 1 - x) | (height - 1 - y) >= 0
                cell = _list_item(cells, y * width + x) if inside else known[WALL_CLASS]
            if cell == known[NONE]:
                type_id, color_id, state, clear = empty, 0, 0, True
            elif cell == known[WALL_CLASS]:
                type_id, color_id, state, clear = wall, grey, 0, False
            else:
                type_id, color_id, state, clear = _read(cell, known, wall, grey)
            if (type_id | color_id | state < 0) | (type_id >= n_types) | (color_id >= n_colors) | (state >= n_states):
                return index
            at = 3 * (column * size + size - 1 - distance)
            out[index, at], out[index, at + 1], out[index, at + 2] = type_id, color_id, state
            reach = (7 << column >> 1 & whole) * clear
            lit, next_row = lit | 1 << column, next_row | reach
            unread, column = (unread | reach) & ~lit, column - (column > 0)
        index += 1
    return last
