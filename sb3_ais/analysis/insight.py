"""Look inside an agent, one step at a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_ais.algorithms.model import AISModel, policy_of
from sb3_ais.networks.actions import DiscreteActions
from sb3_ais.networks.runtime import FewThreads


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
    next_observation: Any
    next_z: dict[str, np.ndarray] | None
    state: tuple[np.ndarray, ...]


def inspect(
    model: AISModel,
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
    with FewThreads(policy.is_small), th.inference_mode():
        request = policy.read_request(observation, state, episode_start, action_masks)
        (z, critic), memories = policy.step(request.observation, request.state)
        if action is None:
            chosen = policy.choose(z, request.masks, deterministic=True)
        else:
            chosen = policy.read_actions(action, len(z))
        probs = reward = next_observation = next_z = None
        if isinstance(policy.actions, DiscreteActions):
            options = policy.score(z, chosen, request.masks).options
            assert options is not None
            probs = options.exp().cpu().numpy()
            probs = probs[:, 0] if isinstance(policy.action_space, spaces.Discrete) else probs
        rewards, laws = policy.heads.predict(th.cat([z, policy.actions.encode(chosen)], 1))
        arrays = {key: {name: part.cpu().numpy() for name, part in law.items()} for key, law in laws.items()}
        if model.predicts_rewards:
            reward = rewards.cpu().numpy()
        if model.predicts_observations:
            next_observation = policy.layout.join(arrays)
        elif policy.heads.trained[1]:
            next_z = arrays[None]
        return Insight(
            z.cpu().numpy(),
            policy.appraise(critic)[0].cpu().numpy() * policy.normaliser.reward_unit,
            probs,
            policy.actions.to_env(chosen.cpu().numpy()),
            reward,
            next_observation,
            next_z,
            (policy.next_state(memories, chosen).cpu().numpy(),),
        )
