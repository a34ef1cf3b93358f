"""A policy's networks on a tape. Each part is taken by its exact type, so a subclass always runs as it is written."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import nn

from sb3_ais.backends.cpu import operations as ops
from sb3_ais.backends.cpu.encoders import dense, encode
from sb3_ais.backends.cpu.layers import PLAIN_CLASSES, is_plain
from sb3_ais.backends.cpu.memories import LAYERS
from sb3_ais.backends.cpu.tape import Node, Tape, UnsupportedError, repeated, require
from sb3_ais.backends.kernels import choices
from sb3_ais.backends.shelf import fingerprint, is_altered, shelf_of
from sb3_ais.layout import Arrays
from sb3_ais.networks.actions import BoxActions, DiscreteActions, MultiDiscreteActions
from sb3_ais.networks.ais import AIS
from sb3_ais.networks.extractor import NORM_EPSILON, AISFeaturesExtractor
from sb3_ais.networks.memory import GRUMemory, LSTMMemory, MinGRUMemory
from sb3_ais.networks.overrides import OPEN_METHODS, overrides
from sb3_ais.networks.policies import AISPolicy
from sb3_ais.networks.replay_policies import SoftPolicy


def recorded(policy: AISPolicy, key: Hashable, record: Callable[[], Any], unused: nn.Module | None = None) -> Any:
    """What ``record`` makes of the policy as it is now, from the shelf if possible, or None if it is unsupported."""

    def attempt() -> Any:
        try:
            return record()
        except UnsupportedError:
            return None

    if any(overrides(policy, name) for name in OPEN_METHODS):
        return None
    return shelf_of(policy).fetch((key, fingerprint(policy, unused)), attempt, lambda old: old and old.tape.has_moved())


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
        self.policy, self.tape, self.memo = policy, tape, policy.ais.memo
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

    def _features(self, encoder: Any) -> list[Node]:
        if parts := encode(self.tape, encoder):
            return parts
        self.in_torch.append(encoder)
        features = self.tape.input(encoder, encoder.features_dim)
        features.live = self.tape.learning and any(part.requires_grad for part in encoder.parameters())
        return [features]

    def _generate(self, generator: Any, features: list[Node], previous: Node, state: Node) -> list[Node]:
        tape, memory = self.tape, generator.memory
        require(is_plain(generator, AISFeaturesExtractor) and is_plain(memory, LSTMMemory, GRUMemory, MinGRUMemory))
        require(not (tape.learning and memory.dropout and memory.n_layers > 1))
        parts = [*features, ops.scaled(tape, previous, repeated(generator.action_gain))]
        for layer, own in zip(memory.layers, np.split(state.value, memory.n_layers, 1), strict=True):
            require(is_plain(layer, *LAYERS) and not any(map(is_altered, layer.children())))
            record = LAYERS[PLAIN_CLASSES.get(type(layer), type(layer))]
            parts = [record(tape, layer, parts, Node(own, tape.sequences))]
        return [ops.normalise(tape, parts[0], NORM_EPSILON) if generator.normalize_memory else parts[0], *features]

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
            (critic,) = dense(self.tape, features, policy.critic_projection)
            return z, [ops.at_each_step(self.tape, critic) if critic.bounds is self.tape.distinct else critic]
        return z, self._generate(policy.critic_extractor, features, previous, self.states[1])

    def appraise(self, critic: list[Node], codes: Node) -> tuple[Node, Node]:
        """V and Q, in units of the policy's ``value_scale``."""
        policy = self.policy
        latent = dense(self.tape, critic, policy.mlp_extractor.value_net)
        (values,) = dense(self.tape, latent, policy.value_net, width=1)
        if policy.advantage_net is None:
            return values, values
        return values, ops.add_dot(self.tape, values, dense(self.tape, latent, policy.advantage_net)[0], codes)

    def actor_outputs(self, z: list[Node]) -> Node:
        policy = self.policy
        width = policy.actions.width * (2 if isinstance(policy, SoftPolicy) else 1)
        return dense(self.tape, z, policy.mlp_extractor.policy_net, policy.action_net, width=width)[0]

    def rate(self, outputs: Node, codes: Node, noise: Node | None = None) -> Rating:
        """Rate the input ``"actions"`` with these codes or, given noise, draw both. The actions are an output then."""
        rate = self._rate_normal if isinstance(self.policy.actions, BoxActions) else self._rate_choices
        return rate(outputs, codes, noise)

    def _rate_normal(self, means: Node, codes: Node, noise: Node | None) -> Rating:
        tape, policy, width = self.tape, self.policy, means.width
        kind: Any = policy.actions
        require(type(policy.action_dist) is DiagGaussianDistribution and not policy.squash_output)
        weight = tape.weight(policy.log_std)
        require(weight.value.shape == (width,))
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
