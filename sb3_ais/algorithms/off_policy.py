"""What the algorithms that learn from replay share: the replay, a slow copy of the policy, and the updates."""

import copy
import io
import math
import os
import pickle
from abc import abstractmethod
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import psutil
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.save_util import load_from_pkl
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv

from sb3_ais import backends
from sb3_ais._checks import count, flag, number
from sb3_ais.algorithms import replay_settings, settings
from sb3_ais.algorithms.base import AISAlgorithm
from sb3_ais.algorithms.lessons import ReplayLesson
from sb3_ais.data.replay import Replay, require_room
from sb3_ais.networks.migration import FORMAT_VERSION
from sb3_ais.networks.moments import FENCE
from sb3_ais.networks.normaliser import Normaliser
from sb3_ais.networks.scaling import WITNESSES
from sb3_ais.saving import replace_safely
from sb3_ais.training.course import Course
from sb3_ais.training.reader import Reader
from sb3_ais.training.replays import ReplayRecorder, arrays_of, repeatable
from sb3_ais.training.targets import Targets

#: The statistics take in new steps once those are this share of all, and this many at least or at most.
FRESH_SHARE, LEAST_FRESH, MOST_FRESH = 0.25, 64, 1024


class AISOffPolicy(AISAlgorithm, OffPolicyAlgorithm):  # type: ignore[misc]
    """A subclass supplies the objective, and says when the slow copy follows. ``AISSAC`` documents the arguments."""

    #: What ``"auto"`` gives: the transitions between updates, and per gradient step
    auto_steps: ClassVar[tuple[int, float]]
    #: The step size that it starts from
    first_rate: ClassVar[float]
    #: The weight of the cloning term in ``learn_offline``, and in ``imitate``
    cloning_weights: ClassVar[tuple[float, float]]

    policy: Any
    replay_buffer: Any
    train_freq: Any
    burn_in: int
    #: The largest sizes that rewards have had, rising
    _largest_rewards: tuple[float, ...] = ()

    def _check_settings(self) -> None:
        self._left_to_us = replay_settings.settle(self)
        self._return_scale = replace(self._return_scale, memory=math.inf)

    def _setup_model(self) -> None:
        loading = "_saved_randomness" in vars(self)
        super()._setup_model()
        groups: dict[str, list[th.nn.Parameter]] = {"ais": [], "critics": [], "others": []}
        for name, parameter in self.policy.named_parameters():
            groups.get(name.partition(".")[0], groups["others"]).append(parameter)
        self.policy.make_optimizer([{"params": group} for group in groups.values() if group], self.lr_schedule(1))
        if self.use_sde:  # SB3's first noise has gradients, and cannot be copied
            with th.no_grad():
                self.policy.reset_noise()
        #: The slow copy, whose values are the targets
        self.target_policy = copy.deepcopy(self.policy).requires_grad_(False).eval()
        if not loading:  # A model that is only to act may be on a smaller machine
            self._make_replay()

    def _make_buffer(self) -> None:
        self.replay_buffer = None

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        replay, n_envs = self.replay_buffer, getattr(env, "num_envs", 1)
        if replay is not None and replay.n_added and replay.n_envs != n_envs:
            raise ValueError(f"The replay holds the steps of {replay.n_envs} envs, and cannot go on with {n_envs}.")
        super().set_env(env, force_reset)

    def _make_replay(self, size: Any = None) -> None:
        policy, memory = self.policy, psutil.virtual_memory().total
        cls: Any = self.replay_buffer_class or Replay
        row = cls.row_bytes(policy.layout, self.action_space, sum(policy.state_sizes))
        size = size or self.buffer_size
        size = min(replay_settings.BUFFER_SIZE, int(memory / 4 / row)) if size == settings.AUTO else size
        require_room(size, row, "lower buffer_size")
        form = policy.layout, self.action_space, self.n_envs, sum(policy.state_sizes)
        self.replay_buffer = cls(size, *form, **self.replay_buffer_kwargs)

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer", "target_policy"], []

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_log_interval"]

    def set_parameters(self, load_path_or_dict: Any, *args: Any, **kwargs: Any) -> None:
        """As in SB3. If only the policy is given, its slow copy becomes the same."""
        super().set_parameters(load_path_or_dict, *args, **kwargs)
        if isinstance(load_path_or_dict, dict) and "target_policy" not in load_path_or_dict:
            self._follow(1.0)
        unit = self.policy.value_scale.item() * self.policy.ais.normaliser.reward_unit
        if not math.isclose(unit, self._return_scale.lasting, rel_tol=0.01):  # The critics came with their own
            self._return_scale = replace(self._return_scale, square=unit**2, full_square=unit**2, n_rollouts=1)

    def save_replay_buffer(self, path: str | os.PathLike[str] | io.BufferedIOBase) -> None:
        """Save as SB3 does. If that fails or is interrupted, a file that was already at ``path`` stays whole."""
        if self.replay_buffer is None:
            raise ValueError("There is no replay to save: a loaded model has none until it learns, or loads one.")
        with replace_safely(path, ".pkl") as file:
            pickle.dump({"replay": self.replay_buffer.contents(), "version": FORMAT_VERSION}, file, protocol=5)

    def load_replay_buffer(
        self, path: str | os.PathLike[str] | io.BufferedIOBase, truncate_last_traj: bool = True
    ) -> None:
        """Take the replay of a file, with its size. An episode that the env does not go on with counts as cut short."""
        saved = load_from_pkl(path)  # type: ignore[arg-type]
        contents = replay_settings.checked_replay(self, saved)
        self._make_replay(contents["buffer_size"])
        self.buffer_size = contents["buffer_size"]
        replay = self.replay_buffer
        replay.restore(contents)
        if not self._n_updates:  # The statistics have seen none of it
            replay.served[:], replay.n_fresh = 0, replay.n_added

    def learn(  # type: ignore[override]
        self,
        total_timesteps: int | None = None,
        callback: MaybeCallback = None,
        log_interval: int | None = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train, as in SB3: ``log_interval`` counts episodes. The default budget is enough for a small task."""
        return super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)

    def learn_offline(
        self, episodes: Any, gradient_steps: int = 10_000, caution: float = 1.0, progress_bar: bool = True
    ) -> Self:
        """
        Learn to do better than logged episodes, with no step of an env. ``learn`` can go on from there.

        :param episodes: See ``AIS.fit``. They need rewards.
        :param gradient_steps: The budget, over which the step size falls from ``learning_rate`` to 0
        :param caution: How hard the policy is held to the logged actions. Lower it if they cover all that can happen.
        :param progress_bar: Show one, on a terminal or in a notebook
        """
        steps, bar = count("gradient_steps", gradient_steps), flag("progress_bar", progress_bar)
        cloning = self.cloning_weights[0] * number("caution", caution)
        with self._studying(episodes, needs_rewards=True) as course:
            lesson = ReplayLesson(self, course, cloning, improve=True)
            course.run(lesson, steps, self.batch_size, lambda left: self.lr_schedule(left) * min(1, 2 * left), bar)
        return self

    def _imitation(self, course: Course) -> ReplayLesson:
        return ReplayLesson(self, course, self.cloning_weights[1], improve=False)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        if self.train_freq.unit == TrainFrequencyUnit.EPISODE and self.n_envs > 1:
            raise ValueError("A train_freq in episodes needs a single env: give it in steps.")
        if self.replay_buffer is None:
            self._make_replay()
        steps, callback = super()._setup_learn(*args, **kwargs)
        self.policy.layout.require_finite(self._last_obs, "after a reset")
        arrays = repeatable(self.env).undo(arrays_of(self, self._last_obs))
        self.replay_buffer.begin(arrays, np.asarray(self._last_episode_starts, bool), self._last_state)
        return steps, callback

    def collect_rollouts(  # type: ignore[override]
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: Replay,
        action_noise: Any = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        """Take the steps between two updates."""
        if self.policy.training:
            self.policy.set_training_mode(False)
        self._log_interval, collector = log_interval, self._collector_of(env)
        callback.on_rollout_start()
        recorder = ReplayRecorder(collector, replay_buffer, train_freq, action_noise, learning_starts)
        if going_on := collector.play(recorder, callback):
            callback.on_rollout_end()
        self.policy.ais.normaliser = Normaliser.of(env)
        return RolloutReturn(recorder.n_steps * env.num_envs, recorder.n_episodes, going_on)

    def _on_step(self) -> None:
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        self._after_transitions(self.n_envs)

    def _on_episode_end(self) -> None:
        self._episode_num += 1
        if self._log_interval and self._episode_num % self._log_interval == 0:
            self.dump_logs()

    @th.no_grad()
    def _follow(self, share: float) -> None:
        """Move the slow copy this share of the way to the policy."""
        th._foreach_lerp_(list(self.target_policy.parameters()), list(self.policy.parameters()), share)
        th._foreach_copy_(list(self.target_policy.buffers()), list(self.policy.buffers()))

    def _rescale(self, rewards: np.ndarray) -> None:
        """Let the critics' unit follow the size of new raw rewards. What they know stays true."""
        sizes = np.append(np.abs(rewards[rewards != 0]), self._largest_rewards)
        self._largest_rewards = tuple(np.sort(sizes)[-WITNESSES:].tolist())
        rewards = rewards.clip(-self._reward_limit(), self._reward_limit())
        before, self._return_scale = self._return_scale, self._return_scale.after_single_terms(rewards)
        layers = [*self.policy.value_layers(), *self.target_policy.value_layers()] if before.square else []
        for parameter in (parameter for layer in layers for parameter in layer.parameters()):
            parameter.mul_(before.lasting / self._return_scale.lasting)

    def _reward_limit(self) -> float:
        """A reward far above any that has come repeatedly is cut. Replayed whole, a glitch would spoil all updates."""
        return FENCE * min(self._largest_rewards, default=math.inf)

    @th.no_grad()
    def _observe(self, reader: Reader) -> None:
        """Bring the statistics of inputs, predictions and rewards up to date with the new steps."""
        replay = reader.replay
        due = min(max(FRESH_SHARE * replay.n_added, LEAST_FRESH), MOST_FRESH)
        if replay.n_fresh < (due if self._n_updates else 1):
            return
        for rewards in reader.observe(predictions=bool(self.ais_coef)):
            self._rescale(rewards)
        self._follow(0.0)

    def _prepare_target(self) -> None:
        backends.select(self.target_policy, self.backend)
        if not self._n_updates:  # The policy may have been given weights since the copy was made
            self._follow(1.0)

    def _set_value_scale(self, normaliser: Normaliser) -> None:
        for policy in (self.policy, self.target_policy):
            policy.value_scale.fill_(self._return_scale.lasting / normaliser.reward_unit)

    def _after_transitions(self, n_taken: int) -> None:
        """React to so many steps of the envs, or to the gradient steps on a log that stand for them."""

    @abstractmethod
    def _after_steps(self, n_taken: int, figures: dict[str, Any]) -> None:
        """React to so many gradient steps, and to the figures that came with their returns."""

    def _logs(self, means: dict[str, float]) -> dict[str, float]:
        """What to log of an update."""
        return means

    def make_targets(self) -> Targets:
        """The source of batches, with the present settings."""
        settings = self.gamma, self.n_steps, self.bptt_steps, self.burn_in, self._reward_limit()
        return Targets(Reader(self.replay_buffer, self.policy, repeatable(self.env)), self.target_policy, *settings)

    def train(self, gradient_steps: int, batch_size: int | None = None) -> None:
        """Take gradient steps on the replay, once that holds ``learning_starts`` steps."""
        if self.replay_buffer is None or self.replay_buffer.n_added < max(1, self.learning_starts):
            return
        settings.rate(self, self.lr_schedule, replay_settings.RATE_HASTE * self._n_updates)
        self._update_learning_rate(self.policy.optimizer)
        self._prepare_target()
        targets, history = self.make_targets(), []
        self._observe(targets.reader)
        self._set_value_scale(targets.reader.normaliser)
        n_sequences, most = targets.reader.batch_sizes(batch_size or self.batch_size, self.bptt_steps)
        for done in range(0, gradient_steps, most):
            n_batches = min(most, gradient_steps - done)
            block, figures = targets.block(self._objective(), n_batches, n_sequences, self.randomness.rng)
            history += self.make_learner().train([block], observe=False)
            self._n_updates += n_batches
            self._after_steps(n_batches, figures)
        if history:
            means = {name: sum(logs[name] for logs in history) / len(history) for name in history[0]}
            for name, value in self._logs(means).items():
                self.logger.record(f"train/{name}", value)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
