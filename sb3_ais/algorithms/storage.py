"""What saving and loading a model take beyond SB3's own."""

import copy
import inspect
import os
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file

from sb3_ais.algorithms import settings
from sb3_ais.networks.migration import FORMAT_VERSION, upgrade_attributes
from sb3_ais.networks.normaliser import Normaliser
from sb3_ais.saving import replace_safely


def save(model: Any, path: Any, exclude: Iterable[str] | None, include: Iterable[str] | None) -> None:
    """Write a model, with its generators and any ``VecNormalize``'s statistics."""
    snapshot = copy.copy(model)
    options = model._policy_options | {"normaliser": model.ais.normaliser}
    # What was left to us is worked out anew on loading, perhaps for another number of envs.
    vars(snapshot).update(settings.as_given(model), _saved_randomness=model.randomness.state(), _policy_options=options)
    with replace_safely(path, ".zip") if isinstance(path, str | os.PathLike) else nullcontext(path) as file:
        BaseAlgorithm.save(snapshot, file, exclude, include)  # type: ignore[arg-type]


def saved_normaliser(path: Any) -> Normaliser:
    """The statistics that ``save`` put into a file."""
    data: Any = load_from_zip_file(path)[0]
    return data.get("_policy_options", {}).get("normaliser") or Normaliser()


def check_load_arguments(classes: Iterable[type], arguments: dict[str, Any]) -> None:
    """Refuse an argument of ``load`` that is neither SB3's nor one of these classes'. SB3 would store it silently."""
    if "ais" in arguments:
        raise ValueError("A saved model has its own AIS. To start from another, build a new agent with ais=.")
    classes = list(classes)
    functions = BaseAlgorithm.load, *(cls.__init__ for cls in classes)  # type: ignore[misc]
    known = {name for function in functions for name in inspect.signature(function).parameters}
    if unknown := sorted(set(arguments) - known):
        raise ValueError(f"{classes[0].__name__} has no argument {unknown[0]!r}: check its spelling.")


def prepare_loaded(model: Any) -> None:
    """Check the format of the attributes that ``load`` has just read, and bring them to the current one."""
    if model._format["algorithm"] != model.algorithm_name:
        raise ValueError(f"This file was saved by {model._format['algorithm']}: load it with that class.")
    if model._format["version"] > FORMAT_VERSION:
        raise ValueError("This file was saved by a newer sb3_ais: upgrade the package to load it.")
    upgrade_attributes(model)
