"""What a small model needs of its surroundings to run fast: one thread, a warm heap, and no hooks."""

import numpy as np
import torch as th


class FewThreads:
    """
    A context in which torch uses one thread, if the model is small. The caller's setting is restored.

    :param small: Whether the model is too small to gain from more
    """

    def __init__(self, small: bool):
        self.threads = th.get_num_threads() if small else 1

    def __enter__(self) -> None:
        if self.threads > 1:
            th.set_num_threads(1)

    def __exit__(self, *_: object) -> None:
        if self.threads > 1:
            th.set_num_threads(self.threads)


def has_hooks(module: th.nn.Module) -> bool:
    """Whether calling ``module`` does more than its class's ``forward``, so that a kernel must not stand in for it."""
    own = vars(module)
    return bool(own["_forward_hooks"] or own["_forward_pre_hooks"] or own["_backward_hooks"] or "forward" in own)


def keep_heap_warm() -> None:
    """
    Stop glibc from handing each minibatch's temporaries back to the system, to fault them in again a moment later.

    Freeing one large block raises its thresholds for doing so (see ``M_MMAP_THRESHOLD`` in ``man mallopt``). The block
    is never touched, so it takes no memory, and other allocators ignore it.
    """
    np.empty(30 << 20, np.uint8)
