"""The memory of callers that drop the state which ``predict`` returns, as sb3-contrib's maskable helpers do."""

import weakref
from typing import Any

import numpy as np

#: By the identity of the policy and of the caller's ``episode_start`` array
_KEPT_STATES: dict[tuple[int, int], list[Any]] = {}


def kept_state(policy: object, episode_start: np.ndarray) -> list[Any]:
    """A slot, the list's first item, for one caller's state. It lasts as long as the caller's array does."""
    key = id(policy), id(episode_start)
    if key not in _KEPT_STATES:
        _KEPT_STATES[key] = [None, policy]  # While the policy is held, no other can take its identity
        weakref.finalize(episode_start, _KEPT_STATES.pop, key)
    return _KEPT_STATES[key]
