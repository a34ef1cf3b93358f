"""Filling a replay."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import TrainFreq
from stable_baselines3.common.utils import should_collect_more_steps
from stable_baselines3.common.vec_env import VecEnv

from sb3_ais import backends
from sb3_ais.data.replay import SHOWN, START, Replay
from sb3_ais.layout import Arrays, require_finite
from sb3_ais.networks.actions import BoxActions
from sb3_ais.networks.memory import erase
from sb3_ais.networks.normaliser import Normaliser
from sb3_ais.training.collector import Collector, MaskReader


def repeatable(env: VecEnv | None) -> Normaliser:
    """What of a ``VecNormalize``'s work a replay undoes, to do it again with the statistics of the day."""
    normaliser = Normaliser.of(env)
    return Normaliser(reward_unit=normaliser.reward_unit) if normaliser.obstacle else normaliser


def arrays_of(model: Any, observation: Any) -> Arrays:
    """Copy the envs' observations."""
    return {key: np.array(part) for key, part in model.policy.layout.split(observation).items()}


class ReplayRecorder:
    """
    A ``Recorder`` for the steps between two updates.

    :param collector: That of an algorithm which has ``_on_step`` and ``_on_episode_end``
    :param replay: Where the steps go
    :param train_freq: How many to take
    :param action_noise: Added to the actions of a ``Box``
    :param learning_starts: Until so many steps the actions of an untrained model are random
    """

    def __init__(
        self, collector: Collector, replay: Replay, train_freq: TrainFreq, action_noise: Any, learning_starts: int
    ):
        self.model, self.env, self.endings, self.replay = collector.model, collector.env, collector.endings, replay
        self.train_freq, self.action_noise, self.learning_starts = train_freq, action_noise, learning_starts
        policy = self.model.policy
        self.answerer = backends.select(policy, self.model.backend).make_answerer(policy)
        self.arrays, self.n_steps, self.n_episodes = arrays_of(self.model, self.model._last_obs), 0, 0
        self.variables: dict[str, Any] = {"replay_buffer": replay, "train_freq": train_freq}
        self.variables |= {"action_noise": action_noise, "learning_starts": learning_starts}

    def steps(self) -> Iterator[int]:
        while should_collect_more_steps(self.train_freq, self.n_steps, self.n_episodes):
            yield self.n_steps

    def _explored(self, choices: th.Tensor, masks: Any) -> th.Tensor:
        model, kind, generator = self.model, self.model.policy.actions, self.model.randomness.generator
        knows_nothing = model.num_timesteps < self.learning_starts and not model._n_updates
        if knows_nothing and not (model.use_sde and model.use_sde_at_warmup):
            if isinstance(kind, BoxActions):
                choices = th.empty_like(choices).uniform_(-1, 1, generator=generator)
            else:
                even = th.zeros(len(choices), model.policy.action_net.out_features, device=choices.device)
                choices = kind.choose(even, masks, False, generator)
        if self.action_noise is not None:
            noise = choices.new_tensor(self.action_noise()).reshape(len(choices), -1)
            if noise.shape[1] not in (1, choices.shape[1]):
                raise ValueError(f"The action_noise has {noise.shape[1]} entries, and an action {choices.shape[1]}.")
            choices = (choices + noise).clamp(-1, 1)
        return choices

    @th.inference_mode()
    def act(self, step: int, read_masks: MaskReader) -> tuple[np.ndarray, Any]:
        model, policy, generator = self.model, self.model.policy, self.model.randomness.generator
        device, starts, allowed = policy.device, model._last_episode_starts, read_masks(self.arrays)
        masks = None if allowed is None else th.tensor(allowed, device=device)
        observation, state = policy.ais.tensors(self.arrays), th.as_tensor(model._last_state, device=device)
        if starts.any():
            state = erase(state, th.tensor(starts, device=device))
        if self.answerer and not self.answerer.tape.has_moved():
            outputs, state = self.answerer(observation, state)
            choices = policy._pick(outputs, None, masks, False, generator)
        else:
            choices, _, state = policy.decide(observation, state, masks, False, generator)
        choices = self._explored(choices, masks)
        self.choices, self.forbidden = choices.numpy(force=True), None if allowed is None else ~allowed
        actions = policy.actions.to_env(self.choices)
        self.variables.update(actions=actions, buffer_actions=self.choices, num_collected_steps=step + 1)
        self.variables.update(num_collected_episodes=self.n_episodes, action_masks=allowed)
        return self.choices, policy.ais.remember(state, choices).numpy(force=True)

    def note_rewards(self, step: int, rewards: np.ndarray, own: np.ndarray) -> None:
        self.given, self.own = rewards.copy(), np.array(own, np.float32)
        require_finite(self.own, "reward", "after a step")

    def _last_observations(self, ended: np.ndarray, cut: np.ndarray, infos: Any, after: Arrays) -> tuple[Arrays, Any]:
        """What followed each env's step, and the flags of that."""
        endings, arrays = self.endings, {key: part.copy() for key, part in after.items()}
        endings.clear()
        for env in ended.tolist():
            endings.add(env, infos[env].get("terminal_observation"))
        flags = np.full(len(cut), SHOWN, np.uint8)
        flags[ended] = 0
        if envs := endings.rows:
            around = ({key: part[envs] for key, part in each.items()} for each in (self.arrays, after))
            sound, last = endings.believed(cut[envs], *around)
            flags[sound] = SHOWN
            for key, part in last.items():
                arrays[key][sound] = part
        return arrays, flags

    def store(self, step: int, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]) -> None:
        model, replay, normaliser, bonuses = self.model, self.replay, repeatable(self.env), None
        if (rewards != self.given).any():
            bonuses = ((rewards - self.given) * normaliser.reward_unit).astype(np.float32)
            require_finite(bonuses, "reward", "after a callback changed it")
        after, dones, state = arrays_of(model, model._last_obs), np.asarray(dones, bool), model._last_state
        ended, cut = dones.nonzero()[0], np.zeros(len(dones), bool)
        cut[ended] = [infos[env].get("TimeLimit.truncated", False) for env in ended]
        following, flags = self._last_observations(ended, cut, infos, after) if len(ended) else (after, SHOWN)
        replay.add(self.choices, self.own, dones & ~cut, bonuses=bonuses, forbidden=self.forbidden)
        replay.show(normaliser.undo(following), flags, state)
        if len(ended):
            replay.show(normaliser.undo(after), START | SHOWN, state, ended)
        self.arrays, self.n_steps, self.n_episodes = after, step + 1, self.n_episodes + len(ended)
        model._on_step()
        for env in ended.tolist():
            if self.action_noise is not None:
                self.action_noise.reset(**({"indices": [env]} if len(dones) > 1 else {}))
            model._on_episode_end()
