"""The rows of a replay, as a policy would see them now."""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
import torch as th

from sb3_ais.data.replay import Replay
from sb3_ais.data.rollout import block_size
from sb3_ais.data.sequences import Sequences, each
from sb3_ais.layout import Arrays
from sb3_ais.networks.encoders import observe_inputs
from sb3_ais.networks.memory import erase
from sb3_ais.networks.normaliser import Normaliser
from sb3_ais.networks.overrides import overrides
from sb3_ais.training.collector import require_usable_masks

#: The most gradient steps whose batches, and so whose returns, are worked out at once
BLOCK_BATCHES = 16


@dataclass
class Reader:
    """
    :param replay: The steps
    :param policy: The policy that learns
    :param normaliser: What to do to stored observations and rewards
    """

    replay: Replay
    policy: Any
    normaliser: Normaliser

    def batch_sizes(self, batch_size: int, length: int) -> tuple[int, int]:
        """The sequences of this length in a batch of about so many steps, and the most batches in a block."""
        n_sequences = max(1, round(batch_size / length))
        return n_sequences, min(max(block_size(self.policy.layout) // (n_sequences * length), 1), BLOCK_BATCHES)

    def _read(self, arrays: Arrays) -> dict[Any, th.Tensor]:
        return self.normaliser({key: th.from_numpy(part).to(self.policy.device) for key, part in arrays.items()})

    def sequences(self, firsts: np.ndarray, envs: np.ndarray, length: int, state: Any = None) -> Sequences:
        """Runs of rows; see ``Replay.sequences``."""
        batch = self.replay.sequences(firsts, envs, length, self._read, self.policy.device)
        batch.state, batch.rewards = state, batch.rewards / self.normaliser.reward_unit
        return batch

    @th.no_grad()
    def state_after(self, firsts: np.ndarray, envs: np.ndarray, length: int, state: th.Tensor) -> th.Tensor:
        """Carry states through runs of rows."""
        policy, batch = self.policy, self.sequences(firsts, envs, length, state)
        if not (overrides(policy, "step") or policy.critic_layout == "own"):
            return policy.ais.state_after(batch)
        for time, starts in enumerate(batch.starts):
            observation = each(itemgetter(time), batch.observations)
            state = policy.decide(observation, erase(state, starts), actions=batch.actions[time]).state
        return state

    def observe(self, predictions: bool) -> Iterator[np.ndarray]:
        """Take the fresh steps into the statistics of inputs, and perhaps of predictions. Yield their raw rewards."""
        policy = self.policy
        for group in self.replay.fresh():
            batches = [self.sequences(rows, envs, 1) for rows, envs in group]
            if batches[0].action_masks is not None:
                require_usable_masks(batches[0].action_masks.numpy(force=True))
            observe_inputs(policy, map(policy.ais.inputs_to_observe, batches), settle=True)
            if predictions:
                policy.ais.observe(batches)
            yield th.cat([batch.rewards for batch in batches], 1).numpy(force=True) * np.float64(
                self.normaliser.reward_unit
            )
