"""Look inside an agent, one step at a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_ais.algorithms.base import AISAlgorithm, policy_of
from sb3_ais.networks.planned import PlannedAgent
from sb3_ais.networks.replay_policies import QPolicy
from sb3_ais.networks.requests import read_actions, read_request
from sb3_ais.threads import few_threads


@dataclass(frozen=True)
class Insight:
    """
    What an agent makes of a history. Every array has one row per env, even for a single observation.

    :param z: The approximate information state
    :param value: The critic's estimate of the discounted return
    :param action_probs: (n_envs, actions) for ``Discrete``, (n_envs, choices, options) for the other discrete spaces,
        None for ``Box``
    :param action: The action that the predictions and the state are for
    :param reward: The predicted reward; None if that head was not trained, as with ``ais_coef=0`` or ``ais_lambda=0``
    :param termination: The predicted chance that the action ends the episode; likewise
    :param next_observation: The predicted law of each entry, by key for a ``Dict`` or ``Tuple``; None if that head was
        not trained, as with ``ais_lambda=1``, or predicted z. Categories have ``"probs"``, (n_envs, entries,
        categories). Numbers have the ``"weights"``, ``"means"`` and ``"stds"`` of a Gaussian mixture, each (n_envs,
        entries, components), in the units of the observation that was passed.
    :param next_z: With ``ais_target="z"`` the predicted law of the next z, as for numbers; otherwise None
    :param state: The state to pass on, once ``action`` has been taken
    """

    z: np.ndarray
    value: np.ndarray
    action_probs: np.ndarray | None
    action: np.ndarray
    reward: np.ndarray | None
    termination: np.ndarray | None
    next_observation: Any
    next_z: dict[str, np.ndarray] | None
    state: tuple[np.ndarray, ...]


def _arrays(value: Any) -> Any:
    """Convert a tensor, or dicts of them."""
    if isinstance(value, dict):
        return {key: _arrays(part) for key, part in value.items()}
    return None if value is None else value.cpu().numpy()


def inspect(
    model: AISAlgorithm,
    observation: Any,
    state: tuple[np.ndarray, ...] | None = None,
    episode_start: np.ndarray | None = None,
    action: Any = None,
    action_masks: np.ndarray | None = None,
) -> Insight:
    """
    Take the step that ``predict`` would take with these arguments, and return all that the agent computes.

    :param action: The action to predict for, one per env; by default the likeliest
    """
    policy = policy_of(model)
    if isinstance(policy, PlannedAgent):
        raise ValueError("A planned agent has no critic or actor to inspect: look at its model.")
    with few_threads(policy.is_small), th.inference_mode():
        seen, before, masks, _ = read_request(policy, observation, state, episode_start, action_masks)
        given = None if action is None else read_actions(policy, action, len(before))
        chosen, (z, critic), after = policy.decide(seen, before, masks, deterministic=True, actions=given)
        probs = policy.score(z, chosen, masks).options
        if probs is not None:
            probs = probs[:, 0].exp() if isinstance(policy.action_space, spaces.Discrete) else probs.exp()
        best = policy.choose(z, masks, deterministic=True) if isinstance(policy, QPolicy) else None
        value = policy.appraise(critic, best)[1] * policy.ais.normaliser.reward_unit
        action, predictions = policy.actions.to_env(_arrays(chosen)), policy.ais.predict(z, chosen)._asdict()
        return Insight(
            _arrays(z), _arrays(value), _arrays(probs), action, state=(_arrays(after),), **_arrays(predictions)
        )
