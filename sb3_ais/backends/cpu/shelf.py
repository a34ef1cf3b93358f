"""Where a module keeps its tapes, and how to tell that they still describe it."""

from collections.abc import Callable, Hashable
from itertools import compress
from typing import Any

import numpy as np
from torch import nn

#: Attributes that change on the way, and that no tape depends on
_PASSING = ("training", "_stateless_calls")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_PLAIN = {bool, int, float, str}


class Shelf(dict[Hashable, Any]):
    """The few things last asked for. Tapes hold addresses, so a copy or a pickle of this is empty."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Shelf, ()

    def fetch(self, key: Hashable, make: Callable[[], Any], spoilt: Callable[[Any], bool] = lambda _: False) -> Any:
        found = self.pop(key, self)
        self[key] = found = make() if found is self or spoilt(found) else found
        for old in list(self)[:-6]:
            self.pop(old, None)
        return found


def shelf_of(owner: object) -> Shelf:
    return vars(owner).setdefault("_shelf", Shelf())


def is_altered(module: nn.Module) -> bool:
    """Whether a module has hooks, or methods that were replaced by assignment."""
    own, cls = vars(module), type(module)
    hooked = any(own[name] or getattr(nn.modules.module, f"_global{name}") for name in _HOOKS)
    return hooked or any(hasattr(cls, name) for name in compress(own, map(callable, own.values())))


def fingerprint(networks: nn.Module) -> Hashable:
    """Changes with all that a tape has built in."""
    marks: list[Any] = [bool(getattr(nn.modules.module, f"_global{name}")) for name in _HOOKS]
    modules = [networks]
    for module in modules:
        own = vars(module)
        modules += [child for child in own["_modules"].values() if child is not None]
        marks += type(module), len(own), *[len(own[name]) for name in _HOOKS]
        for name, value in own.items():
            if (kind := type(value)) in _PLAIN:
                marks.append(name in _PASSING or value)
            elif kind is np.ndarray or kind is tuple:
                marks.append(value if kind is tuple and _PLAIN.issuperset(map(type, value)) else id(value))
        for tensor in (*own["_parameters"].values(), *own["_buffers"].values()):
            if tensor is not None:
                hooked = bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)
                marks += id(tensor), tensor.data_ptr(), tensor.requires_grad, hooked
    return tuple(marks)
