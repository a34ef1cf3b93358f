"""The one loop over an env."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_ais.data.endings import Endings
from sb3_ais.envs.masks import mask_reader
from sb3_ais.layout import Arrays
from sb3_ais.networks.normaliser import normalisers_of

#: From observations to the masks to obey
type MaskReader = Callable[[Arrays], np.ndarray | None]


class Recorder(Protocol):
    """Chooses the actions of the loop, and keeps what comes of them."""

    #: What callbacks find in their ``locals``, beside the loop's own
    variables: dict[str, Any]

    def steps(self) -> Iterable[int]:
        """Count from 0 for as long as the loop is to run."""

    def act(self, step: int, read_masks: MaskReader) -> tuple[np.ndarray, Any]:
        """The choices from the model's place in the episodes, and the next state."""

    def note_rewards(self, step: int, rewards: np.ndarray, own: np.ndarray) -> None:
        """Take in the rewards before a callback adds a bonus, and those from before any ``VecNormalize``."""

    def store(self, step: int, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]) -> None:
        """Take in the rest of the step. The model's place has moved on."""


def require_usable_masks(masks: np.ndarray) -> None:
    """Raise a ``ValueError`` if next to none of many masks allows anything."""
    if masks.any(-1).mean() < 0.01:
        raise ValueError("The action masks rule out every action. They must be 1 or True for each that is allowed.")


class Collector:
    """
    Steps an env for an algorithm.

    :param model: One of ours. As in SB3 it holds the place in the episodes, which is so saved with it.
    :param env: Its env
    """

    def __init__(self, model: Any, env: VecEnv):
        self.model, self.env, self.endings = model, env, Endings(model.policy.layout, env)

    def play(self, recorder: Recorder, callback: BaseCallback) -> bool:
        """Return False if a callback stopped it. Callbacks read its variables, so SB3's keep their names."""
        model, env, read_masks = self.model, self.env, self._mask_reader()
        policy, layout = model.policy, model.policy.layout
        reward_scaler = next((wrapper for wrapper in normalisers_of(env) if wrapper.norm_reward), None)
        layout.require_finite(model._last_obs, "after a reset")
        del self  # For callbacks that name stays the model's

        for n_steps in recorder.steps():
            if model.use_sde and (n_steps == 0 or (model.sde_sample_freq > 0 and n_steps % model.sde_sample_freq == 0)):
                with model.randomness.lent(), th.no_grad():
                    policy.reset_noise(env.num_envs)
            choices, state = recorder.act(n_steps, read_masks)
            clipped_actions = policy.actions.to_env(choices)

            new_obs, rewards, dones, infos = env.step(clipped_actions)
            if getattr(rewards, "dtype", np.dtype(int)).kind != "f":  # So that a callback can add a bonus
                rewards = np.array(rewards, np.float64)
            model.num_timesteps += env.num_envs
            layout.require_finite(new_obs, "after a step")
            recorder.note_rewards(n_steps, rewards, rewards if reward_scaler is None else reward_scaler.old_reward)
            callback.update_locals(recorder.variables | locals())
            going_on = callback.on_step()
            model._update_info_buffer(infos, dones)
            model._last_obs, model._last_episode_starts, model._last_state = new_obs, dones, state
            recorder.store(n_steps, rewards, dones, infos)
            if not going_on:
                return False
        return True

    def _mask_reader(self) -> MaskReader:
        """It notes if later callers will have to pass some."""
        policy, ask = self.model.policy, mask_reader(self.env)
        actions, needed = policy.actions, policy.expects_masks
        if ask is None:
            policy.trained_with_masks.zero_()
            return actions.masks

        def read(arrays: Arrays) -> np.ndarray | None:
            nonlocal needed
            if (given := ask()) is None:
                return actions.masks(arrays)
            masks = actions.check_masks(given, self.env.num_envs)
            if not needed and not np.array_equal(masks, actions.masks(arrays)):
                needed = bool(policy.trained_with_masks.fill_(1))
            return masks

        return read
