"""A learner's whole loss on a tape: from a batch to the gradient in one pass, with no call into autograd."""

from typing import Any, NamedTuple

import numpy as np

from sb3_ais.backends.cpu import operations as ops
from sb3_ais.backends.cpu.encoders import dense
from sb3_ais.backends.cpu.layers import is_plain
from sb3_ais.backends.cpu.networks import Networks
from sb3_ais.backends.cpu.objectives import TWINS
from sb3_ais.backends.cpu.tape import Node, Tape, matrix, repeated, require
from sb3_ais.backends.kernels import losses, rows
from sb3_ais.networks.heads import MIN_STD, WIDTH_SHIFT, AISHeads, CategoricalLaw, MixtureLaw


class Part(NamedTuple):
    """A share of a term: its figure, the factor of that in the term, its weight in the loss, and its mean."""

    name: str
    factor: float
    weight: np.ndarray
    mean: np.ndarray


class Loss:
    """
    The recording. It has built in which terms there are and which have weight, but no other setting.

    :param learner: A ``Learner`` whose objective has a twin, or is None
    :param weights: The weight of each term
    :param capacity: The rows of a slab
    """

    def __init__(self, learner: Any, weights: dict[str, float], capacity: int):
        policy, objective = learner.policy, learner.objective
        self.tape = tape = Tape(capacity, learning=True)
        self.networks, self.weights, self.parts = Networks(policy, tape), weights, list[Part]()
        self.codes = tape.input("codes", policy.actions.width)
        z, critic = self.networks.summary(tape.input("previous", policy.actions.width), objective is not None)
        self.twin = objective and TWINS[type(objective)](self, objective, z, critic)
        if "ais_reward_loss" in weights:
            self._outcomes(policy.ais.heads, [*z, self.codes], read_out=objective is not None)
        if "ais_transition_loss" in weights:
            require(learner.ipm == "kl" and policy.ais.slow_generator is None)
            self._transition(policy.ais.heads, [ops.sampled(tape, part) for part in (*z, self.codes)])
        tape.finish()
        for encoder in self.networks.in_torch:
            if (grad := tape.inputs[encoder].grad) is not None:
                tape.outputs[encoder] = Node(grad, tape.steps)

    def add(self, name: str, node: Node, factor: float = 1.0, mean: str = "per step") -> None:
        """Log a figure under a name, and minimise it if that has a weight. The input ``mean`` has each row's share."""
        tape, part = self.tape, Part(name, factor, np.zeros(1, np.float32), matrix(1, 1))
        shares = tape.input(mean, 1, bounds=node.bounds).value
        tape.sum_outer(node, shares, node.value, part.mean, None)
        if self.weights.get(name) and node.live:
            start, grad = tape.into(node)
            tape.call(rows.add_product, node, start, repeated(part.weight), shares, grad)
        self.parts.append(part)

    def squared_error(self, outputs: Node, target: Node, old: Any = None, options: Any = None) -> Node:
        """The error from a target. See the kernel for the others, which by default change nothing."""
        tape = self.tape
        if old is None:
            old, options = ops.zeros(1), np.array([1, np.inf], np.float32)
        loss, slope = tape.matrix(1), tape.matrix(1)
        tape.call(losses.squared_error, outputs, outputs.value, target.value, old, options, loss, slope)
        return ops.figure(tape, loss, (outputs, slope))

    def _outcomes(self, heads: AISHeads, inputs: list[Node], read_out: bool) -> None:
        tape = self.tape
        require(is_plain(heads, AISHeads))
        (reward,) = dense(self.tape, inputs, heads.reward, width=1 + self.codes.width * heads.reward_per_action)
        if heads.reward_per_action:
            first, rest = ops.split(tape, reward, [1, self.codes.width])
            reward = ops.add_dot(tape, first, rest, self.codes)
        self.add("ais_reward_loss", self.squared_error(reward, tape.input("rewards", 1)))
        (logit,) = dense(
            self.tape, [part.detach() for part in inputs] if read_out else inputs, heads.termination, width=1
        )
        loss, slope = tape.matrix(1), tape.matrix(1)
        tape.call(losses.logistic, logit, logit.value, tape.input("terminated", 1).value, loss, slope)
        self.add("ais_termination_loss", ops.figure(tape, loss, (logit, slope)))

    def _transition(self, heads: AISHeads, inputs: list[Node]) -> None:
        require(is_plain(heads, AISHeads) and all(is_plain(law, CategoricalLaw, MixtureLaw) for law in heads.laws))
        (outputs,) = dense(self.tape, inputs, heads.transition, width=sum(heads.widths))
        for law, parameters in zip(heads.laws, ops.split(self.tape, outputs, heads.widths), strict=True):
            for score in (self._mixture if isinstance(law, MixtureLaw) else self._categorical)(law, parameters):
                self.add("ais_transition_loss", score, 1 / (law.size * len(heads.laws)), "per transition")

    def _softmax(self, like: Node, logits: np.ndarray, probs: np.ndarray, entries: int) -> np.ndarray:
        totals = self.tape.matrix(entries)
        self.tape.call(losses.softmax, like, logits, probs, totals, self.tape.matrix(entries))
        return totals

    def _categorical(self, law: Any, parameters: Node) -> list[Node]:
        tape, scores = self.tape, []
        outcomes = np.split(tape.input(law, law.size, np.int64, tape.sample).value, np.cumsum(law.repeats)[:-1], 1)
        groups = ops.split(tape, parameters, [size * n for size, n in zip(law.sizes, law.repeats, strict=True)])
        for logits, outcome in zip(groups, outcomes, strict=True):
            loss, probs = tape.matrix(1), tape.matrix(logits.width)
            totals = self._softmax(logits, logits.value, probs, outcome.shape[1])
            tape.call(losses.log_score, logits, logits.value, totals, outcome, loss, probs)
            scores.append(ops.figure(tape, loss, (logits, probs)))
        return scores

    def _mixture(self, law: Any, parameters: Node) -> list[Node]:
        tape, size, options = self.tape, parameters.width // 3, np.array([MIN_STD, WIDTH_SHIFT], np.float32)
        outcomes, spread = tape.input(law, law.size, bounds=tape.sample).value, tape.array_of(law.spread).reshape(-1)
        joints, posteriors, slopes, loss = map(tape.matrix, (size, size, 3 * size, 1))
        tape.call(losses.mixture_parts, parameters, parameters.value, outcomes, spread, options, joints, slopes)
        prior_totals = self._softmax(parameters, parameters.value[:, :size], slopes[:, :size], law.size)
        joint_totals = self._softmax(parameters, joints, posteriors, law.size)
        tape.call(losses.mixture_score, parameters, prior_totals, joint_totals, posteriors, options, loss, slopes)
        return [ops.figure(tape, loss, (parameters, slopes))]
