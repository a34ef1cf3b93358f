"""Filling a rollout, estimates included."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_ais import backends
from sb3_ais.backends.reference import Actor
from sb3_ais.data.rollout import Rollout
from sb3_ais.data.sequences import as_array
from sb3_ais.layout import require_finite
from sb3_ais.networks.ais import AIS
from sb3_ais.networks.encoders import input_statistics, observe_inputs
from sb3_ais.networks.normaliser import Normaliser
from sb3_ais.threads import few_threads
from sb3_ais.training.collector import Collector, MaskReader, require_usable_masks
from sb3_ais.training.scoring import Scorer


class RolloutRecorder:
    """A ``Recorder`` for one rollout."""

    def __init__(self, collector: Collector, buffer: Rollout):
        self.model, self.endings, self.buffer = collector.model, collector.endings, buffer
        self.scorer = Scorer(self._make_actor(), buffer)
        self.variables = {"rollout_buffer": buffer, "n_rollout_steps": buffer.buffer_size, "scorer": self.scorer}

    def _make_actor(self) -> Any:
        policy, randomness = self.model.policy, self.model.randomness
        return backends.select(policy, self.model.backend).make_actor(policy, randomness.rng, randomness.generator)

    def steps(self) -> Iterable[int]:
        return range(self.buffer.buffer_size)

    def act(self, step: int, read_masks: MaskReader) -> tuple[np.ndarray, Any]:
        model, buffer = self.model, self.buffer
        arrays = buffer.store_observation(step, model._last_obs)
        buffer.episode_starts[step] = model._last_episode_starts
        buffer.store_state(step, model._last_state)
        masks = read_masks(arrays)
        if masks is not None:
            buffer.store_field("action_masks", step, masks)
        choices, state = self.scorer.actor.act(arrays, model._last_state, buffer.episode_starts[step], masks)
        buffer.store_field("choices", step, choices)
        self.variables.update(arrays=arrays, masks=masks)
        return choices, state

    def note_rewards(self, step: int, rewards: np.ndarray, own: np.ndarray) -> None:
        self.buffer.reward_targets[step] = own

    def store(self, step: int, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]) -> None:
        buffer, scorer = self.buffer, self.scorer
        buffer.rewards[step], buffer.dones[step], buffer.pos = rewards, dones, step + 1
        for index in buffer.dones[step].nonzero()[0].tolist():
            self.endings.add(step * buffer.n_envs + index, infos[index].get("terminal_observation"))
            buffer.truncated[step, index] = infos[index].get("TimeLimit.truncated", False)
        scorer.add_step(step, self.model._last_state)
        if scorer.actor.is_stale():  # A callback has changed the weights
            scorer.catch_up()
            scorer.actor = self._make_actor()


def _inputs(ais: AIS, buffer: Rollout, rows: np.ndarray) -> Any:
    if ais.changes.size:
        return ais.inputs_to_observe(buffer.sequences(rows[:, None], ais.device))
    return ais.tensors(buffer.observations_at(rows))


@few_threads(True)
def _go_over(model: Any, buffer: Rollout) -> None:
    """Go through the rollout's steps again, as the policy sees them now."""
    scorer, state = Scorer(Actor(model.policy), buffer), buffer.states[0]
    for step, choices in enumerate(buffer.choices):
        buffer.store_state(step, state)
        arrays = buffer.observations_at(step * buffer.n_envs + np.arange(buffer.n_envs))
        masks = buffer.fields["action_masks"][step] if "action_masks" in buffer.fields else None
        _, state = scorer.actor.act(arrays, state, buffer.episode_starts[step], masks, choices)
        scorer.add_step(step, state)
    scorer.finish()
    model._last_state = as_array(state)


def fill_rollout(collector: Collector, buffer: Rollout, callback: BaseCallback) -> bool:
    """Fill a rollout, and gather its observations into the statistics. Return False if a callback stopped it."""
    model, policy = collector.model, collector.model.policy
    policy.set_training_mode(False)
    # Only now, so that the last update saw the inputs just as the actor did. Numbers that have no statistics yet
    # are hidden from the first rollout, which would else depend on their units.
    statistics = [part for parts in input_statistics(policy).values() for part in parts]
    blind = any(part.blank for part in statistics)
    for part in statistics:
        part.settle()
    buffer.reset()
    collector.endings.clear()
    callback.on_rollout_start()
    recorder = RolloutRecorder(collector, buffer)
    if not collector.play(recorder, callback):
        return False
    require_finite(buffer.reward_targets, "reward", "after a step")
    buffer.store_observation(buffer.buffer_size, model._last_obs)
    buffer.store_endings(collector.endings)
    if "action_masks" in buffer.fields:
        require_usable_masks(buffer.fields["action_masks"])
    if statistics:
        observe_inputs(policy, (_inputs(policy.ais, buffer, rows) for rows in buffer.blocks()), blind)
    if blind:
        _go_over(model, buffer)
    else:
        recorder.scorer.finish()
    policy.ais.normaliser = Normaliser.of(collector.env)
    return True
