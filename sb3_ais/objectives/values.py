"""The targets and the losses of the algorithms that learn from replay. Values are in units of ``value_scale``."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch as th

from sb3_ais.objectives import Term


def n_step_returns(
    rewards: th.Tensor, values: th.Tensor, goes_on: th.Tensor, terminated: th.Tensor, gamma: float, n_steps: int
) -> th.Tensor:
    """
    The discounted rewards of up to ``n_steps`` steps, plus the value of the row at which they stop.

    :param values: The value of each row. Tensors are (time, batch), and the result lacks the last ``n_steps`` times.
    :param goes_on: Whether a row is a step, of which it is known what followed
    """
    returns = values
    for length in range(len(values) - 1, len(values) - 1 - n_steps, -1):
        ahead = rewards[:length] + gamma * returns[1:].masked_fill(terminated[:length], 0)
        returns = th.where(goes_on[:length], ahead, values[:length])
    return returns


def _squared_error(q_values: th.Tensor, batch: Any) -> th.Tensor:
    returns, weights = (batch.steps(batch.extras[name]) for name in ("returns", "weights"))
    return (weights * (q_values - returns).square()).mean()


@dataclass(frozen=True)
class QLearning:
    """
    Double Q-learning, on batches with the extras ``returns`` and ``weights``.

    :param policy: A ``QPolicy``
    :param cloning: The weight of the log score of the actions under the softmax of Q. That makes it conservative
        Q-learning (Kumar, Zhou, Tucker and Levine, NeurIPS 2020).
    :param critic: The weight of the error of Q
    """

    policy: Any
    cloning: float = 0.0
    critic: float = 1.0

    def weights(self) -> dict[str, float]:
        return {"q_loss": self.critic} | ({"cloning_loss": self.cloning} if self.cloning else {})

    def near_data(self, cloning: float, improve: bool, has_rewards: bool) -> Self:
        """The objective for a log. The policy is greedy, so only the weight of cloning can keep it from improving."""
        return replace(self, cloning=cloning, critic=float(has_rewards))

    def values(self, z: th.Tensor, target: Any, slow_z: th.Tensor, batch: Any) -> tuple[th.Tensor, dict[str, Any]]:
        """What a target policy, with its own z, makes of this policy's actions at each step. Then any figures."""
        best = self.policy.advantages(z, batch.steps(batch.action_masks)).argmax(2)
        return target.q_values(slow_z, best)[0], {}

    def __call__(self, summary: Any, batch: Any) -> dict[str, Term]:
        policy, actions = self.policy, batch.steps(batch.actions)
        terms = {"q_loss": Term(self.critic, _squared_error(policy.q_values(summary.z, actions), batch))}
        if self.cloning:
            outputs = policy.action_net(policy.mlp_extractor.forward_actor(summary.z))
            score = policy.actions.score(outputs, batch.steps(batch.action_masks), actions)
            terms["cloning_loss"] = Term(self.cloning, -score.log_prob.mean())
        return terms


@dataclass(frozen=True)
class SoftActorCritic:
    """
    SAC, on batches that also have the actor's ``noise``. The critics train the AIS, and the actor only reads it.

    :param policy: A ``SoftPolicy``
    :param ent_coef: The weight of the entropy
    :param cloning: The weight of the mean squared distance from the batch's actions, as in TD3+BC (Fujimoto and Gu,
        NeurIPS 2021). With any, the actor trains the AIS too.
    :param critic: The weight of the critics' error
    :param actor: That of their value of the actor's actions
    """

    policy: Any
    ent_coef: float
    cloning: float = 0.0
    critic: float = 1.0
    actor: float = 1.0

    def weights(self) -> dict[str, float]:
        weights = {"critic_loss": self.critic, "actor_loss": self.actor, "entropy_loss": self.ent_coef}
        return weights | ({"cloning_loss": self.cloning} if self.cloning else {})

    def near_data(self, cloning: float, improve: bool, has_rewards: bool) -> Self:
        """The objective for a log."""
        return replace(self, cloning=cloning, critic=float(has_rewards), actor=float(improve))

    def values(self, z: th.Tensor, target: Any, slow_z: th.Tensor, batch: Any) -> tuple[th.Tensor, dict[str, Any]]:
        """As in ``QLearning``."""
        actions, log_probs = self.policy.sample(z, batch.steps(batch.extras["noise"]))
        return target.q_values(slow_z, actions).amin(0) - self.ent_coef * log_probs, {"entropy": -log_probs.mean()}

    def __call__(self, summary: Any, batch: Any) -> dict[str, Term]:
        policy, z, taken = self.policy, summary.z.detach(), batch.steps(batch.actions)
        actions, log_probs = policy.sample(summary.z if self.cloning else z, batch.steps(batch.extras["noise"]))
        critic = _squared_error(policy.q_values(summary.z, taken), batch)
        losses = [critic, -policy.q_values(z, actions, constant=True).mean(), log_probs.mean()]
        losses += [(actions - taken).square().mean()] if self.cloning else []
        return {name: Term(weight, loss) for (name, weight), loss in zip(self.weights().items(), losses, strict=True)}
