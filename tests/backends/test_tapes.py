"""Whole steps and whole gradients on the kernels, against the reference."""

import copy
import os
import pickle
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn

from sb3_ais import AISPPO, AISActorCritic, Learner, backends
from sb3_ais.backends import cpu, reference
from sb3_ais.backends.cpu.actor import TapeActor
from sb3_ais.backends.cpu.loss import Loss
from sb3_ais.backends.cpu.tape import UnsupportedError
from sb3_ais.backends.kernels import product
from sb3_ais.data.sequences import Block
from tests.toys import ACTION_SPACES, BOX, Masked, Noise, small, vec, weights, whole_batch

pytestmark = pytest.mark.usefixtures("seeded", "exact")
IDS = spaces.MultiDiscrete([3, 5, 2] * 7, start=[0, -1, 4] * 7)
MIXED = spaces.Dict(a=BOX, b=IDS, c=spaces.Box(0, 9, (70,)), d=spaces.Discrete(37))
IMAGE = spaces.Dict(image=spaces.Box(0, 255, (1, 36, 36), np.uint8), ids=spaces.Discrete(3))
SHORT = {"n_steps": 20, "bptt_steps": 8}  # The last sequences are padded


class Stuck(Masked):
    """Sometimes a choice has no legal option."""

    def action_masks(self):
        return super().action_masks() & (self.rng.random() < 0.7)


def network(**options):
    return {"policy_kwargs": options}


CASES = {
    "default": (AISPPO, {}, {}),
    "box": (AISPPO, {"action_space": ACTION_SPACES[2]}, {"clip_range_vf": 0.05, "ent_coef": 0.1}),
    "one number": (AISPPO, dict.fromkeys(["observation_space", "action_space"], spaces.Box(0, 1, (1,))), {}),
    "one option": (AISPPO, dict.fromkeys(["observation_space", "action_space"], spaces.Discrete(1)), {}),
    "box in its own units": (AISPPO, {"action_space": ACTION_SPACES[3]}, network(log_std_init=-1)),
    "several choices": (
        AISPPO,
        {"observation_space": MIXED, "action_space": ACTION_SPACES[4]},
        {"transition_share": 1},
    ),
    "ids alone": (AISPPO, {"observation_space": IDS}, {"normalize_advantage": False, "ais_lambda": 0}),
    "few ids": (AISPPO, {"observation_space": spaces.Discrete(3)}, network(enable_critic_lstm=False)),
    "few ids, own critic": (AISPPO, {"observation_space": spaces.MultiBinary(2)}, network(enable_critic_lstm=True)),
    "masks": (AISPPO, lambda: Stuck(ACTION_SPACES[4]), {"barrier_coef": 0.3, "ais_lambda": 1}),
    "minigrid": (AISPPO, "MiniGrid-Fetch-5x5-N2-v0", network(normalize_memory=False, reward_per_action=False)),
    "image": (AISPPO, {"observation_space": IMAGE}, network(share_features_extractor=False)),
    "colour image": (AISPPO, {"observation_space": spaces.Box(0, 255, (3, 51, 66), np.uint8)}, {}),
    "other encoder": (AISPPO, {}, network(features_extractor_class=FlattenExtractor)),
    "raw numbers": (AISPPO, {}, network(features_extractor_kwargs={"standardise": False}, action_gain=0)),
    "own critic": (AISPPO, {}, network(enable_critic_lstm=True, n_lstm_layers=2, lstm_kwargs={"bias": False})),
    "two encoders": (AISPPO, {"observation_space": MIXED}, network(share_features_extractor=False)),
    "critic reads": (AISPPO, {}, network(shared_lstm=True, net_arch=[])),
    "memoryless critic": (AISPPO, {}, network(enable_critic_lstm=False, net_arch=[40, 7], activation_fn=nn.ReLU)),
    "gru": (AISPPO, {}, network(memory="gru", n_lstm_layers=2, lstm_hidden_size=50)),
    "mingru": (AISPPO, {}, network(memory="mingru", n_lstm_layers=2, lstm_hidden_size=50)),
    "no other loss": (AISPPO, {}, {"ais_coef": 0, "vf_coef": 0, "ent_coef": 0, "barrier_coef": 0}),
    "actor-critic": (AISActorCritic, {}, {}),
    "actor-critic, box": (AISActorCritic, {"action_space": ACTION_SPACES[2]}, {"stop_gradient": False}),
    "stop gradient": (AISActorCritic, {}, {"stop_gradient": True}),
    "monte carlo": (AISActorCritic, {}, {"monte_carlo": True}),
}


def trained(case, **options):
    algo, env, arguments = CASES[case]
    env = vec(Noise, 5, **env) if isinstance(env, dict) else vec(env, 5) if callable(env) else gym.make(env)
    model = small(algo, env, **SHORT | arguments | options)
    model.learn(2 * model.n_envs * model.n_steps)
    with th.no_grad():  # So that some ratios are clipped, and no gradient is 0 by the first weights
        for parameter in model.policy.parameters():
            parameter += 0.02 * th.randn_like(parameter)
    return model


def assert_same_gradient(model, batch, fused=True, make_learner=None, error=1e-3):
    results = {"auto": [], "reference": []}
    for backend, found in results.items():
        model.set_random_seed(1)
        learner = make_learner() if make_learner else model.make_learner()
        for logs in backends.select(model.policy, backend).make_steps(learner, SimpleNamespace(step=list))(
            Block.of(batch)
        ):
            assert (type(logs["loss"]) is float) == (fused and backend == "auto")
            grads = {name: part.grad.clone() for name, part in model.policy.named_parameters() if part.grad is not None}
            found.append(({name: float(value) for name, value in logs.items()}, grads))
    assert len(found) == len(Block.of(batch).edges) - 1
    for (logs, grads), (plain_logs, plain_grads) in zip(*results.values(), strict=True):
        assert logs == pytest.approx(plain_logs, rel=1e-4, abs=1e-5) and grads.keys() == plain_grads.keys()
        for name, grad in plain_grads.items():
            assert (grads[name] - grad).norm() <= error * grad.norm() + 1e-6, name


@pytest.mark.parametrize("case", CASES)
def test_the_gradient(case):
    model = trained(case)
    block = next(model.rollout_buffer.epochs(10 * model.n_envs, 2, np.random.default_rng(0), model.device))
    assert len(block.edges) > 3
    assert_same_gradient(model, block)


@pytest.mark.parametrize("case", CASES)
def test_the_step(case):
    model = trained(case)
    policy, buffer = model.policy, model.rollout_buffer
    ours, plain = cpu.make_actor(policy, np.random.default_rng(0), None), reference.Actor(policy)
    assert type(ours) is TapeActor and bool(ours.networks.in_torch) == (case == "other encoder")
    backends.select(policy, "reference")
    state = expected = buffer.states[1]
    for step in range(8, 20):
        arrays = buffer.observations_at(step * model.n_envs + np.arange(model.n_envs))
        given = buffer.episode_starts[step], buffer.fields.get("action_masks", [None] * 20)[step]
        choices, state = ours.act(arrays, state, *given)
        _, expected = plain.act(arrays, expected, *given, choices)
        np.testing.assert_allclose(state, expected, atol=1e-4)
    np.testing.assert_allclose(ours.estimates(), plain.estimates(), atol=1e-4, rtol=1e-4)
    np.testing.assert_allclose(ours.values(arrays, state), plain.values(arrays, state), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_predict_on_a_large_batch(case):
    model, rows = trained(case), np.arange(130) % 20
    policy, buffer, results = model.policy, model.rollout_buffer, []
    observations, masks = policy.layout.join(buffer.observations_at(rows)), buffer.fields.get("action_masks")
    state = (np.random.default_rng(0).normal(0, 0.3, (130, sum(policy.state_sizes))).astype(np.float32),)
    policy.action_net.weight.data.normal_(0, 0.3)
    for backend in ("auto", "reference"):
        assert bool(backends.select(policy, backend).make_answerer(policy)) == (backend == "auto")
        th.manual_seed(0)
        given = observations, state, rows == 3
        allowed = None if masks is None else buffer.take(masks, rows)
        results.append([policy.predict(*given, deterministic, allowed) for deterministic in (True, False)])
    th.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("case", ["several choices", "few ids"])
def test_a_batch_of_many_slabs(case):
    model = trained(case, n_steps=700, bptt_steps=30, transition_share=0.1, n_epochs=1)
    assert_same_gradient(model, whole_batch(model))


@pytest.mark.skipif(not product.FAST_BFLOAT16, reason="This CPU rounds no gradient")
@pytest.mark.parametrize("case", ["default", "minigrid", "colour image", "gru"])
def test_a_rounded_gradient_is_within_a_percent_or_two(case, monkeypatch):
    monkeypatch.setattr(product, "FAST_BFLOAT16", True)
    sizes = {"lstm_hidden_size": 131, "ais_hidden_size": 128}
    model = trained(case, n_steps=70, policy_kwargs=CASES[case][2].get("policy_kwargs", {}) | sizes)
    assert_same_gradient(model, whole_batch(model), error=0.02)


@pytest.mark.parametrize("known", [0, 0.5])
def test_the_ais_loss_alone_on_a_bare_batch_with_holes(known):
    model = trained("several choices")
    batch = whole_batch(model)
    valid, followed = (th.rand(batch.rewards.shape) < share for share in (0.6, known))
    batch = replace(batch, state=None, starts=None, extras={}, valid=valid, followed=followed)
    assert_same_gradient(model, batch, make_learner=lambda: Learner(model.policy))


def hook(policy):
    policy.action_net.register_forward_hook(lambda _, __, output: 2 * output)


def tie(policy):
    policy.mlp_extractor.value_net[0].weight = policy.mlp_extractor.policy_net[0].weight


def move(policy):
    policy.action_net.weight.data = 3 * policy.action_net.weight.data


@pytest.mark.parametrize(
    ("change", "fused"),
    [
        (move, True),
        (lambda policy: policy.ais.requires_grad_(False), True),
        (lambda policy: policy.ais.generator.encoder.requires_grad_(False), True),
        (lambda policy: policy.ais.generator.memory.requires_grad_(False), True),
        (lambda policy: setattr(policy.ais.generator, "action_gain", 2.0), True),
        (lambda policy: policy.ais.generator.encoder.register_forward_hook(lambda _, __, output: output / 2), True),
        (hook, False),
        (tie, False),
        (lambda policy: policy.value_net.weight.register_hook(lambda grad: 2 * grad), False),
        (lambda policy: setattr(policy.value_net, "forward", lambda x: x @ policy.value_net.weight.T), False),
        (lambda policy: policy.mlp_extractor.policy_net.append(nn.ELU()), False),
        (lambda policy: nn.utils.parametrizations.weight_norm(policy.action_net), False),
    ],
)
@pytest.mark.parametrize("case", ["default", "few ids, own critic"])
def test_a_change_after_the_recording_is_honoured(case, change, fused):
    model = trained(case)
    change(model.policy)
    model.policy.make_optimizer(list(model.policy.parameters()), 1e-3)
    assert_same_gradient(model, whole_batch(model), fused)


@pytest.mark.parametrize("case", ["box", "gru", "several choices", "actor-critic"])
def test_no_tape_is_made_for_a_parameter_of_the_wrong_size(case):
    model = trained(case)
    for name, parameter in model.policy.named_parameters():
        whole, parameter.data = parameter.data, parameter.data[1:].clone()
        learner = model.make_learner()
        with pytest.raises(UnsupportedError):
            Loss(learner, learner.objective.weights() | learner.ais_weights(), 64)
            pytest.fail(name)
        parameter.data = whole


def send_away(policy):
    """Move each tensor, as sending it to another process does, and spoil the memory that it has left."""
    for tensor in (*policy.parameters(), *policy.buffers(), *(part.grad for part in policy.parameters())):
        if tensor is not None:
            old, tensor.data = tensor.data, tensor.data.clone()
            old.zero_()


class EachStep(BaseCallback):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def _on_step(self):
        if self.n_calls % 7 == 3:
            self.function(self.model.policy)
        return True


@pytest.mark.parametrize("change", [send_away, lambda policy: policy.share_memory()])
def test_tensors_may_move_at_any_time(change):
    def run(change):
        th.manual_seed(0)
        model = trained("default")
        model.learn(200, EachStep(change), reset_num_timesteps=False)
        batches = model.rollout_buffer.minibatches(30, np.random.default_rng(0), model.device)
        model.make_learner().train(((change(model.policy), batch)[1] for batch in batches), observe=False)
        return weights(model)

    assert th.equal(run(change), run(lambda _: None))


def test_weights_that_a_callback_changes_count_from_the_next_step():
    model = trained("default")
    model.learn(1, EachStep(lambda policy: [nn.init.zeros_(part) for part in policy.value_net.parameters()]))
    assert model.rollout_buffer.values[:3].all() and not model.rollout_buffer.values[3:].any()


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_everything_learns_with_gradients_turned_off_or_else_says_why(backend):
    model = trained("image", backend=backend)
    before = copy.deepcopy(model.policy.state_dict())
    with th.no_grad():
        model.learn(1)
    assert not any(th.equal(part, before[name]) for name, part in model.policy.named_parameters() if "cnn" in name)
    model.policy.load_state_dict(before, assign=True)
    with pytest.raises(ValueError, match="no longer the policy's"):
        model.learn(1)


@pytest.mark.parametrize(
    ("field", "change", "message"),
    [
        ("action_masks", lambda masks: masks.float(), "action_masks must be booleans"),
        ("action_masks", lambda masks: masks.roll(1, 0), "action_masks rules out"),
        ("state", lambda state: state[:, 1:], "state is torch.float32 of shape"),
        ("reward_targets", lambda rewards: rewards[..., None], "reward_targets has shape"),
        ("next_observations", lambda ids: ids + 1, "outside its space"),
    ],
)
def test_a_field_that_does_not_fit_is_refused(field, change, message):
    model = trained("few ids" if field == "next_observations" else "masks")
    batch = whole_batch(model)
    Learner(model.policy).train([batch])
    with pytest.raises(ValueError, match=message):
        Learner(model.policy).train([replace(batch, **{field: change(getattr(batch, field))})])


def test_copies_do_not_share_tapes():
    model = trained("default")
    original, batch = model.policy, whole_batch(model)
    for twin in (copy.deepcopy(original.ais), pickle.loads(pickle.dumps(original.ais))):
        assert not any(vars(module).get("_shelf") for module in twin.modules())
    model.policy = copy.deepcopy(original)
    move(model.policy)
    assert_same_gradient(model, batch)


def test_an_id_out_of_range_is_refused():
    model = trained("ids alone")
    batch = whole_batch(model)
    for stray in (-2, 4, 2**40):
        batch.observations[3, 2, 1] = stray
        with pytest.raises(ValueError, match="Entry 1 of the observation is outside its space"):
            model.make_learner().train([batch], observe=False)
    assert_same_gradient(model, whole_batch(model))


@pytest.mark.parametrize("action_space", [ACTION_SPACES[0], *ACTION_SPACES[2:]])
def test_actions_follow_sb3s_distribution(action_space):
    env = Noise(action_space=action_space)
    policy = small(AISPPO, env, policy_kwargs={"log_std_init": -0.5}).policy
    policy.action_net.weight.data.normal_(0, 0.3)
    arrays, state = {None: np.tile(env.reset(seed=0)[0], (8000, 1))}, policy.initial_state(8000)
    z = policy.step(policy.ais.tensors(arrays), state)[0].z
    law, _ = policy.get_distribution(policy.ais.tensors(arrays), state, th.zeros(8000))
    sampled = law.sample().float()
    for backend in (cpu, reference):
        actor = backend.make_actor(policy, np.random.default_rng(0), None)
        actions = th.as_tensor(actor.act(arrays, state.numpy(), np.zeros(8000, bool), None)[0])
        shown = policy.actions.in_env_units(actions).float()
        th.testing.assert_close(th.std_mean(shown, 0), th.std_mean(sampled, 0), rtol=0, atol=0.06)
        th.testing.assert_close(policy.score(z, actions)[:2], (law.log_prob(shown), law.entropy()))


def test_on_a_cpu_without_vector_extensions():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "several or gru"]
    result = subprocess.run(command, env=os.environ | {"NUMBA_CPU_NAME": "generic"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
