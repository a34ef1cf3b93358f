"""One step of a policy as an ONNX file."""

import copy
import os
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_ais.algorithms.model import AISModel, policy_of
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
        observation = policy.layout.join(policy.normaliser(arrays) if self.raw else arrays)
        state = given["state"]
        if "executed_action" in given:
            executed = policy.actions.from_env(given["executed_action"])
            state = policy.next_state([state[:, : -policy.actions.width]], executed)
        summary, memories = policy.step(observation, erase(state, given["episode_start"]))
        masks, shown = given.get("action_masks"), policy.masks_in(observation)
        if shown is not None:
            masks = shown if masks is None else masks & shown
        actions = policy.choose(summary.z, masks, deterministic=True)
        return policy.actions.to_env(actions), policy.next_state(memories, actions)


def _example_inputs(policy: AISPolicy, raw: bool, executed_action: bool) -> dict[str, Any]:
    stem, dtypes = ("raw_observation", dict(policy.normaliser.dtypes)) if raw else ("observation", {})
    # What has been through a VecNormalize is float32, whatever the space says.
    dtypes = dict.fromkeys(dict(policy.normaliser.dtypes), np.float32) | dtypes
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
    model: AISModel | AISPolicy, path: str | os.PathLike[str], executed_action: bool = False, raw: bool = True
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
    trained = policy_of(model)
    if raw:
        trained.normaliser.require_raw()
    # Rebuilt, so that the model stays on its device and in its mode.
    policy = type(trained)(**copy.deepcopy(trained._get_constructor_parameters()))
    policy.load_state_dict(trained.state_dict())
    raw = raw and bool(policy.normaliser.stages)
    inputs = _example_inputs(policy, raw, executed_action)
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
    assert program is not None
    with replace_safely(path) as file:
        file.write(program.model_proto.SerializeToString())
