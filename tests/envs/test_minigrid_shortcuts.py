"""The shortcuts in MiniGrid's steps and level generators leave the very objects that MiniGrid would."""

import collections
import functools
import gc
import sys

import gymnasium as gym
import numpy as np
import pytest
from minigrid.core import roomgrid
from minigrid.core.grid import Grid
from minigrid.core.roomgrid import Room, RoomGrid
from minigrid.core.world_object import Door, Lava, Wall, WorldObj
from minigrid.envs import DoorKeyEnv, KeyCorridorEnv
from minigrid.envs.babyai.core.roomgrid_level import RoomGridLevel
from minigrid.envs.babyai.core.verifier import ObjDesc
from minigrid.minigrid_env import MiniGridEnv

from sb3_ais.envs import minigrid_babyai, minigrid_levels, minigrid_steps, minigrid_vec
from tests.envs.twins import ALL_IDS, EVERY_TASK, both, state_of, step_both

ROOMS, WALLS = "MiniGrid-KeyCorridorS3R3-v0", "MiniGrid-DoorKey-5x5-v0"
BABY = next(name for name in ALL_IDS if name.startswith("BabyAI-PickupLoc"))
#: One task of each class, which has a generator or rules of its own
TASKS = {gym.spec(name).entry_point: name for name in reversed(ALL_IDS) if "WFC" not in name}
SOME_TASKS = [name for name in TASKS.values() if name.startswith("Mini")] + [*sorted(TASKS.values())[:60:6], BABY]


def play(fast, plain, steps, every=1):
    rng = np.random.default_rng(0)
    for step in range(steps):
        actions = rng.choice(7, fast.num_envs, p=[0.13, 0.13, 0.3, 0.16, 0.08, 0.17, 0.03])
        step_both(fast, plain, actions % fast.action_space.n)
        if step % every == 0:
            assert state_of(games(fast)) == state_of(games(plain))


def games(venv):
    """The unwrapped envs, by a route that lets a batch go on."""
    return venv._batch.games if getattr(venv, "_batch", None) else [env.unwrapped for env in venv.envs]


def short(task):
    return both(task, 2, env_kwargs={"max_steps": 12})


def test_the_shortcuts_were_written_for_this_minigrid():
    """If not, compare them with its source, run these tests with MINIGRID_TASKS=all, and record the new digest."""
    for originals in (minigrid_steps.STEP_ORIGINALS, minigrid_levels.LEVEL_ORIGINALS, minigrid_babyai.BABYAI_ORIGINALS):
        assert originals.digest() == originals.expected


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize("task", [name for name in ALL_IDS if "WFC" not in name] if EVERY_TASK else SOME_TASKS)
def test_every_object_is_as_minigrid_leaves_it(task):
    fast, plain = both(task, 2)
    for _ in range(12 if EVERY_TASK else 4):
        for game in games(fast) + games(plain):
            game.max_steps = game.step_count + 21
        play(fast, plain, 22, every=7)


@pytest.mark.parametrize("task", [name for name in SOME_TASKS if name.startswith("Mini")])
def test_a_task_keeps_its_rules_in_any_pose_and_with_full_hands(task):
    (fast, plain), rng = both(task, 7), np.random.default_rng(0)
    for turn in range(12):
        draws = rng.integers(1000, size=(7, 3))
        for game, (near, direction, held) in [*zip(games(fast), draws), *zip(games(plain), draws)]:  # noqa: B905
            things = [(i, cell) for i, cell in enumerate(game.grid.grid) if cell and cell.type != "wall"]
            y, x = divmod(things[near % len(things)][0] if things else 0, game.width)
            place = np.subtract((x, y), [(1, 0), (0, 1), (-1, 0), (0, -1)][direction % 4])
            game.agent_pos = tuple(place.clip(1, (game.width - 2, game.height - 2)))
            game.agent_dir = (direction + turn // 8) % 4
            on_cells(game, Door, is_locked=turn % 2 == 0, is_open=turn % 4 == 1)
            hands = [cell for _, cell in things if cell.can_pickup()]
            game.carrying = hands[held % len(hands)] if hands and turn % 3 else None
        step_both(fast, plain, np.arange(7) % fast.action_space.n)
    assert state_of(games(fast)) == state_of(games(plain))


@pytest.mark.parametrize("task", [ROOMS, WALLS, BABY])
def test_minigrid_is_spared_the_common_work(task):
    (fast, _), calls = both(task, 2, env_kwargs={"max_steps": 50}), collections.Counter()
    fast.step(np.zeros(2, int))
    sys.setprofile(lambda frame, event, _: event == "call" and calls.update([frame.f_code]))
    try:
        for actions in np.random.default_rng(0).integers(3, size=(100, 2)):
            fast.step(actions)
    finally:
        sys.setprofile(None)
    assert calls[MiniGridEnv.reset.__code__] == 4 <= calls[MiniGridEnv.step.__code__] < 50
    spared = MiniGridEnv.gen_obs, MiniGridEnv._rand_int, MiniGridEnv.place_obj, Grid.horz_wall, RoomGrid.connect_all
    assert not any(calls[method.__code__] for method in (*spared, RoomGridLevel.check_objs_reachable))


def drawing(method):
    """A patch that shows in the generator's state each time it is called."""
    return functools.wraps(method)(lambda self, *args, **kw: (self.np_random.random(), method(self, *args, **kw))[1])


def marking(method):
    return lambda self, *args, **kwargs: (method(self, *args, **kwargs), setattr(self, "mark", 1))[0]


def looking(method):
    """A patch that keeps a view from the middle of a reset."""
    return lambda self, *args: (method(self, *args), setattr(self, "first", self.gen_obs()))[0]


def of_lava(method):
    return lambda self, x, y, length=None, obj_type=None: method(self, x, y, length, Lava if y == 0 else Wall)


PATCHES = [
    *[(ROOMS, cls, "_rand_int", drawing) for cls in (MiniGridEnv, RoomGrid, KeyCorridorEnv)],
    *[(ROOMS, RoomGrid, name, drawing) for name in ("_gen_grid", "connect_all", "get_room", "add_door", "reset")],
    *[(task, MiniGridEnv, name, drawing) for task in (ROOMS, WALLS) for name in ("_rand_elem", "place_obj", "reset")],
    *[(task, Grid, name, of_lava) for task in (ROOMS, WALLS) for name in ("horz_wall", "vert_wall")],
    *[(ROOMS, cls, "__init__", marking) for cls in (Wall, WorldObj, Room, Grid)],
    (ROOMS, Grid, "wall_rect", marking),
    (ROOMS, RoomGrid, "step", drawing),
    (ROOMS, KeyCorridorEnv, "step", drawing),
    (ROOMS, RoomGrid, "place_agent", looking),
    (ROOMS, MiniGridEnv, "np_random", lambda old: property(lambda s: (old.fget(s).random(), old.fget(s))[1])),
    (ROOMS, roomgrid, "Room", lambda cls: type("Hall", (cls,), {})),
    (ROOMS, roomgrid, "Grid", lambda cls: type("Map", (cls,), {})),
    (ROOMS, Door, "toggle", lambda _: WorldObj.toggle),
    (ROOMS, Door, "can_overlap", lambda _: Lava.can_overlap),
    (ROOMS, WorldObj, "toggle", marking),
    (ROOMS, Wall, "can_pickup", marking),
    (WALLS, WorldObj, "can_overlap", marking),
    (WALLS, DoorKeyEnv, "_gen_grid", drawing),
    (BABY, ObjDesc, "find_matching_objs", marking),
    *[(BABY, RoomGridLevel, name, drawing) for name in ("check_objs_reachable", "update_objs_poss", "reset")],
]


@pytest.mark.parametrize(("task", "owner", "name", "patch"), PATCHES)
def test_a_patched_class_is_honoured(task, owner, name, patch, monkeypatch):
    fast, plain = short(task)
    play(fast, plain, 3)
    monkeypatch.setattr(owner, name, patch(getattr(owner, name)))
    play(fast, plain, 60, every=5)


class Loaded(np.random.Generator):
    def integers(self, low, high):
        return max(super().integers(low, high), super().integers(low, high))


def on_cells(game, kind, **values):
    for cell in game.grid.grid:
        if isinstance(cell, kind):
            vars(cell).update(values)


CHANGES = {
    "own _rand_int": lambda game: setattr(
        game, "_rand_int", lambda low, high, f=game._rand_int: (f(0, 9), f(low, high))[1]
    ),
    "own place_obj": lambda game: setattr(game, "place_obj", drawing(MiniGridEnv.place_obj).__get__(game)),
    "generator's class": lambda game: setattr(game, "np_random", Loaded(np.random.PCG64(1))),
    "another bit generator": lambda game: setattr(game, "np_random", np.random.Generator(np.random.MT19937(1))),
    "other actions": lambda game: setattr(
        game, "actions", collections.namedtuple("Keys", list(game.actions.__members__))(1, 0, 2, 3, 4, 5, 6)
    ),
    "fractional limit": lambda game: setattr(game, "max_steps", 7.5),
    "walls that give way": lambda game: on_cells(game, Wall, can_pickup=lambda: True) or setattr(game, "max_steps", 9),
    "walls of lava": lambda game: on_cells(game, Wall, type="lava"),
    "doors that stick": lambda game: on_cells(game, Door, toggle=lambda env, pos: False),
    "a large grid": lambda game: vars(game).update(width=70, height=67),
}


@pytest.mark.parametrize("task", [ROOMS, WALLS])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_env_is_honoured(task, change):
    fast, plain = short(task)
    play(fast, plain, 1)
    for game in games(fast) + games(plain):
        CHANGES[change](game)
    play(fast, plain, 40, every=8)


@pytest.mark.parametrize("task", [ROOMS, WALLS])
def test_another_release_of_minigrid_does_its_own_work(task, monkeypatch):
    monkeypatch.setattr(minigrid_vec, "STEP_ORIGINALS", minigrid_vec.STEP_ORIGINALS._replace(expected=1))
    monkeypatch.setattr(minigrid_steps, "compiled_step", None)
    monkeypatch.setattr(minigrid_levels, "_drawer", None)
    fast, plain = short(task)
    play(fast, plain, 40)
    assert fast._batch


def test_every_step_is_shown_to_a_human(monkeypatch):
    (fast, _), shown = short(ROOMS), []
    monkeypatch.setattr(MiniGridEnv, "render", lambda game: shown.append(game.step_count))
    fast.step(np.zeros(2, int))
    games(fast)[0].render_mode = "HUMAN".lower()
    for _ in range(12):
        fast.step(np.zeros(2, int))
    assert shown == [*range(2, 13), 0, 1]


@pytest.mark.parametrize(
    "limits", [(0, 1), (-5, 3), (2, 1000), (0, 3 << 30), (7, 7 + 2**32), (-(2**62), 2**62), (0, 2.5)]
)
def test_a_draw_is_numpys(limits):
    ours, theirs = np.random.default_rng(0), np.random.default_rng(0)
    draw = functools.partial(minigrid_levels._drawer(), ours.bit_generator.ctypes.bit_generator.value)
    assert [draw(*limits) for _ in range(51)] == [theirs.integers(*limits) for _ in range(51)]
    assert ours.bit_generator.state == theirs.bit_generator.state
    with pytest.raises(ValueError, match="low >= high"):
        draw(limits[0], limits[0])


@pytest.mark.parametrize(
    "keep", [lambda rows: rows, lambda rows: rows[1], lambda rows: rows[2][0], lambda rows: rows[0][0].neighbors]
)
def test_rooms_that_someone_kept_stay_whole(keep):
    fast, plain = short(ROOMS)
    kept = [keep(games(venv)[0].room_grid) for venv in (fast, plain)]
    play(fast, plain, 13, every=13)
    assert state_of(kept[0]) == state_of(kept[1])


def test_old_levels_are_freed_without_the_garbage_collector():
    def run(steps):
        for actions in np.random.default_rng(0).integers(7, size=(steps, 2)):
            fast.step(actions)
        return sum(type(item) in (Room, Wall, Door) for item in gc.get_objects())

    fast, _ = short(ROOMS)
    run(12)
    gc.disable()
    try:
        assert abs(run(0) - run(600)) < 30
    finally:
        gc.enable()
