"""Stand-ins for BabyAI's searches of the whole grid, which take most of its resets and of the steps that drop."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from minigrid.core.constants import DIR_TO_VEC
from minigrid.envs.babyai.core import verifier
from minigrid.envs.babyai.core.roomgrid_level import RejectSampling, RoomGridLevel
from minigrid.envs.babyai.core.verifier import LOC_NAMES, Instr, ObjDesc

from sb3_ais.envs.minigrid_levels import LeanDraws, LeanRooms, is_plain
from sb3_ais.envs.minigrid_stock import Originals

BABYAI_ORIGINALS = Originals(
    {RoomGridLevel: "check_objs_reachable update_objs_poss", ObjDesc: "find_matching_objs", verifier: "dot_product"},
    0x35F58096,
)


class _LeanDesc(ObjDesc):
    """What a mission's descriptions of objects wear during a search."""

    def find_matching_objs(self, env: Any, use_location: bool = True) -> Any:
        env, kind, color = env.unwrapped, self.type, self.color
        if not is_plain(env.grid):
            return super().find_matching_objs(env, use_location)
        room, width, tracked = env.room_from_pos(*env.agent_pos), env.grid.width, set(map(id, self.obj_set))
        found = sorted(
            (at % width, at // width, cell)
            for at, cell in enumerate(env.grid.grid)
            if cell is not None
            and (kind is None or cell.type == kind)
            and (color is None or cell.color == color)
            and (use_location or id(cell) in tracked)
        )
        if use_location and self.loc in LOC_NAMES:
            (x, y), (dx, dy) = env.agent_pos, DIR_TO_VEC[env.agent_dir]
            u, v = {"left": (dy, -dx), "right": (-dy, dx), "front": (dx, dy), "behind": (-dx, -dy)}[self.loc]
            found = [(i, j, cell) for i, j, cell in found if room.pos_inside(i, j) and (i - x) * u + (j - y) * v > 0]
        if use_location:
            self.obj_set = [cell for _, _, cell in found]
        self.obj_poss = [(i, j) for i, j, _ in found]
        return self.obj_set, self.obj_poss


def _parts(instruction: Any) -> Iterator[Any]:
    """The attributes of an instruction, and of those that it joins."""
    for part in getattr(instruction, "__dict__", {}).values():
        if Instr in type(part).__mro__:  # An abstract class is slow at ``isinstance``
            yield from _parts(part)
        else:
            yield part


def _change_class(instruction: Any, old: type, new: type) -> None:
    for part in _parts(instruction):
        if type(part) is old:
            part.__class__ = new


class BabyAISteps(RoomGridLevel, LeanDraws):
    """Goes between a task's class and ``RoomGridLevel`` during a step."""

    def update_objs_poss(self: Any, instr: Any = None) -> None:
        if instr is not None:
            return super().update_objs_poss(instr)
        _change_class(self.instrs, ObjDesc, _LeanDesc)
        try:
            return super().update_objs_poss()
        finally:
            _change_class(self.instrs, _LeanDesc, ObjDesc)


class _DressedMission:
    """Sees an instruction being assigned. As it has no ``__get__``, the env's own attribute is what is read."""

    def __set__(self, game: Any, instruction: Any) -> None:
        _change_class(game.instrs, _LeanDesc, ObjDesc)
        vars(game)["instrs"] = instruction
        _change_class(instruction, ObjDesc, _LeanDesc)


@cache
def _adjacent(width: int, height: int) -> list[list[int]]:
    """For each cell of a grid, where those next to it are."""
    around = [[(x + 1, y), (x - 1, y), (x, y + 1), (x, y - 1)] for y in range(height) for x in range(width)]
    return [[y * width + x for x, y in tiles if 0 <= x < width and 0 <= y < height] for tiles in around]


class BabyAILevels(RoomGridLevel, LeanRooms):
    """Goes between a task's class and ``RoomGridLevel`` during a reset."""

    instrs: Any = _DressedMission()

    def reset(self, **kwargs: Any) -> Any:  # type: ignore[override]
        try:
            return super().reset(**kwargs)
        finally:
            _change_class(self.instrs, _LeanDesc, ObjDesc)

    def check_objs_reachable(self: Any, raise_exc: bool = True) -> bool:
        grid, (x, y) = self.grid, map(int, self.agent_pos)
        if not (is_plain(grid) and 0 <= x < grid.width and 0 <= y < grid.height):
            return super().check_objs_reachable(raise_exc)
        cells, adjacent, queue = grid.grid, _adjacent(grid.width, grid.height), [y * grid.width + x]
        seen = set(queue)
        for at in queue:
            if not cells[at] or cells[at].type == "door":
                for other in adjacent[at]:
                    if other not in seen:
                        seen.add(other)
                        queue.append(other)
        lost = [at for at, cell in enumerate(cells) if cell and cell.type != "wall" and at not in seen]
        if lost and raise_exc:
            raise RejectSampling(f"unreachable object at {min((at % grid.width, at // grid.width) for at in lost)}")
        return not lost
