"""Each CPU kernel against its plain twin."""

import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.preprocessing import preprocess_obs
from torch import nn

from sb3_ais import AISPPO
from sb3_ais.layout import Layout
from sb3_ais.networks import fast
from sb3_ais.networks.acting import CompiledStep
from sb3_ais.networks.descent import Descent
from sb3_ais.networks.heads import CategoricalLaw
from sb3_ais.networks.kernels.dense import add_product
from sb3_ais.networks.one_hot import OneHot, OneHotLinear
from sb3_ais.networks.scaling import RewardStandardiser, Standardiser
from tests.toys import ACTION_SPACES, BOX, Noise, small, vec

pytestmark = pytest.mark.usefixtures("seeded")
sizes = st.integers(1, 300)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(sizes, sizes, sizes, st.booleans())
def test_the_matrix_product(rows, terms, columns, flip):
    a, b, store = th.randn(rows, terms), th.randn(terms, columns), th.randn(rows + 2, columns)
    expected = store.clone()
    expected[1:-1] += a @ b
    add_product((a.T if flip else a).contiguous().numpy(), flip, b.numpy(), store[1:-1].numpy())
    th.testing.assert_close(store, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU, nn.ELU])
@pytest.mark.parametrize(("rows", "outputs"), [(16, 1), (50, 7), (130, 90)])
def test_an_mlp(activation, rows, outputs):
    network = nn.Sequential(nn.Linear(37, 64), activation(), nn.Linear(64, 20), activation(), nn.Linear(20, outputs))
    inputs, direction = (4 * th.randn(rows, 37)).requires_grad_(), th.randn(rows, outputs)
    results = [fast.mlp(network, inputs), network(inputs)]
    assert ("MLP" in results[0].grad_fn.name()) == (activation is not nn.ELU)
    ours, plain = ([out, *th.autograd.grad(out, [inputs, *network.parameters()], direction)] for out in results)
    th.testing.assert_close(ours, plain, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("space", [spaces.Discrete(5, start=-2), spaces.MultiDiscrete([11, 6, 4] * 9, dtype=np.uint8)])
def test_the_one_hot_layer(space):
    layer = OneHotLinear(Layout(space).leaves[0], 24, 1.0)
    space.seed(0)
    ids, direction = th.as_tensor(np.array([space.sample() for _ in range(40)])), th.randn(40, 24)
    ours, plain = ([out, *th.autograd.grad(out, layer.table, direction)] for out in (layer(ids), layer.dense(ids)))
    th.testing.assert_close(ours, plain)
    with pytest.raises(ValueError, match="outside its space"):
        layer(ids + 20)


def test_the_log_score(monkeypatch):
    space = spaces.MultiDiscrete([11, 6, 4] * 20 + [2, 300], seed=0)
    law = CategoricalLaw(Layout(space).leaves[0])
    logits = (th.randn(9, law.width) * th.logspace(-2, 2, 9)[:, None]).requires_grad_()
    outcome = th.as_tensor(np.array([space.sample() for _ in range(9)]))
    results = [law.score("kl", logits, outcome)]
    monkeypatch.setattr(fast, "suits", lambda *_: False)
    results.append(law.score("kl", logits, outcome))
    ours, plain = ([score, *th.autograd.grad(outcome.numel() * score, logits)] for score in results)
    th.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-5)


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
    descents = [Descent(optimizer, max_norm) for optimizer in optimizers]
    assert descents[0].compiled
    descents[1].compiled = False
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
    summary, memories = policy.step(policy.tensors(arrays), state)
    expected = [*summary, policy.next_state(memories, th.as_tensor(actions))]
    th.testing.assert_close([th.as_tensor(part) for part in (*known, after)], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("action_space", [ACTION_SPACES[0], *ACTION_SPACES[2:]])
def test_actions_follow_sb3s_distribution(action_space):
    env = Noise(action_space=action_space)
    policy = small(AISPPO, env, policy_kwargs={"log_std_init": -0.5}).policy
    policy.action_net.weight.data.normal_(0, 0.3)
    arrays, state = {None: np.tile(env.reset(seed=0)[0], (8000, 1))}, policy.initial_state(8000)
    z = policy.step(policy.tensors(arrays), state)[0].z
    law, _ = policy.get_distribution(policy.tensors(arrays), state, th.zeros(8000))
    reference, draws = law.sample().float(), [policy.choose(z)]
    if CompiledStep.suits(policy):
        draws.append(th.as_tensor(CompiledStep(policy, np.random.default_rng(0))(arrays, state.numpy(), None)[0]))
    for actions in draws:
        th.testing.assert_close(th.std_mean(actions.float(), 0), th.std_mean(reference, 0), rtol=0, atol=0.06)
        th.testing.assert_close(policy.score(z, actions)[:2], (law.log_prob(actions.float()), law.entropy()))


def test_running_statistics_equal_those_of_all_the_data():
    data = th.randn(500, 3) * th.tensor([1e-6, 1e4, 0]) + th.tensor([0, 1e5, 0.1])
    standardiser = Standardiser(3)
    for part in data.split([7, 193, 300]):
        standardiser.update(part)
    std, mean = th.std_mean(standardiser(data), 0, correction=0)
    th.testing.assert_close((std, mean), (th.tensor([1.0, 1.0, 0.0]), th.zeros(3)), rtol=0, atol=1e-3)


def test_a_rare_reward_has_unit_size():
    standardiser = RewardStandardiser()
    standardiser.update((th.arange(1000)[:, None] < 2) * 0.02)
    assert standardiser(th.tensor([0.02])).item() == pytest.approx(1, abs=0.01)
