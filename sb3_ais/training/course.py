"""Training on a log. It is played back in lanes, as if they were envs, so every sequence starts from its true state."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch as th
from tqdm.auto import tqdm

from sb3_ais import backends
from sb3_ais.data.log import Log
from sb3_ais.data.rollout import block_size
from sb3_ais.data.sequences import Block, Sequences
from sb3_ais.training.learner import Learner
from sb3_ais.training.reader import Reader

#: The rows that are played back and mixed before training on them
ROUND_ROWS = 16_384
#: The most rows to hold out, and the least and the most to train on between two looks at those
HELD_OUT_ROWS, LOOK_ROWS = 16_384, (4_096, 65_536)
#: After this many looks with no gain the step size falls to a quarter. After so many falls, it stops instead.
PATIENCE, FALLS = 3, 2


class Runs(NamedTuple):
    """Runs of rows: where each starts, where its lane stops, and the state before it."""

    firsts: np.ndarray
    stops: np.ndarray
    state: th.Tensor

    @classmethod
    def joined(cls, parts: list[Runs]) -> Runs:
        firsts, stops, states = zip(*parts, strict=True)
        return cls(np.concatenate(firsts), np.concatenate(stops), th.cat(states))

    def rows(self, length: int) -> tuple[np.ndarray, th.Tensor]:
        """The first so many rows of each, (time, batch), and whether they are still in its lane."""
        rows = self.firsts + np.arange(length)[:, None]
        return rows, th.from_numpy(rows < self.stops)

    def pick(self, some: np.ndarray) -> Runs:
        return Runs(self.firsts[some], self.stops[some], self.state[th.from_numpy(some)])


class Lesson(Protocol):
    """What a ``Course`` teaches."""

    def learner(self) -> Learner:
        """A learner with the present settings."""

    def block(self, runs: Runs, n_batches: int) -> Block:
        """Batches of these runs, with what the objective needs."""

    def after(self, n_batches: int) -> None:
        """React to the gradient steps on the last block."""


@dataclass
class Course:
    """
    :param log: The steps
    :param policy: The policy that reads them
    :param length: The steps of a sequence
    :param rng: The source of their order
    :param forget: Begin every step with no memory
    """

    log: Log
    policy: Any
    length: int
    rng: np.random.Generator
    forget: bool = False

    def __post_init__(self) -> None:
        self.policy.ais.normaliser.require_raw("")
        self.reader = Reader(self.log.replay, self.policy, self.policy.ais.normaliser)
        self.width = max(1, block_size(self.policy.layout) // self.length)

    def observe(self) -> list[np.ndarray]:
        """Take the whole log into the policy's statistics. Return some groups of its rewards, for those of values."""
        self.log.replay.served[:] = 0
        return [rewards for index, rewards in enumerate(self.reader.observe(predictions=True)) if index < 100]

    def walk(self, rows: range, mixed: bool = False, to_the_end: bool = False) -> Iterator[Runs]:
        """
        Go once through some rows. Each state is of the weights as they are when it is asked for.

        :param mixed: Cut the lanes at random
        :param to_the_end: Serve even a run that holds only a last observation
        """
        n_lanes = min(self.width, 1 + len(rows) // (4 * self.length))
        edges = self.log.lanes(rows, n_lanes, self.rng if mixed else None)
        runs = Runs(edges[:-1], edges[1:], self.policy.initial_state(len(edges) - 1))
        while True:
            yield runs
            firsts, stops, state = runs.pick((runs.firsts + self.length < runs.stops - 1 + to_the_end).nonzero()[0])
            if not len(firsts):
                return
            if not self.forget:
                self.policy.set_training_mode(False)
                state = self.reader.state_after(firsts, 0 * firsts, self.length, state)
            runs = Runs(firsts + self.length, stops, state)

    def gathered(self, rows: range, count: int, mixed: bool = False) -> Iterator[Runs]:
        """The same, in groups of at least so many runs."""
        waiting, size = [], 0
        for runs in self.walk(rows, mixed):
            waiting.append(runs)
            if (size := size + len(runs.firsts)) >= count:
                yield Runs.joined(waiting)
                waiting, size = [], 0
        if waiting:
            yield Runs.joined(waiting)

    def sequences(self, runs: Runs) -> Sequences:
        """The steps of runs, with each one's row as an extra."""
        batch = self.reader.sequences(runs.firsts, 0 * runs.firsts, self.length, runs.state)
        rows, within = runs.rows(self.length)
        extras = {"rows": th.as_tensor(rows.clip(max=self.log.rows[-1]), device=self.policy.device)}
        return replace(
            batch, valid=batch.extras["acted"].cpu() & within, starts=batch.starts | self.forget, extras=extras
        )

    def _blocks(self, rows: range, batch_size: int) -> Iterator[tuple[Runs, int]]:
        """Without end: mixed runs, and the number of batches that they make."""
        n_sequences, most = self.reader.batch_sizes(batch_size, self.length)
        size = n_sequences * most
        while True:
            for runs in self.gathered(rows, math.ceil(ROUND_ROWS / self.length), mixed=True):
                for some in np.array_split(self.rng.permutation(len(runs.firsts)), math.ceil(len(runs.firsts) / size)):
                    yield runs.pick(some), max(1, round(len(some) / n_sequences))

    def _train(self, lesson: Lesson, runs: Runs, n_batches: int, rate: float) -> list[dict[str, float]]:
        for group in self.policy.optimizer.param_groups:
            group["lr"] = rate
        history = lesson.learner().train([lesson.block(runs, n_batches)], observe=False)
        self.policy.ais.follow()
        lesson.after(n_batches)
        return history

    def run(
        self, lesson: Lesson, gradient_steps: int, batch_size: int, rate: Callable[[float], float], bar: bool
    ) -> None:
        """Take about so many gradient steps, at a step size that depends on the progress that remains."""
        blocks, done = self._blocks(self.log.rows, batch_size), 0
        with tqdm(total=gradient_steps, disable=None if bar else True) as shown:
            while done < gradient_steps:
                runs, count = next(blocks)
                self._train(lesson, runs, count, rate(1 - done / gradient_steps))
                shown.update(min(count, gradient_steps - done))
                done += count

    @th.no_grad()
    def losses(self, lesson: Lesson, rows: range) -> dict[str, float]:
        """The mean of each term over some rows."""
        sums, total, learner = Counter[str](), 0, lesson.learner()
        backends.select(self.policy, learner.backend)
        self.policy.set_training_mode(False)
        for runs in self.gathered(rows, self.width):
            batch = lesson.block(runs, 1).sequences
            sums.update({name: batch.n_steps * float(value) for name, value in learner.loss(batch)[1].items()})
            total += batch.n_steps
        return {name: value / total for name, value in sums.items()}

    def run_while_it_helps(
        self,
        lesson: Lesson,
        judge: str,
        held_out: float,
        max_steps: int,
        batch_size: int,
        rate: float,
        title: str | None,
    ) -> tuple[dict[str, float], int]:
        """
        Train until a loss on held-out steps stops falling, and keep the best weights, even if interrupted.

        :param judge: The name of that loss
        :param max_steps: The most logged steps to train on, repeats included
        :param title: That of the progress bar, or None for no bar
        :return: The held-out losses, and the steps that were trained on
        """
        training, others = self.log.split(held_out, HELD_OUT_ROWS)
        others = others if held_out else others[:HELD_OUT_ROWS]
        blocks, interval = self._blocks(training, batch_size), int(np.clip(len(training), *LOOK_ROWS))
        best, weights, done, looks, idle, falls = {judge: math.inf}, None, 0, 0, 0, 0
        with tqdm(total=max_steps, desc=title, unit="step", unit_scale=True, disable=None if title else True) as shown:
            try:
                while done < max_steps and falls <= FALLS:
                    look = min(done + interval, max_steps)
                    while done < look:
                        runs, count = next(blocks)
                        self._train(lesson, runs, count, rate / 4**falls)
                        done += len(runs.firsts) * self.length
                        shown.update(min(done, max_steps) - shown.n)
                    losses, looks = self.losses(lesson, others), looks + 1
                    idle = 0 if losses[judge] < best[judge] * (1 - 0.002 * np.sign(best[judge])) - 1e-3 else idle + 1
                    if losses[judge] < best[judge]:
                        best, weights = losses, copy.deepcopy(self.policy.state_dict())
                        shown.set_postfix(held_out=best[judge])
                    if idle >= (1 if falls else PATIENCE) + looks // 8:
                        idle, falls = 0, falls + 1
                        self.policy.load_state_dict(weights)
                shown.total = shown.n
            finally:
                if weights:
                    self.policy.load_state_dict(weights)
        return best, done
