"""The one place that decides whether networks run as plain torch, or on faster code that does the same."""

from typing import Any

import torch as th

from sb3_ais._jit import COMPILING
from sb3_ais.backends import cpu, reference
from sb3_ais.backends.cpu_layers import KERNEL_CLASSES

_PLAIN_CLASSES = {kernel: plain for plain, kernel in KERNEL_CLASSES.items()}


def select(networks: th.nn.Module, name: str | None = None) -> Any:
    """
    Put networks on a backend. Layers are swapped by exact type, so a subclass always runs as it is written.

    :param networks: A policy, an AIS or any other module
    :param name: ``"auto"`` for the fastest that suits the device, or ``"reference"`` for plain torch. By
        default the last that was chosen for these networks, or else ``"auto"``.
    :return: The backend: a module with ``make_actor`` and ``make_descent``
    """
    name = name or vars(networks).get("_backend", "auto")
    if name not in ("auto", "reference"):
        raise ValueError(f"Unknown backend {name!r}: choose 'auto' or 'reference'.")
    compiled = name == "auto" and COMPILING and next(networks.parameters()).is_cpu
    swaps: dict[Any, Any] = KERNEL_CLASSES if compiled else _PLAIN_CLASSES
    for module in networks.modules():
        vars(module)["_backend"] = name
        if type(module) in swaps:
            module.__class__ = swaps[type(module)]
    return cpu if compiled else reference
