"""
Opening what older releases saved. Everything that knows an old format is here.

Format 2 differs from 1 in that the statistics pass over wild values, ``Box`` actions are learnt in units of their
range, images of any dtype go through a CNN, and the reward head ignores a ``VecNormalize``. A migrated agent keeps the
units and the networks that it was trained with.
"""

from typing import Any

import torch as th
from torch import nn

from sb3_ais.networks.kernels import moments
from sb3_ais.networks.normaliser import Normaliser

#: The version of what ``save`` writes
FORMAT_VERSION = 2


def upgrade_policy_arguments(arguments: dict[str, Any]) -> None:
    """Complete the constructor's arguments in a file of ``AISPolicy.save``."""
    arguments.setdefault("float_images", False)


def upgrade_attributes(model: Any) -> None:
    """Bring the attributes that ``load`` has just read to the current format, before the networks are built."""
    if model._format["version"] == 1:
        old = vars(model)
        model._policy_options = {"id_counts": old.pop("_id_counts"), "float_images": False}
        square, sums, n_rollouts = old.pop("_return_square"), old.pop("_running_returns"), old.pop("_n_rollouts")
        model._return_scale = type(model._return_scale)(sums, float(square), float(square), n_rollouts)


def upgrade_model(model: Any) -> None:
    """Finish the upgrade once the weights are in."""
    if model._format["version"] != 1:
        return
    policy, heads = model.policy, model.policy.heads
    policy.expects_masks = vars(model).pop("_trained_with_masks")
    heads.trained *= heads.trained.new_tensor([model.ais_lambda > 0, model.ais_lambda < 1])
    if model._last_original_obs is not None:  # Only a VecNormalize sets it, and the file lacks its statistics
        policy.normaliser = Normaliser.of(model.env)
        if policy.normaliser.count > 1:
            heads.reward_standardiser.stretch(policy.normaliser.reward_unit)
        else:
            heads.reward_standardiser.forget()
            heads.trained[0] = 0
            policy.normaliser = Normaliser(
                count=1.0,
                obstacle="its file is older than format 2 and lacks the statistics of its VecNormalize. Load it with "
                "env=VecNormalize.load(...)",
            )
    model._format = model._format | {"version": 2}


def upgrade_weights(module: nn.Module, weights: dict[str, th.Tensor], prefix: str, *_: Any) -> None:
    """Bring a state dict to the current format, as a hook before ``module`` loads it."""
    old = [key.removesuffix("variance") for key in weights if key.endswith("standardiser.variance")]
    for name in old:
        count, std = weights.pop(f"{name}count"), weights.pop(f"{name}variance").double().sqrt()
        mean = weights[f"{name}mean"].double()
        records = std.new_zeros(len(std), moments.RECORD_SIZE)
        records[:, moments.COUNT], records[:, moments.MEAN], records[:, moments.STD] = count, mean, std
        records[:, moments.REACH], records[:, moments.LAST] = 3 * std, mean
        records[:, moments.SUPPORT] = moments.TRUSTED * (std > 0)
        weights[f"{name}records"] = records.where(records.isfinite().all(1, keepdim=True), 0.0)
    if old:
        for name, value in module.state_dict(prefix=prefix).items():
            if name.endswith(("reward_standardiser.largest", "actions_in_range_units")):
                weights[name] = th.zeros_like(value)
            elif name.endswith("trained_with_masks"):
                weights[name] = value
            elif name == f"{prefix}heads.trained":
                seen = weights[f"{prefix}heads.reward_standardiser.records"][0, moments.COUNT] > 0
                weights[name] = th.full_like(value, float(seen))
