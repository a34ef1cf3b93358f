"""
Time sb3_ais beside its peers. Each section prints its table, and replaces its own file in benchmarks/results/.

    python benchmarks/speed.py [SECTION ...]

Contenders take turns, on one thread unless the section is `cores`.
The section `pufferlib` runs once `python benchmarks/puffer.py` has set that up.
A ratio is the median over the rounds, with the lowest and highest in brackets.
"""

import os

os.environ.setdefault("OMP_NUM_THREADS", "1")

import argparse
import functools
import multiprocessing
import resource
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import puffer
import torch as th
from doc_tables import render
from measured import add_results_option, save
from settings import HELD_OUT, TUNED, Noise, Setting
from speed_replay import replay, replay_memory
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from timing import ROUNDS, race, spread

from sb3_ais import AISPPO, NoveltyBonus
from sb3_ais.analysis import export_onnx, inspect
from sb3_ais.backends.cpu import operations
from sb3_ais.backends.cpu.tape import Tape
from sb3_ais.benchmark.plan import Protocol, plan_runs
from sb3_ais.benchmark.run import set_up
from sb3_ais.envs import MiniGridWrapper, make_minigrid_vec_env
from sb3_ais.networks.extractor import MEMORIES

OURS, PEER = "AISPPO", "RecurrentPPO"
ZOO_TASK = "MiniGrid-KeyCorridorS3R3-v0"
ENV_TASKS = (
    "Empty-8x8 FourRooms DoorKey-8x8 SimpleCrossingS9N1 SimpleCrossingS11N5 LavaCrossingS9N2 KeyCorridorS3R3 "
    "KeyCorridorS6R3 ObstructedMaze-1Dlh MemoryS13 MultiRoom-N6 Fetch-5x5-N2 GoToDoor-5x5 Dynamic-Obstacles-8x8 Unlock"
)


def trainer(model, callback=None):
    """A function that runs one rollout and its update, warmed up, on envs that are at different points of episodes."""
    model.learn(1, callback)
    for index, env in enumerate(model.env.unwrapped.envs):
        if hasattr(env.unwrapped, "step_count"):
            env.unwrapped.step_count = index * env.unwrapped.max_steps // model.n_envs
    return lambda: model.learn(1, callback, reset_num_timesteps=False)


def learner():
    """Steps per second on the same work: env, encoder, network sizes and batches. Our AIS loss is on."""
    rows = []
    for setting in TUNED + HELD_OUT:
        rates = race({name: trainer(setting.make_model(name)) for name in (OURS, PEER, "PPO")}, 0.25)
        row = dict(zip(("kind", "batches", "lstm"), str(setting).split(" | "), strict=True))
        row |= {"held_out": setting in HELD_OUT, "exempt": setting.exempt}
        for key, rate in zip(("ours", "peer", "ppo"), rates.values(), strict=True):
            row[key] = np.median(rate) * setting.n_envs * setting.n_steps
        rows.append(row | {"ratio": spread(rates[OURS] / rates[PEER])})
    return {"rows": rows}


def pufferlib():
    """Steps per second beside PufferLib, on an env that costs nothing: with its network, and as we come."""
    rows, plain = [], {"ais_coef": 0, "policy_kwargs": {"net_arch": []}}
    for n_envs, batch_size, n_epochs in (
        (1, 32, 3),
        (8, 256, 3),
        (32, 256, 4),
        (64, 512, 2),
        (256, 2048, 2),
        (1024, 8192, 1),
    ):
        steps, contenders = n_envs * puffer.N_STEPS, {"peer": puffer.trainer(n_envs, batch_size, n_epochs)}
        arguments = {"n_steps": puffer.N_STEPS, "batch_size": batch_size, "n_epochs": n_epochs, "seed": 0}
        for name, options in {"plain": plain, "default": {}}.items():
            model = AISPPO("MlpLstmPolicy", puffer.ReelVecEnv(n_envs), **arguments, **options)
            contenders[name] = functools.partial(model.learn, steps, reset_num_timesteps=False)
        race(contenders, 0, 2)
        rates = race(contenders, 0.3)
        row = {
            "batches": f"{n_envs} x {puffer.N_STEPS}, {batch_size}, {n_epochs}",
            "peer": np.median(rates["peer"]) * steps,
        }
        rows.append(row | {name: spread(rates[name] / rates["peer"]) for name in ("plain", "default")})
    return {"rows": rows}


def zoo_entry(folder, variants):
    """The manager and the model of each variant of the KeyCorridorS3R3 entry."""
    runs = plan_runs([], [ZOO_TASK], [0], list(variants.items()), Protocol())
    return {run.variant: set_up(run, Path(folder)) for run in runs}


def cores():
    """Steps per second on one thread and on two. It needs two idle cores."""

    def on(threads, train):
        th.set_num_threads(threads)
        train()
        th.set_num_threads(1)

    with tempfile.TemporaryDirectory() as folder:
        ((manager, entry),) = zoo_entry(folder, {"entry": {"algo": "ais_ppo"}}).values()
    models = {"the zoo's KeyCorridorS3R3 entry": (entry, manager.callbacks)}
    for setting in (TUNED[0], TUNED[3], TUNED[5], TUNED[8]):
        models[str(setting).replace(" |", ";")] = setting.make_model(OURS), None
    rows = []
    for name, (model, callback) in models.items():
        train = trainer(model, callback)
        one, two = race({threads: functools.partial(on, threads, train) for threads in (1, 2)}, 0.4, 15).values()
        rows.append({"run": name, "rate": np.median(one) * model.n_envs * model.n_steps, "ratio": spread(two / one)})
    return {"rows": rows}


def peak_products():
    """Multiplications per second of our matrix product, on a size that suits it."""
    tape, inputs = Tape(144, learning=False), th.zeros(1, 144, 256).numpy()
    operations.linear(tape, [tape.input("x", 256)], tape.weight(th.zeros(256, 512)), None)
    tape.finish()
    tape.run(1, slice(0, 144), {"x": inputs}, {})
    return race({0: lambda: tape.run(1, slice(0, 144), {}, {})})[0].max() * 144 * 256 * 512


def env():
    """Steps per second of the MiniGrid VecEnv and of `DummyVecEnv`, under random actions, resets included."""
    rows = []
    for task, n_envs in [(task, 32) for task in ENV_TASKS.split()] + [("DoorKey-8x8", 1), ("DoorKey-8x8", 256)]:
        name = f"MiniGrid-{task}-v0"
        envs = make_minigrid_vec_env(name, n_envs, 0), make_vec_env(name, n_envs, 0, wrapper_class=MiniGridWrapper)
        steps = min(envs[0].get_attr("max_steps")[0], 12_000 // n_envs)
        actions = np.random.default_rng(0).integers(envs[0].action_space.n, size=(steps, n_envs))
        for venv in envs:
            venv.reset()
            venv.step(actions[0])
        rates = race({venv: functools.partial(play, venv, actions) for venv in envs}, 0.1, 3)
        ours, stock = (rate * actions.size for rate in rates.values())
        medians = {"ours": np.median(ours), "stock": np.median(stock)}
        rows.append({"task": task, "n_envs": n_envs, **medians, "ratio": spread(ours / stock)})
    return {"rows": rows}


def play(venv, actions):
    for step in actions:
        venv.step(step)


def zoo():
    """The KeyCorridorS3R3 entry as the zoo builds it, bonus included, with the same batch settings for all."""
    stock = {"vec_env_wrapper": None}
    entry = plan_runs(["ais_ppo"], [ZOO_TASK], [0], [], Protocol())[0].hyperparams
    peer = {key: entry[key] for key in ("n_envs", "n_steps", "batch_size", "n_epochs")} | {"algo": "ppo_lstm"}
    shared = {"policy_kwargs.shared_lstm": True, "policy_kwargs.enable_critic_lstm": False}
    usual = {"policy": "MlpLstmPolicy", "policy_kwargs": None, "callback": None}
    usual["env_wrapper"] = "minigrid.wrappers.FlatObsWrapper"
    variants = {
        "AISPPO, fast env": {"algo": "ais_ppo"},
        "AISPPO, stock env": {"algo": "ais_ppo"} | stock,
        "RecurrentPPO, one shared LSTM, fast env": peer | shared,
        "RecurrentPPO, one shared LSTM, stock env": peer | shared | stock,
        "RecurrentPPO, `ppo_lstm.yml` (two LSTMs), stock env": peer | stock,
        "RecurrentPPO, its default network on `FlatObsWrapper`, no bonus": peer | stock | usual,
    }
    with tempfile.TemporaryDirectory() as folder:
        built = zoo_entry(folder, variants)
        rates = race({name: trainer(model, manager.callbacks) for name, (manager, model) in built.items()}, 0.7)
    fastest, rollout = rates["AISPPO, fast env"], entry["n_envs"] * entry["n_steps"]
    rows = [
        {"run": name, "rate": np.median(rate) * rollout, "ratio": spread(fastest / rate)}
        for name, rate in rates.items()
    ]

    model = built["AISPPO, fast env"][1]
    sizes = {name: p.numel() for name, p in model.policy.named_parameters() if p.ndim == 2 and "tables" not in name}
    acting = sum(size for name, size in sizes.items() if ".heads." not in name)
    training = sum(size * (model.transition_share if "transition" in name else 1) for name, size in sizes.items())
    peak = peak_products()
    limit = peak / (acting + 3 * model.n_epochs * training)
    return {"rows": rows, "gflops": 2 * peak / 1e9, "limit": limit}


def calls():
    """Milliseconds per call."""
    rows = []

    def compare(label, make_call, seconds=0.1):
        functions = {name: make_call(name) for name in (OURS, PEER)}
        race(functions, 0, 1)
        rates = race(functions, seconds, ROUNDS if seconds else 5)
        ours, peer = (1000 / np.median(rate) for rate in rates.values())
        rows.append({"call": label, "ours": ours, "peer": peer, "ratio": spread(rates[OURS] / rates[PEER])})

    def predict(setting, name, index):
        model = setting.make_model(name)
        observation = model.env.reset()[index]
        return functools.partial(model.predict, observation, model.predict(observation)[1], deterministic=False)

    for setting in (TUNED[1], TUNED[0], TUNED[4], TUNED[8]):
        kind, _, memory = str(setting).split(" | ")
        compare(
            f"`predict`, one {kind.split(',')[0]} observation, {memory}", functools.partial(predict, setting, index=0)
        )
    compare("`predict`, 256 observations", functools.partial(predict, replace(TUNED[1], n_envs=256), index=slice(None)))
    models = {name: TUNED[1].make_model(name).learn(1) for name in (OURS, PEER)}

    def evaluate(name):
        models[name].env.seed(0)
        evaluate_policy(models[name], models[name].env, 5)

    compare("`evaluate_policy`, 5 episodes", lambda name: functools.partial(evaluate, name))
    with tempfile.TemporaryDirectory() as folder:
        compare("`save`", lambda name: lambda: models[name].save(Path(folder, name)))
        compare("`load`", lambda name: lambda: type(models[name]).load(Path(folder, name)))

        def python(*words, cold=False):
            def run():
                env = os.environ | ({"NUMBA_CACHE_DIR": tempfile.mkdtemp(dir=folder)} if cold else {})
                subprocess.run([sys.executable, *words], cwd=folder, env=env, check=True, capture_output=True)

            return run

        packages = {OURS: "sb3_ais", PEER: "sb3_contrib"}
        compare("import", lambda name: python("-c", f"from {packages[name]} import {name}"), 0)
        flags = "--env CartPoleNoVel-v1 -n 1 -params n_envs:1 n_steps:32 batch_size:32 n_epochs:1"
        starts = {OURS: f"-m sb3_ais train {flags}", PEER: f"-m rl_zoo3.train --algo ppo_lstm {flags}"}
        compare("zoo start-up, to one update", lambda name: python(*starts[name].split()), 0)
        compare("the same, before kernels are compiled", lambda name: python(*starts[name].split(), cold=True), 0)
    return {"rows": rows}


def peak_megabytes(setting, name, rollouts):
    model, peaks = setting.make_model(name), []
    for count in rollouts:
        model.learn(count * setting.n_envs * setting.n_steps, reset_num_timesteps=False)
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 1024))
    return peaks


def memory():
    """Peak resident megabytes of a new process."""

    def measure(*arguments):
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
            return pool.submit(peak_megabytes, *arguments).result()

    rows = []
    grid, image = Setting("KeyCorridorS3R3", 64, 128, 512, 1), Setting("image", 16, 128, 256, 1, length=100)
    for setting in (grid, replace(grid, n_steps=1280), image, replace(image, n_steps=1280)):
        (ours,), (peer,) = measure(setting, OURS, [1]), measure(setting, PEER, [1])
        rows.append({"rollout": f"{setting.kind}, {setting.n_envs} x {setting.n_steps}", "ours": ours, "peer": peer})
    early, late = measure(TUNED[4], OURS, [30, 2970])
    return {"rows": rows, "early": early, "late": late}


class AllAllowed(Noise):
    def action_masks(self):
        return np.ones(4, bool)


def features():
    """What each option costs: steps per second on 16 envs, and as a share of the default's."""

    batches = {"n_steps": 64, "batch_size": 256, "n_epochs": 3}

    def model(env_class=Noise, **arguments):
        env = make_vec_env(lambda: env_class("vector", 100), 16, seed=0)
        return AISPPO("MlpLstmPolicy", env, **batches, **arguments)

    def grid(task, **options):
        return AISPPO("MlpLstmPolicy", make_minigrid_vec_env(task, 16, 0, **options), **batches)

    rows = []
    for contenders in (
        {
            "default, vector observations": trainer(model()),
            "`ais_coef=0`": trainer(model(ais_coef=0)),
            '`ipm="mmd"`': trainer(model(ipm="mmd")),
            '`ipm="energy"`': trainer(model(ipm="energy")),
            '`memory="gru"`': trainer(model(policy_kwargs={"memory": "gru"})),
            '`memory="mingru"`': trainer(model(policy_kwargs={"memory": "mingru"})),
            '`memory="legendre"`': trainer(model(policy_kwargs={"memory": "legendre"})),
            '`memory="lookup"`, of 16': trainer(model(policy_kwargs={"memory": "lookup", "lstm_hidden_size": 16})),
            "`read_changes=False`": trainer(model(policy_kwargs={"read_changes": False})),
            '`ais_target="z"`': trainer(model(policy_kwargs={"ais_target": "z"})),
            "action masks": trainer(model(AllAllowed)),
            '`backend="reference"`': trainer(model(backend="reference")),
        },
        {
            "default, BabyAI-GoToLocal without its mission": trainer(grid("BabyAI-GoToLocal-v0", mission=False)),
            "with the mission": trainer(grid("BabyAI-GoToLocal-v0")),
            "with `NoveltyBonus`": trainer(grid("BabyAI-GoToLocal-v0", mission=False), NoveltyBonus()),
        },
    ):
        rates, rollout = race(contenders, 0.25), 16 * batches["n_steps"]
        for name, rate in rates.items():
            share = np.median(rate / next(iter(rates.values())))
            rows.append({"option": name, "rate": np.median(rate) * rollout, "share": share})
    return {"rows": rows}


def analysis():
    """Milliseconds to export a default policy, and for one step of it on one vector observation."""
    rows = []
    options, sizes = onnxruntime.SessionOptions(), {"lookup": {"lstm_hidden_size": 16}}
    options.intra_op_num_threads = 1
    for kind in MEMORIES:
        model = AISPPO("MlpLstmPolicy", Noise("vector", 100), policy_kwargs={"memory": kind} | sizes.get(kind, {}))
        observation = model.env.reset()
        state = model.predict(observation)[1]
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "policy.onnx")
            rates = race({"export": functools.partial(export_onnx, model, path)}, 0, 3)
            session = onnxruntime.InferenceSession(path, options)
        inputs = {"observation": observation, "state": state[0], "episode_start": np.zeros(1, bool)}
        steps = {
            "predict": functools.partial(model.predict, observation, state, deterministic=True),
            "inspect": functools.partial(inspect, model, observation, state),
            "onnx": functools.partial(session.run, None, inputs),
        }
        rates |= race(steps, 0.2)
        rows.append({"memory": kind} | {name: 1000 / np.median(rate) for name, rate in rates.items()})
    return {"rows": rows}


if __name__ == "__main__":
    every = learner, pufferlib, cores, env, zoo, calls, memory, features, analysis, replay, replay_memory
    sections = {section.__name__: section for section in every}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", help=", ".join(sections))
    add_results_option(parser)
    args = parser.parse_args()
    if unknown := [name for name in args.sections if name not in sections]:
        parser.error(f"there is no section {unknown[0]}: choose from {', '.join(sections)}")
    if not puffer.LIBRARY.exists():
        if "pufferlib" in args.sections:
            parser.error("PufferLib is not set up: run python benchmarks/puffer.py")
        del sections["pufferlib"]
    for name in args.sections or sections:
        save(args.results / f"speed_{name}.json", sections[name]())
        print(f"## {name}\n\n{sections[name].__doc__}\n\n{render(f'speed_{name}', args.results)}", flush=True)
