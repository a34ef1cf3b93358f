"""The rollout loop."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_ais.algorithms.buffer import SequenceBuffer
from sb3_ais.algorithms.callback_locals import WithRolloutLocals
from sb3_ais.algorithms.endings import Endings
from sb3_ais.algorithms.model import AISModel
from sb3_ais.algorithms.return_scale import ReturnScale
from sb3_ais.algorithms.scoring import Scorer
from sb3_ais.envs.masks import mask_reader
from sb3_ais.layout import Arrays, require_finite
from sb3_ais.networks.acting import make_actor
from sb3_ais.networks.normaliser import Normaliser, normalisers_of


class RolloutLoop(AISModel):
    """Collects experience. A step runs only the memory and the actor; the rest is computed in large batches."""

    _endings: Endings | None = None

    @abstractmethod
    def _fill_targets(self, buffer: SequenceBuffer, action_values: np.ndarray, bootstraps: np.ndarray) -> None:
        """Fill the buffer's returns and advantages. See ``SequenceBuffer.compute_returns``."""

    def _setup_learn(
        self, total_timesteps: int, callback: Any = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> tuple[int, BaseCallback]:
        self.policy.check_overrides()
        if reset_num_timesteps or self._last_obs is None or self._last_state is None:
            self._last_obs = None
            self._last_state = self.policy.initial_state(self.n_envs).cpu().numpy()
            self._return_scale = replace(self._return_scale, sums=0.0)
        elif len(self._last_state) != self.n_envs:
            raise ValueError(
                f"The model was saved in the middle of {len(self._last_state)} episodes, and there are now "
                f"{self.n_envs} envs: load it with force_reset=True."
            )
        total_timesteps, callback = super()._setup_learn(
            total_timesteps, callback, reset_num_timesteps, *args, **kwargs
        )
        return total_timesteps, WithRolloutLocals(callback)

    def _tensor(self, array: np.ndarray) -> th.Tensor:
        return th.as_tensor(array, device=self.device)

    def collect_rollouts(  # type: ignore[override]
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: SequenceBuffer, n_rollout_steps: int
    ) -> bool:
        """Fill the buffer. Return False if a callback stopped the training."""
        policy, buffer, layout = self.policy, rollout_buffer, self.policy.layout
        policy.set_training_mode(False)
        # Only now, so that the last update saw the inputs just as the actor did. Numbers that have no statistics yet
        # are hidden from the first rollout, which would else depend on their units.
        statistics = policy.input_statistics()
        blind = any(part.blank for part in statistics)
        for part in statistics:
            part.settle()
        buffer.reset()
        callback.on_rollout_start()
        if self._endings is None or self._endings.venv is not env:
            self._endings = Endings(layout, env)
        endings, read_masks = self._endings, self._mask_reader(env)
        endings.clear()
        reward_scaler = next((wrapper for wrapper in normalisers_of(env) if wrapper.norm_reward), None)
        layout.require_finite(self._last_obs, "after a reset")
        actor, scorer = make_actor(policy, self._rng, self._generator), Scorer(policy, buffer)

        for n_steps in range(n_rollout_steps):
            if self.use_sde and (n_steps == 0 or (self.sde_sample_freq > 0 and n_steps % self.sde_sample_freq == 0)):
                with self._own_randomness(), th.no_grad():
                    policy.reset_noise(env.num_envs)
            arrays = buffer.store_observation(n_steps, self._last_obs)
            buffer.episode_starts[n_steps] = self._last_episode_starts
            buffer.store_state(n_steps, self._last_state)
            masks = read_masks(arrays)
            if masks is not None:
                buffer.store_field("action_masks", n_steps, masks)
            choices, summary, state = actor(arrays, self._last_state, masks)
            buffer.store_field("choices", n_steps, choices)
            clipped_actions = policy.actions.to_env(choices)

            new_obs, rewards, dones, infos = env.step(clipped_actions)
            self.num_timesteps += env.num_envs
            layout.require_finite(new_obs, "after a step")
            # Before callbacks run, so that a training-only bonus changes the returns and nothing else.
            buffer.reward_targets[n_steps] = rewards if reward_scaler is None else reward_scaler.old_reward
            callback.update_locals(locals())
            going_on = callback.on_step()
            buffer.rewards[n_steps], buffer.dones[n_steps], buffer.pos = rewards, dones, n_steps + 1
            self._update_info_buffer(infos, dones)

            for index in buffer.dones[n_steps].nonzero()[0].tolist():
                endings.add(n_steps * env.num_envs + index, infos[index].get("terminal_observation"))
                buffer.truncated[n_steps, index] = infos[index].get("TimeLimit.truncated", False)
            scorer.add_step(summary, state)
            self._last_obs, self._last_episode_starts, self._last_state = new_obs, dones, state
            if not going_on:
                return False

        require_finite(buffer.reward_targets, "reward", "after a step")
        buffer.store_observation(n_rollout_steps, self._last_obs)
        buffer.store_endings(endings)
        for rows in buffer.blocks() if statistics else ():
            policy.observe(policy.tensors(buffer.observations_at(rows)))
        if blind:
            for part in statistics:
                part.settle()
            scorer = Scorer(policy, buffer)
            self._last_state = scorer.replay()
        scorer.bootstrap()
        policy.normaliser = Normaliser.of(env)
        buffer.fill_targets = partial(self._rescale_and_fill, buffer, self._return_scale)
        buffer.fill_targets()
        buffer.full = True
        callback.update_locals(locals())
        callback.on_rollout_end()
        return True

    def _mask_reader(self, env: VecEnv) -> Callable[[Arrays], np.ndarray | None]:
        """A function from observations to the masks to obey. It notes if later callers will have to pass some."""
        policy, ask = self.policy, mask_reader(env)
        if ask is None:
            policy.expects_masks = False
            return policy.masks_in
        needed = policy.expects_masks

        def read(arrays: Arrays) -> np.ndarray | None:
            nonlocal needed
            masks = policy.masks_for(arrays, ask(), env.num_envs)
            if not needed and masks is not None and not np.array_equal(masks, policy.masks_in(arrays)):
                needed = policy.expects_masks = True
            return masks

        return read

    def _rescale_and_fill(self, buffer: SequenceBuffer, scale_before: ReturnScale) -> None:
        """Set the critic's unit to the typical size of a return, and fill the returns and advantages."""
        require_finite(buffer.rewards, "reward", "after a callback changed it")
        if self.normalize_value:
            self._return_scale = scale_before.after(buffer.rewards, self.gamma * ~buffer.episode_starts)
            if self._return_scale.square:
                before = self.policy.value_scale.item()
                growth = self.policy.value_scale.fill_(self._return_scale.lasting).item() / before
                for estimates in (buffer.values, buffer.action_values, buffer.bootstraps):
                    estimates *= np.float64(growth)
        self._fill_targets(buffer, buffer.action_values, buffer.bootstraps)
