"""A policy's networks on a tape. Each part is taken by its exact type, so a subclass always runs as it is written."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import nn

from sb3_ais.backends.cpu import operations as ops
from sb3_ais.backends.cpu.layers import PLAIN_CLASSES
from sb3_ais.backends.cpu.memories import LAYERS
from sb3_ais.backends.cpu.shelf import fingerprint, is_altered, shelf_of
from sb3_ais.backends.cpu.tape import Node, Tape, UnsupportedError, array_of, repeated, require
from sb3_ais.backends.kernels import choices, rows
from sb3_ais.layout import Arrays
from sb3_ais.networks.actions import BoxActions, DiscreteActions, MultiDiscreteActions
from sb3_ais.networks.ais import AIS
from sb3_ais.networks.encoders import ObservationEncoder
from sb3_ais.networks.extractor import NORM_EPSILON, AISFeaturesExtractor
from sb3_ais.networks.memory import GRUMemory, LSTMMemory, MinGRUMemory
from sb3_ais.networks.one_hot import OneHotLinear
from sb3_ais.networks.overrides import OPEN_METHODS, overrides
from sb3_ais.networks.policies import AISPolicy
from sb3_ais.networks.scaling import Standardiser

ACTIVATIONS = {nn.Tanh: rows.TANH, nn.ReLU: rows.RELU}


def is_plain(module: Any, *classes: type) -> bool:
    return PLAIN_CLASSES.get(type(module), type(module)) in classes and not is_altered(module)


def recorded(policy: AISPolicy, key: Hashable, record: Callable[[], Any]) -> Any:
    """What ``record`` makes of the policy as it is now, from the shelf if possible, or None if it is unsupported."""

    def attempt() -> Any:
        try:
            return record()
        except UnsupportedError:
            return None

    if any(overrides(policy, name) for name in OPEN_METHODS):
        return None
    return shelf_of(policy).get((key, fingerprint(policy)), attempt)


class Rating(NamedTuple):
    """See ``Score``. The barrier is a sum over the options."""

    log_prob: Node
    entropy: Node
    barrier: Node | None


class Networks:
    """
    Records the parts of a policy. The tape's ``"state"`` and ``"starts"`` are those of ``Sequences``.

    An encoder that has no kernels, such as a CNN, stays in torch, and its features become an input.
    """

    def __init__(self, policy: AISPolicy, tape: Tape):
        require(is_plain(policy.ais, AIS) and is_plain(policy.mlp_extractor, MlpExtractor) and not policy.use_sde)
        require(is_plain(policy.actions, DiscreteActions, MultiDiscreteActions, BoxActions))
        require(policy.ais.generator.actions is policy.actions)
        self.policy, self.tape = policy, tape
        #: The encoders that stay in torch, each with the input of its own name
        self.in_torch: list[nn.Module] = []
        state = tape.input("state", sum(policy.state_sizes), bounds=tape.sequences)
        self.states = [
            Node(part, tape.sequences) for part in np.split(state.value, np.cumsum(policy.state_sizes[:2]), 1)
        ]

    def require_in_space(self, arrays: Arrays) -> None:
        """After a run, raise the encoder's own error if an id was out of range."""
        if self.tape.strays[0]:
            self.tape.strays[0] = 0
            self.policy.layout.require_in_space(arrays)

    def dense(self, parts: list[Node], *modules: Any) -> list[Node]:
        """Pass nodes through linear layers and activations."""
        fresh = False
        for module in (inner for outer in modules for inner in (outer if is_plain(outer, nn.Sequential) else [outer])):
            if is_plain(module, nn.Linear):
                require(module.in_features == sum(part.width for part in parts))
                bias = None if module.bias is None else self.tape.weight(module.bias)
                parts = [ops.linear(self.tape, parts, self.tape.weight(module.weight).view(np.transpose), bias)]
            else:
                require(fresh and is_plain(module, *ACTIVATIONS))
                ops.activate(self.tape, parts[0], ACTIVATIONS[type(module)])
            fresh = type(module) is nn.Linear
        return parts

    def _numbers(self, encoder: Any, bounds: np.ndarray) -> Node:
        tape, scaler, first = self.tape, encoder.standardiser, 0
        out = Node(tape.matrix(encoder.weight.shape[1]), bounds)
        for leaf in encoder.numeric:
            given, place = (
                tape.input(("observation", leaf.key), leaf.size, np.float64, bounds),
                slice(first, first + leaf.size),
            )
            if scaler is None:
                mean, gain, clip = np.zeros(leaf.size), np.ones(leaf.size), np.inf
            else:
                mean, gain, clip = (
                    *(array_of(part, th.float64)[place] for part in (scaler.mean, scaler.gain)),
                    scaler.clip,
                )
            tape.call(rows.standardise, out, given.value, mean, gain, np.array([clip], float), out.value[:, place])
            first += leaf.size
        return out

    def _features(self, encoder: Any) -> Node:
        tape = self.tape
        if not (
            is_plain(encoder, ObservationEncoder)
            and not encoder.images
            and not any(leaf.holds_bytes for leaf in encoder.numeric)
            and is_plain(encoder.norm, nn.LayerNorm)
            and encoder.norm.bias is not None
            and all(is_plain(table, OneHotLinear) for table in encoder.tables)
            and (encoder.standardiser is None or is_plain(encoder.standardiser, Standardiser))
        ):
            self.in_torch.append(encoder)
            features = tape.input(encoder, encoder.features_dim)
            features.live = tape.learning and any(part.requires_grad for part in encoder.parameters())
            return features
        # Ids repeat within a sequence, and all that depends on the observation alone need be worked out only once.
        bias, bounds = tape.weight(encoder.bias), tape.distinct if tape.learning and encoder.categorical else tape.steps
        if encoder.numeric:
            total = ops.linear(
                tape, [self._numbers(encoder, bounds)], tape.weight(encoder.weight).view(np.transpose), bias
            )
        else:
            total = Node(tape.matrix(encoder.features_dim), bounds, bias.grad is not None)
            ops.copy(tape, total, repeated(bias.value), total.value)
            tape.on_the_way_back(total, lambda: ops.sum_bias(tape, total, total.grad, bias))
        for table in encoder.tables:
            ops.add_table(tape, total, ("observation", table.leaf.key), table)
        affine = tape.weight(encoder.norm.weight), tape.weight(encoder.norm.bias)
        normal = ops.normalise(tape, total, encoder.norm.eps)
        return ops.activate(tape, ops.scale_and_shift(tape, normal, *affine), rows.RELU)

    def _generate(self, generator: Any, features: Node, previous: Node, state: Node) -> list[Node]:
        tape, memory = self.tape, generator.memory
        require(is_plain(generator, AISFeaturesExtractor) and is_plain(memory, LSTMMemory, GRUMemory, MinGRUMemory))
        require(not (tape.learning and memory.dropout and memory.n_layers > 1))
        parts = [features, ops.scaled(tape, previous, repeated(generator.action_gain))]
        for layer, own in zip(memory.layers, np.split(state.value, memory.n_layers, 1), strict=True):
            require(is_plain(layer, *LAYERS) and not any(map(is_altered, layer.children())))
            record = LAYERS[PLAIN_CLASSES.get(type(layer), type(layer))]
            parts = [record(tape, layer, parts, Node(own, tape.sequences))]
        return [ops.normalise(tape, parts[0], NORM_EPSILON) if generator.normalize_memory else parts[0], features]

    def summary(self, previous: Node, with_critic: bool = True) -> tuple[list[Node], list[Node]]:
        """z and what the critic knows, given the code of the action before each step."""
        policy, layout = self.policy, self.policy.critic_layout
        features = self._features(policy.ais.generator.encoder)
        z = self._generate(policy.ais.generator, features, previous, self.states[0])
        if layout in ("trains", "reads") or not with_critic:
            return z, z if layout == "trains" else [part.detach() for part in z]
        if not policy.share_features_extractor:
            features = self._features(policy.critic_encoder)
        if layout == "memoryless":
            (critic,) = self.dense([features], policy.critic_projection)
            return z, [ops.at_each_step(self.tape, critic) if critic.bounds is self.tape.distinct else critic]
        return z, self._generate(policy.critic_extractor, features, previous, self.states[1])

    def appraise(self, critic: list[Node], codes: Node) -> tuple[Node, Node]:
        """V and Q, in units of the policy's ``value_scale``."""
        policy = self.policy
        latent = self.dense(critic, policy.mlp_extractor.value_net)
        (values,) = self.dense(latent, policy.value_net)
        if policy.advantage_net is None:
            return values, values
        return values, ops.add_dot(self.tape, values, self.dense(latent, policy.advantage_net)[0], codes)

    def rate(self, z: list[Node], codes: Node, noise: Node | None = None) -> Rating:
        """Rate the input ``"actions"`` with these codes or, given noise, draw both. The actions are an output then."""
        policy = self.policy
        (outputs,) = self.dense(z, policy.mlp_extractor.policy_net, policy.action_net)
        return (self._rate_normal if isinstance(policy.actions, BoxActions) else self._rate_choices)(
            outputs, codes, noise
        )

    def _rate_normal(self, means: Node, codes: Node, noise: Node | None) -> Rating:
        tape, policy, width = self.tape, self.policy, means.width
        kind: Any = policy.actions
        require(type(policy.action_dist) is DiagGaussianDistribution and not policy.squash_output)
        weight = tape.weight(policy.log_std)
        if noise:
            actions = tape.outputs["actions"] = tape.node(width, means)
            drawn = noise.value, kind.gain, kind.shift, actions.value, codes.value
            tape.call(choices.draw_normal, means, means.value, weight.value, *drawn)
        else:
            actions = tape.input("actions", width)
        log_std, figures, of_mean, of_log_std = ops.broadcast(tape, weight, means), *map(tape.matrix, (2, width, width))
        given = means.value, weight.value, actions.value, np.array([kind.log_volume], np.float32)
        tape.call(choices.rate_normal, means, *given, figures, of_mean, of_log_std)
        log_prob = ops.figure(tape, figures[:, :1], (means, of_mean), (log_std, of_log_std))
        return Rating(log_prob, ops.figure(tape, figures[:, 1:], (log_std, repeated(np.ones(width)))), None)

    def _rate_choices(self, logits: Node, codes: Node, noise: Node | None) -> Rating:
        tape, width = self.tape, logits.width
        counts, masks = repeated(self.policy.actions.counts, np.int64), tape.input("masks", width).value
        probs, logs, figures, *slopes = map(tape.matrix, (width, width, 3, width, width, width))
        tape.call(choices.weigh, logits, logits.value, masks, counts, probs, logs)
        if noise:
            actions = tape.outputs["actions"] = Node(tape.matrix(noise.width, np.int64), tape.steps)
            tape.call(choices.draw, logits, probs, counts, noise.value, actions.value, codes.value)
        tape.call(choices.rate, logits, probs, logs, masks, counts, int(counts.max()), codes.value, figures, *slopes)
        return Rating(*(ops.figure(tape, figures[:, i : i + 1], (logits, slopes[i])) for i in range(3)))  # type: ignore[arg-type]
