"""A policy's steps, each one run of a tape."""

import threading
from operator import attrgetter
from typing import Any

import numpy as np
import torch as th

from sb3_ais.backends.cpu import operations as ops
from sb3_ais.backends.cpu.networks import Networks
from sb3_ais.backends.cpu.tape import LEAST_SEQUENCES, Node, Tape, capacity_for
from sb3_ais.data.sequences import as_array, each
from sb3_ais.layout import Arrays
from sb3_ais.networks.actions import BoxActions
from sb3_ais.networks.policies import AISPolicy

_VERSION = attrgetter("_version")


def _start(policy: AISPolicy, with_critic: bool) -> tuple[Networks, Node, list[Node], list[Node]]:
    """Record a step up to the summary. Also return the node of the state's code of the action."""
    size = sum(leaf.size for leaf in policy.layout.leaves)
    tape = Tape(min(capacity_for(1), max(2**19 // size, LEAST_SEQUENCES)), learning=False)
    networks = Networks(policy, tape)
    codes, tape.outputs["state"] = (
        Node(networks.states[2].value[:, -policy.actions.width :], tape.steps),
        tape.inputs["state"],
    )
    return networks, codes, *networks.summary(ops.scaled(tape, codes, tape.input("goes on", 1).value), with_critic)


def _run(networks: Networks, arrays: Arrays, inputs: dict[Any, Any], outputs: dict[Any, np.ndarray]) -> None:
    ais, memo = networks.policy.ais, None
    if ais.changes.size:
        goes_on = inputs["goes on"] if type(inputs["goes on"]) is float else inputs["goes on"].T
        arrays, memo = ais.changes.step_arrays(arrays, inputs["state"][0, :, networks.memo], goes_on)
    for key, array in arrays.items():
        inputs["observation", key] = array[None]
    for encoder in networks.in_torch:
        with th.inference_mode():
            inputs[encoder] = encoder(ais.tensors(arrays)).numpy()[None]
    networks.tape.run(1, slice(0, inputs["state"].shape[1]), inputs, outputs)
    networks.require_in_space(arrays)
    if memo is not None and "state" in outputs:
        outputs["state"][0, :, networks.memo] = memo


class Answerer:
    """The actor's outputs and the next state, for ``predict``. Threads may call it at once."""

    def __init__(self, policy: AISPolicy):
        self.networks, _, z, _ = _start(policy, with_critic=policy.critic_layout == "own")
        self.tape, self.lock = self.networks.tape, threading.Lock()
        self.tape.outputs["outputs"] = self.networks.actor_outputs(z)
        self.tape.finish()

    def __call__(self, observation: Any, state: th.Tensor) -> list[th.Tensor]:
        arrays = self.networks.policy.layout.split(each(as_array, observation))
        outputs = {name: np.empty((1, len(state), node.width), np.float32) for name, node in self.tape.outputs.items()}
        with self.lock:
            self.tape.pack()
            _run(self.networks, arrays, {"state": as_array(state)[None], "starts": 0.0, "goes on": 1.0}, outputs)
        return [th.from_numpy(outputs[name][0]) for name in ("outputs", "state")]


def record_step(policy: AISPolicy) -> Networks:
    networks, codes, z, critic = _start(policy, with_critic=True)
    tape, kind = networks.tape, policy.actions
    noise = tape.input("noise", kind.width if isinstance(kind, BoxActions) else len(kind.counts))  # type: ignore[arg-type]
    estimates = Node(tape.matrix(3), tape.steps)
    for index, node in enumerate(
        (networks.rate(networks.actor_outputs(z), codes, noise).log_prob, *networks.appraise(critic, codes))
    ):
        ops.copy(tape, node, node.value, estimates.value[:, index : index + 1])
    tape.outputs["estimates"] = estimates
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
        outputs["estimates"] = np.empty((1, inputs["state"].shape[1], 3), np.float32)
        _run(self.networks, arrays, inputs, outputs)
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
