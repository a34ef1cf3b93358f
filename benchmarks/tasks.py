"""
The tasks on which the defaults are tuned, and those of their test. Importing this registers the `bench/` ids.

No tuning task is a relative of a test task: none has legs, a grid of cells, arms of a bandit, stock or queues.
MuJoCo and Box2D come with `pip install swig`, and then `pip install "gymnasium[mujoco,box2d]"`.
"""

from typing import NamedTuple

import gymnasium as gym

from sb3_ais.envs import DelayFrames, DropFrames, HideEntries

TEST = [
    "bench/HopperPositions-v0",
    "bench/HalfCheetahDropped-v0",
    "bench/Walker2dDelayed-v0",
    "popgym-MineSweeperEasy-v0",
    "popgym-MultiarmedBanditEasy-v0",
    "BabyAI-GoToRedBall-v0",
    "bench/Inventory-v0",
    "bench/Queues-v0",
]


class Task(NamedTuple):
    """A tuning task: the steps of a run, and the returns of a poor and of a good agent."""

    id: str
    steps: int
    random: float
    good: float
    logarithmic: bool = False


TUNING = {
    "discrete": [
        Task("CartPoleNoVel-v1", 20_000, 22, 500),
        Task("bench/AcrobotDropped-v0", 25_000, -500, -90),
        Task("LunarLanderNoVel-v3", 40_000, -190, 150),
        Task("sb3_ais/Tiger-v0", 30_000, -600, 325),
        Task("popgym-RepeatPreviousEasy-v0", 20_000, -0.5, 1),
        Task("popgym-CountRecallEasy-v0", 50_000, -0.93, -0.5),
    ],
    "box": [
        Task("PendulumNoVel-v1", 35_000, -1200, -170),
        Task("bench/ReacherDelayed-v0", 30_000, -20, -5),
        Task("bench/DoublePendulumPositions-v0", 20_000, 50, 9000, logarithmic=True),
        Task("bench/LunarLanderDropped-v0", 50_000, -250, 150),
        Task("bench/PusherPositions-v0", 40_000, -70, -30),
    ],
}
#: The steps to these returns are compared with and without the AIS loss.
MEMORY_BOUND = {
    "bench/HopperPositions-v0": 500,
    "popgym-MineSweeperEasy-v0": 0.0,
    "popgym-MultiarmedBanditEasy-v0": 0.2,
    "bench/Queues-v0": -2500,
    "popgym-RepeatPreviousEasy-v0": 0.8,
    "popgym-RepeatFirstEasy-v0": 0.8,
    "popgym-CountRecallEasy-v0": -0.5,
    "popgym-PositionOnlyPendulumEasy-v0": 0.7,
}


def _register(name, base, wrapper, argument):
    gym.register(
        f"bench/{name}-v0",
        lambda **kwargs: wrapper(gym.make(base, disable_env_checker=True, **kwargs).unwrapped, argument),
        max_episode_steps=gym.spec(base).max_episode_steps,
    )


_register("HopperPositions", "Hopper-v5", HideEntries, range(5, 11))
_register("HalfCheetahDropped", "HalfCheetah-v5", DropFrames, 0.3)
_register("Walker2dDelayed", "Walker2d-v5", DelayFrames, 3)
gym.register("bench/Inventory-v0", "benchmarks.operations:Inventory", max_episode_steps=100)
gym.register("bench/Queues-v0", "benchmarks.operations:Queues", max_episode_steps=200)

_register("AcrobotDropped", "Acrobot-v1", DropFrames, 0.5)
_register("ReacherDelayed", "Reacher-v5", DelayFrames, 2)
_register("DoublePendulumPositions", "InvertedDoublePendulum-v5", HideEntries, range(5, 9))
_register("PusherPositions", "Pusher-v5", HideEntries, range(7, 14))
_register("LunarLanderDropped", "LunarLanderContinuous-v3", DropFrames, 0.3)

# For the algorithms that learn from replay
_register("PendulumAngle", "Pendulum-v1", HideEntries, [2])
_register("PendulumVelocity", "Pendulum-v1", HideEntries, [0, 1])
_register("HalfCheetahPositions", "HalfCheetah-v5", HideEntries, range(8, 17))
_register("Walker2dPositions", "Walker2d-v5", HideEntries, range(8, 17))


def _bullet_positions(**kwargs):
    """HalfCheetah-P of Ni, Eysenbach and Salakhutdinov (ICML 2022). It needs `pip install pybullet-envs-gymnasium`."""
    env = gym.make("pybullet_envs_gymnasium:HalfCheetahBulletEnv-v0", disable_env_checker=True, **kwargs)
    return HideEntries(env.unwrapped, [3, 4, 5, *range(9, 20, 2)])


gym.register("bench/HalfCheetahBulletPositions-v0", _bullet_positions, max_episode_steps=1000)
