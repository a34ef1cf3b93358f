"""The commands ``solve`` and ``certify``."""

import argparse
import json
import pickle
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from sb3_ais.saving import replace_safely
from sb3_ais.tabular import POMDP, TASKS, read_pomdp, solve, start_belief
from sb3_ais.tabular.printed_bounds import at_least, at_most, decimals, span

_STOPS = {
    "precision": "reached the precision",
    "time": "stopped at the time limit; the bounds hold, and --time-limit narrows them",
    "memory": "stopped at the memory limit; the bounds hold, and --memory-limit narrows them",
    "rounding": "stopped, since floating point can do no better",
}


def _parser(command: str, description: str, time_limit: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"sb3-ais {command}", description=description)
    parser.add_argument("--precision", type=float, default=1e-3, help="stop solving at this gap (default: %(default)s)")
    parser.add_argument(
        "--time-limit", type=float, default=time_limit, help="or after this many seconds (default: %(default)s)"
    )
    parser.add_argument(
        "--discount", type=float, help="replace the model's discount, or give one to a file that has none"
    )
    parser.add_argument("--json", action="store_true", help="print the numbers as JSON")
    return parser


def _load_model(source: str, discount: float | None) -> POMDP:
    task = source.removeprefix("sb3_ais/").removesuffix("-v0")
    if Path(source).exists():
        return read_pomdp(source, discount=discount)
    if task not in TASKS:
        raise ValueError(f"{source}: No such file, nor one of the tasks {', '.join(TASKS)}.")
    model = TASKS[task]()
    return model if discount is None else model.with_discount(discount)


def _progress() -> Progress:
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def check_output(path: Path | None) -> None:
    """Refuse a path that cannot be written, before any work is done."""
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise ValueError(f"Cannot write {path}: name a file in a folder that exists.")


def _save(path: Path | None, **arrays: Any) -> None:
    if path:
        with replace_safely(path) as file:
            np.savez_compressed(file, **arrays)


def solve_command(argv: list[str]) -> None:
    """Bound the optimal value of a model."""
    parser = _parser("solve", "Bound the optimal value of a POMDP from below and from above.", 60.0)
    parser.add_argument("model", help=f"a .POMDP file, or one of {', '.join(TASKS)}")
    parser.add_argument("--memory-limit", type=float, default=2.0, help="or at this many GB (default: %(default)s)")
    parser.add_argument("-o", "--output", type=Path, help="save the policy's vectors and actions to this .npz file")
    args = parser.parse_args(argv)
    check_output(args.output)
    model = _load_model(args.model, args.discount)
    with _progress() as bar:
        task = bar.add_task("Starting", total=args.time_limit)

        def show(now: Any) -> None:
            bar.update(task, description=f"{at_least(now.lower, 6)} to {at_most(now.upper, 6)}", completed=now.seconds)

        solution = solve(model, args.precision, args.time_limit, memory_limit=args.memory_limit * 1e9, progress=show)
    _save(args.output, vectors=solution.policy.vectors, actions=solution.policy.actions)
    if args.json:
        print(
            json.dumps({name: getattr(solution, name) for name in ("lower", "upper", "gap", "stopped_by", "seconds")})
        )
        return
    first = np.flatnonzero(model.start @ model.start_observation)
    actions = {model.actions[solution.policy(start_belief(model, obs))] for obs in first[:100]}
    places = max(decimals(max(abs(solution.lower), abs(solution.upper)), 6), decimals(args.precision, 2))
    print(model)
    print(f"Optimal value  {span(solution.lower, solution.upper, places)} (gap {at_most(solution.gap, 2)})")
    print(f"First action   {' or '.join(sorted(actions))}")
    print(f"Policy         {len(solution.policy.actions):,} vectors, from {solution.n_beliefs:,} beliefs")
    print(f"Search         {solution.seconds:.2f} s, {_STOPS[solution.stopped_by]}")


def _load_agent(path: Path) -> Any:
    from sb3_contrib import MaskablePPO, RecurrentPPO
    from stable_baselines3 import PPO

    from sb3_ais import AISDQN, AISPPO, AISSAC, AISActorCritic

    try:
        with zipfile.ZipFile(path) as archive:
            data = json.loads(archive.read("data"))
        module = data["policy_class"]["__module__"]
    except zipfile.BadZipFile, KeyError, json.JSONDecodeError:
        raise ValueError(f"{path} is not an agent saved by Stable-Baselines3.") from None
    if "_format" in data:
        marks: dict[str, Any] = {"clip_range": AISPPO, "exploration_fraction": AISDQN, "target_entropy": AISSAC}
        return next((marks[name] for name in marks if name in data), AISActorCritic).load(path, device="cpu")
    if ".maskable." in module:
        return MaskablePPO.load(path, device="cpu")
    if "gae_lambda" not in data:
        raise ValueError(f"Cannot certify {path}: it needs an actor-critic policy.")
    return (RecurrentPPO if ".recurrent." in module else PPO).load(path, device="cpu")


def _load_normaliser(path: Path) -> Any:
    from stable_baselines3.common.vec_env import VecNormalize

    with suppress(pickle.UnpicklingError, EOFError):
        if isinstance(normaliser := pickle.loads(path.read_bytes()), VecNormalize):
            return normaliser
    raise ValueError(f"{path} was not saved by VecNormalize.")


def _zoo_folder(agent: Path) -> Path | None:
    """Where the zoo saved the settings of this agent's run, if it trained it."""
    folders = [path.parent for path in agent.parent.glob("*/config.yml")]
    runs = [folder for folder in folders if (folder / "args.yml").exists() or (folder / "vecnormalize.pkl").exists()]
    return runs[0] if len(runs) == 1 else None


def _as_played(model: POMDP, folder: Path) -> Any:
    """An env of the model in the wrappers that the zoo's ``enjoy`` would put round it."""
    import yaml
    from rl_zoo3.utils import get_wrapper_class
    from stable_baselines3.common.vec_env import DummyVecEnv

    from sb3_ais.envs import FiniteEnv

    try:
        # The zoo writes Python objects there. The file is trusted as the agent beside it is.
        settings = yaml.unsafe_load((folder / "config.yml").read_text()) or {}
        wrap = get_wrapper_class(settings) or (lambda env: env)
        wrap_all: Any = get_wrapper_class(settings, "vec_env_wrapper") or (lambda venv: venv)
    except (ImportError, AttributeError, yaml.YAMLError) as error:
        raise ValueError(f"Cannot rebuild the wrappers of {folder / 'config.yml'}: {error}.") from None
    return wrap_all(DummyVecEnv([lambda: wrap(FiniteEnv(model))]))


def certify_command(argv: list[str]) -> None:
    """Compare a saved agent with the optimum."""
    parser = _parser("certify", "Measure how far a trained agent is from optimal on a finite model.", 30.0)
    parser.add_argument("agent", type=Path, help="a saved agent (.zip); loading one runs code, so it must be trusted")
    parser.add_argument("--env", required=True, help="its task, such as sb3_ais/Tiger-v0, or a .POMDP file")
    parser.add_argument("--episodes", type=int, default=10_000, help="for the agent's value (default: %(default)s)")
    parser.add_argument("--deterministic", action="store_true", help="take the likeliest actions in those episodes")
    parser.add_argument("--max-nodes", type=int, default=2000, help="of the controller (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="of the episodes (default: %(default)s)")
    parser.add_argument(
        "--normaliser", type=Path, help="the agent's saved VecNormalize, also trusted (default: the one of its zoo run)"
    )
    parser.add_argument("-o", "--output", type=Path, help="save the controller to this .npz file")
    args = parser.parse_args(argv)
    check_output(args.output)
    model = _load_model(args.env, args.discount)
    agent = _load_agent(args.agent if args.agent.exists() or args.agent.suffix else args.agent.with_suffix(".zip"))
    statistics, folder = args.normaliser, _zoo_folder(args.agent)
    if folder and not statistics and (folder / "vecnormalize.pkl").exists():
        statistics = folder / "vecnormalize.pkl"

    from sb3_ais.analysis.certificate.certify import certify

    options = {
        name: getattr(args, name)
        for name in ("episodes", "deterministic", "precision", "time_limit", "max_nodes", "seed")
    }
    with _progress() as bar:
        task = bar.add_task("Starting", total=1)
        certificate = certify(
            agent,
            _as_played(model, folder) if folder else model,
            normaliser=statistics and _load_normaliser(statistics),
            progress=lambda stage, done: bar.update(task, description=stage, completed=done),
            **options,
        )
    memory, policy = certificate.controller.memory, certificate.controller.policy
    _save(
        args.output,
        successor=memory.successor,
        start=memory.start,
        policy=policy,
        observations=certificate.model.observations,
    )
    print(json.dumps(certificate.to_dict()) if args.json else certificate)
