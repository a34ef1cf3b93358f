"""What the algorithms learn from logged episodes."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch as th

from sb3_ais import backends
from sb3_ais.data.log import Log
from sb3_ais.data.replay import Draw
from sb3_ais.data.sequences import Block
from sb3_ais.objectives.cloning import Cloning
from sb3_ais.training.course import Course, Runs
from sb3_ais.training.learner import Learner
from sb3_ais.training.targets import Targets

#: The step size and the batch size of ``imitate``
IMITATION_RATE, IMITATION_BATCH = 2e-3, 256
#: A clone's deviation stays above this share of half the range, or its first policy gradients would wreck it.
LEAST_STD = 0.05


def course_for(model: Any, episodes: Any, length: int) -> Course:
    """Read episodes for a model. Nothing about the model changes."""
    policy = model.policy
    policy.ais.normaliser = model.ais.normaliser
    backends.select(policy, model.backend)
    return Course(Log(episodes, policy.layout, policy.actions), policy, max(2, length), model.randomness.rng)


def _learner(model: Any, log: Log, objective: Any) -> Learner:
    """Without rewards, the AIS loss is that of the transitions alone."""
    learner = replace(model.make_learner(), objective=objective)
    return (
        learner if log.has_rewards else replace(learner, ais_coef=model.ais_coef * (1 - model.ais_lambda), ais_lambda=0)
    )


class OnPolicyLesson:
    """Cloning. Where there are rewards the critic learns the logs' returns, so that ``learn`` can go on from there."""

    def __init__(self, model: Any, course: Course):
        self.model, self.course, log = model, course, course.log
        course.observe()
        unit, some = course.reader.normaliser.reward_unit, slice(100_000)
        if model.normalize_value and log.has_rewards and not model._return_scale.square:
            goes_on = ~np.isin(log.rows[some], log.firsts)
            scale = model._return_scale.after(log.rewards[some, None] / unit, model.gamma * goes_on[:, None])
            model._return_scale = replace(scale, sums=0.0)
            model.policy.value_scale.fill_(scale.lasting)
        self.returns = th.from_numpy(log.returns(model.gamma)).div_(unit * model.policy.value_scale.item())

    def learner(self) -> Learner:
        model, log = self.model, self.course.log
        return _learner(model, log, Cloning(model.policy, model.vf_coef * log.has_rewards))

    def block(self, runs: Runs, n_batches: int) -> Block:
        batch = self.course.sequences(runs)
        batch.extras["returns"] = self.returns[batch.extras["rows"].cpu()].to(self.model.device)
        return Block.even(batch, n_batches)

    def after(self, n_batches: int) -> None:
        policy = self.model.policy
        if hasattr(policy, "log_std") and not policy.use_sde:
            least = math.log(LEAST_STD) - policy.actions.to_code[0].log()
            policy.log_std.data.clamp_(min=least)


class ReplayLesson:
    """
    The algorithm's own objective, with a term that keeps it near the logged actions.

    :param cloning: The weight of that term
    :param improve: If False the critic only learns what the clone's actions are worth
    """

    def __init__(self, model: Any, course: Course, cloning: float, improve: bool):
        self.model, self.course, self.cloning, self.improve = model, course, cloning, improve
        model._prepare_target()
        with th.no_grad():
            for rewards in course.observe():
                model._rescale(rewards)
        model._follow(0.0)
        model._set_value_scale(course.reader.normaliser)
        settings = model.gamma, model.n_steps, course.length, 0, model._reward_limit()
        self.targets = Targets(course.reader, model.target_policy, *settings)

    def _objective(self) -> Any:
        return self.model._objective().near_data(self.cloning, self.improve, self.course.log.has_rewards)

    def learner(self) -> Learner:
        return _learner(self.model, self.course.log, self._objective())

    def block(self, runs: Runs, n_batches: int) -> Block:
        draw = Draw(0 * runs.firsts, runs.firsts, np.ones(len(runs.firsts), np.float32))
        batch, self.figures = self.targets.batch(self._objective(), draw, runs.state, self.course.rng)
        _, within = runs.rows(self.course.length)
        return Block.even(replace(batch, valid=batch.extras["acted"].cpu() & within), n_batches)

    def after(self, n_batches: int) -> None:
        model = self.model
        model._n_updates += n_batches
        model._after_steps(n_batches, self.figures)
        model._after_transitions(round(n_batches * model.auto_steps[1]))
