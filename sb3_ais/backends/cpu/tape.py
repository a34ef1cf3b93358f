"""
A network written down once as kernel calls on fixed memory, forwards and backwards, to be run many times.

A tape holds a *slab* of whole sequences, one after the other. Threads take sequences all the way there and back, and
then blocks of the weights' gradients, each summed over the rows in order. So neither the threads nor the size of the
slab change a bit of the result.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_ais.backends.cpu.crew import Calls, Job, Task, threads_for
from sb3_ais.backends.kernels import product
from sb3_ais.backends.kernels.native import Call, Kernel
from sb3_ais.backends.kernels.product import BLOCK, LANES

#: A slab has room for this many rows, or for ``LEAST_SEQUENCES``. A step of fewer would wait for the weights to load.
SLAB_ROWS, LEAST_SEQUENCES = 1024, 24
#: A task takes this many rows, or ``TASK_SEQUENCES``, if there are enough for all threads.
TASK_ROWS, TASK_SEQUENCES = BLOCK, 12
#: Moving a number takes as long as this many multiplications.
MOVE = 16


class UnsupportedError(Exception):
    """The kernels cannot do just what these networks would."""


def require(condition: object) -> None:
    if not condition:
        raise UnsupportedError


def matrix(height: int, width: int, dtype: Any = np.float32) -> np.ndarray:
    """Zeros, past whose end a panel may be read. Rows are an odd number of cache lines, to use all of the cache."""
    stride = width if width < 16 else 16 * (-(-width // 16) | 1)
    space = np.zeros(height * stride + LANES + 16, dtype)
    start = -space.ctypes.data % 64 // space.itemsize
    return space[start : start + height * stride].reshape(height, stride)[:, :width]


def repeated(row: Any, dtype: Any = np.float32) -> np.ndarray:
    """A matrix whose rows are all this one. It shares the memory of an array of that dtype."""
    row = np.asarray(row, dtype).reshape(-1)
    return np.broadcast_to(row, (2, len(row)))


@dataclass(eq=False)
class Node:
    """
    A result.

    :param value: Its memory
    :param bounds: The first row of each sequence: the tape's ``steps``, ``sequences``, ``sample`` or ``distinct``
    :param live: Whether anything that learns went into it
    :param grad: Its gradient, once a call has been recorded that writes it
    :param room: Where that must go
    """

    value: np.ndarray
    bounds: np.ndarray
    live: bool = False
    grad: Any = None
    room: Any = None

    @property
    def width(self) -> int:
        return self.value.shape[1]

    def detach(self) -> Node:
        return Node(self.value, self.bounds)


class Weight(NamedTuple):
    """A view of a parameter, and the same view of its gradient if it learns."""

    owner: th.Tensor
    value: np.ndarray
    grad: Any

    def view(self, function: Callable[[np.ndarray], np.ndarray]) -> Weight:
        return Weight(self.owner, function(self.value), None if self.grad is None else function(self.grad))

    def rows(self, first: int, count: int) -> Weight:
        return self.view(lambda array: array[first : first + count])


def rounds(side: int) -> bool:
    """Whether to round the factors of a gradient, for a weight whose shorter side this is."""
    return product.FAST_BFLOAT16 and side >= 48


def capacity_for(length: int) -> int:
    """The rows of a slab for sequences of this length. Memory that is never used costs nothing."""
    return max(SLAB_ROWS, LEAST_SEQUENCES << (length - 1).bit_length())


class Tape:
    """
    :param capacity: The rows of a slab
    :param learning: Whether to record the way back
    """

    def __init__(self, capacity: int, learning: bool):
        self.capacity, self.learning = capacity, learning
        self.sequences = np.arange(capacity + 1)
        self.steps = self.sequences.copy()
        #: Two subsets of the steps. The input ``"sources"`` has each step's row among the distinct ones.
        self.sample, self.distinct = np.zeros((2, capacity + 1), np.int64)
        #: The step that each row of the sample stands for
        self.places = np.zeros(capacity, np.int64)
        self.length, self.going_on, self.strays = np.ones(1, np.int64), np.zeros(1, np.int64), np.zeros(1, np.int64)
        self.inputs: dict[Hashable, Node] = {}
        self.outputs: dict[Hashable, Node] = {}
        #: The parameters that get a gradient, and the tensors that hold it
        self.grads: dict[th.Tensor, th.Tensor] = {}
        #: Multiplications per step
        self.cost = 0.0
        #: What to do before each packing
        self.renewals: list[Callable[[], None]] = []
        #: Those whose memory the calls use
        self.tensors: list[th.Tensor] = []
        self._addresses: list[int] = []
        self._calls: list[Call] = []
        self._way_back: list[tuple[Node, Callable[[], None]]] = []
        self._packing: list[tuple[int, Task]] = []
        self._sums: list[tuple[int, Calls]] = []
        self._rooms: dict[th.Tensor, th.Tensor] = {}
        self._packed = 0
        self._jobs: dict[tuple[Any, ...], Job] = {}
        self._views: dict[tuple[int, int], list[Any]] = {}

    def matrix(self, width: int, dtype: Any = np.float32) -> np.ndarray:
        return matrix(self.capacity, width, dtype)

    def node(self, width: int, *parents: Node) -> Node:
        return Node(self.matrix(width), parents[0].bounds, any(parent.live for parent in parents))

    def input(self, name: Hashable, width: int, dtype: Any = np.float32, bounds: np.ndarray | None = None) -> Node:
        """What ``run`` is given under this name."""
        if name not in self.inputs:
            self.inputs[name] = Node(self.matrix(width, dtype), self.steps if bounds is None else bounds)
        return self.inputs[name]

    def _watch(self, tensor: th.Tensor) -> np.ndarray:
        self.tensors.append(tensor)
        self._addresses.append(tensor.data_ptr())
        return tensor.detach().numpy()

    def array_of(self, tensor: th.Tensor, dtype: th.dtype = th.float32) -> np.ndarray:
        """The memory of a parameter or a buffer."""
        require(tensor.is_cpu and tensor.dtype is dtype and tensor.is_contiguous() and not tensor._backward_hooks)
        require(type(tensor) in (th.Tensor, th.nn.Parameter) and not tensor._post_accumulate_grad_hooks)
        return self._watch(tensor)

    def has_moved(self) -> bool:
        """Whether a tensor has left its memory, which is then freed. Sending it to another process does that."""
        return list(map(th.Tensor.data_ptr, self.tensors)) != self._addresses

    def weight(self, parameter: th.Tensor) -> Weight:
        value = self.array_of(parameter)
        if not (self.learning and parameter.requires_grad):
            return Weight(parameter, value, None)
        require(parameter not in self._rooms)  # Its two uses would write the same gradient at once
        self._rooms[parameter] = th.empty_like(parameter)
        return Weight(parameter, value, self._watch(self._rooms[parameter]))

    @contextmanager
    def constant(self) -> Iterator[None]:
        """Meanwhile, weights are taken with no gradient."""
        before, self.learning = self.learning, False
        yield
        self.learning = before

    def call(self, kernel: Kernel, rows: Node, *arguments: Any) -> None:
        """Record a call on the rows that a node has."""
        self._calls.append(kernel(rows.bounds, *arguments))

    def on_the_way_back(self, node: Node, record: Callable[[], None]) -> None:
        """Have the calls that pass on a node's gradient recorded, if it gets one."""
        self._way_back.append((node, record))

    def into(self, node: Node) -> tuple[np.ndarray, np.ndarray]:
        """The ``start`` and ``out`` of a call that adds to a node's gradient."""
        if node.grad is not None:
            return node.grad, node.grad
        node.grad = self.matrix(node.width) if node.room is None else node.room
        return repeated(np.zeros(node.width)), node.grad

    def panels(self, weights: np.ndarray, rows: Node, rounded: bool = False) -> np.ndarray:
        """The right-hand side of products with these rows, which ``pack`` brings up to date."""
        depth, width = weights.shape
        count, flip = -(-width // LANES), weights.strides[0] == 4
        panels, source = matrix(count, depth * LANES), weights.T if flip else weights
        calls, most = (
            Calls(product.pack(np.arange(count + 1), source, len(source), flip, panels, rounded)),
            1 + 1024 // depth,
        )
        self._packing += [
            (source.ctypes.data, Task(calls, first, min(first + most, count))) for first in range(0, count, most)
        ]
        self._packed += weights.size
        self.cost += weights.size / (4 if rows.bounds is self.sample else 1)
        return panels

    def panels_back(self, weights: np.ndarray, rows: Node) -> tuple[np.ndarray, bool]:
        """The same for the way back, and whether they are rounded."""
        rounded = rounds(min(weights.shape))
        return self.panels(weights.T, rows, rounded), rounded

    def add_sum(self, cost: int, call: Call, weight: Weight | None = None) -> None:
        """Record a call that sums over all rows, into the gradient of a weight if there is one."""
        self._sums.append((cost, Calls(call)))
        if weight:
            self.grads[weight.owner] = self._rooms[weight.owner]

    def sum_outer(self, rows: Node, a: np.ndarray, b: np.ndarray, out: np.ndarray, weight: Weight | None) -> None:
        """Record ``out = a.T @ b``."""
        if out.strides[0] == 4:
            a, b, out = b, a, out.T
        for top in range(0, out.shape[0], BLOCK):
            for left in range(0, out.shape[1], 128):
                down, along = slice(top, top + BLOCK), slice(left, left + 128)
                block = out[down, along], repeated(np.zeros(128)), self.going_on, rounds(min(out.shape))
                self.add_sum(block[0].size, product.add_outer(rows.bounds, a[:, down], b[:, along], *block), weight)

    def finish(self) -> None:
        """End the recording."""
        self.forwards = Calls(*self._calls)
        for node, record in reversed(self._way_back):
            if node.grad is not None:
                record()
        self.backwards, self.both = Calls(*self._calls[len(self.forwards.calls) :]), Calls(*self._calls)
        self._sums.sort(key=itemgetter(0), reverse=True)
        self._packing.sort(key=itemgetter(0))  # So that a weight is still in the cache for its second use
        self._way_back.clear()

    def pack(self) -> None:
        """Take the weights as they are now."""
        for renew in self.renewals:
            renew()
        Job([[task for _, task in self._packing]], threads_for(MOVE * self._packed)).run()

    def _job(self, calls: Calls, count: int, length: int, repack: bool) -> Job:
        threads = threads_for(self.cost * count * length)
        key = calls, count, length, repack, threads
        if key not in self._jobs:
            size = max(TASK_ROWS // length, TASK_SEQUENCES)
            n_tasks = min(count, threads * math.ceil(count / (threads * size)))
            edges = [count * index // n_tasks for index in range(n_tasks + 1)]
            packing = [task for _, task in self._packing] if repack else []
            sums = [] if calls is self.forwards else [Task(calls, 0, count) for _, calls in self._sums]
            if len(self._jobs) > 64:
                self._jobs.clear()
            self._jobs[key] = Job([packing, [Task(calls, *pair) for pair in pairwise(edges)], sums], threads)
        return self._jobs[key]

    def _views_for(self, count: int, length: int) -> list[Any]:
        """The inputs and the outputs as (time, batch, width), where a row per sequence counts as one time."""
        if (count, length) not in self._views:
            if len(self._views) > 64:
                self._views.clear()

            def view(node: Node) -> np.ndarray:
                size = length if node.bounds is self.steps else 1
                return node.value[: count * size].reshape(count, size, -1).swapaxes(0, 1)

            self._views[count, length] = [
                {
                    name: view(node)
                    for name, node in nodes.items()
                    if node.bounds is self.steps or node.bounds is self.sequences
                }
                for nodes in (self.inputs, self.outputs)
            ]
        return self._views[count, length]

    def run(
        self,
        length: int,
        columns: slice,
        inputs: Mapping[Any, Any],
        outputs: Mapping[Any, np.ndarray],
        calls: Calls | None = None,
        repack: bool = False,
    ) -> None:
        """
        Go through sequences, a slab at a time.

        :param length: Their length
        :param columns: Which of those in the arrays
        :param inputs: Arrays of (time, batch, ...), or numbers. One that is left out stays as it is. ``"sample"`` and
            ``"distinct"`` list their steps in order, as ``sequence * length + time``, and their inputs have a row each.
        :param outputs: Arrays of (time, batch, width) to fill
        :param calls: By default ``both``; else ``forwards`` or, after that on one slab, ``backwards``
        :param repack: Whether to ``pack`` as well, on a tape with no ``renewals``
        """
        if self.length[0] != length:
            self.length[0], self.steps[:] = length, self.sequences * length
        total = columns.stop - columns.start
        n_slabs = -(-total // (self.capacity // length))
        for slab in range(n_slabs):
            first, last = columns.start + total * slab // n_slabs, columns.start + total * (slab + 1) // n_slabs
            ins, outs = self._views_for(last - first, length)
            for name, view in ins.items():
                if (values := inputs.get(name)) is not None:
                    view[...] = values if type(values) is float else values[:, first:last].reshape(view.shape)
            if "sample" in inputs:
                some = self._load_subset(self.sample, inputs["sample"], inputs, first * length, last - first)
                self.places[: some.stop - some.start] = inputs["sample"][some] - first * length
            if "distinct" in inputs:
                some = self._load_subset(self.distinct, inputs["distinct"], inputs, first * length, last - first)
                ins["sources"] -= some.start
            self.going_on[0] = slab
            self._job(calls or self.both, last - first, length, repack and not slab).run()
            for name, array in outputs.items():
                array[:, first:last] = outs[name]

    def _load_subset(self, own: np.ndarray, places: np.ndarray, inputs: Any, offset: int, count: int) -> slice:
        bounds = places.searchsorted(offset + self.steps[: count + 1])
        first, last = bounds.item(0), bounds.item(-1)
        own[: count + 1] = bounds - first
        for name, node in self.inputs.items():
            if node.bounds is own and last > first:
                node.value[: last - first] = inputs[name][first:last]
        return slice(first, last)
