"""Which of a task's steps a kernel may take, and stand-ins that take the waste out of the others."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from minigrid import envs, minigrid_env
from minigrid.core.world_object import Door, Wall
from minigrid.envs.obstructedmaze import ObstructedMazeEnv
from minigrid.minigrid_env import MiniGridEnv
from numba import typeof, types

from sb3_ais.envs.minigrid_kernels import ADDRESSES, DONE, DROP, PICKUP, TOGGLE, leaves_step
from sb3_ais.envs.minigrid_stock import Originals

ACTIONS = frozenset(range(DONE + 1))
#: The only actions to which these classes' own ``step`` adds anything when no object moves: if the agent's hands are
#: empty, and if they are full
_RULED: dict[type, tuple[Any, Any]] = {
    MiniGridEnv: ((), ()),
    ObstructedMazeEnv: ((), [PICKUP]),
    envs.BlockedUnlockPickupEnv: ((), [PICKUP]),
    envs.FetchEnv: ((), ACTIONS),
    envs.GoToDoorEnv: ([TOGGLE, DONE], [TOGGLE, DONE]),
    envs.GoToObjectEnv: ([TOGGLE, DONE], [TOGGLE, DONE]),
    envs.KeyCorridorEnv: ((), [PICKUP]),
    envs.PutNearEnv: ((), [PICKUP, DROP]),
    envs.UnlockEnv: ([TOGGLE], [TOGGLE]),
    envs.UnlockPickupEnv: ((), [PICKUP]),
}
ALWAYS_RULED = 0xFFFF
STEP_ORIGINALS = Originals(
    dict.fromkeys(_RULED, "step") | dict.fromkeys([Wall, Door], "can_overlap can_pickup toggle"), 0xCF06EB6F
)
_BASE_MODULE = vars(minigrid_env)


@cache
def compiled_step() -> Callable[..., bool]:
    """``leaves_step`` without Numba's choice of a version, which takes longer than the step."""
    return leaves_step.compile((types.uintp, types.int64, types.int64, types.uintp, typeof(ADDRESSES)))


def lineage(cls: type) -> tuple[type, ...]:
    """A task's class and its bases, as far as ``MiniGridEnv``."""
    return cls.__mro__[: cls.__mro__.index(MiniGridEnv) + 1]


def ruled_steps(task: type) -> int:
    """The steps in which a task may do more than ``MiniGridEnv``, as ``leaves_step`` takes them."""
    rules = [_RULED.get(cls, (ACTIONS, ACTIONS)) for cls in lineage(task) if "step" in vars(cls)]
    return sum({1 << (action + 8 * full) for rule in rules for full in (0, 1) for action in rule[full]})


class NoViews(MiniGridEnv):
    """Goes between a task's class and ``MiniGridEnv`` during a batched step or reset, as do its subclasses."""

    def gen_obs(self) -> Any:
        """Nine tenths of a step. The batch has no use for the result, but anyone else who asks gets it."""
        caller = sys._getframe(1)
        if caller.f_globals is _BASE_MODULE and caller.f_code.co_name in ("step", "reset"):
            return None
        return super().gen_obs()


class LeanSteps(NoViews):
    """Has the kernel take the step to which a task adds its rules."""

    def step(self, action: Any) -> Any:
        if compiled_step()(id(self), action, 0, 0, ADDRESSES):
            return super().step(action)
        return None, 0, False, False, {}
