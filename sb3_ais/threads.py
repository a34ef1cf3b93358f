"""How many threads torch should use."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch as th

#: Up to this many parameters, and with no convolution, a second thread costs more than it saves.
SMALL_MODEL = 2_000_000


def is_small(networks: th.nn.Module) -> bool:
    """Whether the networks are too small to gain from more than one thread."""
    convolutional = any(isinstance(module, th.nn.Conv2d) for module in networks.modules())
    return not convolutional and sum(parameter.numel() for parameter in networks.parameters()) <= SMALL_MODEL


@contextmanager
def few_threads(small: bool) -> Iterator[None]:
    """Have torch use one thread if the networks are ``small``, and restore the caller's setting afterwards."""
    threads = th.get_num_threads() if small else 1
    try:
        if threads > 1:
            th.set_num_threads(1)
        yield
    finally:
        if threads > 1:
            th.set_num_threads(threads)
