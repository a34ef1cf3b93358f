"""Public names that load on first use, so that the planning tools never pay for torch."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def lazy_names(package: str, modules: dict[str, str]) -> Callable[[str], Any]:
    """
    Build a package's ``__getattr__``.

    :param package: The package's name
    :param modules: For each public name, the submodule that defines it
    """

    def __getattr__(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{modules[name]}"), name)

    return __getattr__
