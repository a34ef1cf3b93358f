"""Turning rows of a replay into batches to train on: a state to begin from, and the returns to aim at."""

from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import torch as th

from sb3_ais.data.replay import SLOT, Draw
from sb3_ais.data.sequences import Block, Sequences
from sb3_ais.networks.actions import BoxActions
from sb3_ais.objectives.values import n_step_returns
from sb3_ais.training.reader import Reader


@dataclass
class Targets:
    """
    The source of a ``Learner``'s batches. ``AISSAC`` documents the settings.

    :param reader: The steps, and the policy that learns
    :param target: Its slow copy
    :param reward_limit: The size to which raw rewards are cut
    """

    reader: Reader
    target: Any
    gamma: float
    n_steps: int
    bptt_steps: int
    burn_in: int
    reward_limit: float

    def _burnt_in(self, draw: Draw) -> th.Tensor:
        """Bring stored states up to the start of each sequence, with the present weights."""
        stored, rows = self.reader.replay.state_before(draw, self.burn_in)
        state = th.from_numpy(stored).to(self.reader.policy.device)
        while len(behind := (rows < draw.firsts).nonzero()[0]):
            length, some = int((draw.firsts - rows)[behind].min()), th.from_numpy(behind)
            state[some] = self.reader.state_after(rows[behind], draw.envs[behind], length, state[some])
            rows[behind] += length
        return state

    def block(
        self, objective: Any, n_batches: int, n_sequences: int, rng: np.random.Generator
    ) -> tuple[Block, dict[str, Any]]:
        """Draw batches of so many sequences. Also return the objective's figures."""
        assert self.bptt_steps % SLOT == 0
        draw = self.reader.replay.draw(n_batches * n_sequences, self.bptt_steps, rng)
        batch, figures = self.batch(objective, draw, self._burnt_in(draw), rng)
        return Block.even(batch, n_batches), figures

    @th.no_grad()
    def batch(
        self, objective: Any, draw: Draw, state: th.Tensor, rng: np.random.Generator
    ) -> tuple[Sequences, dict[str, Any]]:
        """The sequences that start from these states, with the extras that an objective needs, and its figures."""
        policy, replay, length = self.reader.policy, self.reader.replay, self.bptt_steps
        batch = self.reader.sequences(draw.firsts, draw.envs, length + self.n_steps, state)
        shape, acted = batch.rewards.shape, batch.extras["acted"]
        tensor = partial(th.as_tensor, device=policy.device)
        if isinstance(policy.actions, BoxActions):
            batch.extras["noise"] = tensor(rng.standard_normal((*shape, policy.actions.width), np.float32))
        if (masks := batch.action_masks) is not None:  # An episode's last row has none, and borrows the one before
            batch.action_masks = th.where(acted[..., None], masks, masks.roll(1, 0))
        z = policy.unroll(batch).z
        values, figures = objective.values(z, self.target, self.target.unroll(batch).z, batch)
        limit = min(self.reward_limit / self.reader.normaliser.reward_unit, th.finfo(th.float32).max)
        goes_on, rewards = batch.terminated | batch.followed, batch.rewards.clamp(-limit, limit) / policy.value_scale
        returns = n_step_returns(rewards, values.view(shape), goes_on, batch.terminated, self.gamma, self.n_steps)
        if replay.priority:
            estimates = policy.q_values(z, batch.steps(batch.actions)).mean(0).view(shape)[:length]
            replay.set_errors(draw, ((estimates - returns).abs() * goes_on[:length]).numpy(force=True))
        trained = replace(batch, state=None).map(itemgetter(slice(length)))
        extras = trained.extras | {"returns": returns, "weights": goes_on[:length] * tensor(draw.weights)}
        return replace(trained, state=batch.state, valid=acted[:length].cpu(), extras=extras), figures
