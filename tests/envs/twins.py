"""Comparing a batched VecEnv with its twin, a ``DummyVecEnv``."""

import os

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env

from sb3_ais.envs import MiniGridVecEnv, MiniGridWrapper, make_minigrid_vec_env

#: MINIGRID_TASKS=all compares every registered task.
EVERY_TASK = os.environ.get("MINIGRID_TASKS") == "all"
ALL_IDS = [name for name in gym.registry if name.startswith(("MiniGrid-", "BabyAI-"))]


def both(env_id, n_envs, seed=3, **kwargs):
    fast = make_minigrid_vec_env(env_id, n_envs, seed, **kwargs)
    assert isinstance(fast, MiniGridVecEnv)
    plain = make_vec_env(env_id, n_envs, seed, wrapper_class=MiniGridWrapper, **kwargs)
    np.testing.assert_array_equal(fast.reset(), plain.reset())
    return fast, plain


def step_both(fast, plain, actions):
    results = fast.step(np.array(actions)), plain.step(np.array(actions))
    for *_, infos in results:
        for info in infos:
            info.get("episode", {}).pop("t", None)
    np.testing.assert_equal(*results)
    for ours, theirs in zip(*(result[:3] for result in results), strict=True):
        assert getattr(ours, "dtype", None) == getattr(theirs, "dtype", None)
    return results[0]


def state_of(item, seen=None):
    """All that ``item`` leads to, with each value's type, and which of the objects are one and the same."""
    seen = {} if seen is None else seen
    name = type(item).__module__, type(item).__name__
    if isinstance(item, np.random.Generator):
        return name, repr(item.bit_generator.state)
    if isinstance(item, np.ndarray):
        return item.dtype, item.tolist()
    if isinstance(item, list | tuple):
        return name, [state_of(part, seen) for part in item]
    if isinstance(item, dict):
        return [(key, state_of(value, seen)) for key, value in item.items()]
    if callable(item) or isinstance(item, gym.Space | gym.envs.registration.EnvSpec):
        return name
    if not hasattr(item, "__dict__") or isinstance(item, int):
        return name, item
    if id(item) in seen:
        return seen[id(item)]
    seen[id(item)] = len(seen)
    return name, state_of(vars(item), seen)
