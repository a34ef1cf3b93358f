"""The objectives that have twins on a tape. Each twin records its objective, and feeds the recording a block."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch as th

from sb3_ais.backends.cpu import operations as ops
from sb3_ais.backends.cpu.encoders import dense
from sb3_ais.backends.cpu.tape import Node, repeated, require
from sb3_ais.backends.kernels import choices, losses
from sb3_ais.networks.replay_policies import CRITIC_ACTION_GAIN, LOG_STD_MIDDLE, LOG_STD_REACH
from sb3_ais.objectives.cloning import Cloning
from sb3_ais.objectives.policy_gradient import PolicyGradient
from sb3_ais.objectives.values import QLearning, SoftActorCritic


class PolicyGradientTwin:
    """
    :param loss: The ``Loss`` to record on
    :param z: The nodes of z
    :param critic: Those of what the critic knows
    """

    @staticmethod
    def form(objective: PolicyGradient) -> Hashable:
        """The settings that a recording has built in."""
        return objective.stop_gradient, objective.critic, objective.clip_range is None

    def __init__(self, loss: Any, objective: PolicyGradient, z: list[Node], critic: list[Node]):
        tape, networks = loss.tape, loss.networks
        #: The clip range; the factor from the critic's outputs to its loss's unit, and the limit of their change
        self.clip, self.critic = np.zeros(1, np.float32), np.zeros(2, np.float32)
        if objective.stop_gradient:
            z = [part.detach() for part in z]
            critic = z if networks.policy.critic_layout == "trains" else critic
        log_prob, entropy, barrier = networks.rate(networks.actor_outputs(z), loss.codes)
        old, advantages = tape.input("log_probs", 1), tape.input("advantages", 1)
        figures, slope = tape.matrix(3), tape.matrix(2)
        tape.call(losses.surrogate, log_prob, log_prob.value, old.value, advantages.value, self.clip, figures, slope)
        loss.add("policy_gradient_loss", ops.figure(tape, figures[:, :1], (log_prob, slope[:, :1])))
        loss.add("entropy_loss", entropy, -1.0)
        if "barrier_loss" in loss.weights:
            require(barrier)
            loss.add("barrier_loss", barrier, mean="per option")
        loss.add("approx_kl", ops.figure(tape, figures[:, 1:2], (log_prob, slope[:, 1:])))
        if objective.clip_range is not None:
            loss.add("clip_fraction", Node(figures[:, 2:], tape.steps))
        if objective.critic:
            estimates = list(dict.fromkeys(networks.appraise(critic, loss.codes)))
            for estimate in estimates:
                error = loss.squared_error(
                    estimate, tape.input("returns", 1), tape.input("values", 1).value, self.critic
                )
                loss.add("value_loss", error, 1 / len(estimates))

    def feed(self, objective: PolicyGradient, inputs: Any) -> None:
        """Add to a block's ``Inputs``, and take the present settings."""
        whole, kind = inputs.whole, objective.policy.actions
        old = {name: whole.extras[name].numpy() for name in ("log_probs", "values", "returns", "advantages")}
        advantages = np.zeros(inputs.shape, np.float32)
        for some in inputs.columns:
            valid = inputs.valid[:, some]
            advantages[:, some][valid] = objective.scaled(th.from_numpy(old["advantages"][:, some][valid])).numpy()
        inputs.update({name: old[name] / np.float64(objective.unit) for name in ("values", "returns")})
        inputs.update(advantages=advantages, log_probs=old["log_probs"], actions=whole.actions.numpy(), masks=1.0)
        inputs["per option"] = inputs["per step"] / kind.width
        if whole.action_masks is not None:
            inputs["masks"] = whole.action_masks.numpy()
            allowed = np.add.reduceat(inputs["masks"], kind.counts.cumsum() - kind.counts, 2)
            inputs["per option"] = inputs.shares(np.where(allowed, allowed, kind.counts.max()).sum(2) * inputs.valid)
        self.clip[0] = -1 if objective.clip_range is None else objective.clip_range
        limit = math.inf if objective.clip_range_vf is None else objective.clip_range_vf
        self.critic[:] = objective.policy.value_scale.item() / objective.unit, limit / objective.unit

    def logs(self, objective: PolicyGradient, logs: dict[str, float]) -> dict[str, float]:
        """From the means of the terms to what the objective logs."""
        return logs | {"value_loss": logs["value_loss"] * objective.unit**2} | objective.settings_to_log()


class _PlainTwin:
    """For objectives with no settings but their weights."""

    @staticmethod
    def form(objective: Any) -> Hashable:
        return type(objective).__name__

    def feed(self, objective: Any, inputs: Any) -> None:
        whole, masks = inputs.whole, inputs.whole.action_masks
        inputs.update({name: part.numpy() for name, part in whole.extras.items() if name in ("returns", "noise")})
        inputs.update(actions=whole.actions.numpy(), masks=1.0 if masks is None else masks.numpy())
        if "weights" in whole.extras:
            inputs["per weight"] = inputs["per step"] * whole.extras["weights"].numpy()

    def logs(self, objective: Any, logs: dict[str, float]) -> dict[str, float]:
        return logs


class CloningTwin(_PlainTwin):
    def __init__(self, loss: Any, objective: Cloning, z: list[Node], critic: list[Node]):
        networks = loss.networks
        loss.add("cloning_loss", networks.rate(networks.actor_outputs(z), loss.codes).log_prob, -1.0)
        values, _ = networks.appraise(critic, loss.codes)
        loss.add("value_loss", loss.squared_error(values, loss.tape.input("returns", 1)))


class QLearningTwin(_PlainTwin):
    def __init__(self, loss: Any, objective: QLearning, z: list[Node], critic: list[Node]):
        (values, _), advantages = loss.networks.appraise(z, loss.codes), loss.networks.actor_outputs(z)
        q_values = ops.add_dot(loss.tape, values, advantages, loss.codes)
        loss.add("q_loss", loss.squared_error(q_values, loss.tape.input("returns", 1)), mean="per weight")
        if objective.cloning:
            loss.add("cloning_loss", loss.networks.rate(advantages, loss.codes).log_prob, -1.0)


class SoftActorCriticTwin(_PlainTwin):
    def __init__(self, loss: Any, objective: SoftActorCritic, z: list[Node], critic: list[Node]):
        tape, critics, width = loss.tape, objective.policy.critics, loss.codes.width
        gain, share = repeated(np.full(width, CRITIC_ACTION_GAIN)), 1 / len(critics)
        taken = ops.scaled(tape, loss.codes, gain)
        for network in critics:
            (q_values,) = dense(tape, [*z, taken], network, width=1)
            loss.add("critic_loss", loss.squared_error(q_values, tape.input("returns", 1)), share, "per weight")
        outputs = loss.networks.actor_outputs(z if objective.cloning else [part.detach() for part in z])
        z, (mean, spread) = [part.detach() for part in z], ops.split(tape, outputs, [width, width])
        actions, log_probs, slopes = map(tape.matrix, (width, 1, 4 * width))
        options = np.array([LOG_STD_MIDDLE, LOG_STD_REACH], np.float32)
        noise = tape.input("noise", width).value
        tape.call(choices.squash, mean, mean.value, spread.value, noise, options, actions, log_probs, slopes)
        parts = np.split(slopes, 4, 1)
        drawn = ops.figure(tape, actions, (mean, parts[0]), (spread, parts[1]))
        loss.add("entropy_loss", ops.figure(tape, log_probs, (mean, parts[2]), (spread, parts[3])))
        for entry in range(width if objective.cloning else 0):
            own = slice(entry, entry + 1)
            one = ops.figure(tape, actions[:, own], (drawn, repeated(np.eye(width)[entry])))
            loss.add("cloning_loss", loss.squared_error(one, Node(loss.codes.value[:, own], tape.steps)), 1 / width)
        drawn = ops.figure(tape, ops.scaled(tape, drawn, gain).value, (drawn, gain))
        with tape.constant():
            for network in critics:
                loss.add("actor_loss", dense(tape, [*z, drawn], network, width=1)[0], -share)


TWINS: dict[type, Any] = {
    PolicyGradient: PolicyGradientTwin,
    Cloning: CloningTwin,
    QLearning: QLearningTwin,
    SoftActorCritic: SoftActorCriticTwin,
}
