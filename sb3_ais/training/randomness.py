"""Training's own random generators, so that a callback that samples cannot change its course."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th


class Randomness:
    """
    A generator for NumPy and one for torch.

    :param seed: By default drawn from torch's global generator
    :param device: Where the networks are
    """

    def __init__(self, seed: int | None, device: th.device):
        self.seed, self.device = seed, device
        self.rng = np.random.default_rng(int(th.randint(2**62, ())) if seed is None else seed)
        self.generator = th.Generator(device).manual_seed(int(self.rng.integers(2**62)))

    def state(self) -> tuple[Any, ...]:
        """What ``resume`` takes."""
        return self.seed, self.device.type, self.rng.bit_generator.state, self.generator.get_state().numpy()

    def resume(self, seed: int | None, device: str, rng: Any, generator: np.ndarray) -> None:
        """Go on from a state of the same seed. Else each load of a model would repeat the first run's noise."""
        if seed is not None and (seed, device) == (self.seed, self.device.type):
            self.rng.bit_generator.state = rng
            self.generator.set_state(th.tensor(generator))

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Lend the generator to code that can only use torch's global one, such as dropout and gSDE."""
        if self.device.type == "cuda":
            shared = th.cuda.default_generators[self.device.index or th.cuda.current_device()]
        elif self.device.type == "cpu":
            shared = th.default_generator
        else:
            yield
            return
        before = shared.get_state()
        shared.set_state(self.generator.get_state())
        try:
            yield
        finally:
            self.generator.set_state(shared.get_state())
            shared.set_state(before)
