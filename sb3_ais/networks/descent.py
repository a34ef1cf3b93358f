"""A gradient step with a clipped norm."""

import math
from typing import Any

import numpy as np
import torch as th

from sb3_ais.networks import fast
from sb3_ais.networks.kernels.adam import adam_step, sum_of_squares


def _require_finite(norm: float) -> None:
    if not math.isfinite(norm):
        raise ValueError("The gradient is NaN or infinite, so the weights were left alone: lower the learning rate.")


class Descent:
    """
    Steps of an optimiser, each group of parameters clipped on its own. Build one per update: it holds views.

    Plain Adam on a CPU runs as a kernel on the optimiser's own state, since torch's bookkeeping round a step takes
    longer than the arithmetic.

    :param optimizer: Any torch optimiser
    :param max_norm: Largest norm of a group's gradient
    """

    def __init__(self, optimizer: th.optim.Optimizer, max_norm: float):
        self.optimizer, self.max_norm = optimizer, max_norm
        self.parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.compiled = (
            type(optimizer) is th.optim.Adam
            # Whoever has hooked or wrapped ``step`` expects it to be called.
            and not any(value for name, value in vars(optimizer).items() if name == "step" or "_step_p" in name)
            and not any(g[name] for g in optimizer.param_groups for name in ("weight_decay", "amsgrad", "maximize"))
            and all(fast.suits(parameter) and parameter.is_contiguous() for parameter in self.parameters)
        )
        self.views: dict[th.Tensor, list[np.ndarray]] = {}

    def __call__(self, loss: th.Tensor) -> None:
        for parameter in self.parameters:
            parameter.grad = None
        loss.backward()
        if self.compiled:
            self._adam()
            return
        for group in self.optimizer.param_groups:
            _require_finite(float(th.nn.utils.clip_grad_norm_(group["params"], self.max_norm)))
        self.optimizer.step()

    def _views_of(self, parameter: th.Tensor) -> list[np.ndarray]:
        if parameter not in self.views:
            state = self.optimizer.state[parameter]
            if not state:
                state.update(step=th.zeros(()), exp_avg=th.zeros_like(parameter), exp_avg_sq=th.zeros_like(parameter))
            tensors = (parameter.detach(), state["exp_avg"], state["exp_avg_sq"], state["step"])
            self.views[parameter] = [tensor.view(-1).numpy() for tensor in tensors]
        return self.views[parameter]

    def _adam(self) -> None:
        work: list[Any] = []
        for group in self.optimizer.param_groups:
            grads = [(p, grad.numpy().ravel()) for p in group["params"] if (grad := p.grad) is not None]
            norm = math.sqrt(sum([sum_of_squares(grad) for _, grad in grads]))
            _require_finite(norm)
            scale = min(1.0, self.max_norm / (norm + 1e-6))
            work.append((grads, np.array([scale, group["lr"], *group["betas"], group["eps"]])))
        for grads, options in work:
            for parameter, grad in grads:
                weight, mean, square, steps = self._views_of(parameter)
                adam_step(weight, grad, mean, square, steps, options)
