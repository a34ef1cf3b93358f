"""One step of a policy as an ONNX file."""

import os
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_ais.algorithms.base import AISAlgorithm, policy_of
from sb3_ais.networks.memory import erase
from sb3_ais.networks.policies import AISPolicy
from sb3_ais.saving import replace_safely


class _Step(nn.Module):
    """``Agent.act`` on tensors, which come in the order of ``names``."""

    def __init__(self, policy: AISPolicy, names: list[str], raw: bool):
        super().__init__()
        self.policy, self.names, self.raw = policy, names, raw

    def forward(self, inputs: list[th.Tensor]) -> tuple[th.Tensor, th.Tensor]:
        policy, given = self.policy, dict(zip(self.names, inputs, strict=True))
        arrays = {leaf.key: part for leaf, part in zip(policy.layout.leaves, inputs, strict=False)}
        observation = policy.layout.join(policy.ais.normaliser(arrays) if self.raw else arrays)
        state = given["state"]
        if "executed_action" in given:
            state = policy.ais.remember(state, policy.actions.from_env(given["executed_action"]))
        masks = given["action_masks"] if "action_masks" in given else policy.actions.masks(observation)
        actions, _, state = policy.decide(observation, erase(state, given["episode_start"]), masks, deterministic=True)
        return policy.actions.to_env(actions), state


def _example_inputs(policy: AISPolicy, raw: bool, executed_action: bool) -> dict[str, Any]:
    stem, dtypes = ("raw_observation", dict(policy.ais.normaliser.dtypes)) if raw else ("observation", {})
    # What has been through a VecNormalize is float32, whatever the space says.
    dtypes = dict.fromkeys(dict(policy.ais.normaliser.dtypes), np.float32) | dtypes
    inputs: dict[str, Any] = {}
    for leaf in policy.layout.leaves:
        name = stem if leaf.key is None else f"{stem}.{leaf.key}"
        inputs[name] = np.zeros((2, *leaf.shape), dtypes.get(leaf.key, leaf.space.dtype))
    inputs |= {"state": policy.initial_state(2), "episode_start": np.zeros(2, bool)}
    if policy.expects_masks:
        inputs["action_masks"] = np.ones((2, policy.actions.width), bool)
    if executed_action:
        space: Any = policy.action_space
        inputs["executed_action"] = np.zeros((2, *space.shape), space.dtype)
    return inputs


def export_onnx(
    model: AISAlgorithm | AISPolicy, path: str | os.PathLike[str], executed_action: bool = False, raw: bool = True
) -> None:
    """
    Write one deterministic step of the policy, for any number of envs.

    The inputs are ``observation`` (``observation.<key>`` for each array of a ``Dict`` or ``Tuple``) in the shape and
    dtype of ``model.observation_space``; ``state``, all zeros at first; ``episode_start``; and ``action_masks`` if the
    agent was trained with them. The outputs are ``action`` and ``next_state``.

    :param model: A model or its policy
    :param path: The file
    :param executed_action: Add an input of this name, for the action that really led to the observation
    :param raw: Build in what a ``VecNormalize`` did in training. Then the input is named ``raw_observation``.
    """
    if find_spec("onnxscript") is None:
        raise ImportError("export_onnx needs ONNX: install sb3_ais with its 'export' extra.")
    policy = policy_of(model)
    if raw:
        policy.ais.normaliser.require_raw()
    raw, device, training = raw and bool(policy.ais.normaliser.stages), policy.device, policy.training
    try:
        inputs = _example_inputs(policy.cpu(), raw, executed_action)
        with th.no_grad():
            program = th.onnx.export(
                _Step(policy, list(inputs), raw).eval(),
                ([th.as_tensor(value) for value in inputs.values()],),
                input_names=list(inputs),
                output_names=["action", "next_state"],
                dynamic_shapes=([{0: th.export.Dim.DYNAMIC} for _ in inputs],),
                dynamo=True,
                verbose=False,
            )
    finally:
        policy.to(device).train(training)
    assert program is not None
    with replace_safely(path) as file:
        file.write(program.model_proto.SerializeToString())
