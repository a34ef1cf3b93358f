"""The targets and the losses of the algorithms that learn from replay. Values are in units of ``value_scale``."""

from dataclasses import dataclass
from typing import Any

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
    """

    policy: Any

    def weights(self) -> dict[str, float]:
        return {"q_loss": 1.0}

    def values(self, z: th.Tensor, target: Any, slow_z: th.Tensor, batch: Any) -> tuple[th.Tensor, dict[str, Any]]:
        """What a target policy, with its own z, makes of this policy's actions at each step. Then any figures."""
        best = self.policy.advantages(z, batch.steps(batch.action_masks)).argmax(2)
        return target.q_values(slow_z, best)[0], {}

    def __call__(self, summary: Any, batch: Any) -> dict[str, Term]:
        q_values = self.policy.q_values(summary.z, batch.steps(batch.actions))
        return {"q_loss": Term(1.0, _squared_error(q_values, batch))}


@dataclass(frozen=True)
class SoftActorCritic:
    """
    SAC, on batches that also have the actor's ``noise``. The critics train the AIS, and the actor only reads it.

    :param policy: A ``SoftPolicy``
    :param ent_coef: The weight of the entropy
    """

    policy: Any
    ent_coef: float

    def weights(self) -> dict[str, float]:
        return {"critic_loss": 1.0, "actor_loss": 1.0, "entropy_loss": self.ent_coef}

    def values(self, z: th.Tensor, target: Any, slow_z: th.Tensor, batch: Any) -> tuple[th.Tensor, dict[str, Any]]:
        """As in ``QLearning``."""
        actions, log_probs = self.policy.sample(z, batch.steps(batch.extras["noise"]))
        return target.q_values(slow_z, actions).amin(0) - self.ent_coef * log_probs, {"entropy": -log_probs.mean()}

    def __call__(self, summary: Any, batch: Any) -> dict[str, Term]:
        policy, z = self.policy, summary.z.detach()
        actions, log_probs = policy.sample(z, batch.steps(batch.extras["noise"]))
        critic = _squared_error(policy.q_values(summary.z, batch.steps(batch.actions)), batch)
        losses = critic, -policy.q_values(z, actions, constant=True).mean(), log_probs.mean()
        return {name: Term(weight, loss) for (name, weight), loss in zip(self.weights().items(), losses, strict=True)}
