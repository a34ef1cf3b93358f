"""A batched VecEnv equals a ``DummyVecEnv`` whatever is done to it or its envs, and by whatever route."""

import copy
import functools
import pickle
from types import SimpleNamespace

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import TransformReward
from minigrid.core.constants import COLOR_TO_IDX, OBJECT_TO_IDX
from minigrid.core.grid import Grid
from minigrid.core.world_object import Ball, Door, Key, Lava, Wall, WorldObj
from minigrid.minigrid_env import MiniGridEnv
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor

from sb3_ais import tabular as tb
from sb3_ais.envs import FiniteEnv, MiniGridWrapper, PreviousReward, batch_finite, batch_minigrid
from sb3_ais.envs.masks import mask_reader
from tests.envs.twins import step_both

KINDS = {
    "minigrid": ("MiniGrid-DoorKey-5x5-v0", {"max_steps": 17}, MiniGridWrapper, batch_minigrid),
    "mission": ("MiniGrid-Fetch-5x5-N2-v0", {"max_steps": 17}, MiniGridWrapper, batch_minigrid),
    "finite": ("sb3_ais/Tiger-v0", {"max_episode_steps": 17, "render_mode": "ansi"}, PreviousReward, batch_finite),
}


class Twins:
    """The two VecEnvs, each with references into its first env that were taken before any step."""

    def __init__(self, kind, wrap=lambda env: env):
        task, options, wrapper, batch = KINDS[kind]
        self.rng, self.sides = np.random.default_rng(0), []
        for convert in (batch, lambda venv: venv):
            old = make_vec_env(task, 2, 5, env_kwargs=options, wrapper_class=lambda env: wrap(wrapper(env)))
            env = old.envs[0]
            side = SimpleNamespace(
                old=old, envs=old.envs, env=env, game=env.unwrapped, monitor=env.env, reset=env.reset
            )
            side.venv = convert(old)
            side.venv.reset()
            side.rng, side.grid = side.game.np_random, getattr(side.game, "grid", None)
            side.objects = [cell for cell in side.grid.grid if cell] if side.grid else []
            self.sides.append(side)
        assert type(self.sides[0].venv) is not type(self.sides[1].venv)

    def play(self, steps):
        fast, plain = (side.venv for side in self.sides)
        for _ in range(steps):
            step_both(fast, plain, self.rng.integers(plain.action_space.n, size=2))

    def do(self, act):
        np.testing.assert_equal(*(act(side) for side in self.sides))

    def check(self, act):
        self.play(3)
        self.do(act)
        self.play(35)
        self.do(records)


def records(side):
    names = ("rewards", "total_steps", "episode_returns", "episode_lengths", "needs_reset")
    return [side.venv.get_attr(name) for name in names]


def put(owner, **values):
    for name, value in values.items():
        setattr(owner, name, value)


def put_on(side, kind, **values):
    for cell in side.objects:
        if isinstance(cell, kind):
            put(cell, **values)


def copied(how):
    def act(side):
        original, side.venv = side.venv, how(side.venv)
        original.step(np.zeros(2, int))

    return act


def paying(step):
    return functools.wraps(step)(lambda *args: (lambda obs, _, *rest: (obs, 2.0, *rest))(*step(*args)))


def dimmed(gen_obs):
    return functools.wraps(gen_obs)(lambda *args: (obs := gen_obs(*args)) | {"image": obs["image"] // 2})


def refused(side):
    with pytest.raises(ValueError, match="action") as error:
        side.venv.step(np.array([1, 9]))
    return str(error.value)


ANY_ENV = {
    "deepcopy": copied(copy.deepcopy),
    "pickle": copied(lambda venv: pickle.loads(cloudpickle.dumps(venv))),
    "shallow copy": lambda s: copy.copy(s.venv).step(np.ones(2, int))[:3],
    "copy of an env": lambda s: copy.deepcopy(s.env).step(1)[:4],
    "pickle of an env": lambda s: pickle.loads(cloudpickle.dumps(s.env)).step(2)[:4],
    "classes": lambda s: [type(s.venv.envs[0]) is PreviousReward, s.venv.env_is_wrapped(Monitor), sorted(vars(s.game))],
    "buffers": lambda s: [dict(s.venv.buf_obs), s.venv.buf_rews, s.venv.buf_dones, s.venv.buf_infos],
    "envs[0].reset": lambda s: s.venv.envs[0].reset(),
    "env_method reset": lambda s: s.venv.env_method("reset", seed=2, indices=1),
    "env_method step": lambda s: s.venv.env_method("step", 1),
    "kept method": lambda s: s.reset(seed=1),
    "kept env steps": lambda s: s.env.step(1),
    "kept game steps": lambda s: s.game.step(1)[1:],
    "kept game resets": lambda s: s.game.reset(seed=4)[1],
    "kept monitor": lambda s: [s.monitor.get_total_steps(), s.monitor.rewards],
    "kept generator": lambda s: s.rng.random(3),
    "kept VecEnv": lambda s: s.old.step(np.ones(2, int))[:3],
    "render": lambda s: s.game.render(),
    "shared generator": lambda s: s.venv.set_attr("np_random", np.random.default_rng(1)),
    "set_attr step": lambda s: s.venv.set_attr("step", paying(s.env.step), 0),
    "replaced step": lambda s: put(s.game, step=paying(s.game.step)),
    "wrapper outside": lambda s: s.envs.__setitem__(0, TransformReward(s.envs[0], lambda reward: reward + 1)),
    "wrapper inside": lambda s: put(s.monitor, env=TransformReward(s.monitor.env, lambda reward: reward + 1)),
    "swapped envs": lambda s: s.envs.reverse(),
    "one env twice": lambda s: s.envs.__setitem__(1, s.envs[0]),
    "bad action": refused,
    "has_attr": lambda s: [s.venv.has_attr(name) for name in ("absent", "rewards", "np_random", "_end_batch")],
    "has_attr of a new one": lambda s: [[put(e.unwrapped, new=1) for e in s.envs], s.venv.has_attr("new")],
    "has_attr by own get_attr": lambda s: [put(s.venv, get_attr=lambda _: [0, 0]), s.venv.has_attr("absent")],
}


class Mirror(WorldObj):
    """Opaque at first. A toggle changes its state, by what the agent sees."""

    def __init__(self):
        super().__init__("floor", "blue")
        self.state = 0

    def encode(self):
        return OBJECT_TO_IDX["floor"], 1, self.state

    def see_behind(self):
        return self.state > 0

    def toggle(self, env, pos):
        self.state = (self.state + env.agent_sees(*pos) + int((pos * 2).sum() > 0)) % 3


class Upturned(Grid):
    def get(self, i, j):
        return super().get(self.width - 1 - i, j) if (i, j) == (1, 1) else Lava() if j == 0 else super().get(i, j)


def surround(side):
    for x, y in np.ndindex(5, 5):
        if (x, y) != tuple(side.game.agent_pos):
            side.grid.set(x, y, Mirror())
    side.game.max_steps = 38


def larger_level(side):
    side.game.grid = Grid(9, 8)
    side.game.grid.wall_rect(0, 0, 9, 8)


MINIGRID = {
    "envs[0] door": lambda s: [put(c, is_open=True) for c in s.venv.envs[0].unwrapped.grid.grid if isinstance(c, Door)],
    "kept door": lambda s: put_on(s, Door, is_open=True),
    "kept door unlocked": lambda s: put_on(s, Door, is_locked=np.False_),
    "kept walls": lambda s: put_on(s, Wall, color="red"),
    "kept type": lambda s: put_on(s, Wall, type="lava"),
    "object's class": lambda s: put_on(s, Wall, __class__=Ball),
    "object's encode": lambda s: put_on(s, Wall, encode=lambda: (3, 2, 1)),
    "object's see_behind": lambda s: put_on(s, Wall, see_behind=lambda: True),
    "custom objects": surround,
    "kept grid": lambda s: s.grid.horz_wall(0, 0, obj_type=Key),
    "kept cells": lambda s: s.grid.grid.reverse(),
    "grid's class": lambda s: put(s.grid, __class__=Upturned),
    "grid's get": lambda s: put(s.grid, get=lambda i, j: Wall("green")),
    "grid's copy": lambda s: s.grid.copy().horz_wall(0, 0, obj_type=Key),
    "new grid": larger_level,
    "carrying": lambda s: put(s.game, carrying=Key("red")),
    "carrying a custom object": lambda s: put(s.game, carrying=Mirror()),
    "pose": lambda s: put(s.game, agent_pos=np.array([3, 1]), agent_dir=np.int64(2)),
    "see_through_walls": lambda s: put(s.game, see_through_walls=1),
    "replaced gen_obs": lambda s: put(s.game, gen_obs=dimmed(s.game.gen_obs)),
    "replaced gen_obs_grid": lambda s: put(s.game, gen_obs_grid=lambda: (Grid(7, 7), np.eye(7, dtype=bool))),
    "replaced reset": lambda s: put(s.game, reset=lambda f=s.game.reset, **k: (f(**k)[0] | {"direction": 0}, {"a": 1})),
    "game's class": lambda s: put(
        s.game, __class__=type("Own", (type(s.game),), {"gen_obs": dimmed(MiniGridEnv.gen_obs)})
    ),
    "restored state": lambda s: vars(s.game).update(vars(copy.deepcopy(s.envs[1].unwrapped))),
}
FINITE = {
    "read state": lambda s: [s.game.state, s.venv.envs[1].unwrapped.state],
    "set state": lambda s: put(s.game, state=1 - s.game.state),
    "model": lambda s: put(
        s.game, model=tb.POMDP(*(m := tb.tiger(), (m.transition, m.observation, -m.reward, 0.9))[1])
    ),
    "clock": lambda s: s.env.set_wrapper_attr("_elapsed_steps", s.env.get_wrapper_attr("_elapsed_steps") + 9),
    "limit": lambda s: s.env.set_wrapper_attr("_max_episode_steps", 5),
}
ROUTES = {
    "minigrid": ANY_ENV | MINIGRID,
    "finite": ANY_ENV | FINITE,
    "mission": {
        "deepcopy": ANY_ENV["deepcopy"],
        "kept method": ANY_ENV["kept method"],
        "mission": lambda s: put(s.game, mission="get a grey key"),
    },
}


@pytest.mark.parametrize(("kind", "route"), [(kind, route) for kind in ROUTES for route in ROUTES[kind]])
def test_every_route(kind, route):
    Twins(kind).check(ROUTES[kind][route])


@pytest.mark.parametrize("kind", ["minigrid", "finite"])
def test_two_monitors_that_come_to_disagree(kind):
    twins = Twins(kind, Monitor)
    twins.check(lambda s: s.monitor.reset())
    twins.do(lambda s: [[m.rewards, m.total_steps, m.episode_lengths] for m in (s.env, s.monitor.env)])


@pytest.mark.parametrize(
    ("kind", "owner", "name", "patch"),
    [
        ("minigrid", MiniGridEnv, "gen_obs", dimmed),
        ("minigrid", Wall, "see_behind", lambda _: lambda self: True),
        ("minigrid", WorldObj, "encode", lambda _: lambda self: (3, 2, 1)),
        ("minigrid", Grid, "process_vis", lambda _: lambda self, agent_pos: np.ones((7, 7), bool)),
        ("minigrid", Monitor, "step", paying),
        ("finite", FiniteEnv, "step", paying),
    ],
)
def test_a_patched_class(kind, owner, name, patch, monkeypatch):
    twins = Twins(kind)
    twins.play(3)
    monkeypatch.setattr(owner, name, patch(getattr(owner, name)))
    twins.play(20)


def test_changed_ids(monkeypatch):
    twins = Twins("minigrid")
    twins.play(3)
    for table, name, value in [(OBJECT_TO_IDX, "wall", 3), (OBJECT_TO_IDX, "empty", 6), (COLOR_TO_IDX, "grey", 40)]:
        monkeypatch.setitem(table, name, value)
        twins.play(10)


@pytest.mark.parametrize("kind", ["minigrid", "finite"])
def test_steps_are_batched_again_after_the_envs_were_used(kind, monkeypatch):
    side = Twins(kind).sides[0]
    monkeypatch.setattr(type(side.old), "step_wait", None)
    for use in ("envs[0].reset", "kept env steps", "kept monitor", "deepcopy"):
        ANY_ENV[use](side)
        assert side.venv.step(np.zeros(2, int))[1].shape == (2,)


@pytest.mark.parametrize("kind", ["minigrid", "finite"])
def test_a_batch_outlasts_the_search_for_action_masks(kind, monkeypatch):
    twins = Twins(kind)
    twins.play(1)
    side, batch = twins.sides[0], twins.sides[0].venv._batch
    assert mask_reader(side.venv) is None
    twins.play(1)
    assert side.venv._batch is batch
    monkeypatch.setattr(type(twins.sides[1].game), "action_masks", [True], raising=False)
    assert side.venv.has_attr("action_masks")


@pytest.mark.parametrize("kind", ["minigrid", "finite"])
def test_an_env_that_needs_a_reset_is_not_stepped(kind):
    twins = Twins(kind)
    twins.play(16)
    for side in twins.sides:
        assert any(side.env.step(0)[2:4])
        with pytest.raises(RuntimeError, match="needs reset"):
            side.venv.step(np.zeros(2, int))


def test_a_finite_env_shows_its_steps(capsys):
    shown = []
    for convert in (batch_finite, lambda venv: venv):
        venv = convert(make_vec_env(lambda: gym.make("sb3_ais/Tiger-v0", render_mode="human"), 1, 0))
        venv.reset()
        for action in (0, 1, 2):
            venv.step(np.array([action]))
        shown.append(capsys.readouterr().out)
    assert shown[0] == shown[1] and shown[0].count("\n") == 4
