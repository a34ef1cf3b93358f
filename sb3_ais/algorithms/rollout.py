"""The rollout loop."""

from abc import abstractmethod
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_ais.algorithms.buffer import SequenceBuffer, discounted_sums
from sb3_ais.algorithms.model import AISModel
from sb3_ais.layout import require_finite
from sb3_ais.networks.acting import make_actor

#: The critic's unit follows the size of the returns over about this many rollouts.
SCALE_MEMORY = 20
#: Summaries wait for the critic until there are this many, or the rollout ends.
SCORING_BLOCK = 4096


class RolloutLoop(AISModel):
    """Collects experience. A step runs only the memory and the actor; the rest is computed in large batches."""

    @abstractmethod
    def _fill_targets(self, buffer: SequenceBuffer, action_values: np.ndarray, bootstraps: np.ndarray) -> None:
        """Fill the buffer's returns and advantages. See ``SequenceBuffer.compute_returns``."""

    def _setup_learn(
        self, total_timesteps: int, callback: Any = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> tuple[int, BaseCallback]:
        if reset_num_timesteps or self._last_obs is None or self._last_state is None:
            self._last_obs = None
            self._last_state, self._running_returns = self.policy.initial_state(self.n_envs).cpu().numpy(), 0.0
        elif len(self._last_state) != self.n_envs:
            raise ValueError(
                f"The model was saved in the middle of {len(self._last_state)} episodes, and there are now "
                f"{self.n_envs} envs: load it with force_reset=True."
            )
        return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)

    def _tensor(self, array: np.ndarray) -> th.Tensor:
        return th.as_tensor(array, device=self.device)

    def collect_rollouts(  # type: ignore[override]
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: SequenceBuffer, n_rollout_steps: int
    ) -> bool:
        """Fill the buffer. Return False if a callback stopped the training."""
        policy, buffer, layout = self.policy, rollout_buffer, self.policy.layout
        policy.set_training_mode(False)
        if buffer.full:
            # Only now, so that the last update saw the inputs just as the actor did.
            for rows in buffer.blocks():
                policy.observe(policy.tensors(buffer.observations_at(rows)))
        buffer.reset()
        callback.on_rollout_start()
        ask_for_masks = self._asks_env_for_masks(env)
        if ask_for_masks:
            self._trained_with_masks = policy.expects_masks = True
        layout.require_finite(self._last_obs, "after a reset")
        actor, scorer = make_actor(policy, self._rng, self._generator), _Scorer(self, buffer)

        for n_steps in range(n_rollout_steps):
            if self.use_sde and (n_steps == 0 or (self.sde_sample_freq > 0 and n_steps % self.sde_sample_freq == 0)):
                with self._own_randomness(), th.no_grad():
                    policy.reset_noise(env.num_envs)
            arrays = buffer.store_observation(n_steps, self._last_obs)
            buffer.episode_starts[n_steps] = self._last_episode_starts
            if n_steps % buffer.bptt_steps == 0:
                buffer.states[n_steps // buffer.bptt_steps] = self._last_state
            masks = policy.masks_for(arrays, env.env_method("action_masks") if ask_for_masks else None, env.num_envs)
            if masks is not None:
                buffer.store_field("action_masks", n_steps, masks)
            actions, summary, state = actor(arrays, self._last_state, masks)
            buffer.store_field("actions", n_steps, actions)
            clipped_actions = policy.actions.to_env(actions)

            new_obs, rewards, dones, infos = env.step(clipped_actions)
            self.num_timesteps += env.num_envs
            layout.require_finite(new_obs, "after a step")
            # Before callbacks run, so that a training-only bonus changes the returns and nothing else.
            buffer.reward_targets[n_steps] = rewards
            callback.update_locals(locals())
            going_on = callback.on_step()
            buffer.rewards[n_steps], buffer.dones[n_steps] = rewards, dones
            self._update_info_buffer(infos, dones)

            scorer.add_step(summary)
            if np.count_nonzero(dones):
                for index in dones.nonzero()[0].tolist():
                    terminal = infos[index].get("terminal_observation")
                    if terminal is None:
                        raise ValueError("The VecEnv ended an episode without giving info['terminal_observation'].")
                    layout.require_finite(terminal, "at the end of an episode")
                    row = buffer.store_terminal(n_steps, index, terminal)
                    if infos[index].get("TimeLimit.truncated"):
                        scorer.add_cut(row, state[index])
                state[buffer.dones[n_steps]] = 0
            self._last_obs, self._last_episode_starts, self._last_state = new_obs, dones, state
            if not going_on:
                return False

        require_finite(buffer.reward_targets, "reward", "after a step")
        require_finite(buffer.rewards, "reward", "after a callback changed it")
        buffer.store_observation(n_rollout_steps, self._last_obs)
        for index in np.flatnonzero(~buffer.dones[-1]).tolist():
            scorer.add_cut((n_rollout_steps - 1) * env.num_envs + index, self._last_state[index])
        action_values, bootstraps = scorer.finish()
        growth = self._rescale_values(buffer)
        buffer.values *= growth
        self._fill_targets(buffer, growth * action_values, growth * bootstraps)
        buffer.full = True
        callback.update_locals(locals())
        callback.on_rollout_end()
        return True

    def _rescale_values(self, buffer: SequenceBuffer) -> float:
        """Set the critic's unit to the typical size of a discounted sum of rewards. Return the factor of the change."""
        if not self.normalize_value:
            return 1.0
        sums = discounted_sums(buffer.rewards, self.gamma * ~buffer.episode_starts, self._running_returns)
        self._running_returns = sums[-1].copy()
        self._n_rollouts += 1
        self._return_square += (np.square(sums).mean() - self._return_square) / min(self._n_rollouts, SCALE_MEMORY)
        if self._return_square < 1e-60:
            return 1.0
        before = self.policy.value_scale.item()
        return self.policy.value_scale.fill_(self._return_square**0.5).item() / before


class _Scorer:
    """Fills in a rollout's values and log-probabilities, many steps at a time."""

    def __init__(self, model: RolloutLoop, buffer: SequenceBuffer):
        self.model, self.buffer = model, buffer
        self.summaries: list[Any] = []
        self.done = 0
        self.cuts: dict[int, np.ndarray] = {}
        self.action_values, self.bootstraps = np.zeros((2, *buffer.values.shape), np.float32)

    def add_step(self, summary: Any) -> None:
        self.summaries.append(summary)
        if len(self.summaries) * self.buffer.n_envs >= SCORING_BLOCK:
            self._score()

    def add_cut(self, row: int, state: np.ndarray) -> None:
        """Note a step after which the episode went on, or could have, and the state that followed it."""
        self.cuts[row] = state.copy()

    @th.no_grad()
    def _score(self) -> None:
        policy, buffer = self.model.policy, self.buffer
        steps = slice(self.done, self.done + len(self.summaries))
        fields = {name: self.model._tensor(field[steps]).flatten(0, 1) for name, field in buffer.fields.items()}
        z, critic = (self.model._tensor(np.concatenate(parts)) for parts in zip(*self.summaries, strict=True))
        log_probs = policy.score(z, fields["actions"], fields.get("action_masks")).log_prob
        values, action_values = policy.appraise(critic, policy.actions.encode(fields["actions"]))
        for store, result in (
            (buffer.log_probs, log_probs),
            (buffer.values, values),
            (self.action_values, action_values),
        ):
            store[steps] = result.view(-1, buffer.n_envs).cpu().numpy()
        self.summaries, self.done = [], steps.stop

    @th.no_grad()
    def finish(self) -> tuple[np.ndarray, np.ndarray]:
        """Return Q at every step, and the value of what followed each cut."""
        policy = self.model.policy
        if self.summaries:
            self._score()
        for rows in self.buffer.blocks(np.array(list(self.cuts), np.int64)):
            following = policy.tensors(self.buffer.next_observations_at(rows))
            summary, _ = policy.step(following, self.model._tensor(np.stack([self.cuts[row] for row in rows])))
            self.bootstraps.flat[rows] = policy.appraise(summary.critic)[0].cpu().numpy()
        return self.action_values, self.bootstraps
