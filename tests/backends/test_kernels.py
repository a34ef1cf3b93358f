"""Single kernels, and the layers on them, against their plain twins."""

import copy
import ctypes
from unittest import mock

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given, settings, strategies as st
from stable_baselines3.common.preprocessing import preprocess_obs
from torch import nn

from sb3_ais import backends
from sb3_ais.backends import reference
from sb3_ais.backends.cpu import operations as ops
from sb3_ais.backends.cpu.adam import CompiledAdam
from sb3_ais.backends.cpu.tape import Node, Tape
from sb3_ais.backends.kernels import maths, product
from sb3_ais.backends.kernels.native import Kernel
from sb3_ais.layout import Layout
from sb3_ais.networks.extractor import MEMORIES
from sb3_ais.networks.one_hot import OneHot, OneHotLinear

pytestmark = pytest.mark.usefixtures("seeded", "exact")
sizes = st.integers(1, 330)


def linear_and_back(inputs, weight, flipped, direction, capacity):
    """A tape's ``inputs @ weight``, and the gradients of both."""
    tape, weight = Tape(capacity, learning=True), nn.Parameter(weight.T.contiguous() if flipped else weight)
    node, own = tape.input("in", inputs.shape[1]), tape.weight(weight)
    node.live = True
    out = ops.linear(tape, [node], own.view(np.transpose) if flipped else own, None)
    out.grad = tape.input("direction", out.width).value
    tape.finish()
    tape.outputs |= {"out": out, "back": Node(node.grad, tape.steps)}
    results = {"out": th.empty_like(direction), "back": th.empty_like(inputs)}
    tape.pack()
    arrays = [
        {name: part.numpy()[None] for name, part in parts.items()}
        for parts in ({"in": inputs, "direction": direction}, results)
    ]
    tape.run(1, slice(0, len(inputs)), *arrays)
    return *results.values(), tape.grads[weight].T if flipped else tape.grads[weight]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(sizes, sizes, sizes, st.booleans(), sizes)
def test_products_are_right_and_the_same_in_slabs_of_any_size(rows, terms, columns, flipped, capacity):
    a, b, c = th.randn(rows, terms), th.randn(terms, columns), th.randn(rows, columns)
    results = linear_and_back(a, b, flipped, c, 330)
    th.testing.assert_close(results, (a @ b, c @ b.T, a.T @ c), rtol=1e-4, atol=1e-4)
    th.testing.assert_close(linear_and_back(a, b, flipped, c, capacity), results, rtol=0, atol=0)


@pytest.mark.skipif(not product.FAST_BFLOAT16, reason="This CPU rounds no gradient")
@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.integers(1, 600), st.integers(48, 300), st.integers(48, 600), st.booleans(), sizes)
def test_rounded_products_are_those_of_rounded_factors(rows, terms, columns, flipped, capacity):
    # No number lies half way, where torch rounds to the even side
    a, b, c = (
        (th.randn(shape).view(th.int32) | 1).view(th.float32)
        for shape in [(rows, terms), (terms, columns), (rows, columns)]
    )
    with mock.patch.object(product, "FAST_BFLOAT16", True):
        results = linear_and_back(a, b, flipped, c, capacity)
    exact, (a, b, c) = a @ b, (part.bfloat16().float() for part in (a, b, c))
    th.testing.assert_close(results, (exact, c @ b.T, a.T @ c), rtol=1e-4, atol=2e-4)


@Kernel
def _functions(count, x, out):
    for i in range(count):
        out[5 * i], out[5 * i + 1], out[5 * i + 2] = maths.tanh(x[i]), maths.sigmoid(x[i]), maths.softplus(x[i])
        out[5 * i + 3], out[5 * i + 4] = maths.exp(-abs(x[i])), maths.log(abs(x[i]))


def test_the_functions_of_one_number():
    x = th.cat([th.logspace(-30, 30, 999), th.linspace(0.001, 50, 9999)])
    x, out, pointer = th.cat([x, -x]), th.empty(2 * len(x), 5), ctypes.POINTER(ctypes.c_float)
    function = _functions.compiled(None, *[(1, np.dtype(np.float32))] * 2).ctypes
    function(len(x), *(part.numpy().ctypes.data_as(pointer) for part in (x, out)))
    expected = x.tanh(), x.sigmoid(), nn.functional.softplus(x), (-x.abs()).exp(), x.abs().log()
    th.testing.assert_close(out, th.stack(expected, 1), rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize("kind", ["lstm", "gru", "mingru"])
@pytest.mark.parametrize(
    ("batch", "input_dim", "width", "bias"), [(1, 3, 1, True), (5, 70, 21, False), (29, 131, 83, True)]
)
def test_a_memory(kind, batch, input_dim, width, bias):
    memory, starts = MEMORIES[kind](input_dim, width, bias=bias), th.rand(6, batch) < 0.3
    inputs, state = (
        th.randn(*shape, requires_grad=True) for shape in [(6, batch, input_dim), (batch, memory.state_dim)]
    )
    directions, results = [th.randn(6, batch, width), th.randn_like(state)], []
    for backend in ("auto", "reference"):
        backends.select(memory, backend)
        early, middle = memory(inputs[:3], state, starts[:3])  # Two calls that are under way at once
        late, last = memory(inputs[3:], middle, starts[3:])
        assert ("Through" in late.grad_fn.name()) == (backend == "auto")
        outputs, sources = [th.cat([early, late]), last], [inputs, state, *memory.parameters()]
        grads = [th.autograd.grad(outputs, sources, directions, retain_graph=True) for _ in range(2)]
        with th.no_grad():
            results.append([outputs, grads, memory.step(inputs[0], state)])
    th.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("space", [spaces.Discrete(5, start=-2), spaces.MultiDiscrete([11, 6, 4] * 9, dtype=np.uint8)])
def test_the_one_hot_layer(space):
    layer = OneHotLinear(Layout(space).leaves[0], 24, 1.0)
    space.seed(0)
    ids, direction = th.as_tensor(np.array([space.sample() for _ in range(40)])), th.randn(40, 24)
    results = []
    for backend in ("auto", "reference"):
        backends.select(layer, backend)
        with pytest.raises(ValueError, match="outside its space"):
            layer(ids + 20)
        results.append([out := layer(ids), *th.autograd.grad(out, layer.table, direction)])
        assert ("Mm" in out.grad_fn.name()) == (backend == "reference")
    th.testing.assert_close(*results)


def test_one_hot_codes_are_sb3s():
    space, ids = spaces.MultiDiscrete([3, 4, 2]), th.tensor([[0, 3, 1], [2, 0, 0]])
    th.testing.assert_close(OneHot(space.nvec)(ids), preprocess_obs(ids, space))


@pytest.mark.parametrize("max_norm", [0.01, np.inf])
def test_the_adam_step(max_norm):
    ours = nn.Sequential(nn.Linear(150, 120), nn.Tanh(), nn.Linear(120, 2))
    plain = copy.deepcopy(ours)
    optimizers = [
        th.optim.Adam([{"params": net[0].parameters()}, {"params": net[2].parameters(), "lr": 0.003}], 0.001, eps=1e-5)
        for net in (ours, plain)
    ]
    assert CompiledAdam.suits(optimizers[0])
    descents = CompiledAdam(optimizers[0], max_norm), reference.Descent(optimizers[1], max_norm)
    for step, inputs in enumerate(th.randn(30, 8, 150)):
        for net, descent in zip((ours, plain), descents, strict=True):
            net.zero_grad()
            net[0].bias.requires_grad_(step % 3 > 0)
            net(inputs).square().mean().backward()
            descent.step()
    th.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-5)
    states = [dict(sorted(optimizer.state_dict()["state"].items())) for optimizer in optimizers]
    th.testing.assert_close(*states, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("kind", [CompiledAdam, reference.Descent])
@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_gradient_that_is_not_finite_is_dropped(kind, fault):
    layer = nn.Linear(3, 2)
    before, descent = (
        copy.deepcopy(layer.state_dict()),
        kind(th.optim.Adam([{"params": [p]} for p in layer.parameters()]), 1),
    )
    (layer.weight.sum() + fault * layer.bias[0]).backward()
    with pytest.raises(ValueError, match="gradient is NaN"):
        descent.step()
        descent.finish()
    th.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
