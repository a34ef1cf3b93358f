"""How far from optimal is a trained agent? On a finite model, the answer is a number."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_ais.analysis.certificate.agent import Agent
from sb3_ais.analysis.certificate.distillation import extract_controller
from sb3_ais.analysis.certificate.head_errors import Errors, HeadErrors, measure_heads
from sb3_ais.analysis.certificate.task import Source, find_model
from sb3_ais.analysis.certificate.value import Estimate, check_horizon, estimate_value
from sb3_ais.analysis.certificate.walk import Walker
from sb3_ais.networks.normaliser import normalisers_of
from sb3_ais.networks.planned import PlannedAgent
from sb3_ais.tabular import POMDP, Controller, Interval, solve
from sb3_ais.tabular.printed_bounds import at_least, at_most, decimals, span
from sb3_ais.threads import few_threads

Line = str | tuple[str, str]


@dataclass(frozen=True)
class Certificate:
    """
    The result of :func:`certify`. Print it for a report. The number to quote is ``agent_gap``.

    :param model: The model that the agent faces; it shows the rewards if the agent sees them
    :param sees_rewards: Whether the agent does
    :param optimum: A guarantee: the best value of any policy lies in this interval
    :param controller: A finite-state controller extracted from the agent's likeliest actions, to deploy in its place
    :param controller_bounds: A guarantee: the value of that controller, not of the agent, with room for rounding
    :param value: The agent's own value, with 95% confidence
    :param deterministic: Whether the agent took its likeliest actions for that
    :param errors: Estimates of epsilon and delta; None for an agent without trained AIS heads
    :param has_heads: Whether the agent has heads for the reward and the next observation, trained or not
    """

    model: POMDP
    sees_rewards: bool
    optimum: Interval
    controller: Controller
    controller_bounds: Interval
    value: Estimate
    deterministic: bool
    errors: HeadErrors | None
    has_heads: bool

    def _loss(self, low: float, high: float) -> Interval:
        return Interval(max(0.0, self.optimum.low - high), max(0.0, self.optimum.high - low))

    @property
    def agent_gap(self) -> Interval:
        """How far the agent is from optimal, with 95% confidence."""
        return self._loss(self.value.low, self.value.high)

    @property
    def controller_value(self) -> float:
        """The controller's value, exact but for rounding."""
        return sum(self.controller_bounds) / 2

    @property
    def controller_gap(self) -> float:
        """A guarantee: the controller is no further than this from optimal."""
        return self._loss(*self.controller_bounds).high

    def to_dict(self) -> dict[str, Any]:
        """The numbers, split into estimates and guarantees, ready for JSON."""
        return {
            "sees_rewards": self.sees_rewards,
            "estimates": {
                "agent_gap": self.agent_gap._asdict(),
                "value": asdict(self.value),
                "deterministic": self.deterministic,
                "errors": self.errors and asdict(self.errors),
            },
            "guarantees": {
                "optimum": self.optimum._asdict(),
                "controller_value": self.controller_value,
                "controller_gap": self.controller_gap,
                "controller_nodes": self.controller.n_nodes,
                "trivial_bound": self.model.trivial_bound,
            },
        }

    def _head_lines(self) -> list[Line]:
        errors = self.errors or HeadErrors(Errors(None, None), Errors(None, None), None)
        lines: list[Line] = ["The agent's heads, on sampled histories"]
        for label, head, worst, typical in (
            ("Epsilon (reward)", "reward", errors.worst.epsilon, errors.typical.epsilon),
            ("Delta (observation)", "transition", errors.worst.delta, errors.typical.delta),
        ):
            if worst is None:
                lines.append((label, f"not measured: the {head} head was not trained"))
            else:
                lines.append((label, f"at least {at_least(worst, 3)}; typically {typical:.3g}"))
        if errors.loss_bound is not None:
            worth = "which says nothing" if errors.loss_bound >= self.model.trivial_bound else "which is no guarantee"
            lines.append(("2 alpha from those", f"{errors.loss_bound:,.{decimals(errors.loss_bound, 3)}f}, {worth}"))
        return lines

    def __str__(self) -> str:
        value, exact, nodes = self.value, self.controller_bounds, self.controller.n_nodes
        places = decimals(max(map(abs, (*self.optimum, value.mean))), 5)
        actions = "likeliest" if self.deterministic else "sampled"
        offer = "you can deploy it instead"
        if exact.high < value.low:
            offer = "it is worse than the agent"
        elif exact.low > value.high:
            offer = "it is better: deploy it in the agent's place"
        lines: list[Line] = [
            f"{self.model}{', with the rewards shown to the agent' if self.sees_rewards else ''}",
            "Values are discounted, with no time limit.",
            f"The agent, with {actions} actions (95% confidence, {value.episodes:,} episodes)",
            ("Agent's loss", span(*self.agent_gap, places)),
            ("Agent's value", f"{span(value.low, value.high, places)}; about {value.mean:.{places}f}"),
            "The task (guaranteed)",
            ("Optimal value", span(*self.optimum, places)),
            ("Any policy's loss", f"at most {at_most(self.model.trivial_bound, 4)}"),
            f"A controller of {nodes:,} node{'s' * (nodes > 1)} taken from the agent (guaranteed); {offer}",
            ("Controller's loss", span(*self._loss(*exact), places)),
            ("Controller's value", span(*exact, places)),
            *(self._head_lines() if self.has_heads else []),
        ]
        return "\n".join(line if isinstance(line, str) else f"  {line[0]:<22}{line[1]}" for line in lines)


def certify(
    agent: BaseAlgorithm | PlannedAgent,
    model: Source | None = None,
    *,
    episodes: int = 10_000,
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

    :param agent: One of this package, RecurrentPPO, PPO or A2C, trained with or without ``PreviousReward``
    :param model: The model, an env of it, its registered id or its file; by default the agent's env. An env is
        refused if a wrapper or a subclass may change its task.
    :param episodes: More of them narrow the interval of the agent's value
    :param deterministic: Estimate the value of its likeliest actions rather than of sampled ones
    :param precision: For solving the model
    :param time_limit: Seconds for solving the model
    :param max_nodes: The largest controller to try
    :param seed: Seed of the episodes
    :param normaliser: The statistics that the agent's observations go through; by default those of ``model`` if it
        is an env with some, or else those of training
    :param progress: Called with the name of a stage and the fraction of it that is done
    """
    if episodes < 2 or max_nodes < 1:
        raise ValueError(f"A certificate needs 2 episodes and 1 node at least, not {episodes} and {max_nodes}.")
    normalisers = [normaliser] if normaliser else normalisers_of(model if isinstance(model, VecEnv) else None)
    source = agent.get_env() if model is None and isinstance(agent, BaseAlgorithm) else model
    network = Agent(agent, find_model(source), normalisers, deterministic)
    network.model.require_discount()
    check_horizon(network.model.discount)
    optimum = solve(
        network.model,
        precision,
        time_limit,
        progress=lambda now: progress("Solving the model", now.seconds / (time_limit or float("inf"))),
    )
    with few_threads(True):
        walker = Walker(network, optimum.policy, seed)
        value = estimate_value(walker, episodes, optimum.upper, partial(progress, "Running the agent"))
        errors = measure_heads(walker)
        controller = extract_controller(network, max_nodes, optimum.lower, partial(progress, "Extracting a controller"))
    exact = Interval(*controller.value_bounds(network.model))
    bounds = Interval(max(optimum.lower, exact.low), optimum.upper)
    return Certificate(
        network.model, network.sees_rewards, bounds, controller, exact, value, deterministic, errors, network.has_heads
    )
