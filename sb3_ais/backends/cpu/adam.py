"""Adam on the optimiser's own state, since torch's bookkeeping round a step outweighs the arithmetic."""

from itertools import compress
from typing import Any

import numpy as np
import torch as th
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from sb3_ais.backends.cpu.crew import Calls, Job, Task, catch_up, threads_for
from sb3_ais.backends.cpu.tape import MOVE
from sb3_ais.backends.kernels import adam
from sb3_ais.backends.reference import require_a_gradient, require_finite_gradient
from sb3_ais.backends.shelf import shelf_of

#: The most numbers in a piece
PIECE = 16_384


def _is_plain(tensor: th.Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype is th.float32 and not tensor.is_sparse and tensor.is_contiguous()


class _Plan:
    """Parameters cut into pieces, and the calls on those. Each comes with its moments, step and group."""

    def __init__(self, parameters: list[tuple[Any, ...]], n_groups: int):
        pieces, owners = [], []
        for index, (*tensors, group) in enumerate(parameters):
            weight, mean, square, step = (tensor.data_ptr() for tensor in tensors)
            for start in range(0, size := tensors[0].numel(), PIECE):
                pieces.append((weight, mean, square, 0, step, 4 * start, min(PIECE, size - start), group))
                owners.append(index)
        self.pieces, self.owners = np.array(pieces, np.int64).reshape(-1, 8), np.array(owners, np.int64)
        bounds, squares = np.arange(len(pieces) + 1), np.zeros(len(pieces))
        self.groups, self.factors = np.zeros((n_groups, 5)), np.zeros((len(pieces), 3), np.float32)
        self.calls = (
            Calls(adam.square_up(bounds, self.pieces, squares)),
            Calls(adam.prepare(bounds, self.pieces, squares, self.groups, self.factors)),
            Calls(adam.move(bounds, self.pieces, self.groups, self.factors)),
        )
        self.cost, self.jobs = 4 * MOVE * int(self.pieces[:, adam.SIZE].sum()), dict[int, Job]()
        self.addresses: list[int] = []

    def run(self, grads: list[th.Tensor], groups: list[tuple[float, ...]], linger: bool) -> None:
        count = len(self.pieces)
        if (addresses := [grad.data_ptr() for grad in grads]) != self.addresses:
            self.pieces[:, adam.GRAD], self.addresses = np.array(addresses)[self.owners], addresses
        self.groups[:] = groups
        if (threads := threads_for(self.cost)) not in self.jobs:
            first, last = ([Task(calls, index, index + 1) for index in range(count)] for calls in self.calls[::2])
            self.jobs[threads] = Job([first, [Task(self.calls[1], 0, count)], last], threads)
        self.jobs[threads].run(linger)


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
            and not (_global_optimizer_pre_hooks or _global_optimizer_post_hooks)
            and not any(group[name] for group in groups for name in ("weight_decay", "amsgrad", "maximize"))
            and all(_is_plain(parameter) for group in groups for parameter in group["params"])
            and all(
                _is_plain(part) and part.numel() == (1 if name == "step" else parameter.numel())
                for parameter, state in optimizer.state.items()
                for name, part in state.items()
            )
        )

    def __init__(self, optimizer: th.optim.Optimizer, max_norm: float):
        self.optimizer, groups = optimizer, optimizer.param_groups
        self.parameters = [(part, index) for index, group in enumerate(groups) for part in group["params"]]
        self.max_norm, self.used = max_norm, list[bool]()
        self.unchecked: np.ndarray = np.zeros(0)

    def _make_plan(self) -> _Plan:
        parameters = []
        for parameter, group in compress(self.parameters, self.used):
            if not (state := self.optimizer.state[parameter]):
                state.update(step=th.zeros(()), exp_avg=th.zeros_like(parameter), exp_avg_sq=th.zeros_like(parameter))
            parameters.append((parameter, state["exp_avg"], state["exp_avg_sq"], state["step"], group))
        self.tensors = [tensor for own in parameters for tensor in own[:4]]
        self.addresses, n_groups = list(map(th.Tensor.data_ptr, self.tensors)), len(self.optimizer.param_groups)
        key = n_groups, *self.addresses, *[(own[0].numel(), own[4]) for own in parameters]
        return shelf_of(self.optimizer).fetch(key, lambda: _Plan(parameters, n_groups))

    def step(self, linger: bool = False) -> None:
        """With ``linger`` it is over only at the next job or ``finish``. Meanwhile leave the parameters alone."""
        self.finish()
        grads = [parameter.grad for parameter, _ in self.parameters]
        used = [grad is not None for grad in grads]
        require_a_gradient(any(used))
        if used != self.used or list(map(th.Tensor.data_ptr, self.tensors)) != self.addresses:
            self.used = used
            self.plan = self._make_plan()
        self.dense = [grad.to_dense() if grad.is_sparse else grad.contiguous() for grad in grads if grad is not None]
        groups = [(g["lr"], *g["betas"], g["eps"], self.max_norm) for g in self.optimizer.param_groups]
        self.unchecked = self.plan.factors
        self.plan.run(self.dense, groups, linger)

    def finish(self) -> None:
        catch_up()
        factors, self.unchecked = self.unchecked, np.zeros(0)
        require_finite_gradient(not len(factors) or factors[0, 0] >= 0)
