"""Each term of both objectives, and its gradient, against a calculation by hand."""

import math

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_ais import AISPPO, AISActorCritic
from sb3_ais.objectives.policy_gradient import Evaluation
from sb3_ais.training.return_scale import ReturnScale
from tests.toys import Noise, frozen, small, whole_loss


def objective(model, unit=1.0, **columns):
    """The two losses and the logs, and the gradient of the losses' sum by each column."""
    size = len(next(iter(columns.values())))
    tensors = {name: th.tensor(columns.get(name, [0.0] * size), requires_grad=True) for name in Evaluation._fields[:-1]}
    actor, critic, logs = model._objective().losses(Evaluation(**tensors, unit=unit))
    (actor + critic).backward()
    return (
        actor.item(),
        critic.item(),
        logs,
        {name: t.grad.tolist() for name, t in tensors.items() if t.grad is not None},
    )


def test_ppos_ratio_is_clipped_only_where_that_loses():
    ratios, advantages = [1.5, 1.5, 0.5, 0.5, 1.1], [2.0, -2.0, 3.0, -3.0, 1.0]
    log_probs = [math.log(0.4 * ratio) for ratio in ratios]
    model = small(AISPPO, Noise(), clip_range=0.2)
    actor, _, logs, grads = objective(
        model, log_probs=log_probs, old_log_probs=[math.log(0.4)] * 5, advantages=advantages
    )
    assert actor == pytest.approx(-(1.2 * 2 - 1.5 * 2 + 0.5 * 3 - 0.8 * 3 + 1.1) / 5, abs=1e-6)
    assert grads["log_probs"] == pytest.approx([0, 3 / 5, -1.5 / 5, 0, -1.1 / 5], abs=1e-6)
    assert logs["clip_fraction"] == 0.8


@pytest.mark.parametrize(
    ("limit", "errors", "moves"), [(None, [3, -4, -0.75], [1, 1, 1]), (5, [1.5, -1.5, -0.75], [0, 0, 1])]
)
def test_ppos_values_are_clipped_in_units_of_the_reward(limit, errors, moves):
    model = small(AISPPO, Noise(), clip_range_vf=limit)
    columns = {"values": [3.0, -2.0, 1.25], "old_values": [1.0, 1.0, 1.0], "returns": [0.0, 2.0, 2.0]}
    _, critic, _, grads = objective(model, unit=10.0, **columns)
    assert critic == pytest.approx(np.square(errors).mean())
    assert grads["values"] == pytest.approx(2 / 3 * np.multiply(errors, moves))


@pytest.mark.parametrize("monte_carlo", [False, True])
def test_the_actor_critics_losses(monte_carlo):
    columns = {"log_probs": [-1.0, -2.0], "old_log_probs": [-5.0, -5.0], "advantages": [3.0, -1.0]}
    columns |= {"values": [1.0, 2.0], "action_values": [4.0, 0.0], "returns": [2.0, 1.0]}
    actor, critic, _, grads = objective(small(AISActorCritic, Noise(), monte_carlo=monte_carlo), **columns)
    assert actor == (3 * 1 - 1 * 2) / 2 and grads["log_probs"] == [-1.5, 0.5]
    assert critic == (0 if monte_carlo else ((1 + 1) / 2 + (4 + 1) / 2) / 2)
    assert (grads.get("values"), grads.get("action_values")) == (
        (None, None) if monte_carlo else ([-0.5, 0.5], [1, -0.5])
    )


def constant(layer, values):
    layer.weight.data.zero_()
    layer.bias.data.copy_(th.tensor(values))


COEFS = {"ent_coef": 0.3, "vf_coef": 0.7, "ais_coef": 3, "ais_lambda": 0.25, "transition_share": 1}


def hand_made(algo, action_space, usual_spread=1, **options):
    """A model whose outputs are constants, with four steps in its buffer. The critic's unit is 10."""
    env = Noise(spaces.Discrete(2), action_space, lengths=(50, 50))
    model = small(algo, env, n_steps=4, normalize_value=False, **COEFS, **frozen(algo), **options).learn(4)
    policy, buffer, scaler = model.policy, model.rollout_buffer, model.policy.ais.heads.reward_standardiser
    policy.value_scale.fill_(10)
    model._advantage_scale = ReturnScale(square=(usual_spread / 10) ** 2)
    constant(policy.value_net, [0.5])
    constant(policy.ais.heads.reward[2], [1.0, *[0.0] * policy.actions.width])
    constant(policy.ais.heads.transition[2], np.log([0.2, 0.8]))
    constant(policy.ais.heads.termination, [-30.0])  # Rightly sure that the episode goes on
    scaler.mean.fill_(2), scaler.gain.fill_(0.5)
    buffer._observations[None][:, 0] = [0, 1, 1, 0, 1]
    buffer.reward_targets[:, 0], buffer.rewards[:, 0] = [2, 4, 6, 0], 99
    buffer.returns[:, 0], buffer.advantages[:, 0] = [5, 15, 25, -5], [7, 7, 7, 3]
    return model


#: The standardised rewards are 0, 1, 2 and -1, and the next observations 1, 1, 0 and 1.
AIS_TERMS = {"ais_reward_loss": (1 + 0 + 1 + 4) / 4, "ais_transition_loss": -(3 * math.log(0.8) + math.log(0.2)) / 4}


def check_terms(model, expected, barrier_coef=0.0):
    loss, logs = whole_loss(model)
    expected |= AIS_TERMS
    assert {name: logs[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-6)
    total = expected["policy_gradient_loss"] + 0.3 * expected["entropy_loss"] + 0.7 * expected["value_loss"] / 10**2
    total += barrier_coef * expected.get("barrier_loss", 0)
    total += 0.3 * expected["approx_kl"] * (isinstance(model, AISPPO) and model.normalize_advantage)
    total += 3 * (0.25 * expected["ais_reward_loss"] + 0.75 * expected["ais_transition_loss"])
    assert loss.item() == pytest.approx(total, rel=1e-4)


@pytest.mark.parametrize(
    ("normalize", "usual_spread", "advantages"),
    [(True, 1, [0.5, 0.5, 0.5, -1.5]), (True, 20, [0.1, 0.1, 0.1, -0.3]), (False, 20, [7, 7, 7, 3])],
)
def test_the_whole_loss_with_discrete_actions(algo, normalize, usual_spread, advantages):
    model = hand_made(algo, spaces.Discrete(3), usual_spread, barrier_coef=0.11, normalize_advantage=normalize)
    probs, buffer = np.array([0.5, 0.3, 0.2]), model.rollout_buffer
    constant(model.policy.action_net, np.log(probs))
    buffer.choices[:, 0], buffer.log_probs[:, 0] = [0, 1, 2, 0], np.log([0.25, 0.3, 0.4, 0.25])
    ratios = np.array([2, 1, 0.5, 2])
    value_loss = (0 + 10**2 + 20**2 + 10**2) / 4
    if algo is AISPPO:
        gains = [1.2, 1, 0.5, 2 if normalize else 1.2]
    else:
        constant(model.policy.advantage_net, [0.0, 1.0, -1.0])  # So Q is 5, 15, -5 and 5
        gains, value_loss = np.log([0.5, 0.3, 0.2, 0.5]), (value_loss + (0 + 0 + 30**2 + 10**2) / 4) / 2
    expected = {
        "policy_gradient_loss": -np.dot(gains, advantages) / 4,
        "value_loss": value_loss,
        "entropy_loss": np.dot(probs, np.log(probs)),
        "barrier_loss": -np.log(probs).mean(),
        "approx_kl": np.mean(ratios - 1 - np.log(ratios)),
    }
    check_terms(model, expected, barrier_coef=0.11)


def test_the_whole_loss_with_continuous_actions(algo):
    model = hand_made(algo, spaces.Box(0, 8, (1,)))
    policy, buffer = model.policy, model.rollout_buffer
    # In the env's units the mean is 5 and the deviation 2, and the actions are 5, 7, 3 and 9.
    constant(policy.action_net, [0.25])
    policy.log_std.data.fill_(math.log(0.5))
    buffer.choices[:, 0, 0] = [0.25, 0.75, -0.25, 1.25]
    buffer.log_probs[:, 0] = log_probs = -np.array([0, 1, 1, 4]) / 2 - math.log(2 * math.sqrt(2 * math.pi))
    if algo is AISActorCritic:
        constant(policy.advantage_net, [0.0])
    expected = {
        "policy_gradient_loss": 0 if algo is AISPPO else -np.dot(log_probs, [0.5, 0.5, 0.5, -1.5]) / 4,
        "value_loss": (0 + 10**2 + 20**2 + 10**2) / 4,
        "entropy_loss": -math.log(2 * math.sqrt(2 * math.pi * math.e)),
        "approx_kl": 0,
    }
    check_terms(model, expected)


def test_the_termination_loss_counts_beside_the_rewards(algo):
    model = hand_made(algo, spaces.Discrete(3))
    without, _ = whole_loss(model)
    constant(model.policy.ais.heads.termination, [math.log(0.1 / 0.9)])
    # The second step terminates. The third is cut short, which is no termination.
    model.rollout_buffer.dones[1:3], model.rollout_buffer.truncated[2] = True, True
    model.rollout_buffer._last_rows, model.rollout_buffer._last_observations = (
        np.array([1, 2]),
        {None: np.array([1, 0])},
    )
    loss, logs = whole_loss(model)
    expected = -(math.log(0.1) + 3 * math.log(0.9)) / 4
    assert logs["ais_termination_loss"] == pytest.approx(expected, rel=1e-5)
    model.policy.ais.heads.termination.weight.data.fill_(1)
    (batch,) = model.rollout_buffer.minibatches(4, np.random.default_rng(0), model.device)
    for read_out in (False, True):
        z = model.ais.unroll(batch)
        term = model.ais.loss_terms(batch, z, read_out=read_out)["ais_termination_loss"].value
        assert (th.autograd.grad(term, z, allow_unused=True)[0] is None) == read_out
    assert loss.item() - without.item() == pytest.approx(3 * 0.25 * expected, rel=1e-4)


def test_values_are_clipped_round_those_of_the_rollout():
    model = hand_made(AISPPO, spaces.Discrete(3), clip_range_vf=1)
    model.rollout_buffer.values[:, 0] = [5, 2, 8, 5.5]  # So the new value of 5 counts as 5, 3, 7 and 5
    _, logs = whole_loss(model)
    assert logs["value_loss"] == pytest.approx((0 + 12**2 + 18**2 + 10**2) / 4)


def test_the_gradient_is_clipped_to_its_largest_norm():
    options = {"optimizer_class": th.optim.SGD}
    model = small(
        AISPPO, Noise(), policy_kwargs=options, learning_rate=2, max_grad_norm=0.01, n_epochs=1, batch_size=None
    )
    before = th.nn.utils.parameters_to_vector(model.policy.parameters()).detach().clone()
    after = th.nn.utils.parameters_to_vector(model.learn(16).policy.parameters())
    assert (after - before).norm().item() == pytest.approx(0.02, rel=1e-2)
