"""
Opening what older releases saved. Everything that knows an old format is here.

Format 2 differs from 1 in that the AIS is one module and predicts termination, the statistics pass over wild values,
``Box`` actions are learnt in units of their range, images of any dtype go whole through a CNN whose output is
normalised, the changes of numbers are read, and the reward head ignores a ``VecNormalize``. A migrated agent
 keeps the units and the networks that it was trained with.
"""

from typing import Any

import torch as th
from torch import nn

from sb3_ais.networks import moments
from sb3_ais.networks.normaliser import Normaliser

#: The version of what ``save`` writes
FORMAT_VERSION = 2
#: The ``policy_kwargs`` that give the networks of format 1
OLD_OPTIONS = {"plain_images": True, "read_changes": False}
_MOVED = {"features_extractor": "ais.generator", "slow_extractor": "ais.slow_generator", "heads": "ais.heads"}


def require_known_format(version: int) -> None:
    """Refuse a file of a later release."""
    if version > FORMAT_VERSION:
        raise ValueError("This file was saved by a newer sb3_ais: upgrade the package to load it.")


def upgrade_policy_arguments(arguments: dict[str, Any]) -> None:
    """Complete the constructor's arguments in a file of ``AISPolicy.save``."""
    for name, value in OLD_OPTIONS.items():
        arguments.setdefault(name, value)


def upgrade_attributes(model: Any) -> None:
    """Bring the attributes that ``load`` has just read to the current format, before the networks are built."""
    if model._format["version"] == 1:
        old = vars(model)
        model._policy_options = {"id_counts": old.pop("_id_counts")} | OLD_OPTIONS
        model.auto_batches = (1024, 4, 1, 512) if model.algorithm_name == "AISPPO" else (128, 1, 1, 256)
        if old.get("kl_coef") == "auto":
            model.kl_coef = 0.0
        square, sums, n_rollouts = old.pop("_return_square"), old.pop("_running_returns"), old.pop("_n_rollouts")
        model._return_scale = type(model._return_scale)(sums, float(square), float(square), n_rollouts)


def upgrade_model(model: Any) -> None:
    """Finish the upgrade once the weights are in."""
    if model._format["version"] != 1:
        return
    ais, heads = model.policy.ais, model.policy.ais.heads
    model.policy.trained_with_masks.fill_(vars(model).pop("_trained_with_masks"))
    heads.trained *= heads.trained.new_tensor([model.ais_lambda > 0, model.ais_lambda < 1, 0])
    if model._last_original_obs is not None:  # Only a VecNormalize sets it, and the file lacks its statistics
        ais.normaliser = Normaliser.of(model.env)
        if ais.normaliser.count > 1:
            heads.reward_standardiser.stretch(ais.normaliser.reward_unit)
        else:
            heads.reward_standardiser.forget()
            heads.trained[0] = 0
            ais.normaliser = Normaliser(
                count=1.0,
                obstacle="its file is older than format 2 and lacks the statistics of its VecNormalize. Load it with "
                "env=VecNormalize.load(...)",
            )
    model._format = model._format | {"version": 2}


def require_old_networks(policy: Any) -> None:
    """Raise a ``ValueError`` unless a policy would make of format 1's weights what the old networks did."""
    ais = policy.ais
    if ais.changes.size or (
        any(leaf.kind == "image" for leaf in ais.layout.leaves) and not ais.options["plain_images"]
    ):
        raise ValueError(
            f"These weights are for the networks of 0.1.0: use load, or add {OLD_OPTIONS} to policy_kwargs."
        )


def upgrade_weights(module: nn.Module, weights: dict[str, th.Tensor], prefix: str, *_: Any) -> None:
    """Bring a state dict to the current format, as a hook before ``module`` loads it."""
    if f"{prefix}heads.reward.0.weight" in weights:
        require_old_networks(module)
        for key in [key for key in weights if key.startswith(prefix)]:
            first, dot, rest = key.removeprefix(prefix).partition(".")
            weights[f"{prefix}{_MOVED.get(first, first)}{dot}{rest}"] = weights.pop(key)
    old = [key.removesuffix("variance") for key in weights if key.endswith("standardiser.variance")]
    for name in old:
        count, std = weights.pop(f"{name}count"), weights.pop(f"{name}variance").double().sqrt()
        mean = weights[f"{name}mean"].double()
        records = std.new_zeros(len(std), moments.ROW_SIZE)
        records[:, moments.COUNT], records[:, moments.MEAN], records[:, moments.STD] = count, mean, std
        records[:, moments.REACH], records[:, moments.LAST] = std, mean
        records[:, moments.SUPPORT] = count * (std > 0)
        weights[f"{name}records"] = records.where(records.isfinite().all(1, keepdim=True), 0.0)
    if old:
        for name, value in module.state_dict(prefix=prefix).items():
            if name.endswith(("reward_standardiser.largest", "actions_in_range_units")):
                weights[name] = th.zeros_like(value)
            elif name.endswith("trained_with_masks") or ".heads.termination." in name:
                weights[name] = value
            elif name.endswith("ais.heads.trained"):
                seen = weights[f"{prefix}ais.heads.reward_standardiser.records"][0, moments.COUNT] > 0
                weights[name] = value.new_tensor([seen, seen, 0])


def keep_action_units(policy: Any, _: Any) -> None:
    """Have a policy act in the units that its weights were trained in, as a hook after it has loaded them."""
    if hasattr(policy.actions, "use_units"):
        policy.actions.use_units(of_range=bool(policy.actions_in_range_units))


def upgrade_optimizer(policy: nn.Module, optimizer: th.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Match an optimiser's state, which goes by position, with today's parameters, as a hook before it is loaded."""
    names = {parameter: name for name, parameter in policy.named_parameters()}
    groups = []
    for group, old in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        # Format 1 had no head for termination, and the slow generator and the other heads came last.
        known = [parameter for parameter in group["params"] if ".termination." not in names[parameter]]
        known.sort(key=lambda parameter: names[parameter].startswith(("ais.slow_generator.", "ais.heads.")))
        if len(known) != len(old["params"]):
            return saved
        places = dict(zip(known, old["params"], strict=True))
        groups.append(old | {"params": [places.get(p, -1 - index) for index, p in enumerate(group["params"])]})
    return saved | {"param_groups": groups}
