"""One step of a policy as an ONNX file."""

import copy
import os
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_ais.algorithms.model import AISModel
from sb3_ais.networks.policies import AISPolicy
from sb3_ais.saving import replace_safely


class _Step(nn.Module):
    """``predict(deterministic=True)`` on tensors."""

    def __init__(self, policy: AISPolicy):
        super().__init__()
        self.policy = policy

    def forward(self, inputs: list[th.Tensor]) -> tuple[th.Tensor, th.Tensor]:
        policy, leaves = self.policy, self.policy.layout.leaves
        observation = policy.layout.join({leaf.key: part for leaf, part in zip(leaves, inputs, strict=False)})
        state, episode_start, *masks = inputs[len(leaves) :]
        summary, memories = policy.step(observation, state * ~episode_start[:, None])
        actions = policy.choose(summary.z, masks[0] if masks else policy.masks_in(observation), deterministic=True)
        return policy.actions.to_env(actions), policy.next_state(memories, actions)


def export_onnx(model: AISModel, path: str | os.PathLike[str]) -> None:
    """
    Write one deterministic step of the policy, for any number of envs.

    The inputs are ``observation`` (``observation.<key>`` for each array of a ``Dict`` or ``Tuple``) in the shape and
    dtype of ``model.observation_space``; ``state``, all zeros at first; ``episode_start``; and ``action_masks`` if the
    agent was trained with them. The outputs are ``action`` and ``next_state``.
    """
    if find_spec("onnxscript") is None:
        raise ImportError("export_onnx needs ONNX: install sb3_ais with its 'export' extra.")
    # Rebuilt, so that the model stays on its device and in its mode.
    policy = type(model.policy)(**copy.deepcopy(model.policy._get_constructor_parameters()))
    policy.load_state_dict(model.policy.state_dict())
    inputs: dict[str, Any] = {
        "observation" + ("" if leaf.key is None else f".{leaf.key}"): np.zeros((2, *leaf.shape), leaf.space.dtype)
        for leaf in policy.layout.leaves
    }
    inputs |= {"state": policy.initial_state(2), "episode_start": np.zeros(2, bool)}
    if model._trained_with_masks:
        inputs["action_masks"] = np.ones((2, policy.actions.width), bool)
    with th.no_grad():
        program = th.onnx.export(
            _Step(policy).eval(),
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
