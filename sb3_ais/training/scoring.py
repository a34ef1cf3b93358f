"""The values and log-probabilities of a rollout, which acting does not need and so may leave for later."""

from typing import Any

import numpy as np

from sb3_ais.data.rollout import Rollout
from sb3_ais.data.sequences import as_array

#: Steps wait for their estimates until there are this many, or the rollout ends.
SCORING_BLOCK = 4096


class Scorer:
    """Fills in a buffer's estimates from an actor that takes its steps in turn."""

    def __init__(self, actor: Any, buffer: Rollout):
        self.actor, self.buffer, self.done = actor, buffer, 0
        #: The rows after which the episode went on, or could have, and the states that followed them
        self.cuts: list[tuple[np.ndarray, np.ndarray]] = []

    def add_step(self, step: int, state: Any) -> None:
        """Take in the next step of the buffer, and the state that followed it."""
        buffer = self.buffer
        cut = buffer.truncated[step] | ~buffer.dones[step] if step == buffer.buffer_size - 1 else buffer.truncated[step]
        if len(envs := cut.nonzero()[0]):
            self.cuts.append((step * buffer.n_envs + envs, as_array(state[envs])))
        if (step + 1 - self.done) * buffer.n_envs >= SCORING_BLOCK:
            self.catch_up()

    def catch_up(self) -> None:
        """Fill in the estimates of all steps that the actor has taken."""
        if count := len(self.actor.pending):
            buffer, steps = self.buffer, slice(self.done, self.done + count)
            buffer.log_probs[steps], buffer.values[steps], buffer.action_values[steps] = self.actor.estimates()
            self.done += count

    def finish(self) -> None:
        """Also value what followed each cut. Where that was not shown, the step's own value is the nearest estimate."""
        self.catch_up()
        buffer = self.buffer
        buffer.bootstraps[:] = 0
        if not self.cuts:
            return
        rows, states = map(np.concatenate, zip(*self.cuts, strict=True))
        buffer.bootstraps.flat[rows] = buffer.values.flat[rows]
        for block in buffer.blocks(buffer.followed.flat[rows].nonzero()[0]):
            buffer.bootstraps.flat[rows[block]] = self.actor.values(
                buffer.next_observations_at(rows[block]), states[block]
            )
