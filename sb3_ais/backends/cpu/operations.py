"""Operations that record themselves on a tape, with their gradients. A list of nodes stands for them side by side."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from sb3_ais.backends.cpu.tape import Node, Tape, Weight, repeated, require
from sb3_ais.backends.kernels import product, rows, tables
from sb3_ais.networks.one_hot import OneHotLinear

ONE = repeated(1)


def zeros(width: int) -> np.ndarray:
    return repeated(np.zeros(width))


def copy(tape: Tape, like: Node, source: np.ndarray, target: np.ndarray) -> None:
    tape.call(rows.add_product, like, source, zeros(1), zeros(target.shape[1]), target)


def sum_bias(tape: Tape, like: Node, grads: np.ndarray, bias: Weight | None) -> None:
    if bias and bias.grad is not None:
        tape.sum_outer(like, ONE, grads, bias.grad[None], bias)


def broadcast(tape: Tape, weight: Weight, like: Node) -> Node:
    """The same vector in every row."""
    out = Node(repeated(weight.value), like.bounds, weight.grad is not None)
    tape.on_the_way_back(out, lambda: sum_bias(tape, out, out.grad, weight))
    return out


def at_each_step(tape: Tape, node: Node) -> Node:
    """A node of the distinct steps, repeated for the others."""
    return _gathered(tape, node, tape.input("sources", 1, np.int64).value[:, 0], tape.steps)


def linear(tape: Tape, parts: list[Node], weight: Weight, bias: Weight | None) -> Node:
    """``bias + parts @ weight``. The share of a part that has only the distinct steps is worked out for those alone."""
    edges = np.cumsum([0, *(part.width for part in parts)])
    require(len(weight.value) == edges[-1] and (not bias or bias.value.shape == weight.value.shape[1:]))
    pairs = [(part, weight.rows(first, part.width)) for part, first in zip(parts, edges, strict=False)]
    early = [pair for pair in pairs if pair[0].bounds is tape.distinct]
    late = [pair for pair in pairs if pair[0].bounds is not tape.distinct]
    out = tape.node(weight.value.shape[1], (early or late)[0][0].detach())
    start = repeated(bias.value) if bias else zeros(out.width)
    out.live = bool(bias and bias.grad is not None)
    tape.on_the_way_back(first := out, lambda: sum_bias(tape, first, first.grad, bias))
    for index, (part, share) in enumerate(early + late):
        if early and index == len(early):
            out = at_each_step(tape, out)
        _add_product(tape, part, share, out.value if index else start, out)
    return out


def _add_product(tape: Tape, part: Node, weight: Weight, start: np.ndarray, out: Node) -> None:
    tape.call(product.multiply, out, part.value, tape.panels(weight.value, out), start, out.value, False)
    out.live |= part.live or weight.grad is not None

    def back() -> None:
        if part.live:
            panels, rounded = tape.panels_back(weight.value, out)
            tape.call(product.multiply, out, out.grad, panels, *tape.into(part), rounded)
        if weight.grad is not None:
            tape.sum_outer(out, part.value, out.grad, weight.grad, weight)

    tape.on_the_way_back(out, back)


def add_table(tape: Tape, total: Node, name: Hashable, layer: OneHotLinear) -> None:
    """Add to a node, in place, the layer's output for the input of this name."""
    leaf, table = layer.leaf, tape.weight(layer.table)
    require(table.value.shape == (leaf.counts.sum(), total.width))
    ids, places = tape.input(name, leaf.size, np.int64, total.bounds), tape.matrix(leaf.size + 2, np.int32)
    entries = np.array([leaf.first, leaf.counts, layer.starts], np.int64)
    tape.call(tables.add_rows, total, ids.value, entries, layer.skipped, table.value, places, total.value, tape.strays)
    tape.cost += 4 * leaf.size * total.width

    def back() -> None:
        call = tables.spread_rows(total.bounds, places, total.grad, len(table.grad), table.grad, tape.going_on)
        tape.add_sum(8 * leaf.size * total.width, call, table)

    if table.grad is not None:
        total.live = True
        tape.on_the_way_back(total, back)


def activate(tape: Tape, node: Node, kind: int) -> Node:
    """In place, so nothing else may have read the node."""
    tape.call(rows.activate, node, kind, node.value)
    tape.on_the_way_back(node, lambda: tape.call(rows.activate_back, node, kind, node.value, node.grad))
    return node


def normalise(tape: Tape, node: Node, epsilon: float) -> Node:
    """Give each row mean 0 and variance 1. Nothing else may read the node."""
    out, gains = tape.node(node.width, node), tape.matrix(1)
    tape.call(rows.normalise, node, node.value, np.array([epsilon], np.float32), out.value, gains)

    def back() -> None:
        tape.call(rows.normalise_back, out, out.value, gains, out.grad)
        node.grad = out.grad

    tape.on_the_way_back(out, back)
    return out


def scale_and_shift(tape: Tape, node: Node, weight: Weight, bias: Weight) -> Node:
    require(weight.value.shape == bias.value.shape == (node.width,))
    gain = broadcast(tape, weight, node)
    out = tape.node(node.width, node, gain)
    out.live |= bias.grad is not None
    tape.call(rows.add_product, out, repeated(bias.value), gain.value, node.value, out.value)

    def back() -> None:
        sum_bias(tape, out, out.grad, bias)
        for factor, other in ((node, gain), (gain, node)):
            if factor.live:
                start, grad = tape.into(factor)
                tape.call(rows.add_product, out, start, other.value, out.grad, grad)

    tape.on_the_way_back(out, back)
    return out


def scaled(tape: Tape, node: Node, factors: np.ndarray) -> Node:
    """A node that does not learn, times a column."""
    out = Node(tape.matrix(node.width), tape.steps)
    tape.call(rows.add_product, out, zeros(out.width), factors, node.value, out.value)
    return out


def split(tape: Tape, node: Node, widths: list[int]) -> list[Node]:
    """Cut a node into columns. Nothing else may read it, and all parts or none must get a gradient."""
    require(sum(widths) == node.width)
    room, edges = tape.matrix(node.width) if node.room is None else node.room, np.cumsum([0, *widths])
    places = [slice(*edges[index : index + 2]) for index in range(len(widths))]
    parts = [Node(node.value[:, place], node.bounds, node.live, room=room[:, place]) for place in places]
    tape.on_the_way_back(parts[0], lambda: setattr(node, "grad", room))
    return parts


def _gathered(tape: Tape, node: Node, places: np.ndarray, bounds: np.ndarray) -> Node:
    """Rows of a node, each from its own sequence."""
    out = Node(tape.matrix(node.width), bounds, node.live)
    tape.call(rows.gather, out, places, node.value, out.value, False)

    def back() -> None:
        if node.live and node.grad is None:
            copy(tape, node, *tape.into(node))
        if node.live:
            tape.call(rows.gather, out, places, node.grad, out.grad, True)

    tape.on_the_way_back(out, back)
    return out


def sampled(tape: Tape, node: Node) -> Node:
    """The rows of the sample."""
    return _gathered(tape, at_each_step(tape, node) if node.bounds is tape.distinct else node, tape.places, tape.sample)


def figure(tape: Tape, column: np.ndarray, *parents: tuple[Node, Any]) -> Node:
    """A number per row that a kernel has worked out, along with its slopes by each of these parents."""
    out = Node(column, parents[0][0].bounds, any(parent.live for parent, _ in parents))

    def back() -> None:
        for parent, slopes in parents:
            if parent.live:
                start, grad = tape.into(parent)
                tape.call(rows.add_product, out, start, out.grad, slopes, grad)

    tape.on_the_way_back(out, back)
    return out


def add_dot(tape: Tape, start: Node, node: Node, codes: Node) -> Node:
    """``start`` plus each row's product with a code."""
    require(node.width == codes.width)
    column = tape.matrix(1)
    tape.call(rows.dot, node, start.value, node.value, codes.value, column)
    return figure(tape, column, (start, ONE), (node, codes.value))
