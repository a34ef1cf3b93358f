"""The update loop, with the AIS loss."""

import math
from abc import abstractmethod
from collections import defaultdict
from typing import Any, NamedTuple, Self

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import explained_variance, polyak_update

from sb3_ais.algorithms import settings
from sb3_ais.algorithms.buffer import Minibatch
from sb3_ais.algorithms.rollout import RolloutLoop
from sb3_ais.networks.actions import BoxActions
from sb3_ais.networks.agent import Summary
from sb3_ais.networks.descent import Descent
from sb3_ais.networks.runtime import FewThreads, keep_heap_warm

#: What ``learn()`` runs when it is given no budget
DEFAULT_TIMESTEPS = 200_000
#: With ``ais_target="z"``, the share of the way to the extractor that its slow copy moves before each update
SLOW_RATE = 0.05
#: A minibatch's advantages are divided by at least this share of their deviation over the last rollouts. Else those
#: that happen to lack a rare large reward would be blown up to the size of those that hold it, and outvote them.
LEAST_SPREAD = 0.5


class Evaluation(NamedTuple):
    """
    A minibatch as the current networks see it, beside what the rollout recorded. Each tensor is (batch,).

    Values and returns are in units of ``unit`` rewards, so that their squares fit a float32 at any scale.
    """

    log_probs: th.Tensor
    values: th.Tensor
    action_values: th.Tensor
    old_log_probs: th.Tensor
    old_values: th.Tensor
    returns: th.Tensor
    advantages: th.Tensor
    unit: float


class AISAlgorithm(RolloutLoop):
    """An on-policy algorithm on an approximate information state. A subclass supplies the objective."""

    n_epochs = 1
    target_kl: float | None = None
    stop_gradient = False

    @abstractmethod
    def _objective(self, batch: Evaluation, logs: dict[str, float]) -> tuple[th.Tensor, th.Tensor]:
        """Return the actor's loss and the critic's. Add other figures to ``logs``."""

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout overshoots the budget, which would turn a linear schedule negative.
        super()._update_current_progress_remaining(min(num_timesteps, total_timesteps), total_timesteps)

    def _update_schedules(self) -> None:
        self._update_learning_rate(self.policy.optimizer)

    def learn(  # type: ignore[override]
        self,
        total_timesteps: int = DEFAULT_TIMESTEPS,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train, as in SB3. The default budget is enough for a small task, such as a MiniGrid room."""
        if self.env is None:
            raise ValueError("The model has no env to learn from: pass one to load(), or call set_env().")
        steps = int(settings.number("total_timesteps", total_timesteps))
        name = tb_log_name or type(self).__name__
        keep_heap_warm()
        with FewThreads(self.policy.is_small):
            return super().learn(steps, callback, log_interval, name, reset_num_timesteps, progress_bar)  # type: ignore[arg-type]

    def train(self) -> None:
        """Update the networks from the rollout in the buffer."""
        policy, buffer = self.policy, self.rollout_buffer
        policy.set_training_mode(True)
        self._update_schedules()
        advantages = buffer.advantages / np.float64(policy.value_scale.item())
        self._advantage_scale = self._advantage_scale.after_single_terms(advantages - advantages.mean())
        if self.ais_coef:
            self._follow_targets()
        history: dict[str, list[float]] = defaultdict(list)
        descend = Descent(policy.optimizer, self.max_grad_norm)
        with self._own_randomness():
            for _ in range(self.n_epochs):
                self._n_updates += 1
                history["approx_kl"] = []
                if not self._run_epoch(descend, history):
                    break
        for head, name in enumerate(("ais_reward_loss", "ais_transition_loss")):
            if name in history:
                policy.heads.trained[head] = 1
        history["loss"] = history["loss"][-1:]
        for name, values in history.items():
            self.logger.record(f"train/{name}", float(np.mean(values)))
        values_and_returns = (array.ravel().astype(np.float64) for array in (buffer.values, buffer.returns))
        self.logger.record("train/explained_variance", explained_variance(*values_and_returns))
        if isinstance(policy.actions, BoxActions):
            std = policy.log_std.exp().numpy(force=True) * (1.0 if policy.squash_output else policy.actions.radius)
            self.logger.record("train/std", float(std.mean()))
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _follow_targets(self) -> None:
        """Bring the scales of what the heads predict, and any slow extractor, up to date."""
        policy, buffer = self.policy, self.rollout_buffer
        policy.heads.reward_standardiser.update(th.as_tensor(buffer.reward_targets))
        if policy.slow_extractor is not None:
            polyak_update(policy.features_extractor.parameters(), policy.slow_extractor.parameters(), SLOW_RATE)
        elif self.ais_lambda < 1 and policy.heads.keeps_statistics:
            for rows in buffer.blocks(np.flatnonzero(buffer.followed)):
                policy.heads.observe(policy.tensors(buffer.next_observations_at(rows)))
        policy.heads.settle()

    def _run_epoch(self, descend: Descent, history: dict[str, list[float]]) -> bool:
        """Pass once over the rollout. Return False if the policy has moved past ``target_kl``."""
        for minibatch in self.rollout_buffer.minibatches(self.batch_size, self._rng):
            loss, logs = self._loss(minibatch)
            for name, value in logs.items():
                history[name].append(value)
            if self.target_kl is not None and logs["approx_kl"] > 1.5 * self.target_kl:
                return False
            descend(loss)
        return True

    def _loss(self, minibatch: Minibatch) -> tuple[th.Tensor, dict[str, float]]:
        policy, buffer = self.policy, self.rollout_buffer
        rows = minibatch.rows.ravel()

        def take(array: np.ndarray) -> th.Tensor:
            return self._tensor(buffer.take(array, rows))

        actions = take(buffer.choices)
        codes = policy.actions.encode(actions)
        starts = take(buffer.episode_starts).view(minibatch.rows.shape)
        sequences = policy.tensors(buffer.observations_at(rows)), codes, self._tensor(minibatch.states), starts
        summary = policy.unroll(*sequences)
        if minibatch.real is not None:
            rows, real = rows[minibatch.real], self._tensor(minibatch.real)
            summary, actions, codes = Summary(summary.z[real], summary.critic[real]), actions[real], codes[real]

        z, critic = summary
        if self.stop_gradient:
            z, critic = z.detach(), critic.detach() if policy.critic_layout == "trains" else critic
        masks = take(buffer.fields["action_masks"]) if "action_masks" in buffer.fields else None
        score = policy.score(z, actions, masks)
        value_scale = policy.value_scale.item()
        unit = value_scale * self._return_scale.present / self._return_scale.lasting
        advantages = buffer.take(buffer.advantages, rows)
        if self.normalize_advantage:
            advantages = self._standardised(advantages / np.float64(value_scale))
        values, action_values = policy.appraise(critic, codes)
        batch = Evaluation(
            score.log_prob,
            scaled := values / unit,
            scaled if action_values is values else action_values / unit,
            take(buffer.log_probs),
            self._tensor(buffer.take(buffer.values, rows) / np.float32(unit)),
            self._tensor(buffer.take(buffer.returns, rows) / np.float32(unit)),
            self._tensor(advantages.astype(np.float32)),
            unit,
        )
        log_ratio = (score.log_prob.detach() - batch.old_log_probs).cpu().numpy()
        logs = {"approx_kl": float((np.expm1(log_ratio) - log_ratio).mean())}
        actor_loss, critic_loss = self._objective(batch, logs)
        terms = {
            "policy_gradient_loss": (1.0, actor_loss),
            "value_loss": (self.vf_coef, critic_loss),
            "entropy_loss": (self.ent_coef, -score.entropy.mean()),
        }
        if self.barrier_coef:
            terms["barrier_loss"] = self.barrier_coef, score.barrier()
        if self.ais_coef:
            terms |= self._ais_terms(th.cat([summary.z, codes], 1), rows, minibatch, sequences)
        logs |= {name: term.item() for name, (_, term) in terms.items()}
        logs["value_loss"] *= unit**2
        loss = actor_loss
        for weight, term in list(terms.values())[1:]:
            if weight:
                loss = loss.add(term, alpha=weight)
        logs["loss"] = loss.item()
        return loss, logs

    def _standardised(self, advantages: np.ndarray) -> np.ndarray:
        """Standardise advantages that are in the critic's unit. A single one can only be scaled."""
        least = LEAST_SPREAD * self._advantage_scale.lasting
        if len(advantages) == 1:
            return advantages / max(abs(advantages[0]), least)
        return (advantages - advantages.mean()) / (max(advantages.std(ddof=1), least) + 1e-8)

    def _sample(self, count: int) -> np.ndarray:
        """Choose among transitions. Every step has one, so a sample will do; rewards can be rare, and all are used."""
        if self.transition_share == 1:
            return np.arange(count)
        return self._rng.permutation(count)[: math.ceil(self.transition_share * count)]

    def _ais_terms(
        self, inputs: th.Tensor, rows: np.ndarray, minibatch: Minibatch, sequences: tuple[Any, ...]
    ) -> dict[str, tuple[float, th.Tensor]]:
        """The terms of the AIS loss, each with its weight. ``sequences`` is what the policy unrolled."""
        policy, buffer = self.policy, self.rollout_buffer
        terms = {}
        if self.ais_lambda > 0:
            reward_loss = policy.heads.reward_loss(inputs, self._tensor(buffer.take(buffer.reward_targets, rows)))
            terms["ais_reward_loss"] = self.ais_coef * self.ais_lambda, reward_loss
        if self.ais_lambda == 1 or not policy.heads.laws:
            return terms
        if policy.slow_extractor is None:
            (known,) = buffer.take(buffer.followed, rows).nonzero()
            if not len(known):
                return terms
            sample = known[self._sample(len(known))]
            following = policy.tensors(buffer.next_observations_at(rows[sample]))
        else:
            pairs = np.column_stack(buffer.successors(minibatch))
            if not len(pairs):
                return terms
            sample, after = pairs[self._sample(len(pairs))].T
            following = policy.slow_z(*sequences)[self._tensor(after)]
        loss = policy.heads.transition_loss(self.ipm, inputs.index_select(0, self._tensor(sample)), following)
        return terms | {"ais_transition_loss": (self.ais_coef * (1 - self.ais_lambda), loss)}
