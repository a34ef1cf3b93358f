"""
The tasks on which the defaults are tuned, and those of their test. Importing this registers the `bench/` ids.

No tuning task is a relative of a test task: none has legs, a grid of cells, arms of a bandit, stock or queues.
MuJoCo and Box2D come with `pip install "gymnasium[mujoco,box2d]"`.
"""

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
TUNING = [
    "CartPoleNoVel-v1",
    "bench/AcrobotDropped-v0",
    "LunarLanderNoVel-v3",
    "sb3_ais/Tiger-v0",
    "popgym-RepeatPreviousEasy-v0",
    "popgym-CountRecallEasy-v0",
    "PendulumNoVel-v1",
    "bench/ReacherDelayed-v0",
    "bench/DoublePendulumPositions-v0",
    "bench/LunarLanderDropped-v0",
    "bench/PusherPositions-v0",
]
#: On these the steps to a fixed return are compared with and without the AIS loss.
MEMORY_BOUND = [
    "bench/HopperPositions-v0",
    "popgym-MineSweeperEasy-v0",
    "popgym-MultiarmedBanditEasy-v0",
    "bench/Queues-v0",
    "popgym-RepeatPreviousEasy-v0",
    "popgym-RepeatFirstEasy-v0",
    "popgym-CountRecallEasy-v0",
    "popgym-PositionOnlyPendulumEasy-v0",
]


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
