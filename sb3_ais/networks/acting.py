"""A policy's step during a rollout, from arrays to arrays. With few envs, calling torch would be most of its cost."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch as th

from sb3_ais.layout import Arrays
from sb3_ais.networks import fast
from sb3_ais.networks.actions import BoxActions, DiscreteActions, MultiDiscreteActions
from sb3_ais.networks.agent import OPEN_METHODS, AISNetworks
from sb3_ais.networks.encoders import ObservationEncoder
from sb3_ais.networks.extractor import NORM_EPSILON, AISFeaturesExtractor
from sb3_ais.networks.kernels.dense import IDENTITY, linear_forward, lstm_forward
from sb3_ais.networks.kernels.moments import standardise
from sb3_ais.networks.kernels.rows import norm_relu, normalise
from sb3_ais.networks.memory import LSTMMemory
from sb3_ais.networks.runtime import has_hooks

#: The actions, what the actor and the critic knew, and the next state
Step: TypeAlias = tuple[np.ndarray, tuple[np.ndarray, ...], np.ndarray]
#: Takes observations, states and any action masks
Actor: TypeAlias = Callable[[Arrays, np.ndarray, np.ndarray | None], Step]


@th.inference_mode()
def torch_step(
    policy: AISNetworks, generator: th.Generator, arrays: Arrays, state: np.ndarray, masks: np.ndarray | None
) -> Step:
    """The step of any policy, on any device."""
    device = policy.device
    summary, memories = policy.step(policy.tensors(arrays), th.as_tensor(state, device=device))
    actions = policy.choose(summary.z, None if masks is None else th.as_tensor(masks, device=device), False, generator)
    known = tuple(part.cpu().numpy() for part in summary)
    return actions.cpu().numpy(), known, policy.next_state(memories, actions).cpu().numpy()


class CompiledStep:
    """
    The same step straight on the kernels, for the usual policies. It holds views of the weights: build one per rollout.

    :param policy: A policy that ``suits`` accepts
    :param rng: The source of the actions' noise
    """

    #: For several choices at once, the logit of each option of each. A short row repeats its last.
    columns: np.ndarray | None = None

    @staticmethod
    def suits(policy: AISNetworks) -> bool:
        ais = policy.features_extractor
        return (
            fast.suits(policy.value_scale, ais.memory.output_dim)
            and not any(policy.overrides(name) for name in OPEN_METHODS)
            and not any(has_hooks(module) for module in policy.modules())
            and type(ais) is AISFeaturesExtractor
            and type(ais.encoder) is ObservationEncoder
            and all(leaf.kind != "image" for leaf in policy.layout.leaves)
            and type(ais.memory) is LSTMMemory
            and policy.share_features_extractor
            and policy.critic_layout != "memoryless"
            and type(policy.actions) in (DiscreteActions, MultiDiscreteActions, BoxActions)
            and not policy.use_sde
            and fast.mlp_layers(policy.actor_modules()) is not None
        )

    def __init__(self, policy: AISNetworks, rng: np.random.Generator):
        encoder: Any = policy.features_extractor.encoder
        self.rng, self.width = rng, policy.actions.width
        self.numeric = [leaf.key for leaf in encoder.numeric]
        self.weight, self.bias = fast.arrays(encoder.weight if self.numeric else encoder.bias, encoder.bias)
        scaler = encoder.standardiser
        self.scaler = scaler and (*fast.arrays(scaler.mean, scaler.gain), scaler.clip)
        self.tables: Any = [(table.leaf.key, table.add_rows, *fast.arrays(table.table)) for table in encoder.tables]
        self.norm = (*fast.arrays(encoder.norm.weight, encoder.norm.bias), encoder.norm.eps)
        extractors: Any = [policy.features_extractor, *([policy.critic_extractor] if policy.state_sizes[1] else [])]
        self.memories = [[fast.arrays(layer.weight, layer.bias) for layer in e.memory.layers] for e in extractors]
        self.normalize, self.action_gain = extractors[0].normalize_memory, np.float32(extractors[0].action_gain)
        self.layers = [(*fast.arrays(w, b), kind) for w, b, kind in fast.mlp_layers(policy.actor_modules()) or ()]
        self.box = policy.actions if isinstance(policy.actions, BoxActions) else None
        if self.box:
            (self.std,) = fast.arrays(policy.log_std.exp())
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


def make_actor(policy: AISNetworks, rng: np.random.Generator, generator: th.Generator) -> Actor:
    """Choose the fastest step that the policy allows."""
    return CompiledStep(policy, rng) if CompiledStep.suits(policy) else partial(torch_step, policy, generator)
