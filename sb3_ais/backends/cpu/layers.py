"""Single layers on the kernels, for whatever must run in torch as a whole. They have no second derivative."""

from typing import Any

import torch as th

from sb3_ais.backends.cpu import operations as ops
from sb3_ais.backends.cpu.images import IMAGE_CLASSES
from sb3_ais.backends.cpu.memories import LAYERS
from sb3_ais.backends.cpu.tape import Node, Tape, UnsupportedError
from sb3_ais.backends.shelf import is_altered, shelf_of
from sb3_ais.networks.memory import GRULayer, LSTMLayer, MinGRULayer
from sb3_ais.networks.one_hot import OneHotLinear

#: A step of a memory is better left to torch below this many rows, since the weights would have to be packed first.
LEAST_ROWS = 24


class _Lease:
    """A layer's tape, which nobody else gets until this is dropped. All inputs and outputs are (time, batch, width)."""

    def __init__(self, layer: Any, shape: tuple[int, int], learning: bool):
        self.shape, self.tape = shape, None
        capacity = 1 << (shape[0] * shape[1] - 1).bit_length()
        weights = [(part.data_ptr(), part.requires_grad) for part in (*layer.parameters(), *layer.buffers())]
        self.spare = shelf_of(layer).fetch((capacity, learning, *weights), list)
        try:
            self.tape = self.spare.pop()
        except IndexError:
            layer.record(tape := Tape(capacity, learning))
            self.tape = tape

    def __del__(self) -> None:
        if self.tape is not None:
            self.spare.append(self.tape)

    def run(self, inputs: dict[str, Any], names: list[str], way: str) -> list[th.Tensor]:
        tape: Any = self.tape
        length, count = self.shape
        nodes = {name: tape.outputs[name] for name in names}
        outputs = {
            n: th.empty(length if node.bounds is tape.steps else 1, count, node.width) for n, node in nodes.items()
        }
        arrays = [{name: part.numpy(force=True) for name, part in parts.items()} for parts in (inputs, outputs)]
        tape.run(length, slice(0, count), *arrays, getattr(tape, way), repack=way != "backwards")
        return list(outputs.values())


def _close(tape: Tape, results: dict[str, Node], sources: dict[str, Node]) -> None:
    """Make the results outputs and their gradients inputs, and the gradients of the sources outputs."""
    for name, node in results.items():
        tape.outputs[name] = node
        if tape.learning:
            node.grad = tape.input(f"of {name}", node.width, bounds=node.bounds).value
    tape.finish()
    for name, node in sources.items() if tape.learning else ():
        tape.outputs[f"of {name}"] = Node(node.grad, node.bounds)


class _Through(th.autograd.Function):
    """From the ``sources`` of a layer, and its parameters, to its ``results``."""

    @staticmethod
    def forward(ctx: Any, layer: Any, lease: _Lease, constants: dict[str, Any], *tensors: th.Tensor) -> Any:
        ctx.layer, ctx.lease, ctx.constants, ctx.way = layer, lease, constants, "backwards"
        ctx.save_for_backward(*tensors)
        return tuple(lease.run(constants | dict(zip(layer.sources, tensors, strict=False)), layer.results, "forwards"))

    @staticmethod
    @th.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: th.Tensor) -> Any:
        layer, tensors = ctx.layer, ctx.saved_tensors
        inputs = {f"of {name}": grad for name, grad in zip(layer.results, grads, strict=True)}
        if ctx.way == "both":  # The first way back has used up what the way there left
            inputs |= ctx.constants | dict(zip(layer.sources, tensors, strict=False))
        results = ctx.lease.run(inputs, [f"of {name}" for name in layer.sources], ctx.way)
        ctx.way, own = "both", ctx.lease.tape.grads
        return None, None, None, *results, *(own[part].clone() if part in own else None for part in layer.parameters())


def _through(layer: Any, shape: Any, constants: dict[str, Any], *sources: th.Tensor) -> Any:
    """The layer's results, or None if it must run in torch. An exporter must see that too."""
    tensors = (*sources, *layer.parameters())
    if th.compiler.is_compiling() or th.jit.is_tracing() or any(part.dtype is not th.float32 for part in tensors):
        return None
    learning = th.is_grad_enabled() and any(part.requires_grad for part in tensors)
    try:
        lease = _Lease(layer, tuple(shape), learning)
    except UnsupportedError:
        return None
    if learning:
        results = _Through.apply(layer, lease, constants, *tensors)
    else:
        results = lease.run(constants | dict(zip(layer.sources, sources, strict=True)), layer.results, "forwards")
    if lease.tape and lease.tape.strays[0]:
        lease.tape.strays[0] = 0
        return None  # So that torch says what is wrong
    return results


class _KernelLayer:
    """Runs a whole batch of sequences, episode starts and all, in one call."""

    sources, results = ["inputs", "state"], ["outputs", "last"]
    shares_out_its_work = True
    input_dim: int
    state_dim: int

    def record(self, tape: Tape) -> None:
        inputs, state = tape.input("inputs", self.input_dim), tape.input("state", self.state_dim, bounds=tape.sequences)
        inputs.live = state.live = tape.learning
        outputs = LAYERS[PLAIN_CLASSES[type(self)]](tape, self, [inputs], state)
        _close(tape, {"outputs": outputs, "last": state}, {"inputs": inputs, "state": state})

    def step(self, inputs: th.Tensor, state: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        if not th.compiler.is_compiling() and len(inputs) >= LEAST_ROWS:
            starts = th.zeros(1, len(inputs))
            if results := _through(self, starts.shape, {"starts": starts}, inputs[None], state[None]):
                return results[0][0], results[1][0]
        return super().step(inputs, state)  # type: ignore[misc]

    def forward(self, inputs: th.Tensor, state: th.Tensor, episode_starts: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        if results := _through(self, episode_starts.shape, {"starts": episode_starts}, inputs, state[None]):
            return results[0], results[1][0]
        return super().forward(inputs, state, episode_starts)  # type: ignore[misc]


class KernelLSTMLayer(_KernelLayer, LSTMLayer):
    pass


class KernelGRULayer(_KernelLayer, GRULayer):
    pass


class KernelMinGRULayer(_KernelLayer, MinGRULayer):
    pass


class KernelOneHotLinear(OneHotLinear):
    """Adds up rows of the table, and never builds the codes."""

    shares_out_its_work = True
    sources: Any = ()
    results: Any = ("outputs",)

    def record(self, tape: Tape) -> None:
        total = Node(tape.matrix(self.table.shape[1]), tape.steps)
        ops.copy(tape, total, ops.zeros(total.width), total.value)
        ops.add_table(tape, total, "ids", self)
        _close(tape, {"outputs": total}, {})

    def forward(self, ids: th.Tensor) -> th.Tensor:
        fits = not th.compiler.is_compiling() and len(ids) and ids[0].numel() == self.leaf.size
        results = fits and _through(self, (1, len(ids)), {"ids": ids[None]})
        return results[0][0] if results else super().forward(ids)


KERNEL_CLASSES: dict[type, type] = {
    LSTMLayer: KernelLSTMLayer,
    GRULayer: KernelGRULayer,
    MinGRULayer: KernelMinGRULayer,
    OneHotLinear: KernelOneHotLinear,
    **IMAGE_CLASSES,
}
PLAIN_CLASSES = {kernel: plain for plain, kernel in KERNEL_CLASSES.items()}


def is_plain(module: Any, *classes: type) -> bool:
    """Whether a module does just what one of these classes says."""
    return PLAIN_CLASSES.get(type(module), type(module)) in classes and not is_altered(module)
