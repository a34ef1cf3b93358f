"""Checking what callers hand to a policy or an AIS."""

import weakref
from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_ais.data.sequences import Sequences, as_array, each
from sb3_ais.layout import require_finite
from sb3_ais.networks.memory import erase

#: By the identity of the policy and of the caller's ``episode_start`` array
_KEPT_STATES: dict[tuple[int, int], list[Any]] = {}


class Request(NamedTuple):
    """The arguments of ``predict``, checked and on the device."""

    observation: Any
    state: th.Tensor
    masks: th.Tensor | None
    batched: bool


def kept_state(policy: object, episode_start: np.ndarray) -> list[Any]:
    """A slot, the list's first item, for the state of a caller that drops it. It lasts as long as the array."""
    key = id(policy), id(episode_start)
    if key not in _KEPT_STATES:
        _KEPT_STATES[key] = [None, policy]  # While the policy is held, no other can take its identity
        weakref.finalize(episode_start, _KEPT_STATES.pop, key)
    return _KEPT_STATES[key]


def read_state(policy: Any, state: Any, n_envs: int | None = None) -> th.Tensor:
    """Check a state from ``predict``, as arrays or tensors, and return it as one tensor."""
    parts = state if isinstance(state, tuple | list) else [state]
    shapes = [tuple(np.shape(part)) for part in parts]
    expected = (shapes[0][0] if n_envs is None and shapes and shapes[0] else n_envs, sum(policy.state_sizes))
    if shapes != [expected]:
        raise ValueError(
            f"The state has shape {', '.join(map(str, shapes))}; expected one array of shape {expected}, a row per "
            "env. Pass the state that predict returned for these envs, or None to start afresh."
        )
    return th.as_tensor(parts[0], dtype=th.float32, device=policy.device)


def read_actions(policy: Any, action: Any, n_envs: int) -> th.Tensor:
    """Check one action of the env for each of ``n_envs``, and return them as the policy holds them."""
    actions = policy.actions.read(action.numpy(force=True) if isinstance(action, th.Tensor) else action)
    if len(actions) != n_envs:
        raise ValueError(f"Got {len(actions)} actions for {n_envs} envs: pass one for each.")
    return actions.to(policy.device)


def read_masks(policy: Any, observation: Any, action_masks: Any) -> th.Tensor | None:
    """Combine the masks that were passed with any that a batch of observations, as tensors, holds."""
    if action_masks is None:
        if policy.expects_masks:
            raise ValueError(
                "This agent was trained with action masks, and would take illegal actions without them. Pass "
                "action_masks=env.action_masks(), or train with sb3_ais.envs.MaskInObservation."
            )
        return policy.actions.masks(observation)
    given = action_masks.numpy(force=True) if isinstance(action_masks, th.Tensor) else action_masks
    masks = th.tensor(
        policy.actions.check_masks(given, len(policy.layout.leaves[0].of(observation))), device=policy.device
    )
    # If training had to ask for masks, any that the observation seems to hold are something else.
    return masks if policy.expects_masks else policy.actions.masks(observation, masks)


def read_observation(ais: Any, observation: Any, raw: bool) -> tuple[Any, bool]:
    """Check one observation or a batch, and normalise it if ``raw``. Return tensors, and whether it was a batch."""
    layout = ais.layout
    arrays, batched = layout.as_batch(observation)
    layout.require_finite(layout.join(arrays), "in a call of predict")
    if not ais.heads.trained.is_cpu:  # Where the encoder cannot look
        layout.require_in_space(arrays)
    # Copies, since torch refuses arrays that are read-only or reversed.
    tensors = ais.tensors({key: array.copy() for key, array in arrays.items()})
    return layout.join(ais.normaliser(layout.split(tensors))) if raw else tensors, batched


def read_request(
    policy: Any, observation: Any, state: Any, episode_start: Any, action_masks: Any, raw: bool = False
) -> Request:
    """Check the arguments of ``predict``, and erase the state where an episode starts."""
    if policy.training:
        policy.set_training_mode(False)
    tensors, batched = read_observation(policy.ais, observation, raw)
    n_envs = len(next(iter(tensors.values())) if isinstance(tensors, dict) else tensors)
    memory = policy.initial_state(n_envs) if state is None else read_state(policy, state, n_envs)
    if episode_start is not None:
        starts = np.asarray(episode_start, dtype=bool)
        if starts.size != n_envs:
            raise ValueError(f"episode_start has shape {starts.shape}; expected {(n_envs,)}, a flag per env.")
        if starts.any():
            memory = erase(memory, th.tensor(starts, device=policy.device))
    masks = read_masks(policy, tensors, action_masks)
    # In a batch such a row may be an agent that is out of the game, which the caller cannot leave out.
    if masks is not None and not batched and not masks.any():
        raise ValueError("The action mask rules out every action: it must leave at least one.")
    return Request(tensors, memory, masks, batched)


def checked(ais: Any, batch: Sequences, state_size: int | None = None) -> Sequences:
    """Return ``batch``, or raise a ``ValueError`` that names a field which does not fit the spaces."""
    for name, known in {"observations": None, "next_observations": batch.followed}.items():
        arrays, _ = ais.layout.as_batch(each(as_array, batch.all_rows(getattr(batch, name))))
        ais.layout.require_finite(ais.layout.join(arrays), f"in {name}")
        rows = ... if known is None else as_array(known).ravel() != 0
        ais.layout.require_in_space({key: array[rows] for key, array in arrays.items()})
    for name in ("rewards", "reward_targets"):
        require_finite(as_array(getattr(batch, name)), "reward", f"in {name}")
    kind, state, masks = ais.generator.actions, batch.state, batch.action_masks
    kind.check(as_array(batch.actions.flatten(0, 1)))
    if masks is not None:
        if masks.dtype is not th.bool or masks.shape[2:] != (kind.width,):
            raise ValueError(f"action_masks must be booleans of shape (time, batch, {kind.width}).")
        kind.require_allowed(batch.steps(batch.actions), batch.steps(masks))
    if state is not None and state_size is not None:
        shape = batch.rewards.shape[1], state_size
        if state.shape != shape or state.dtype is not th.float32:
            raise ValueError(f"state is {state.dtype} of shape {tuple(state.shape)}; expected float32 of {shape}.")
    return batch
