"""Recording an agent's play."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

from sb3_ais._checks import count
from sb3_ais.agent import Agent
from sb3_ais.algorithms.base import AISAlgorithm
from sb3_ais.data.episodes import Episodes
from sb3_ais.envs.masks import mask_reader
from sb3_ais.envs.minigrid import wrap_if_raw
from sb3_ais.layout import Layout
from sb3_ais.networks.actions import make_actions
from sb3_ais.networks.normaliser import normalisers_of
from sb3_ais.networks.policies import AISPolicy

#: From the envs' observations, whether each begins an episode, and any masks, to their actions
type Player = Callable[[Any, np.ndarray, Any], np.ndarray]


def as_vec_env(env: gym.Env | VecEnv | str) -> VecEnv:
    if isinstance(env, VecEnv):
        return env
    single = wrap_if_raw(gym.make(env) if isinstance(env, str) else env)
    return DummyVecEnv([lambda: single])


def _row(batch: Any, index: int) -> Any:
    if isinstance(batch, dict):
        return {key: part[index] for key, part in batch.items()}
    return tuple(part[index] for part in batch) if isinstance(batch, tuple) else batch[index]


def _columns(rows: list[Any]) -> Any:
    if isinstance(rows[0], dict):
        return {key: np.array([row[key] for row in rows]) for key in rows[0]}
    return tuple(map(np.array, zip(*rows, strict=True))) if isinstance(rows[0], tuple) else np.array(rows)


def _random(venv: VecEnv, seed: int | None) -> Player:
    space = copy.deepcopy(venv.action_space)
    space.seed(None if seed is None else seed + venv.num_envs)
    kind: Any = make_actions(space)

    def play(observation: Any, starts: np.ndarray, masks: Any) -> np.ndarray:
        masks = kind.masks(observation, masks)
        if masks is None:
            return np.array([space.sample() for _ in starts])
        parts = np.split(space.np_random.random(masks.shape) * masks, kind.counts.cumsum()[:-1], 1)
        return kind.to_env(np.stack([part.argmax(1) for part in parts], 1).reshape(-1, *kind.shape))

    return play


def _player(agent: Any, venv: VecEnv, deterministic: bool, seed: int | None) -> Player:
    if agent is None:
        return _random(venv, seed)
    if isinstance(agent, AISAlgorithm | AISPolicy):
        runner = Agent(agent, deterministic, raw=not normalisers_of(venv))

        def run(observation: Any, starts: np.ndarray, masks: Any) -> np.ndarray:
            runner.reset(starts)
            return runner.act(observation, masks)

        return run
    if hasattr(agent, "predict"):
        state, masked = None, "action_masks" in inspect.signature(agent.predict).parameters

        def predict(observation: Any, starts: np.ndarray, masks: Any) -> np.ndarray:
            nonlocal state
            given = {"action_masks": masks} if masked else {}
            actions, state = agent.predict(observation, state, starts, deterministic=deterministic, **given)
            return actions

        return predict
    if not callable(agent):
        raise TypeError(f"Expected a model, a function from an observation to an action, or None, not {agent!r}.")
    return lambda observation, starts, _: np.array([agent(_row(observation, env)) for env in range(len(starts))])


def _episode(steps: dict[str, list[Any]], terminated: bool) -> dict[str, Any]:
    episode = {name: _columns(rows) for name, rows in steps.items()}
    last = np.arange(len(steps["actions"]), 0, -1) == 1
    return episode | {"terminations": last & terminated, "truncations": last & (not terminated)}


def record(
    agent: Any,
    env: gym.Env | VecEnv | str,
    n_steps: int | None = None,
    *,
    n_episodes: int | None = None,
    deterministic: bool = False,
    seed: int | None = None,
) -> Episodes:
    """
    Log an agent's play, from a reset. Under a ``VecNormalize`` the log holds the raw observations and rewards.

    :param agent: Anything with SB3's ``predict``, a function from an observation to an action, or None for random play
    :param env: An env, a VecEnv or an id
    :param n_steps: The steps to take. The episodes that are running then count as cut short.
    :param n_episodes: Or the whole episodes to play
    :param deterministic: Take the likeliest actions
    :param seed: That of the env, and of random actions
    """
    if (n_steps is None) == (n_episodes is None):
        raise ValueError("Say how much to record: give either n_steps or n_episodes.")
    venv = as_vec_env(env)
    scalers = normalisers_of(venv)
    if scalers and scalers != [venv]:
        raise ValueError("The raw observations are out of reach: make the one VecNormalize the outermost wrapper.")
    Layout(venv.observation_space)  # Refuses a space with a message
    total = count("n_episodes", n_episodes) if n_steps is None else count("n_steps", n_steps)
    # Each env has its own share. Taking the first episodes to end would favour short ones.
    left = (total + np.arange(venv.num_envs)) // venv.num_envs
    play, read_masks, kind = (
        _player(agent, venv, deterministic, seed),
        mask_reader(venv),
        make_actions(venv.action_space),
    )
    if seed is not None:
        venv.seed(seed)
    observation, dones = venv.reset(), np.ones(venv.num_envs, bool)
    raw = copy.deepcopy(venv.get_original_obs() if isinstance(venv, VecNormalize) else observation)
    episodes, running = [], [defaultdict[str, list[Any]](list) for _ in dones]
    while left.any():
        masks = read_masks and read_masks()
        masks = None if masks is None else kind.check_masks(masks, venv.num_envs)
        actions, before = np.array(play(observation, dones, masks)), raw
        observation, rewards, dones, infos = venv.step(actions)
        if isinstance(venv, VecNormalize):
            rewards = venv.get_original_reward()
        raw = copy.deepcopy(venv.get_original_obs() if isinstance(venv, VecNormalize) else observation)
        for index in left.nonzero()[0].tolist():
            steps, info = running[index], infos[index]
            given = {"observations": _row(before, index), "actions": actions[index], "rewards": rewards[index]}
            for name, value in given.items():
                steps[name].append(value)
            if read_masks:
                steps["action_masks"].append(np.ones(kind.width, bool) if masks is None else masks[index].copy())
            left[index] -= n_episodes is None or dones[index]
            if dones[index] or not left[index]:
                steps["observations"].append(_last(venv, info) if dones[index] else _row(raw, index))
                episodes.append(_episode(steps, dones[index] and not info.get("TimeLimit.truncated", False)))
                steps.clear()
    return Episodes(
        episodes, (venv.venv if isinstance(venv, VecNormalize) else venv).observation_space, venv.action_space
    )


def _last(venv: VecEnv, info: dict[str, Any]) -> Any:
    if "terminal_observation" not in info:
        raise ValueError("The VecEnv gives no 'terminal_observation' when an episode ends, and a log needs that one.")
    last = info["terminal_observation"]
    return venv.unnormalize_obs(last) if isinstance(venv, VecNormalize) else last
