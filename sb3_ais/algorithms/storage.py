"""What saving and loading a model take beyond SB3's own."""

import copy
import inspect
import io
import json
import re
import sys
from base64 import b64decode
from collections.abc import Callable, Container, Iterable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file, open_path

from sb3_ais.networks.migration import OLD_OPTIONS, require_known_format, require_old_networks, upgrade_attributes
from sb3_ais.networks.normaliser import Normaliser
from sb3_ais.saving import replace_safely

_SCHEDULES = (
    "learning_rate", "lr_schedule", "critic_learning_rate", "ais_learning_rate", "clip_range", "clip_range_vf",
)  # fmt: skip
_STATE_DICTS = {"policy.pth": "policy", "policy.optimizer.pth": "policy.optimizer"}


def save(model: Any, path: Any, exclude: Iterable[str] | None, include: Iterable[str] | None) -> None:
    """Write a model, with its generators and any ``VecNormalize``'s statistics."""
    snapshot = copy.copy(model)
    options = model._policy_options | {"normaliser": model.ais.normaliser}
    # What was left to us is worked out anew on loading, perhaps for another number of envs.
    vars(snapshot).update(model._left_to_us, _saved_randomness=model.randomness.state(), _policy_options=options)
    with (
        replace_safely(path, ".zip") as file,
        # Beside each pickle SB3 prints its arrays for the reader, and NumPy is slow to line their digits up.
        np.printoptions(formatter={"float_kind": str, "int_kind": str}, threshold=32),
    ):
        BaseAlgorithm.save(snapshot, file, exclude, include)  # type: ignore[arg-type]


class LostSchedule:
    """Stands for one that another Python compiled. The agent acts without it, but cannot learn."""

    def __call__(self, _: float) -> float:
        return 0.0


def require_schedules(model: Any) -> None:
    """Refuse to learn with a ``LostSchedule``."""
    for name in _SCHEDULES:
        schedule = getattr(model, name, None)
        if isinstance(getattr(schedule, "value_schedule", schedule), LostSchedule):
            name = name.replace("lr_schedule", "learning_rate")
            raise ValueError(
                f"The saved {name} was a function of another version of Python, which this one cannot run. Give it "
                f"again: load(path, {name}=...)."
            )


def _stand_ins(archive: ZipFile, given: Container[str]) -> dict[str, Any]:
    """What to load in place of pickled bytecode of another Python, a call of which would crash the interpreter."""
    if not {"system_info.txt", "data"} <= set(archive.namelist()):
        return {}
    version = re.search(r"Python: (\d+\.\d+)", archive.read("system_info.txt").decode())
    if not version or version[1] == "{}.{}".format(*sys.version_info):
        return {}
    stand_ins = {}
    for name, entry in json.loads(archive.read("data")).items():
        if name not in given and isinstance(entry, dict) and b"CodeType" in b64decode(entry.get(":serialized:", "")):
            if name not in _SCHEDULES:
                raise ValueError(
                    f"The saved {name} holds a function or class of a script, as Python {version[1]} compiled it. "
                    f"Give it again: load(path, custom_objects={{{name!r}: ...}})."
                )
            stand_ins[name] = LostSchedule()
    return stand_ins


def _split(path: Any, given: Container[str]) -> tuple[Any, dict[str, bytes], dict[str, Any]]:
    """A saved model without the state dicts of its policy and optimiser, those as torch wrote them, and stand-ins."""
    file, rest, state_dicts = open_path(path, "r", suffix="zip"), io.BytesIO(), {}
    with nullcontext() if file is path else file, suppress(BadZipFile):
        with ZipFile(file) as archive, ZipFile(rest, "w") as others:
            if "ais.pth" in archive.namelist():
                raise ValueError("This file holds an AIS alone: open it with AIS.load, or give it to an agent as ais=.")
            for name in archive.namelist():
                if name in _STATE_DICTS:
                    state_dicts[_STATE_DICTS[name]] = archive.read(name)
                else:
                    others.writestr(name, archive.read(name))
            stand_ins = _stand_ins(archive, given)
        return rest, state_dicts, stand_ins
    return path, {}, {}  # For SB3 to refuse


def load(sb3_load: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
    """
    Call SB3's ``load``, but read the state dicts from memory.

    Torch would seek to and fro inside the archive, where each step back reads the member again from its start.
    """
    call = inspect.signature(sb3_load).bind(path, *args, **kwargs)
    given = call.arguments.get("custom_objects") or {}
    call.arguments["path"], state_dicts, stand_ins = _split(path, given)
    call.arguments["custom_objects"] = stand_ins | given
    call.apply_defaults()
    parameters = {name: th.load(io.BytesIO(raw), "cpu", weights_only=True) for name, raw in state_dicts.items()}
    del state_dicts
    return sb3_load(*call.args, **call.kwargs, _saved_parameters=parameters)


def _add_parameters(model: Any, saved: dict[str, Any], parameters: dict[str, Any], *args: Any, **kwargs: Any) -> None:
    """Stands in for SB3's one call of ``set_parameters`` in ``load``, so that an override gets all of them."""
    del model.set_parameters
    parameters.update(saved)
    model.set_parameters(parameters, *args, **kwargs)


def check_file(model: Any, path: Any) -> Normaliser:
    """Refuse a file whose weights are for the networks of format 1, if ours differ. Return its saved statistics."""
    data: Any = load_from_zip_file(_split(path, ("policy_class", "policy_kwargs"))[0])[0]
    options = data.get("_policy_options", {})
    if data.get("_format", {}).get("version") == 1 or all(options.get(n) == v for n, v in OLD_OPTIONS.items()):
        require_old_networks(model.policy)
    return options.get("normaliser") or Normaliser()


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
    require_known_format(model._format["version"])
    upgrade_attributes(model)
    if saved := vars(model).pop("_saved_parameters", None):
        model.set_parameters = partial(_add_parameters, model, saved)
