"""The values and log-probabilities of a rollout, which acting does not need and so leaves for later."""

from typing import Any

import numpy as np
import torch as th

from sb3_ais.data.rollout import Rollout
from sb3_ais.networks.policies import AISPolicy

#: Summaries wait for the critic until there are this many, or the rollout ends.
SCORING_BLOCK = 4096


class Scorer:
    """Fills in a buffer's estimates, many steps at a time."""

    def __init__(self, policy: AISPolicy, buffer: Rollout):
        self.policy, self.buffer = policy, buffer
        self.summaries: list[Any] = []
        self.done = 0
        #: The steps after which the episode went on, or could have, and the state that followed each
        self.cuts: dict[int, np.ndarray] = {}

    def _tensor(self, array: np.ndarray) -> th.Tensor:
        return th.as_tensor(array, device=self.policy.device)

    def add_step(self, step: int, summary: Any, state: np.ndarray) -> None:
        """Take in the next step of the buffer, and the state that followed it. Step 0 starts afresh."""
        buffer, last = self.buffer, step == self.buffer.buffer_size - 1
        if step == 0:
            self.done = 0
        self.summaries.append(summary)
        cut = buffer.truncated[step] | ~buffer.dones[step] if last else buffer.truncated[step]
        for env in cut.nonzero()[0].tolist():
            self.cuts[step * buffer.n_envs + env] = state[env].copy()
        if last or len(self.summaries) * buffer.n_envs >= SCORING_BLOCK:
            self._score()

    @th.no_grad()
    def _score(self) -> None:
        policy, buffer = self.policy, self.buffer
        steps = slice(self.done, self.done + len(self.summaries))
        fields = {name: self._tensor(field[steps]).flatten(0, 1) for name, field in buffer.fields.items()}
        z, critic = (self._tensor(np.concatenate(parts)) for parts in zip(*self.summaries, strict=True))
        log_probs = policy.score(z, fields["choices"], fields.get("action_masks")).log_prob
        results = log_probs, *policy.appraise(critic, fields["choices"])
        for store, result in zip((buffer.log_probs, buffer.values, buffer.action_values), results, strict=True):
            store[steps] = result.view(-1, buffer.n_envs).cpu().numpy()
        self.summaries, self.done = [], steps.stop

    @th.no_grad()
    def bootstrap(self) -> None:
        """Value what followed each cut. Where that was not shown, the step's own value is the nearest estimate."""
        policy, buffer = self.policy, self.buffer
        cuts = np.array(list(self.cuts), np.int64)
        buffer.bootstraps[:] = 0
        buffer.bootstraps.flat[cuts] = buffer.values.flat[cuts]
        for rows in buffer.blocks(cuts[buffer.followed.flat[cuts]]):
            following = policy.ais.tensors(buffer.next_observations_at(rows))
            summary, _ = policy.step(following, self._tensor(np.stack([self.cuts[row] for row in rows])))
            buffer.bootstraps.flat[rows] = policy.appraise(summary.critic)[0].cpu().numpy()
