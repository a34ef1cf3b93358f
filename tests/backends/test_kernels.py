"""Each CPU kernel against its plain twin."""

import copy
import functools
import inspect
import sys
import types
from unittest import mock

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given, settings, strategies as st
from stable_baselines3.common.preprocessing import preprocess_obs
from torch import nn

from sb3_ais import AISPPO, _jit, backends
from sb3_ais.backends import cpu_layers, reference
from sb3_ais.backends.cpu import CompiledAdam
from sb3_ais.backends.cpu_actor import CompiledStep
from sb3_ais.backends.kernels import dense, rows
from sb3_ais.layout import Layout
from sb3_ais.networks.one_hot import OneHot, OneHotLinear
from tests.toys import ACTION_SPACES, BOX, Noise, small, vec

pytestmark = pytest.mark.usefixtures("seeded")
sizes = st.integers(1, 300)
#: Each width of a tile, and the CPU feature that selects it
WIDTHS = {16: "+avx2", 64: "+avx512f"}


@functools.cache
def dense_at(width):
    """The dense kernels with another CPU's tiles, which LLVM splits into this one's vectors."""
    if width == dense.WIDE:
        return dense
    module = types.ModuleType(f"dense_{width}")
    sys.modules[module.__name__] = module
    with mock.patch.object(_jit, "cpu_features", lambda: [WIDTHS[width]]):
        # Code that has no file stays out of Numba's cache.
        exec(compile(inspect.getsource(dense), f"<{module.__name__}>", "exec"), vars(module))
    assert width == module.WIDE
    return module


@pytest.fixture(params=WIDTHS)
def every_width(request, monkeypatch):
    """Run the package on each width of tile."""
    other = dense_at(request.param)
    for module in [module for name, module in sys.modules.items() if name.startswith("sb3_ais.backends.")]:
        for name, value in list(vars(module).items()):
            if value is dense:
                monkeypatch.setattr(module, name, other)
            elif module is not dense and callable(value) and getattr(value, "__module__", None) == dense.__name__:
                monkeypatch.setattr(module, name, getattr(other, value.__name__))


@settings(derandomize=True, deadline=None, max_examples=150)
@given(sizes, sizes, sizes, st.booleans())
def test_the_matrix_product_is_right_and_the_same_at_every_width(rows, terms, columns, flip):
    a, b, before = th.randn(rows, terms), th.randn(terms, columns), th.randn(rows + 2, columns)
    expected, *stores = (before.clone() for _ in range(1 + len(WIDTHS)))
    expected[1:-1] += a @ b
    for width, store in zip(WIDTHS, stores, strict=True):
        dense_at(width).add_product((a.T if flip else a).contiguous().numpy(), flip, b.numpy(), store[1:-1].numpy())
        th.testing.assert_close(store, expected, rtol=1e-4, atol=1e-4)
        assert th.equal(store, stores[0])


@pytest.mark.usefixtures("every_width")
@pytest.mark.parametrize(("batch", "input_dim", "width"), [(1, 3, 1), (5, 70, 21), (9, 131, 83)])
def test_an_lstm(batch, input_dim, width):
    cell, starts = nn.LSTMCell(input_dim, width), th.rand(6, batch) < 0.3
    inputs, state = (th.randn(*shape, requires_grad=True) for shape in [(6, batch, input_dim), (batch, 2 * width)])
    weight, bias = th.cat([cell.weight_ih, cell.weight_hh], 1).T, cell.bias_ih + cell.bias_hh
    (h, c), outputs = state.chunk(2, 1), []
    for step, kept in zip(inputs, ~starts[..., None], strict=True):
        h, c = cell(step, (h * kept, c * kept))
        outputs.append(h)
    results = cpu_layers.lstm(inputs.flatten(0, 1), state, starts, weight, bias), (th.cat(outputs), th.cat([h, c], 1))
    directions = [th.randn_like(part) for part in results[0]]
    ours, plain = ([*out, *th.autograd.grad(out, [inputs, state, *cell.parameters()], directions)] for out in results)
    th.testing.assert_close(ours, plain, rtol=1e-3, atol=1e-4)


@pytest.mark.usefixtures("every_width")
@pytest.mark.parametrize("size", [1, 15, 16, 17, 100])
@pytest.mark.parametrize("n_rows", [3, 50])
@pytest.mark.parametrize(("kind", "activation"), [(dense.TANH, th.tanh), (dense.RELU, th.relu)])
def test_a_linear_layer(size, n_rows, kind, activation):
    layer, inputs = nn.Linear(size, 9), th.randn(n_rows, size)
    arrays = cpu_layers.views(inputs, layer.weight.T, layer.bias)
    th.testing.assert_close(th.as_tensor(cpu_layers.dense.linear_forward(*arrays, kind)), activation(layer(inputs)))


@pytest.mark.parametrize("size", [2, 37, 128])
def test_layer_norm(size):
    inputs, weight, bias = 3 + th.randn(5, size), th.randn(size), th.randn(size)
    bare, full = inputs.clone(), inputs.clone()
    rows.normalise(bare.numpy(), 1e-2)
    rows.norm_relu(*cpu_layers.views(full, weight, bias), 1e-2)
    expected = nn.functional.layer_norm(inputs, [size], eps=1e-2)
    th.testing.assert_close((bare, full), (expected, (expected * weight + bias).relu()), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("space", [spaces.Discrete(5, start=-2), spaces.MultiDiscrete([11, 6, 4] * 9, dtype=np.uint8)])
def test_the_one_hot_layer(space):
    layer = OneHotLinear(Layout(space).leaves[0], 24, 1.0)
    space.seed(0)
    ids, direction = th.as_tensor(np.array([space.sample() for _ in range(40)])), th.randn(40, 24)
    results = []
    for backend in ("auto", "reference"):
        backends.select(layer, backend)
        results.append([out := layer(ids), *th.autograd.grad(out, layer.table, direction)])
        assert ("SumRows" in out.grad_fn.name()) == (backend == "auto")
        with pytest.raises(ValueError, match="outside its space"):
            layer(ids + 20)
    th.testing.assert_close(*results)


def test_one_hot_codes_are_sb3s():
    space, ids = spaces.MultiDiscrete([3, 4, 2]), th.tensor([[0, 3, 1], [2, 0, 0]])
    th.testing.assert_close(OneHot(space.nvec)(ids), preprocess_obs(ids, space))


@pytest.mark.parametrize("max_norm", [0.01, 1e9])
def test_the_adam_step(max_norm):
    ours = nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 2))
    plain = copy.deepcopy(ours)
    optimizers = [
        th.optim.Adam([{"params": net[0].parameters()}, {"params": net[2].parameters(), "lr": 0.03}], 0.01, eps=1e-5)
        for net in (ours, plain)
    ]
    assert CompiledAdam.suits(optimizers[0])
    descents = CompiledAdam(optimizers[0], max_norm), reference.make_descent(optimizers[1], max_norm)
    for inputs in th.randn(30, 8, 5):
        for net, descend in zip((ours, plain), descents, strict=True):
            descend(net(inputs).square().mean())
    th.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-5)
    th.testing.assert_close(*(optimizer.state_dict()["state"] for optimizer in optimizers), rtol=1e-3, atol=1e-6)
    before = copy.deepcopy(ours.state_dict())
    with pytest.raises(ValueError, match="gradient is NaN"):
        descents[0](ours(inputs).sum() * th.nan)
    th.testing.assert_close(ours.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"normalize_memory": False, "action_gain": 1}])
@pytest.mark.parametrize("action_space", [*ACTION_SPACES[:3], ACTION_SPACES[4]])
@pytest.mark.parametrize("space", [BOX, spaces.Discrete(4), spaces.Dict(a=BOX, b=spaces.MultiBinary(20), c=BOX)])
def test_the_compiled_step(space, action_space, options):
    env = vec(Noise, 5, observation_space=space, action_space=action_space)
    policy = (
        small(AISPPO, env, policy_kwargs={"n_lstm_layers": 2, "enable_critic_lstm": True} | options).learn(240).policy
    )
    assert CompiledStep.suits(policy)
    arrays, state = policy.layout.split(env.reset()), th.randn(5, sum(policy.state_sizes))
    actions, known, after = CompiledStep(policy, np.random.default_rng(0))(arrays, state.numpy(), None)
    backends.select(policy, "reference")
    _, summary, state = policy.decide(policy.ais.tensors(arrays), state, actions=th.as_tensor(actions))
    expected = [*summary, state]
    th.testing.assert_close([th.as_tensor(part) for part in (*known, after)], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("action_space", [ACTION_SPACES[0], *ACTION_SPACES[2:]])
def test_actions_follow_sb3s_distribution(action_space):
    env = Noise(action_space=action_space)
    policy = small(AISPPO, env, policy_kwargs={"log_std_init": -0.5}).policy
    policy.action_net.weight.data.normal_(0, 0.3)
    arrays, state = {None: np.tile(env.reset(seed=0)[0], (8000, 1))}, policy.initial_state(8000)
    z = policy.step(policy.ais.tensors(arrays), state)[0].z
    law, _ = policy.get_distribution(policy.ais.tensors(arrays), state, th.zeros(8000))
    sampled, draws = law.sample().float(), [policy.choose(z)]
    if CompiledStep.suits(policy):
        draws.append(th.as_tensor(CompiledStep(policy, np.random.default_rng(0))(arrays, state.numpy(), None)[0]))
    for actions in draws:
        shown = policy.actions.in_env_units(actions).float()
        th.testing.assert_close(th.std_mean(shown, 0), th.std_mean(sampled, 0), rtol=0, atol=0.06)
        th.testing.assert_close(policy.score(z, actions)[:2], (law.log_prob(shown), law.entropy()))
