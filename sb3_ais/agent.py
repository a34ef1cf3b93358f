"""A trained agent as an object to run."""

from typing import Any

import numpy as np
import torch as th

from sb3_ais.algorithms.base import AISAlgorithm, policy_of
from sb3_ais.networks.policies import AISPolicy
from sb3_ais.networks.requests import read_request
from sb3_ais.threads import few_threads


class Agent:
    """
    Act in one env or many. The agent holds its own memory, and repeats what a ``VecNormalize`` did in training.

    :param model: A model or its policy. Any number of agents may share one.
    :param deterministic: Take the likeliest action
    :param raw: Whether observations come straight from the env. If not, they have been through the ``VecNormalize``.
    """

    def __init__(self, model: AISAlgorithm | AISPolicy, deterministic: bool = True, raw: bool = True):
        self.policy, self.deterministic, self.raw = policy_of(model), deterministic, raw
        if raw:
            self.policy.ais.normaliser.require_raw()
        self.reset()

    def reset(self, dones: Any = None) -> None:
        """
        Begin new episodes.

        :param dones: True for each env whose episode has ended, as a VecEnv's ``step`` returns it; by default all
        """
        if dones is None or self._state is None:
            self._state: tuple[np.ndarray, ...] | None = None
            self._starts = np.zeros(0, bool)
            return
        flags = np.asarray(dones)
        if flags.size != len(self._starts) or not np.isin(flags, (0, 1)).all():
            raise ValueError(f"dones must hold True or False for each of the {len(self._starts)} envs, not {dones!r}.")
        self._starts = self._starts | flags.astype(bool).ravel()

    def act(self, observation: Any, action_masks: Any = None, executed_action: Any = None) -> np.ndarray:
        """
        Return the action for one observation, or one for each of a batch. After an error the memory is as it was.

        :param observation: As the env gives it
        :param action_masks: True for each action that may be taken
        :param executed_action: The action that led to this observation, if it was not the one that ``act`` returned
        """
        policy, state = self.policy, self._state
        n_envs = len(next(iter(policy.layout.as_batch(observation)[0].values())))
        if state is not None and n_envs != len(self._starts):
            raise ValueError(f"The agent is playing in {len(self._starts)} envs: call reset() to go over to {n_envs}.")
        with few_threads(policy.is_small), th.inference_mode():
            if state is not None and executed_action is not None:
                state = policy.with_action(state, executed_action)
            request = read_request(policy, observation, state, state and self._starts, action_masks, self.raw)
            action, self._state = policy.answer(request, self.deterministic)
        self._starts = np.zeros(n_envs, bool)
        return action
