"""Fitting an AIS to logged episodes."""

from dataclasses import dataclass
from typing import Any

import torch as th

from sb3_ais import backends
from sb3_ais._checks import count, number
from sb3_ais.data.log import Log
from sb3_ais.data.sequences import Block
from sb3_ais.networks.ais import AIS
from sb3_ais.networks.policies import AISPolicy
from sb3_ais.threads import few_threads
from sb3_ais.training.course import HELD_OUT_ROWS, Course, Runs
from sb3_ais.training.learner import Learner
from sb3_ais.training.randomness import Randomness

LEARNING_RATE, BATCH_SIZE = 3e-3, 512
_PREDICTIONS = {"ais_reward_loss": "reward", "ais_termination_loss": "termination", "ais_transition_loss": "transition"}


@dataclass(frozen=True)
class FitReport:
    """
    The losses on held-out steps, by ``"reward"``, ``"termination"`` and ``"transition"``. Print it for a table.

    :param losses: Those of the AIS
    :param memoryless: Those of networks as wide, trained in the same way on the present observation and action alone
    :param untrained: Those of the latter before training, for scale
    :param steps: The logged steps that the AIS was trained on, repeats included
    :param converged: False if ``max_steps`` ended its training
    """

    losses: dict[str, float]
    memoryless: dict[str, float]
    untrained: dict[str, float]
    steps: int
    converged: bool

    def __str__(self) -> str:
        lines = [f"{'Held-out loss':<14}{'AIS':>10}{'No memory':>11}{'Untrained':>11}"]
        for name, loss in self.memoryless.items():
            lines.append(f"{name:<14}{self.losses[name]:>10.3f}{loss:>11.3f}{self.untrained[name]:>11.3f}")
        ending = "until the loss stopped falling" if self.converged else "the most allowed: raise max_steps"
        return "\n".join([*lines, f"It trained on {self.steps:,} steps, {ending}."])


@dataclass
class Predicting:
    """The lesson of the AIS loss alone."""

    course: Course
    taught: Learner

    def learner(self) -> Learner:
        return self.taught

    def block(self, runs: Runs, n_batches: int) -> Block:
        return Block.even(self.course.sequences(runs), n_batches)

    def after(self, n_batches: int) -> None:
        pass


def policy_like(ais: AIS, **options: Any) -> AISPolicy:
    """A new policy, with next to no actor or critic, round an AIS of the same form."""
    policy = AISPolicy(ais.observation_space, ais.action_space, lambda _: 0.0, [], **ais.options | options)
    backends.select(policy.to(ais.device))
    return policy


def policy_round(ais: AIS) -> AISPolicy:
    """The same with a copy of its weights. It draws on no generator."""
    with th.random.fork_rng([]):
        policy = policy_like(ais)
    policy.ais.load_state_dict(ais.state_dict())
    return policy


def _named(losses: dict[str, float]) -> dict[str, float]:
    return {name: losses[term] for term, name in _PREDICTIONS.items() if term in losses}


def fit(
    ais: AIS, episodes: Any, max_steps: int, held_out: float, bptt_steps: int, progress_bar: bool, seed: int | None
) -> FitReport:
    """See ``AIS.fit``."""
    if ais.frozen:
        raise ValueError("The AIS is frozen: call requires_grad_(True) before fitting it.")
    max_steps, length = count("max_steps", max_steps), count("bptt_steps", bptt_steps, 2, 100_000)
    held_out, randomness = number("held_out", held_out, high=0.5), Randomness(seed, ais.device)
    policy = policy_round(ais)
    log = Log(episodes, policy.layout, policy.actions)

    def lesson_for(policy: AISPolicy, forget: bool) -> Predicting:
        course = Course(log, policy, length, randomness.rng, forget)
        course.observe()
        return Predicting(course, Learner(policy, ais_lambda=0.5 * log.has_rewards, randomness=randomness))

    def train(lesson: Predicting, title: str) -> tuple[dict[str, float], int]:
        settings = held_out, max_steps, BATCH_SIZE, LEARNING_RATE, title if progress_bar else None
        return lesson.course.run_while_it_helps(lesson, "loss", *settings)

    with few_threads(policy.is_small):
        try:
            losses, steps = train(lesson_for(policy, False), "AIS")
        finally:
            ais.load_state_dict(policy.ais.state_dict())
        with th.random.fork_rng([]):
            th.manual_seed(int(randomness.rng.integers(2**62)))
            # With no state any memory is just one more layer, and this kind is the cheapest.
            plain = lesson_for(policy_like(ais, ais_target="observation", memory="mingru", lstm_kwargs=None), True)
        untrained = plain.course.losses(plain, log.split(held_out, HELD_OUT_ROWS)[1][:HELD_OUT_ROWS])
        memoryless, _ = train(plain, "No memory")
    if ais.slow_generator is not None:  # Whose transition loss is of something else
        memoryless.pop("ais_transition_loss", None)
    return FitReport(_named(losses), _named(memoryless), _named(untrained), steps, steps < max_steps)
