"""How many threads a run may use, and how many of them torch gets."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch as th

#: Up to this many parameters, and with no convolution, a second thread costs more than it saves.
SMALL_MODEL = 2_000_000

_taken_from_torch: ContextVar[int] = ContextVar("taken_from_torch", default=1)


def is_small(networks: th.nn.Module) -> bool:
    """Whether torch would gain nothing from more than one thread. Layers that call ``share_out`` do not count."""
    modules = set(networks.modules())
    for module in [module for module in modules if getattr(type(module), "shares_out_its_work", False)]:
        modules -= set(module.modules())
    parameters = {parameter for module in modules for parameter in module._parameters.values() if parameter is not None}
    convolutional = any(isinstance(module, th.nn.Conv2d) for module in modules)
    return not convolutional and sum(parameter.numel() for parameter in parameters) <= SMALL_MODEL


def allowed_threads() -> int:
    """The user's limit, which is torch's: ``OMP_NUM_THREADS``, or ``th.set_num_threads``."""
    taken = _taken_from_torch.get()
    return taken if taken > 1 else th.get_num_threads()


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


@cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads, so each has a pool. That starts threads as they are needed."""
    return ThreadPoolExecutor(os.cpu_count(), "sb3_ais")


def share_out[Result](tasks: Sequence[Callable[[], Result]]) -> list[Result]:
    """Run each task on one thread with no gradients, as many at once as are allowed. Return their results in order."""
    results: list[Any] = [None] * len(tasks)
    waiting, inference = iter(list(enumerate(tasks))), th.is_inference_mode_enabled()

    def work() -> None:
        # Each thread has its own modes, and its own number of torch's threads.
        if th.get_num_threads() > 1:
            th.set_num_threads(1)
        with th.inference_mode() if inference else th.no_grad():
            for index, task in waiting:
                results[index] = task()

    with few_threads(True):
        helpers = [_pool(os.getpid()).submit(work) for _ in range(min(allowed_threads(), len(tasks)) - 1)]
        try:
            work()
        finally:
            wait(helpers)
    for helper in helpers:
        helper.result()
    return results
