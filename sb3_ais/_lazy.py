"""Public names that load on first use, so that the planning tools never pay for torch."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def lazy_names(package: str, modules: dict[str, str]) -> tuple[list[str], Callable[[str], Any]]:
    """Build a package's ``__all__`` and ``__getattr__``, from its modules and the names that each defines."""
    homes = {name: module for module, names in modules.items() for name in names.split()}

    def __getattr__(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f".{homes[name]}", package), name)

    return sorted(homes), __getattr__
