"""
Stand-ins for what MiniGrid's level generators are built from.

Each takes the same draws from the env's generator as the original, and leaves the same objects, down to which numbers
are NumPy's. An unusual call is passed on to the original.
"""

import ctypes
import inspect
import itertools
import math
import sys
from collections.abc import Callable, Iterable
from functools import cache
from operator import attrgetter
from typing import Any

import numpy as np
from llvmlite.binding import add_symbol
from minigrid.core import roomgrid
from minigrid.core.constants import COLOR_NAMES
from minigrid.core.grid import Grid
from minigrid.core.roomgrid import Room, RoomGrid
from minigrid.core.world_object import Wall, WorldObj
from minigrid.minigrid_env import MiniGridEnv
from numba import types

from sb3_ais._jit import njit
from sb3_ais.envs.batched import is_patched
from sb3_ais.envs.minigrid_kernels import GRID_FIELDS, INTEGERS, OUTER, PLACES, SIDE
from sb3_ais.envs.minigrid_steps import LeanSteps
from sb3_ais.envs.minigrid_stock import Originals

LEVEL_ORIGINALS = Originals(
    {
        MiniGridEnv: "_rand_int _rand_elem place_obj",
        RoomGrid: "_gen_grid connect_all get_room",
        Grid: "horz_wall vert_wall wall_rect",
        Room: "__init__",
        Wall: "__init__",
        WorldObj: "__init__",
    },
    0x5D5E0202,
)
#: The methods that the stand-ins replace or pass by, which a task must inherit from these classes
LEVEL_METHODS: dict[str, type] = dict.fromkeys(["np_random", "_rand_int", "_rand_elem", "place_obj"], MiniGridEnv)
LEVEL_METHODS |= dict.fromkeys(["connect_all", "get_room"], RoomGrid)
#: Other names that the originals look up, with what they must find
LEVEL_NAMES = {(roomgrid, "Grid"): Grid, (roomgrid, "Room"): Room}

#: The function of NumPy's C API that is behind ``Generator.integers``, if this build of NumPy shows it
_BOUNDED: Any = getattr(ctypes.CDLL(inspect.getfile(np.random.Generator)), "random_bounded_uint64", None)
_bounded = types.ExternalFunction("sb3_ais_bounded", types.int64(types.uintp, *[types.int64] * 3, types.intc))


@njit(**OUTER)
def _integers(source: int, low: int, high: int) -> int:
    if low >= high:
        raise ValueError("low >= high")
    return _bounded(source, low, high - 1 - low, 0, 0)


@cache
def _drawer() -> Callable[[int, Any, Any], int]:
    """``integers(low, high)`` of the generator at an address, in a twentieth of the time."""
    add_symbol(_bounded.symbol, ctypes.cast(_BOUNDED, ctypes.c_void_p).value)
    return _integers.compile((types.uintp, types.int64, types.int64))


def _source(game: Any) -> int:
    """The address of an env's generator; 0 if that is not simply NumPy's."""
    generator: Any = game.np_random
    return generator.bit_generator.ctypes.bit_generator.value if type(generator) is np.random.Generator else 0


def _build_walls(cells: list[Any], places: Iterable[int]) -> None:
    model, new = vars(Wall()).copy, object.__new__
    for place in places:
        wall = cells[place] = new(Wall)
        wall.__dict__ = model()


class _LeanGrid(Grid):
    """What a new grid wears until its level is complete."""

    def horz_wall(self, x: int, y: int, length: int | None = None, obj_type: Any = Wall) -> None:
        end = self.width if length is None else x + length
        if obj_type is not Wall or not (0 <= x <= end <= self.width and 0 <= y < self.height):
            return super().horz_wall(x, y, length, obj_type)
        return _build_walls(self.grid, range(y * self.width + x, y * self.width + end))

    def vert_wall(self, x: int, y: int, length: int | None = None, obj_type: Any = Wall) -> None:
        end = self.height if length is None else y + length
        if obj_type is not Wall or not (0 <= x < self.width and 0 <= y <= end <= self.height):
            return super().vert_wall(x, y, length, obj_type)
        return _build_walls(self.grid, range(y * self.width + x, end * self.width + x, self.width))


def is_plain(grid: Grid) -> bool:
    """Whether a grid's ``get`` and ``set`` just index its list of cells."""
    return type(grid) in (Grid, _LeanGrid) and len(vars(grid)) == GRID_FIELDS


class LeanDraws(LeanSteps):
    """Draws numbers and places objects, which some tasks do in a step too."""

    def _rand_int(self, low: Any, high: Any) -> Any:
        if not (source := _source(self)):
            return super()._rand_int(low, high)
        value = _drawer()(source, low, high)
        return INTEGERS[value] if 0 <= value < SIDE else np.int64(value)

    def _rand_elem(self, iterable: Any) -> Any:
        items, source = list(iterable), _source(self)
        return items[_drawer()(source, 0, len(items))] if source else super()._rand_elem(items)

    def place_obj(
        self: Any, obj: Any, top: Any = None, size: Any = None, reject_fn: Any = None, max_tries: float = math.inf
    ) -> Any:
        grid, draw, source = self.grid, _drawer(), _source(self)
        width, height = grid.width, grid.height
        if not (source and is_plain(grid) and width <= SIDE and height <= SIDE):
            return super().place_obj(obj, top, size, reject_fn, max_tries)
        left, upper = (0, 0) if top is None else (max(top[0], 0), max(top[1], 0))
        across, down = (width, height) if size is None else size
        right, lower = min(left + across, width), min(upper + down, height)
        cells, tries = grid.grid, 0
        while tries <= max_tries:
            x, y, tries = draw(source, left, right), draw(source, upper, lower), tries + 1
            if cells[y * width + x] is None:
                place = PLACES[y * SIDE + x]
                agent = self.agent_pos
                taken = (x, y) == agent if type(agent) is tuple else [x, y] == np.asarray(agent).tolist()
                if not (taken or (reject_fn and reject_fn(self, place))):
                    cells[y * width + x] = obj
                    if obj is not None:
                        obj.init_pos = obj.cur_pos = place
                    return place
        raise RecursionError("rejection sampling failed in place_obj")


def _undress(game: Any) -> None:
    if type(game.grid) is _LeanGrid:
        game.grid.__class__ = Grid  # type: ignore[assignment]


class _DressedGrid:
    """Sees a grid being assigned. As it has no ``__get__``, the env's own attribute is what is read."""

    def __set__(self, game: Any, grid: Grid) -> None:
        _undress(game)
        vars(game)["grid"] = grid
        if type(grid) is Grid:
            grid.__class__ = _LeanGrid


class LeanWalls(LeanDraws):
    """For a task that draws its own walls."""

    grid: Any = _DressedGrid()

    def reset(self, **kwargs: Any) -> Any:  # type: ignore[override]
        try:
            return super().reset(**kwargs)
        finally:
            _undress(self)


@cache
def _room_walls(width: int, pitch: int, n_cols: int, n_rows: int) -> list[int]:
    """Where the walls of a grid of rooms are among its cells."""
    tiles = itertools.product(range(n_rows * pitch + 1), range(n_cols * pitch + 1))
    return [y * width + x for y, x in tiles if x % pitch == 0 or y % pitch == 0]


def _make_rooms(size: int, n_cols: int, n_rows: int) -> list[list[Any]]:
    """Rooms that know their neighbours."""
    shape, pitch = (size, size), size - 1
    rows: list[list[Any]] = [[Room((i * pitch, j * pitch), shape) for i in range(n_cols)] for j in range(n_rows)]
    for row in rows:
        for west, east in itertools.pairwise(row):
            west.neighbors[0], east.neighbors[2] = east, west
    for above, below in itertools.pairwise(rows):
        for i, north in enumerate(above):
            north.neighbors[1], below[i].neighbors[3] = below[i], north
    return rows


def _references(rows: list[list[Any]]) -> int:
    """The references to a grid of rooms and to all that leads from one room to another."""
    rooms = list(itertools.chain(*rows))
    return sum(map(sys.getrefcount, [rows, *rows, *rooms, *map(attrgetter("neighbors"), rooms)]))


@cache
def _least_references(n_cols: int, n_rows: int) -> int:
    rows = _make_rooms(3, n_cols, n_rows)
    return _references(rows)


def _spread(reached: set[Room], room: Any) -> None:
    """Add a room to ``reached``, with all the others that its doors lead to."""
    reached.add(room)
    doors, neighbors = room.doors, room.neighbors
    for side in (0, 1, 2, 3):
        if doors[side] and neighbors[side] not in reached:
            _spread(reached, neighbors[side])


class LeanRooms(RoomGrid, LeanDraws):
    """Goes between a task's class and ``RoomGrid``."""

    def _gen_grid(self: Any, width: int, height: int) -> None:
        size, n_cols, n_rows, draw, source = self.room_size, self.num_cols, self.num_rows, _drawer(), _source(self)
        pitch = size - 1
        if not (source and n_cols * pitch < width <= SIDE and n_rows * pitch < height <= SIDE):
            return super()._gen_grid(width, height)
        # Rooms refer to each other, so a level would wait for the garbage collector, and make it search the whole heap.
        rows, self.room_grid = self.room_grid, None
        if _references(rows) == _least_references(len(rows[0]), len(rows)):
            for room in itertools.chain(*rows):
                room.neighbors = None
        self.grid = Grid(width, height)
        _build_walls(self.grid.grid, _room_walls(width, pitch, n_cols, n_rows))
        self.room_grid = _make_rooms(size, n_cols, n_rows)
        for room in itertools.chain(*self.room_grid):
            (x, y), (east, south, _, _) = room.top, room.neighbors
            if east:
                room.door_pos[0] = east.door_pos[2] = x + pitch, INTEGERS[draw(source, y + 1, y + pitch)]
            if south:
                room.door_pos[1] = south.door_pos[3] = INTEGERS[draw(source, x + 1, x + pitch)], y + pitch
        self.agent_pos = np.array((n_cols // 2 * pitch + size // 2, n_rows // 2 * pitch + size // 2))
        self.agent_dir = 0
        return None

    def connect_all(self: Any, door_colors: Any = COLOR_NAMES, max_itrs: int = 5000) -> Any:
        n_cols, n_rows, rows, draw, source = self.num_cols, self.num_rows, self.room_grid, _drawer(), _source(self)
        if not source:
            return super().connect_all(door_colors, max_itrs)
        doors: list[Any] = []
        reached: set[Room] = set()
        _spread(reached, self.room_from_pos(*self.agent_pos))
        for _ in range(max_itrs + 1):
            if len(reached) == n_cols * n_rows:
                return doors
            i, j, side = draw(source, 0, n_cols), draw(source, 0, n_rows), draw(source, 0, 4)
            room = rows[j][i]
            if room.door_pos[side] and not (room.doors[side] or room.locked or room.neighbors[side].locked):
                colors, other = list(door_colors), room.neighbors[side]
                doors.append(self.add_door(i, j, side, colors[draw(source, 0, len(colors))], False)[0])
                if (room in reached) != (other in reached):
                    _spread(reached, other if room in reached else room)
        raise RecursionError("connect_all failed")


def level_stand_ins(task: type) -> tuple[type, type] | None:
    """The stand-ins for a task's steps and for its resets, if they do just what MiniGrid's classes now do."""
    inherits = all(getattr(task, n) is getattr(cls, n) for n, cls in LEVEL_METHODS.items() if issubclass(task, cls))
    finds = all(getattr(*name, None) is value for name, value in LEVEL_NAMES.items())
    if not (inherits and finds and _BOUNDED and LEVEL_ORIGINALS.intact()) or is_patched(task, "np_random"):
        return None
    return LeanDraws, LeanRooms if issubclass(task, RoomGrid) else LeanWalls
