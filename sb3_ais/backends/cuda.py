"""
The reference's steps as CUDA graphs, which launch their hundreds of small kernels in one call.

A graph repeats no Python, so networks that hold a user's code run as the reference. See there for each function.
"""

import copy
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch as th

from sb3_ais.backends import reference
from sb3_ais.backends.shelf import fingerprint, is_altered, shelf_of
from sb3_ais.data.sequences import Block, Sequences
from sb3_ais.layout import Arrays
from sb3_ais.networks.overrides import OPEN_METHODS, overrides
from sb3_ais.networks.policies import AISPolicy

make_answerer, make_descent = reference.make_answerer, reference.make_descent
#: The settings of a ``PolicyGradient`` that change from update to update, and so are inputs of a graph
CHANGING = ("ent_coef", "unit", "least_spread", "clip_range", "clip_range_vf")
#: Shapes for which a policy keeps graphs. Each holds on to the memory of its own activations.
MAX_GRAPHS = 8
_LIBRARIES = ("sb3_ais.", "stable_baselines3.", "torch.nn.modules.")


@cache
def _stream(device: th.device) -> th.cuda.Stream:
    return th.cuda.Stream(device)


class Graph:
    """
    A function of no arguments, whose results the next call overwrites.

    The first call runs it as it is, which warms the libraries up. The second captures it, and later ones replay that.

    :param function: It takes its inputs from fixed tensors
    :param device: Where those are
    :param generator: One that it draws from, beside torch's own
    """

    def __init__(self, function: Callable[[], Any], device: th.device, generator: th.Generator | None = None):
        self.function, self.device, self.generator = function, device, generator
        self.graph: Any = None
        self.results: Any = None

    def _aside(self, capture: bool) -> None:
        main, side = th.cuda.current_stream(self.device), _stream(self.device)
        side.wait_stream(main)
        with th.cuda.stream(side):
            if capture:
                graph = th.cuda.CUDAGraph()
                with th.inference_mode(False):  # The generators get tensors here, which any graph must be able to fill
                    if self.generator:
                        graph.register_generator_state(self.generator)
                    # Not by ``th.cuda.graph``, which first empties the allocator's cache
                    graph.capture_begin(capture_error_mode="thread_local")
                try:
                    self.results = self.function()
                finally:
                    graph.capture_end()
                self.graph, self.function = graph, lambda: None
            else:
                self.results = self.function()
        main.wait_stream(side)

    def __call__(self) -> Any:
        if self.graph is None:
            self._aside(capture=self.results is not None)
        if self.graph is not None:
            self.graph.replay()
        return self.results


def _graphs(policy: AISPolicy, purpose: Hashable) -> dict[Hashable, Any] | None:
    """Where to keep graphs of the policy as it is now, or None if one would skip a user's code."""

    def make() -> dict[Hashable, Any] | None:
        known = all(type(part).__module__.startswith(_LIBRARIES) and not is_altered(part) for part in policy.modules())
        hooked = any(part._backward_hooks or part._post_accumulate_grad_hooks for part in policy.parameters())
        return {} if known and not hooked else None

    if policy.use_sde or th.is_autocast_enabled() or any(overrides(policy, name) for name in OPEN_METHODS):
        return None
    return shelf_of(policy).fetch((purpose, fingerprint(policy, None)), make)


def _forms(parts: dict[Any, Any]) -> Hashable:
    return tuple((name, part.shape, part.dtype) for name, part in parts.items())


def _room(parts: dict[Any, Any], device: th.device) -> dict[Any, th.Tensor]:
    return {name: th.empty_like(th.as_tensor(part), device=device) for name, part in parts.items()}


def _fill(room: dict[Any, th.Tensor], parts: dict[Any, Any]) -> None:
    for name, part in parts.items():
        room[name].copy_(th.as_tensor(part), non_blocking=True)


class Actor(reference.Actor):
    """Decides in one graph."""

    def __init__(self, policy: AISPolicy, generator: th.Generator, graphs: dict[Hashable, Any]):
        super().__init__(policy, generator)
        self.graphs, self.tensors = graphs, [*policy.parameters(), *policy.buffers()]
        self.addresses = list(map(th.Tensor.data_ptr, self.tensors))

    def is_stale(self) -> bool:
        return list(map(th.Tensor.data_ptr, self.tensors)) != self.addresses

    def decide(self, arrays: Arrays, given: dict[str, Any]) -> tuple[Any, ...]:
        parts = {("observation", key): array for key, array in arrays.items()} | given
        if (key := _forms(parts)) not in self.graphs:
            room = _room(parts, self.policy.device)
            inputs: Any = {key: room["observation", key] for key in arrays}, {name: room[name] for name in given}
            self.graphs[key] = room, Graph(partial(super().decide, *inputs), self.policy.device, self.generator)
        room, graph = self.graphs[key]
        _fill(room, parts)
        return tuple(None if part is None else part.clone() for part in graph())


def make_actor(policy: AISPolicy, rng: np.random.Generator, generator: th.Generator) -> reference.Actor:
    graphs = _graphs(policy, (generator, policy.training))
    return reference.make_actor(policy, rng, generator) if graphs is None else Actor(policy, generator, graphs)


def _tensors_of(batch: Sequences) -> dict[Any, th.Tensor]:
    given = {name: value for name, value in vars(batch).items() if value is not None and name not in ("valid", "_rows")}
    return {
        (name, key): part
        for name, value in given.items()
        for key, part in (value.items() if isinstance(value, dict) else [(None, value)])
    }


class Gradient:
    """The gradient of a learner's loss on batches of one form, and its logs."""

    def __init__(self, learner: Any, batch: Sequences, inputs: dict[str, np.ndarray]):
        self.learner, device = copy.copy(learner), learner.policy.device
        self.batch = batch.map(lambda part: th.empty(part.shape, dtype=part.dtype, device=device))
        self.room = _tensors_of(self.batch) | _room(inputs, device)
        self.parameters = [part for part in learner.policy.parameters() if part.requires_grad]
        if learner.objective:
            self.learner.objective = replace(learner.objective, **{n: self.room[n] for n in CHANGING if n in inputs})
        self.graph = Graph(self._compute, device)

    def _compute(self) -> tuple[Any, ...]:
        loss, logs = self.learner.loss(self.batch, self.room.get("sample"))
        grads = th.autograd.grad(loss, self.parameters, allow_unused=True)
        # Each in memory of its own, and laid out as its parameter, as ``backward`` would leave them
        pairs = zip(self.parameters, grads, strict=True)
        own = [None if grad is None else th.empty_like(part).copy_(grad) for part, grad in pairs]
        return own, list(logs), th.stack([value.detach().double() for value in logs.values()])

    def __call__(self, inputs: dict[Any, Any]) -> dict[str, th.Tensor]:
        _fill(self.room, inputs)
        grads, names, values = self.graph()
        self.learner.policy.optimizer.zero_grad()
        for parameter, grad in zip(self.parameters, grads, strict=True):
            parameter.grad = grad
        return dict(zip(names, values.clone(), strict=True))


def make_steps(learner: Any, descent: Any) -> reference.Steps:
    objective, plain = learner.objective, reference.make_steps(learner, descent)
    if not reference.is_standard(learner):
        return plain
    settings = {name: value for name, value in vars(objective).items() if name != "policy"} if objective else {}
    changing = {name: np.array(float(settings.pop(name))) for name in CHANGING if settings.get(name) is not None}
    graphs = _graphs(learner.policy, (*settings.items(), *learner.ais_weights().items(), learner.ipm))

    def compute(block: Block) -> Iterator[dict[str, Any]]:
        assert graphs is not None
        for batch in block.batches():
            sample = learner.sample(batch)
            others = changing if sample is None else changing | {"sample": sample}
            inputs = _tensors_of(batch) | others
            key = _forms(inputs), None if batch.valid is None else batch.valid.numpy(force=True).tobytes()
            if key not in graphs:
                if len(graphs) == MAX_GRAPHS:
                    del graphs[next(iter(graphs))]
                graphs[key] = Gradient(learner, batch, others)
            yield graphs[key](inputs)
            descent.step()

    return lambda block: (plain if graphs is None or block.sequences.needs_gradient() else compute)(block)
