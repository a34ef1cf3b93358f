"""Where a module keeps its tapes, and how to tell that they still describe it."""

from collections.abc import Callable, Hashable
from itertools import compress
from operator import itemgetter
from typing import Any

import numpy as np
from torch import nn

#: Attributes that every module has, or that change on the way, and whose values no tape depends on
_PASSING = {*vars(nn.Module()), "_stateless_calls", "_shelf"}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_hooks_of = itemgetter(*_HOOKS)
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


def fingerprint(networks: nn.Module, unused: nn.Module | None) -> Hashable:
    """Changes with all that a tape has built in, if it leaves out the ``unused`` part."""
    marks: list[Any] = [bool(getattr(nn.modules.module, f"_global{name}")) for name in _HOOKS]
    modules: list[Any] = [networks]
    for module in modules:
        if module is None or module is unused:
            continue
        own = vars(module)
        modules += own["_modules"].values()
        marks += id(module), type(module), len(own["_modules"]), any(_hooks_of(own))
        for name in own.keys() - _PASSING:
            if (kind := type(value := own[name])) in _PLAIN or (kind is tuple and _PLAIN.issuperset(map(type, value))):
                marks += name, value
            else:
                marks += name, id(value) if kind is np.ndarray or kind is tuple else None
        for tensor in (*own["_parameters"].values(), *own["_buffers"].values()):
            if tensor is not None:
                hooked = bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)
                marks += id(tensor), tensor.data_ptr(), tensor.requires_grad, hooked
    return tuple(marks)
