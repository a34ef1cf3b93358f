"""Turning rows of a replay into batches to train on: a state to begin from, and the returns to aim at."""

from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import torch as th

from sb3_ais.data.replay import SLOT, Draw, Replay
from sb3_ais.data.sequences import Block, Sequences, each
from sb3_ais.layout import Arrays
from sb3_ais.networks.actions import BoxActions
from sb3_ais.networks.memory import erase
from sb3_ais.networks.normaliser import Normaliser
from sb3_ais.networks.overrides import overrides
from sb3_ais.objectives.values import n_step_returns


def state_after(policy: Any, batch: Sequences) -> th.Tensor:
    """The state after each sequence of a batch, which has one before them."""
    if not overrides(policy, "step"):
        return policy.ais.state_after(batch)
    state: Any = batch.state
    for time, starts in enumerate(batch.starts):
        observation = each(itemgetter(time), batch.observations)
        state = policy.decide(observation, erase(state, starts), actions=batch.actions[time]).state
    return state


@dataclass
class Targets:
    """
    The source of a ``Learner``'s batches. ``AISSAC`` documents the settings.

    :param replay: The steps
    :param policy: The policy that learns
    :param target: Its slow copy
    :param normaliser: What to do to stored observations and rewards
    """

    replay: Replay
    policy: Any
    target: Any
    normaliser: Normaliser
    gamma: float
    n_steps: int
    bptt_steps: int
    burn_in: int

    def _read(self, arrays: Arrays) -> dict[Any, th.Tensor]:
        return self.normaliser({key: th.from_numpy(part).to(self.policy.device) for key, part in arrays.items()})

    def sequences(self, firsts: np.ndarray, envs: np.ndarray, length: int, state: Any = None) -> Sequences:
        """Runs of rows, as the policy would see them now."""
        batch = self.replay.sequences(firsts, envs, length, self._read, self.policy.device)
        batch.state, batch.rewards = state, batch.rewards / self.normaliser.reward_unit
        return batch

    def _burnt_in(self, draw: Draw) -> th.Tensor:
        """Bring stored states up to the start of each sequence, with the present weights."""
        stored, rows = self.replay.state_before(draw, self.burn_in)
        state = th.from_numpy(stored).to(self.policy.device)
        while len(behind := (rows < draw.firsts).nonzero()[0]):
            length, some = int((draw.firsts - rows)[behind].min()), th.from_numpy(behind)
            state[some] = state_after(self.policy, self.sequences(rows[behind], draw.envs[behind], length, state[some]))
            rows[behind] += length
        return state

    @th.no_grad()
    def block(
        self, objective: Any, n_batches: int, n_sequences: int, rng: np.random.Generator
    ) -> tuple[Block, dict[str, Any]]:
        """Draw batches of so many sequences, with the extras that an objective needs. Also return its figures."""
        policy, length = self.policy, self.bptt_steps
        assert length % SLOT == 0
        draw = self.replay.draw(n_batches * n_sequences, length, rng)
        batch = self.sequences(draw.firsts, draw.envs, length + self.n_steps, self._burnt_in(draw))
        shape, acted = batch.rewards.shape, batch.extras.pop("acted")
        tensor = partial(th.as_tensor, device=policy.device)
        if isinstance(policy.actions, BoxActions):
            batch.extras["noise"] = tensor(rng.standard_normal((*shape, policy.actions.width), np.float32))
        z = policy.unroll(batch).z
        values, figures = objective.values(z, self.target, self.target.unroll(batch).z, batch)
        # A row with no action has no mask, and a best action that was never allowed would be anybody's guess.
        known = batch.followed if batch.action_masks is None else acted & acted.roll(-1, 0)
        goes_on, rewards = batch.terminated | known, batch.rewards / policy.value_scale
        returns = n_step_returns(rewards, values.view(shape), goes_on, batch.terminated, self.gamma, self.n_steps)
        if self.replay.priority:
            estimates = policy.q_values(z, batch.steps(batch.actions)).mean(0).view(shape)[:length]
            self.replay.set_errors(draw, ((estimates - returns).abs() * goes_on[:length]).numpy(force=True))
        trained = replace(batch, state=None).map(itemgetter(slice(length)))
        extras = trained.extras | {"returns": returns, "weights": goes_on[:length] * tensor(draw.weights)}
        trained = replace(trained, state=batch.state, valid=acted[:length].cpu(), extras=extras)
        return Block(trained, list(range(0, shape[1] + 1, n_sequences))), figures
