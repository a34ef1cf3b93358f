"""What saving and loading a model take beyond SB3's own."""

import copy
import inspect
import io
import os
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file, open_path

from sb3_ais.algorithms import settings
from sb3_ais.networks.migration import FORMAT_VERSION, OLD_OPTIONS, fits_format_1, upgrade_attributes
from sb3_ais.networks.normaliser import Normaliser
from sb3_ais.saving import replace_safely

_STATE_DICTS = {"policy.pth": "policy", "policy.optimizer.pth": "policy.optimizer"}


def save(model: Any, path: Any, exclude: Iterable[str] | None, include: Iterable[str] | None) -> None:
    """Write a model, with its generators and any ``VecNormalize``'s statistics."""
    snapshot = copy.copy(model)
    options = model._policy_options | {"normaliser": model.ais.normaliser}
    # What was left to us is worked out anew on loading, perhaps for another number of envs.
    vars(snapshot).update(settings.as_given(model), _saved_randomness=model.randomness.state(), _policy_options=options)
    with (
        replace_safely(path, ".zip") if isinstance(path, str | os.PathLike) else nullcontext(path) as file,
        # Beside each pickle SB3 prints its arrays for the reader, and NumPy is slow to line their digits up.
        np.printoptions(formatter={"float_kind": str, "int_kind": str}, threshold=32),
    ):
        BaseAlgorithm.save(snapshot, file, exclude, include)  # type: ignore[arg-type]


def _split(path: Any) -> tuple[Any, dict[str, bytes]]:
    """A saved model without the state dicts of its policy and optimiser, and those as torch wrote them."""
    file, rest, state_dicts = open_path(path, "r", suffix="zip"), io.BytesIO(), {}
    with nullcontext() if file is path else file, suppress(BadZipFile):
        with ZipFile(file) as archive, ZipFile(rest, "w") as others:
            for name in archive.namelist():
                if name in _STATE_DICTS:
                    state_dicts[_STATE_DICTS[name]] = archive.read(name)
                else:
                    others.writestr(name, archive.read(name))
        return rest, state_dicts
    return path, {}  # For SB3 to refuse


def load(sb3_load: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
    """
    Call SB3's ``load``, but read the state dicts from memory.

    Torch would seek to and fro inside the archive, where each step back reads the member again from its start.
    """
    rest, state_dicts = _split(path)
    parameters = {name: th.load(io.BytesIO(raw), "cpu", weights_only=True) for name, raw in state_dicts.items()}
    del state_dicts
    return sb3_load(rest, *args, **kwargs, _saved_parameters=parameters)


def _add_parameters(model: Any, saved: dict[str, Any], parameters: dict[str, Any], *args: Any, **kwargs: Any) -> None:
    """Stands in for SB3's one call of ``set_parameters`` in ``load``, so that an override gets all of them."""
    del model.set_parameters
    parameters.update(saved)
    model.set_parameters(parameters, *args, **kwargs)


def prepare_for_file(model: Any, path: Any) -> Normaliser:
    """Give a model the networks that a file's weights need. Return the statistics that ``save`` put there."""
    data: Any = load_from_zip_file(_split(path)[0])[0]
    if data.get("_format", {}).get("version") == 1 and not fits_format_1(model.policy):
        model._policy_options, model._last_state = model._policy_options | OLD_OPTIONS, None
        model._setup_model()
    return data.get("_policy_options", {}).get("normaliser") or Normaliser()


def check_load_arguments(classes: Iterable[type], arguments: dict[str, Any]) -> None:
    """Refuse an argument of ``load`` that is neither SB3's nor one of these classes'. SB3 would store it silently."""
    if not arguments:
        return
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
    if saved := vars(model).pop("_saved_parameters", None):
        model.set_parameters = partial(_add_parameters, model, saved)
