"""Adam on the optimiser's own state, since torch's bookkeeping round a step outweighs the arithmetic."""

from typing import Any

import numpy as np
import torch as th

from sb3_ais.backends.cpu.crew import Calls, Job, Task, threads_for
from sb3_ais.backends.cpu.tape import MOVE
from sb3_ais.backends.kernels import adam
from sb3_ais.backends.reference import require_finite_gradient

#: The most numbers in a piece
PIECE = 16_384


def _is_plain(tensor: th.Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype is th.float32 and not tensor.is_sparse and tensor.is_contiguous()


class CompiledAdam:
    """
    Stands in for the reference's ``Descent``.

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
            and all(_is_plain(parameter) for group in groups for parameter in group["params"])
            and all(_is_plain(part) for state in optimizer.state.values() for part in state.values())
        )

    def __init__(self, optimizer: th.optim.Optimizer, max_norm: float):
        self.optimizer, groups = optimizer, optimizer.param_groups
        self.parameters = [(part, index) for index, group in enumerate(groups) for part in group["params"]]
        self.max_norm, self.groups = max_norm, np.zeros((len(groups), 5))
        self.layout: list[bool] = []

    def _lay_out(self) -> None:
        """Cut the parameters that have a gradient into pieces."""
        pieces, owners, self.kept = [], [], list[Any]()
        for parameter, group in (pair for pair, used in zip(self.parameters, self.layout, strict=True) if used):
            state, size = self.optimizer.state[parameter], parameter.numel()
            if not state:
                state.update(step=th.zeros(()), exp_avg=th.zeros_like(parameter), exp_avg_sq=th.zeros_like(parameter))
            tensors = parameter.detach(), state["exp_avg"], state["exp_avg_sq"], state["step"]
            weight, mean, square, step = (tensor.data_ptr() for tensor in tensors)
            for start in range(0, size, PIECE):
                pieces.append((weight, mean, square, 0, step, 4 * start, min(PIECE, size - start), group))
                owners.append(len(self.kept))
            self.kept.append(tensors)
        self.pieces, self.owners = np.array(pieces, np.int64).reshape(-1, 8), np.array(owners, np.int64)
        bounds, squares = np.arange(len(pieces) + 1), np.zeros(len(pieces))
        self.factors = np.zeros((len(pieces), 3), np.float32)
        self.calls = (
            Calls(adam.square_up(bounds, self.pieces, squares)),
            Calls(adam.prepare(bounds, self.pieces, squares, self.groups, self.factors)),
            Calls(adam.move(bounds, self.pieces, self.groups, self.factors)),
        )
        self.cost, self.jobs = 4 * MOVE * int(self.pieces[:, adam.SIZE].sum()), dict[int, Job]()

    def step(self) -> None:
        grads = [parameter.grad for parameter, _ in self.parameters]
        if (layout := [grad is not None for grad in grads]) != self.layout:
            self.layout = layout
            self._lay_out()
        dense = [grad.to_dense() if grad.is_sparse else grad.contiguous() for grad in grads if grad is not None]
        if not (count := len(self.pieces)):
            return
        self.pieces[:, adam.GRAD] = np.array([grad.data_ptr() for grad in dense])[self.owners]
        self.groups[:] = [(g["lr"], *g["betas"], g["eps"], self.max_norm) for g in self.optimizer.param_groups]
        if (threads := threads_for(self.cost)) not in self.jobs:
            first, last = ([Task(calls, index, index + 1) for index in range(count)] for calls in self.calls[::2])
            self.jobs[threads] = Job([first, [Task(self.calls[1], 0, count)], last], threads)
        self.jobs[threads].run()
        require_finite_gradient(self.factors[0, 0] >= 0)

    def finish(self) -> None:
        """Nothing is left to check."""
