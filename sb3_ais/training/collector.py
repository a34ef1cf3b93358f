"""The one loop over an env."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_ais import backends
from sb3_ais.backends.reference import Actor
from sb3_ais.data.endings import Endings
from sb3_ais.data.rollout import Rollout
from sb3_ais.data.sequences import as_array
from sb3_ais.envs.masks import mask_reader
from sb3_ais.layout import Arrays, require_finite
from sb3_ais.networks.encoders import input_statistics, observe_inputs
from sb3_ais.networks.normaliser import Normaliser, normalisers_of
from sb3_ais.threads import few_threads
from sb3_ais.training.scoring import Scorer


class Collector:
    """
    Fills rollouts, estimates included.

    :param model: An algorithm of ours. As in SB3 it holds the place in the episodes, which is so saved with it.
    :param env: Its env
    """

    def __init__(self, model: Any, env: VecEnv):
        self.model, self.env, self.endings = model, env, Endings(model.policy.layout, env)

    def collect(self, rollout_buffer: Rollout, callback: BaseCallback) -> bool:
        """Fill a rollout, and gather its observations into the statistics. Return False if a callback stopped it."""
        policy, buffer = self.model.policy, rollout_buffer
        policy.set_training_mode(False)
        # Only now, so that the last update saw the inputs just as the actor did. Numbers that have no statistics yet
        # are hidden from the first rollout, which would else depend on their units.
        statistics = [part for parts in input_statistics(policy).values() for part in parts]
        blind = any(part.blank for part in statistics)
        for part in statistics:
            part.settle()
        buffer.reset()
        self.endings.clear()
        callback.on_rollout_start()
        scorer = Scorer(self._make_actor(), buffer)
        if not self._play(buffer, callback, scorer):
            return False
        require_finite(buffer.reward_targets, "reward", "after a step")
        buffer.store_observation(buffer.buffer_size, self.model._last_obs)
        buffer.store_endings(self.endings)
        if "action_masks" in buffer.fields and buffer.fields["action_masks"].any(2).mean() < 0.01:
            raise ValueError("The action masks rule out every action. They must be 1 or True for each that is allowed.")
        if statistics:
            observe_inputs(policy, (self._inputs(buffer, rows) for rows in buffer.blocks()), blind)
        if blind:
            self._replay(buffer)
        else:
            scorer.finish()
        policy.ais.normaliser = Normaliser.of(self.env)
        return True

    def _inputs(self, buffer: Rollout, rows: np.ndarray) -> Any:
        ais = self.model.policy.ais
        if ais.changes.size:
            return ais.inputs_to_observe(buffer.sequences(rows[:, None], ais.device))
        return ais.tensors(buffer.observations_at(rows))

    def _make_actor(self) -> Any:
        model, randomness = self.model, self.model.randomness
        return backends.select(model.policy, model.backend).make_actor(
            model.policy, randomness.rng, randomness.generator
        )

    def _play(self, rollout_buffer: Rollout, callback: BaseCallback, scorer: Scorer) -> bool:
        """The loop itself. Callbacks read its variables, so those that SB3 has keep their names."""
        model, env, endings, buffer = self.model, self.env, self.endings, rollout_buffer
        policy, layout, randomness = model.policy, model.policy.layout, model.randomness
        n_rollout_steps, read_masks = buffer.buffer_size, self._mask_reader()
        reward_scaler = next((wrapper for wrapper in normalisers_of(env) if wrapper.norm_reward), None)
        layout.require_finite(model._last_obs, "after a reset")
        make_actor = self._make_actor
        del self  # For callbacks that name stays the model's

        for n_steps in range(n_rollout_steps):
            if model.use_sde and (n_steps == 0 or (model.sde_sample_freq > 0 and n_steps % model.sde_sample_freq == 0)):
                with randomness.lent(), th.no_grad():
                    policy.reset_noise(env.num_envs)
            arrays = buffer.store_observation(n_steps, model._last_obs)
            buffer.episode_starts[n_steps] = model._last_episode_starts
            buffer.store_state(n_steps, model._last_state)
            masks = read_masks(arrays)
            if masks is not None:
                buffer.store_field("action_masks", n_steps, masks)
            choices, state = scorer.actor.act(arrays, model._last_state, buffer.episode_starts[n_steps], masks)
            buffer.store_field("choices", n_steps, choices)
            clipped_actions = policy.actions.to_env(choices)

            new_obs, rewards, dones, infos = env.step(clipped_actions)
            if getattr(rewards, "dtype", np.dtype(int)).kind != "f":  # So that a callback can add a bonus
                rewards = np.array(rewards, np.float64)
            model.num_timesteps += env.num_envs
            layout.require_finite(new_obs, "after a step")
            # Before callbacks run, so that a training-only bonus changes the returns and nothing else.
            buffer.reward_targets[n_steps] = rewards if reward_scaler is None else reward_scaler.old_reward
            callback.update_locals(locals())
            going_on = callback.on_step()
            buffer.rewards[n_steps], buffer.dones[n_steps], buffer.pos = rewards, dones, n_steps + 1
            model._update_info_buffer(infos, dones)

            for index in buffer.dones[n_steps].nonzero()[0].tolist():
                endings.add(n_steps * env.num_envs + index, infos[index].get("terminal_observation"))
                buffer.truncated[n_steps, index] = infos[index].get("TimeLimit.truncated", False)
            scorer.add_step(n_steps, state)
            if scorer.actor.is_stale():  # A callback has changed the weights
                scorer.catch_up()
                scorer.actor = make_actor()
            model._last_obs, model._last_episode_starts, model._last_state = new_obs, dones, state
            if not going_on:
                return False
        return True

    @few_threads(True)
    def _replay(self, buffer: Rollout) -> None:
        """Go through the rollout's steps again, as the policy sees them now."""
        scorer, state = Scorer(Actor(self.model.policy), buffer), buffer.states[0]
        for step, choices in enumerate(buffer.choices):
            buffer.store_state(step, state)
            arrays = buffer.observations_at(step * buffer.n_envs + np.arange(buffer.n_envs))
            masks = buffer.fields["action_masks"][step] if "action_masks" in buffer.fields else None
            _, state = scorer.actor.act(arrays, state, buffer.episode_starts[step], masks, choices)
            scorer.add_step(step, state)
        scorer.finish()
        self.model._last_state = as_array(state)

    def _mask_reader(self) -> Callable[[Arrays], np.ndarray | None]:
        """A function from observations to the masks to obey. It notes if later callers will have to pass some."""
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
