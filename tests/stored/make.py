"""
Save small trained models, and what they compute, for the current format: ``python -m tests.stored.make``.

Run it once after raising ``FORMAT_VERSION``. The files of a released format never change.
"""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ais import AIS, AISDQN, AISPPO, AISSAC, Agent, AISActorCritic, NoveltyBonus, plan, record
from sb3_ais.analysis import inspect
from sb3_ais.cli import main
from sb3_ais.networks.migration import FORMAT_VERSION
from tests.toys import ACTION_SPACES, BOX, Cue, Masked, Noise, replaying, small, stored, vec

MIXED = spaces.Dict(numbers=BOX, ids=spaces.MultiDiscrete([3, 5]), flags=spaces.MultiBinary(2))
IMAGE = spaces.Box(0, 255, (1, 8, 8), np.uint8)
PLAIN = {"normalize_memory": False, "action_gain": 1, "reward_per_action": False}
#: For each file the algorithm, a maker of its env, and its policy's options
CASES = {
    "lstm_masks": (AISPPO, Masked, {"n_lstm_layers": 2, "enable_critic_lstm": True}),
    "gru_dict": (AISActorCritic, lambda: Noise(MIXED, ACTION_SPACES[4]), {"memory": "gru"}),
    "legendre_next_z": (
        AISPPO,
        lambda: Noise(spaces.Tuple([IMAGE, spaces.Discrete(3)]), ACTION_SPACES[2]),
        {"memory": "legendre", "lstm_kwargs": {"order": 6}, "ais_target": "z"},
    ),
    "minigrid_mission": (AISPPO, lambda: gym.make("MiniGrid-Fetch-5x5-N2-v0"), PLAIN),
    "order_quantity": (AISPPO, lambda: Noise(BOX, spaces.Box(-50, 100, (1,), np.float32)), {"log_std_init": 3}),
}


#: From format 2 on, the same for the algorithms that learn from replay; and the tasks of plans with cells and without
REPLAY_CASES = {"sac": (AISSAC, lambda: Noise(MIXED, ACTION_SPACES[2])), "dqn_masks": (AISDQN, Masked)}
PLAN_CASES = {"cells": lambda: Cue(2), "beliefs": lambda: gym.make("sb3_ais/Tiger-v0")}


def default_replay_networks():
    policies = {name: algo("MlpLstmPolicy", make_env()).policy for name, (algo, make_env) in REPLAY_CASES.items()}
    return {name: [f"{k}:{list(v.shape)}" for k, v in each.named_parameters()] for name, each in policies.items()}


def default_networks(options=None):
    """A saved model holds only the options that its user gave, so the others must go on meaning the same."""
    shapes = {}
    envs = {"vector": Noise(), "image": Noise(spaces.Box(0, 255, (3, 40, 40), np.uint8))}
    for kind, memory in [("vector", None), ("image", None), ("vector", "gru"), ("vector", "legendre")]:
        policy = AISPPO(
            "MlpLstmPolicy", envs[kind], policy_kwargs=(options or {}) | ({"memory": memory} if memory else {})
        ).policy
        shapes[f"{kind} {memory}"] = " ".join(f"{k}:{list(v.shape)}" for k, v in policy.named_parameters())
    return shapes


def play(model, observations):
    """The likeliest actions, and the values and predictions, along a history."""
    state, steps = None, []
    for observation in observations:
        masks = np.ones(3, bool) if model.policy.expects_masks else None
        seen = inspect(model, observation, state, action_masks=masks)
        action, state = model.predict(observation, state, deterministic=True, action_masks=masks)
        laws = seen.next_z or seen.next_observation
        laws = laws.values() if isinstance(next(iter(laws.values())), dict) else [laws]
        predictions = [part.ravel()[:20] for law in laws for part in law.values()]
        steps.append({"action": action, "z": seen.z, "value": seen.value, "reward": seen.reward})
        steps[-1]["predictions"] = np.concatenate(predictions)
    return {name: np.array([step[name] for step in steps]) for name in steps[0]}


def history_of(saved, layout):
    return [layout.join({leaf.key: saved[f"input {leaf.key}"][t] for leaf in layout.leaves}) for t in range(12)]


def store_play(model, path):
    arrays = [model.policy.layout.split(model.env.step([model.action_space.sample()])[0]) for _ in range(12)]
    inputs = {f"input {key}": np.array([step[key] for step in arrays]) for key in arrays[0]}
    np.savez_compressed(path, **inputs, **play(model, map(model.policy.layout.join, arrays)))


def store_replays(folder):
    for name, (algo, make_env) in REPLAY_CASES.items():
        model = replaying(algo, make_env(), buffer_size=128, replay_buffer_kwargs={"priority": 0.5}).learn(160)
        model.save(folder / name)
        model.save_replay_buffer(folder / name)
        np.save(folder / f"{name}_rewards", stored(model).rewards)
        store_play(model, folder / name)
    (folder / "default_replay_networks.json").write_text(json.dumps(default_replay_networks()) + "\n")


def store_plans(folder):
    for name, make_env in PLAN_CASES.items():
        logs = record(None, make_env(), 6000, seed=0)
        sizes = {"lstm_hidden_size": 8, "ais_hidden_size": 8, "features_extractor_kwargs": {"features_dim": 8}}
        ais = AIS(logs.observation_space, logs.action_space, **sizes).fit(logs, 20_000)
        agent = plan(ais, logs, 0.95)
        assert (agent.centres is None) == (name == "beliefs")
        ais.save(folder / f"{name}_ais")
        agent.save(folder / f"{name}.pt")
        seen = np.concatenate([episode["observations"] for episode in logs])[:40]
        actions, z = (list(map(runner, seen)) for runner in (Agent(agent).act, summaries(ais)))
        np.savez_compressed(folder / name, observations=seen, actions=actions, z=z)


def summaries(ais):
    """A function from the first observation of an episode to its z."""
    return lambda seen: ais.step(th.as_tensor(seen)[None], ais.initial_state(1))[0].numpy(force=True)


def store_models(folder, names):
    for name in names:
        algo, make_env, options = CASES[name]
        sizes = {"lstm_hidden_size": 8, "ais_hidden_size": 4, "net_arch": [8]}
        sizes["features_extractor_kwargs"] = {"features_dim": 4}
        model = small(algo, make_env(), policy_kwargs=sizes | options, learning_rate=0.01)
        model.learn(160, NoveltyBonus() if "minigrid" in name else None).save(folder / name)
        store_play(model, folder / name)
        if name == "order_quantity":
            model.policy.save(folder / f"{name}.pt")


def store_normalised(folder):
    env = VecNormalize(vec(Cue, 4, delay=0, reward=70, scale=100), gamma=0.5)
    sizes = {"lstm_hidden_size": 8, "features_extractor_kwargs": {"features_dim": 8}}
    small(AISPPO, env, policy_kwargs=sizes, learning_rate=0.003).learn(6000).save(folder / "normalised")
    env.save(folder / "normalised.pkl")


def store(folder):
    folder.mkdir()
    store_models(folder, CASES)
    store_normalised(folder)
    store_replays(folder)
    store_plans(folder)
    (folder / "default_networks.json").write_text(json.dumps(default_networks(), indent=1) + "\n")
    sweep = "benchmark --algos ais_ppo --envs CartPole-v1 --seeds 1 -n 2048 --eval-episodes 2 --window 5 --target 5"
    main([*sweep.split(), "--out", str(folder / "results.csv")])


if __name__ == "__main__":
    store(Path(__file__).parent / f"format_{FORMAT_VERSION}")
