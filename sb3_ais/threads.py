"""How many threads a run may use, and how many of them torch gets."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch as th

#: Up to this many parameters, and with no convolution, a second thread costs more than it saves.
SMALL_MODEL = 2_000_000

_taken_from_torch: ContextVar[int] = ContextVar("taken_from_torch", default=1)


def is_small(networks: th.nn.Module) -> bool:
    """Whether the networks are too small to gain from more than one thread."""
    convolutional = any(isinstance(module, th.nn.Conv2d) for module in networks.modules())
    return not convolutional and sum(parameter.numel() for parameter in networks.parameters()) <= SMALL_MODEL


def allowed_threads() -> int:
    """The user's limit, which is torch's: ``OMP_NUM_THREADS``, or ``th.set_num_threads``."""
    return max(th.get_num_threads(), _taken_from_torch.get())


@contextmanager
def few_threads(small: bool) -> Iterator[None]:
    """Have torch use one thread if the networks are ``small``, and restore the caller's setting afterwards."""
    threads = th.get_num_threads() if small else 1
    if threads == 1:
        yield
        return
    token = _taken_from_torch.set(threads)
    try:
        th.set_num_threads(1)
        yield
    finally:
        th.set_num_threads(threads)
        _taken_from_torch.reset(token)
