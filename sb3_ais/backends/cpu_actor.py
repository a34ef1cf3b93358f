"""A policy's step during a rollout, from arrays to arrays. With few envs, calling torch would be most of its cost."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import nn

from sb3_ais.backends import cpu_layers
from sb3_ais.backends.cpu_layers import views
from sb3_ais.backends.kernels.dense import IDENTITY, RELU, TANH, linear_forward, lstm_forward
from sb3_ais.backends.kernels.rows import norm_relu, normalise
from sb3_ais.backends.reference import Step
from sb3_ais.layout import Arrays
from sb3_ais.networks.actions import BoxActions, DiscreteActions, MultiDiscreteActions
from sb3_ais.networks.ais import AIS
from sb3_ais.networks.encoders import ObservationEncoder
from sb3_ais.networks.extractor import NORM_EPSILON, AISFeaturesExtractor
from sb3_ais.networks.memory import LSTMMemory
from sb3_ais.networks.moments import standardise
from sb3_ais.networks.overrides import OPEN_METHODS, overrides
from sb3_ais.networks.policies import AISPolicy

ACTIVATIONS = {nn.Tanh: TANH, nn.ReLU: RELU}


def _is_altered(module: nn.Module) -> bool:
    """Whether calling ``module`` does more than its class says."""
    own = vars(module)
    return bool(own["_forward_hooks"] or own["_forward_pre_hooks"] or "forward" in own or "step" in own)


def _actor_layers(policy: AISPolicy) -> list[tuple[th.Tensor, th.Tensor, int]] | None:
    """The weight, bias and activation of each of the actor's layers, or None if the kernels cannot run them."""
    if type(policy.mlp_extractor) is not MlpExtractor or type(policy.mlp_extractor.policy_net) is not nn.Sequential:
        return None
    layers: list[tuple[th.Tensor, th.Tensor, int]] = []
    for module in (*policy.mlp_extractor.policy_net, policy.action_net):
        if type(module) is nn.Linear and module.bias is not None and module.in_features <= 2 * cpu_layers.MAX_WIDTH:
            layers.append((module.weight, module.bias, IDENTITY))
        elif type(module) in ACTIVATIONS and layers and layers[-1][2] == IDENTITY:
            layers[-1] = (*layers[-1][:2], ACTIVATIONS[type(module)])
        else:
            return None
    return layers


class CompiledStep:
    """
    Stands in for ``reference.make_actor`` for the usual policies. It holds the weights as they are now.

    :param policy: A policy that ``suits`` accepts
    :param rng: The source of the actions' noise
    """

    #: For several choices at once, the logit of each option of each. A short row repeats its last.
    columns: np.ndarray | None = None

    @staticmethod
    def suits(policy: AISPolicy) -> bool:
        generator = policy.ais.generator
        encoder, memory = generator.encoder, generator.memory
        return (
            (type(policy.ais), type(generator)) == (AIS, AISFeaturesExtractor)
            and type(encoder) is ObservationEncoder
            and type(memory) is LSTMMemory
            and all(type(part) in cpu_layers.KERNEL_CLASSES.values() for part in (*encoder.tables, *memory.layers))
            and cpu_layers.suits(policy.value_scale, memory.output_dim)
            and not any(overrides(policy, name) for name in OPEN_METHODS)
            and not any(map(_is_altered, policy.modules()))
            and all(leaf.kind != "image" for leaf in policy.layout.leaves)
            and policy.share_features_extractor
            and policy.critic_layout != "memoryless"
            and type(policy.actions) in (DiscreteActions, MultiDiscreteActions, BoxActions)
            and not policy.use_sde
            and _actor_layers(policy) is not None
        )

    def __init__(self, policy: AISPolicy, rng: np.random.Generator):
        encoder: Any = policy.ais.generator.encoder
        self.rng, self.width = rng, policy.actions.width
        self.numeric = [leaf.key for leaf in encoder.numeric]
        self.weight, self.bias = views(encoder.weight.T if self.numeric else encoder.bias, encoder.bias)
        scaler = encoder.standardiser
        self.scaler = scaler and (*views(scaler.mean, scaler.gain), scaler.clip)
        self.tables: Any = [(table.leaf.key, table.add_rows, *views(table.table)) for table in encoder.tables]
        self.norm = (*views(encoder.norm.weight, encoder.norm.bias), encoder.norm.eps)
        extractors: Any = [policy.ais.generator, *([policy.critic_extractor] if policy.state_sizes[1] else [])]
        self.memories = [[views(layer.weight, layer.bias) for layer in e.memory.layers] for e in extractors]
        self.normalize, self.action_gain = extractors[0].normalize_memory, np.float32(extractors[0].action_gain)
        self.layers = [(*views(w.T, b), kind) for w, b, kind in _actor_layers(policy) or ()]
        self.box = policy.actions if isinstance(policy.actions, BoxActions) else None
        if self.box:
            (self.std,) = views(policy.log_std.exp())
        elif isinstance(policy.actions, MultiDiscreteActions):
            self.columns = policy.actions.columns.numpy()

    def _encode(self, arrays: Arrays, n_envs: int) -> np.ndarray:
        if self.numeric:
            numbers = np.concatenate([arrays[key].reshape(n_envs, -1) for key in self.numeric], 1, dtype=np.float64)
            numbers = standardise(numbers, *self.scaler) if self.scaler else numbers.astype(np.float32)
            total = linear_forward(numbers, self.weight, self.bias, IDENTITY)
        else:
            total = self.bias[None].repeat(n_envs, 0)
        for key, add_rows, table in self.tables:
            add_rows(table, arrays[key], total)
        norm_relu(total, *self.norm)
        return total

    def __call__(self, arrays: Arrays, state: np.ndarray, masks: np.ndarray | None) -> Step:
        n_envs = len(state)
        features = self._encode(arrays, n_envs)
        inputs = np.concatenate((features, state[:, -self.width :] * self.action_gain), 1)
        no_starts = np.zeros(n_envs, bool)
        after, known, start = np.zeros(state.shape, np.float32), [], 0
        for memory in self.memories:
            outputs = inputs
            for weight, bias in memory:
                stop = start + len(bias) // 2
                before = np.ascontiguousarray(state[:, start:stop])
                outputs, after[:, start:stop], *_ = lstm_forward(outputs, before, weight, bias, no_starts)
                start = stop
            if self.normalize:
                normalise(outputs, NORM_EPSILON)
            known.append(np.concatenate((outputs, features), 1))
        outputs = known[0]
        for layer in self.layers:
            outputs = linear_forward(outputs, *layer)
        if self.box:
            actions = outputs + self.std * self.rng.standard_normal(outputs.shape, np.float32)
            after[:, start:] = np.minimum(np.maximum(actions * self.box.gain + self.box.shift, -1), 1)
        else:
            noisy = outputs + self.rng.gumbel(size=outputs.shape)
            if masks is not None:
                noisy = np.where(masks, noisy, -np.inf)
            if self.columns is None:
                chosen = actions = noisy.argmax(1)
            else:
                actions = noisy[:, self.columns].argmax(2)
                chosen = (actions + self.columns[:, 0]).T
            after[np.arange(n_envs), start + chosen] = 1
        return actions, (known[0], known[-1]), after
