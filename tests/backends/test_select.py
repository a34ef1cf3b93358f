import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_ais import AISPPO, Learner, backends
from sb3_ais.backends import cpu, cpu_actor, cpu_layers
from sb3_ais.envs import VecAIS
from sb3_ais.networks.memory import LSTMLayer, LSTMMemory
from tests.toys import BOX, Noise, small, vec, weights

MIXED = spaces.Dict(numbers=BOX, ids=spaces.MultiDiscrete([3] * 20))


def test_the_reference_backend_calls_no_kernel(algo, monkeypatch, tmp_path):
    small(algo, Noise(MIXED)).save(tmp_path / "model")
    for module, name in [(cpu_layers, "suits"), (cpu, "make_actor"), (cpu, "make_descent")]:
        monkeypatch.setattr(module, name, None)
    model = algo.load(tmp_path / "model", Noise(MIXED), backend="reference")
    before = weights(model)
    assert not th.equal(weights(model.learn(32)), before) and model.predict(MIXED.sample())[0] in range(3)
    Learner(model.policy).train(model.rollout_buffer.minibatches(16, np.random.default_rng(0), model.device))
    VecAIS(model.env, model.ais).reset()
    with pytest.raises(TypeError, match="not callable"):
        algo.load(tmp_path / "model", Noise(MIXED)).learn(32)
    with pytest.raises(ValueError, match="Unknown backend 'cuda'"):
        small(algo, Noise(), backend="cuda")


def test_both_backends_take_the_same_gradient_steps():
    changes = []
    for backend in ("auto", "reference"):
        model = small(AISPPO, vec(Noise, 3, observation_space=MIXED), learning_rate=0).learn(48)
        model.policy.optimizer.param_groups[0]["lr"], before = 1e-3, weights(model)
        batches = list(model.rollout_buffer.minibatches(16, np.random.default_rng(0), model.device))
        Learner(model.policy, model.objective, backend=backend).train(batches)
        changes.append(weights(model) - before)
    assert 0 < (changes[0] - changes[1]).norm() < 0.01 * changes[0].norm()


def test_the_default_policy_is_compiled_throughout(algo):
    policy = small(algo, Noise(MIXED)).policy
    assert backends.select(policy) is cpu and cpu_actor.CompiledStep.suits(policy)
    assert cpu.CompiledAdam.suits(policy.optimizer)
    assert {cpu_layers.KernelLSTMLayer, cpu_layers.KernelOneHotLinear} <= set(map(type, policy.modules()))


def test_a_subclass_of_a_layer_runs_as_it_is_written():
    calls = []

    class Layer(LSTMLayer):
        def step(self, inputs, state):
            calls.append(len(inputs))
            return super().step(inputs, state)

    memory = type("Mine", (LSTMMemory,), {"layer_class": Layer})
    small(AISPPO, vec(Noise, 2, observation_space=spaces.Discrete(3)), policy_kwargs={"memory": memory}).learn(32)
    assert calls.count(2) == 16


def test_the_reference_has_second_derivatives():
    policy = small(AISPPO, Noise(), backend="reference").policy
    observation = th.ones(1, 3, requires_grad=True)
    value = policy.predict_values(observation, policy.initial_state(1), th.ones(1))
    (slope,) = th.autograd.grad(value.sum(), observation, create_graph=True)
    assert th.autograd.grad(slope.square().sum(), policy.ais.generator.memory.layers[0].weight)[0].any()
