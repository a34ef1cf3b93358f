"""The sections of ``speed.py`` on the algorithms that learn from replay."""

import functools
import tracemalloc

import numpy as np
from settings import Noise
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.env_util import make_vec_env
from timing import race, spread

from sb3_ais import AISDQN, AISSAC
from sb3_ais.data.replay import SHOWN


def replay():
    """Steps per second with default settings, once the replay has some steps."""
    rows, steps = [], 64
    for ours, peer, envs in (
        (AISSAC, SAC, ["Pendulum-v1", "MountainCarContinuous-v0", "vector"]),
        (AISDQN, DQN, ["CartPole-v1", "discrete"]),
    ):
        for name in envs:
            env = name if "-" in name else functools.partial(Noise, name, 100, ours is AISSAC)
            models = {"ours": ours("MlpLstmPolicy", make_vec_env(env)), "peer": peer("MlpPolicy", make_vec_env(env))}
            for model in models.values():
                model.learn(model.learning_starts + steps)
            rates = race({k: functools.partial(m.learn, steps, reset_num_timesteps=False) for k, m in models.items()})
            row = {"env": name if "-" in name else f"{name}, nearly free", "pair": f"{ours.__name__}, {peer.__name__}"}
            row |= {key: np.median(rate) * steps for key, rate in rates.items()}
            rows.append(row | {"ratio": spread(rates["ours"] / rates["peer"])})
    return {"rows": rows}


def replay_memory():
    """The peak megabytes of arrays and objects, from building a model to a full replay."""
    rows, n_envs = [], 250
    for kind, steps in (("vector", 1_000_000), ("image", 100_000)):
        env = make_vec_env(functools.partial(Noise, kind, 100, True), n_envs)
        AISSAC("MlpLstmPolicy", env, buffer_size=1)  # Which imports what is needed
        tracemalloc.start()
        model = AISSAC("MlpLstmPolicy", env, buffer_size=steps)
        ring, seen, state = model.replay_buffer, env.reset(), model.policy.initial_state(n_envs).numpy()
        actions, rewards, ended = np.ones((n_envs, 2), np.float32), np.ones(n_envs, np.float32), np.zeros(n_envs, bool)
        for _ in range(steps // n_envs):
            ring.show({None: seen}, SHOWN, state)
            ring.add(actions, rewards, ended)
        taken = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        raw = (seen.nbytes + actions.nbytes + rewards.nbytes + ended.nbytes + state.nbytes / 32) * steps / n_envs
        rows.append({"kind": kind, "steps": ring.size(), "raw": raw / 1e6, "taken": taken / 1e6})
    return {"rows": rows}
