"""The one place that decides whether networks run as plain torch, or on faster code that does the same."""

import sys
from types import ModuleType
from typing import Any

import torch as th

from sb3_ais._jit import compiling
from sb3_ais.backends import reference
from sb3_ais.threads import is_small


def select(networks: th.nn.Module, name: str | None = None) -> Any:
    """
    Put networks on a backend. Layers are swapped by exact type, so a subclass always runs as it is written.

    :param networks: A policy, an AIS or any other module
    :param name: ``"auto"`` for the fastest that suits the device, or ``"reference"`` for plain torch. By
        default the last that was chosen for these networks, or else ``"auto"``.
    :return: The backend: a module with the four ``make_`` functions of the reference
    """
    name = name or vars(networks).get("_backend", "auto")
    if name not in ("auto", "reference"):
        raise ValueError(f"Unknown backend {name!r}: choose 'auto' or 'reference'.")
    backend: ModuleType = reference
    swaps = getattr(sys.modules.get("sb3_ais.backends.cpu.layers"), "PLAIN_CLASSES", {})
    if name == "auto" and next(networks.parameters()).is_cpu and compiling():
        from sb3_ais.backends import cpu  # Which loads Numba

        backend, swaps = cpu, cpu.layers.KERNEL_CLASSES
    modules: list[Any] = [networks]
    for module in modules:  # Several times as fast as ``modules()``
        modules += [child for child in vars(module)["_modules"].values() if child is not None]
        vars(module)["_backend"] = name
    swapped = {module for module in modules if type(module) in swaps}
    for module in swapped:
        module.__class__ = swaps[type(module)]
    if swapped and "is_small" in vars(networks):
        vars(networks)["is_small"] = is_small(networks)
    return backend
