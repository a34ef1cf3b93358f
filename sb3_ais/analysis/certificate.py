"""How far from optimal is a trained agent? On a finite model, the answer is a number."""

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import gymnasium as gym
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize, unwrap_vec_normalize

from sb3_ais.analysis.certificate_agent import Agent
from sb3_ais.analysis.certificate_controller import extract_controller
from sb3_ais.analysis.certificate_value import Estimate, HeadErrors, estimate_value, simulated_steps
from sb3_ais.envs.finite import FiniteEnv
from sb3_ais.envs.finite_vec import FiniteVecEnv
from sb3_ais.networks.runtime import FewThreads
from sb3_ais.tabular import POMDP, Controller, Interval, read_pomdp, solve
from sb3_ais.tabular.report import decimals, span


@dataclass(frozen=True)
class Certificate:
    """
    The result of :func:`certify`. Print it for a report.

    :param model: The model that the agent faces; it shows the rewards if the agent sees them
    :param sees_rewards: Whether the agent does
    :param optimum: A guarantee: the best value of any policy lies in this interval
    :param controller: A finite-state controller extracted from the agent's likeliest actions
    :param controller_value: A guarantee: the exact value of that controller, not of the network
    :param value: An estimate of the network's own value
    :param deterministic: Whether the network took its likeliest actions for that estimate
    :param errors: Estimates of epsilon and delta; None for an agent without trained AIS heads
    """

    model: POMDP
    sees_rewards: bool
    optimum: Interval
    controller: Controller
    controller_value: float
    value: Estimate
    deterministic: bool
    errors: HeadErrors | None

    @property
    def controller_gap(self) -> float:
        """A guarantee: the controller is no further than this from optimal."""
        return max(0.0, self.optimum.high - self.controller_value)

    @property
    def agent_gap(self) -> Interval:
        """An estimate of how far the network is from optimal, with 95% confidence."""
        return Interval(max(0.0, self.optimum.low - self.value.high), max(0.0, self.optimum.high - self.value.low))

    def to_dict(self) -> dict[str, Any]:
        """The numbers, split into guarantees and estimates, ready for JSON."""
        return {
            "sees_rewards": self.sees_rewards,
            "guarantees": {
                "optimum": self.optimum._asdict(),
                "controller_value": self.controller_value,
                "controller_gap": self.controller_gap,
                "controller_nodes": self.controller.n_nodes,
                "trivial_bound": self.model.trivial_bound,
            },
            "estimates": {
                "value": asdict(self.value),
                "deterministic": self.deterministic,
                "errors": self.errors and asdict(self.errors),
            },
        }

    def __str__(self) -> str:
        places, nodes = decimals(max(map(abs, self.optimum)), 5), self.controller.n_nodes
        actions = "likeliest" if self.deterministic else "sampled"
        lines = [
            f"{self.model}{', with the rewards shown to the agent' if self.sees_rewards else ''}",
            "Guarantees",
            ("Optimal value", span(*self.optimum, places)),
            (
                "Controller's value",
                f"{self.controller_value:.{places}f} ({nodes} node{'s' * (nodes > 1)}, taken from the agent)",
            ),
            (
                "Controller's loss",
                span(max(0.0, self.optimum.low - self.controller_value), self.controller_gap, places),
            ),
            ("Any policy's loss", f"at most {self.model.trivial_bound:.6g}"),
            f"Estimates ({self.value.episodes:,} episodes, {actions} actions, 95% confidence)",
            ("Agent's value", f"{self.value.mean:.{places}f} ({span(self.value.low, self.value.high, places)})"),
            ("Agent's loss", span(*self.agent_gap, places)),
        ]
        if self.errors:
            worst, typical = self.errors.worst, self.errors.typical
            vacuous = ", which says nothing" if self.errors.loss_bound >= self.model.trivial_bound else ""
            lines += [
                ("Epsilon (reward)", f"at least {worst.epsilon:.3g}; typically {typical.epsilon:.3g}"),
                ("Delta (observation)", f"at least {worst.delta:.3g}; typically {typical.delta:.3g}"),
                ("2 alpha from those", f"{self.errors.loss_bound:.6g}{vacuous}"),
            ]
        return "\n".join(line if isinstance(line, str) else f"  {line[0]:<21}{line[1]}" for line in lines)


def find_model(source: POMDP | gym.Env | VecEnv | str | os.PathLike | None) -> POMDP:
    """The POMDP behind an env, a registered id or a ``.POMDP`` file."""
    if isinstance(source, str) and source in gym.registry:
        source = gym.make(source)
    elif isinstance(source, str | os.PathLike):
        if not os.path.exists(source):
            raise ValueError(f"{os.fspath(source)!r} is neither a file nor a registered id such as sb3_ais/Tiger-v0.")
        return read_pomdp(source)
    if isinstance(source, VecEnv):
        while isinstance(source, VecEnvWrapper):
            if type(source).__name__ not in ("VecNormalize", "VecMonitor", "VecCheckNan"):
                raise ValueError(f"Cannot certify through {type(source).__name__}: pass the model itself.")
            source = source.venv
        source = source.envs[0] if hasattr(source, "envs") else source.get_attr("unwrapped", 0)[0]
    if isinstance(source, gym.Env):
        if not isinstance(source.unwrapped, FiniteEnv):
            raise ValueError(f"A certificate needs a finite model, and {source.unwrapped} is not a FiniteEnv.")
        # The same wrappers are harmless here as in a batched step. Any other might change the task.
        if (obstacle := FiniteVecEnv.obstacle(source)) and obstacle.startswith("the wrapper"):
            raise ValueError(
                f"Cannot certify through {obstacle}. If it leaves the task as it is, pass the model itself."
            )
        source = source.unwrapped.model  # type: ignore[assignment]
    if not isinstance(source, POMDP):
        raise ValueError(f"A certificate needs a POMDP, an env of one, its id or its file, not {source!r}.")
    return source


def certify(
    agent: BaseAlgorithm,
    model: POMDP | gym.Env | VecEnv | str | os.PathLike | None = None,
    *,
    episodes: int = 1000,
    deterministic: bool = False,
    precision: float = 1e-3,
    time_limit: float | None = 30.0,
    max_nodes: int = 2000,
    seed: int | None = 0,
    normaliser: VecNormalize | None = None,
    progress: Callable[[str, float], None] = lambda stage, fraction: None,
) -> Certificate:
    """
    Compare an agent with the optimum of a finite model. Values are discounted by the model, with no time limit.

    :param agent: ``AISPPO``, ``AISActorCritic``, RecurrentPPO, PPO or A2C, trained with or without ``PreviousReward``
    :param model: The model, an env of it, its registered id or its file; by default the agent's env
    :param episodes: Episodes for the estimate of the network's value
    :param deterministic: Estimate the value of its likeliest actions rather than of sampled ones
    :param precision: For solving the model
    :param time_limit: Seconds for solving the model
    :param max_nodes: The largest controller to try
    :param seed: Seed of the episodes
    :param normaliser: The statistics that the agent's observations went through; by default those of its env
    :param progress: Called with the name of a stage and the fraction of it that is done
    """
    if episodes < 2 or max_nodes < 1:
        raise ValueError(f"A certificate needs 2 episodes and 1 node at least, not {episodes} and {max_nodes}.")
    source = agent.get_env() if model is None else model
    normaliser = normaliser or (unwrap_vec_normalize(source) if isinstance(source, VecEnv) else None)
    network = Agent(agent, find_model(source), normaliser or agent.get_vec_normalize_env())
    network.model.require_discount()
    simulated_steps(network.model.discount)
    optimum = solve(
        network.model,
        precision,
        time_limit,
        progress=lambda now: progress("Solving the model", now.seconds / (time_limit or float("inf"))),
    )
    with FewThreads(True):
        value, errors = estimate_value(
            network, optimum.policy, episodes, deterministic, seed, partial(progress, "Running the agent")
        )
        controller, exact = extract_controller(
            network, max_nodes, optimum.lower, partial(progress, "Extracting a controller")
        )
    bounds = Interval(max(optimum.lower, exact), max(optimum.upper, exact))
    return Certificate(network.model, network.sees_rewards, bounds, controller, exact, value, deterministic, errors)
