"""Acting and descending on Numba kernels, where they do just what the reference would."""

import math
from typing import Any

import numpy as np
import torch as th

from sb3_ais.backends import reference
from sb3_ais.backends.cpu_actor import CompiledStep
from sb3_ais.backends.cpu_layers import suits
from sb3_ais.backends.kernels.adam import adam_step, sum_of_squares
from sb3_ais.networks.policies import AISPolicy


def make_actor(policy: AISPolicy, rng: np.random.Generator, generator: th.Generator) -> reference.Actor:
    """See the reference."""
    return CompiledStep(policy, rng) if CompiledStep.suits(policy) else reference.make_actor(policy, rng, generator)


def make_descent(optimizer: th.optim.Optimizer, max_norm: float) -> reference.Descent:
    """See the reference."""
    # Freeing one large block stops glibc from handing each minibatch's temporaries back to the system, to fault them
    # in again (see ``M_MMAP_THRESHOLD`` in ``man mallopt``). The block is never touched, so it takes no memory.
    np.empty(30 << 20, np.uint8)
    return (CompiledAdam if CompiledAdam.suits(optimizer) else reference.make_descent)(optimizer, max_norm)


class CompiledAdam:
    """
    Adam on views of the optimiser's own state, since torch's bookkeeping round a step outweighs the arithmetic.

    :param optimizer: One that ``suits`` accepts
    :param max_norm: Largest norm of a group's gradient
    """

    @staticmethod
    def suits(optimizer: th.optim.Optimizer) -> bool:
        groups = optimizer.param_groups
        return (
            type(optimizer) is th.optim.Adam
            # Whoever has hooked or wrapped ``step`` expects it to be called.
            and not any(value for name, value in vars(optimizer).items() if name == "step" or "_step_p" in name)
            and not any(group[name] for group in groups for name in ("weight_decay", "amsgrad", "maximize"))
            and all(suits(parameter) and parameter.is_contiguous() for group in groups for parameter in group["params"])
        )

    def __init__(self, optimizer: th.optim.Optimizer, max_norm: float):
        self.optimizer, self.max_norm = optimizer, max_norm
        self.parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.views: dict[th.Tensor, list[np.ndarray]] = {}

    def _views_of(self, parameter: th.Tensor) -> list[np.ndarray]:
        if parameter not in self.views:
            state = self.optimizer.state[parameter]
            if not state:
                state.update(step=th.zeros(()), exp_avg=th.zeros_like(parameter), exp_avg_sq=th.zeros_like(parameter))
            tensors = (parameter.detach(), state["exp_avg"], state["exp_avg_sq"], state["step"])
            self.views[parameter] = [tensor.view(-1).numpy() for tensor in tensors]
        return self.views[parameter]

    def __call__(self, loss: th.Tensor) -> None:
        for parameter in self.parameters:
            parameter.grad = None
        loss.backward()
        work: list[Any] = []
        for group in self.optimizer.param_groups:
            grads = [(p, grad.numpy().ravel()) for p in group["params"] if (grad := p.grad) is not None]
            norm = math.sqrt(sum([sum_of_squares(grad) for _, grad in grads]))
            reference.require_finite_norm(norm)
            scale = min(1.0, self.max_norm / (norm + 1e-6))
            work.append((grads, np.array([scale, group["lr"], *group["betas"], group["eps"]])))
        for grads, options in work:
            for parameter, grad in grads:
                weight, mean, square, steps = self._views_of(parameter)
                adam_step(weight, grad, mean, square, steps, options)
