"""A policy's steps during a rollout, each one run of a tape."""

from operator import attrgetter
from typing import Any

import numpy as np
import torch as th

from sb3_ais.backends.cpu import operations as ops
from sb3_ais.backends.cpu.networks import Networks
from sb3_ais.backends.cpu.tape import LEAST_SEQUENCES, Node, Tape, capacity_for
from sb3_ais.layout import Arrays
from sb3_ais.networks.actions import BoxActions
from sb3_ais.networks.policies import AISPolicy

_VERSION = attrgetter("_version")


def record_step(policy: AISPolicy) -> Networks:
    size = sum(leaf.size for leaf in policy.layout.leaves)
    tape = Tape(min(capacity_for(1), max(2**19 // size, LEAST_SEQUENCES)), learning=False)
    networks, kind = Networks(policy, tape), policy.actions
    codes = Node(networks.states[2].value, tape.steps)
    z, critic = networks.summary(ops.scaled(tape, codes, tape.input("goes on", 1).value))
    noise = tape.input("noise", kind.width if isinstance(kind, BoxActions) else len(kind.counts))  # type: ignore[arg-type]
    estimates = Node(tape.matrix(3), tape.steps)
    for index, node in enumerate((networks.rate(z, codes, noise).log_prob, *networks.appraise(critic, codes))):
        ops.copy(tape, node, node.value, estimates.value[:, index : index + 1])
    tape.outputs |= {"estimates": estimates, "state": tape.inputs["state"]}
    tape.finish()
    return networks


class TapeActor:
    """
    Stands in for the reference's ``Actor``, with the weights as they are now.

    :param networks: From ``record_step``
    :param rng: The source of the actions' noise
    """

    def __init__(self, networks: Networks, rng: np.random.Generator):
        self.networks, self.tape, self.policy = networks, networks.tape, networks.policy
        self.actions, self.pending = self.tape.outputs["actions"].value, list[np.ndarray]()
        self.draw: Any = rng.standard_normal if isinstance(self.policy.actions, BoxActions) else rng.random
        self.flat = self.policy.action_space.shape == () and not isinstance(self.policy.actions, BoxActions)
        self.tape.pack()
        self.versions = list(map(_VERSION, self.tape.tensors))

    def is_stale(self) -> bool:
        return self.tape.has_moved() or list(map(_VERSION, self.tape.tensors)) != self.versions

    def _run(self, arrays: Arrays, inputs: dict[Any, Any], outputs: dict[str, np.ndarray]) -> np.ndarray:
        networks, count = self.networks, inputs["state"].shape[1]
        for key, array in arrays.items():
            inputs["observation", key] = array[None]
        for encoder in networks.in_torch:
            with th.inference_mode():
                inputs[encoder] = encoder(self.policy.ais.tensors(arrays)).numpy()[None]
        outputs["estimates"] = np.empty((1, count, 3), np.float32)
        self.tape.run(1, slice(0, count), inputs, outputs)
        networks.require_in_space(arrays)
        return outputs["estimates"][0]

    def act(self, arrays: Arrays, state: np.ndarray, starts: np.ndarray, masks: np.ndarray | None) -> tuple[Any, Any]:
        shape = 1, len(state), self.actions.shape[1]
        inputs = {"state": state[None], "starts": starts[None], "goes on": ~starts[None]}
        inputs |= {"noise": self.draw(shape, np.float32), "masks": 1.0 if masks is None else masks[None]}  # type: ignore[dict-item]
        actions, after = np.empty(shape, self.actions.dtype), np.empty(inputs["state"].shape, np.float32)
        self.pending.append(self._run(arrays, inputs, {"actions": actions, "state": after}))
        return actions[0, :, 0] if self.flat else actions[0], after[0]

    def estimates(self) -> np.ndarray:
        estimates, self.pending = np.array(self.pending).transpose(2, 0, 1), []
        estimates[1:] *= self.policy.value_scale.item()
        return estimates

    def values(self, arrays: Arrays, state: np.ndarray) -> np.ndarray:
        inputs = {"state": state[None], "starts": 0.0, "goes on": 1.0}
        return self._run(arrays, inputs, {})[:, 1] * self.policy.value_scale.item()
