"""What the losses are given to learn from."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_ais import AISPPO, AISActorCritic
from sb3_ais.analysis import inspect
from sb3_ais.data.rollout import Rollout
from sb3_ais.layout import Layout
from tests.toys import AfterRollout, Counter, Noise, frozen, logged, small, vec


def hand_made_buffer():
    """Four steps. The episode is cut off after the second, whose successor is worth 10; the last one's is worth 20."""
    buffer = Rollout(Layout(spaces.Discrete(2)), 4, 1, 4, 1)
    buffer.rewards[:, 0], buffer.values[:, 0], buffer.dones[1] = [1, 2, 3, 4], [5, 6, 7, 8], True
    return buffer, np.array([[0.0], [10], [0], [20]])


def test_ppo_returns_and_advantages_by_hand():
    buffer, bootstraps = hand_made_buffer()
    small(AISPPO, Counter(), gamma=0.5, gae_lambda=0.5)._fill_targets(buffer, buffer.values, bootstraps)
    # TD errors: 1 + 3 - 5, 2 + 5 - 6, 3 + 4 - 7, 4 + 10 - 8. Each advantage adds a quarter of the next in its episode.
    np.testing.assert_allclose(buffer.advantages[:, 0], [-1 + 1 / 4, 1, 0 + 6 / 4, 6])
    np.testing.assert_allclose(buffer.returns[:, 0], [4.25, 7, 8.5, 14])


@pytest.mark.parametrize(
    ("options", "returns", "advantages"),
    [
        ({"gae_lambda": 0.0}, [1 + 4 / 2, 7, 3 + 12 / 2, 14], [2 - 5, 4 - 6, 8 - 7, 12 - 8]),
        ({"gae_lambda": 0.5}, [1 + 11 / 4, 7, 3 + 26 / 4, 14], [5.75 / 2 - 5, 11 / 2 - 6, 17.5 / 2 - 7, 26 / 2 - 8]),
        ({"monte_carlo": True}, [2, 2, 5, 4], [2, 2, 5, 4]),
    ],
)
def test_actor_critic_returns_and_advantages_by_hand(options, returns, advantages):
    buffer, bootstraps = hand_made_buffer()
    action_values = np.array([[2.0], [4], [8], [12]])
    small(AISActorCritic, Counter(), gamma=0.5, **options)._fill_targets(buffer, action_values, bootstraps)
    np.testing.assert_allclose(buffer.returns[:, 0], returns)
    np.testing.assert_allclose(buffer.advantages[:, 0], advantages)


@pytest.mark.parametrize("terminated", [False, True])
@pytest.mark.parametrize("options", [{}, {"enable_critic_lstm": True}])
def test_only_a_time_out_bootstraps_and_from_its_own_episode(algo, terminated, options):
    model = small(algo, Counter(terminated), policy_kwargs=options, gamma=0.9, **frozen(algo)).learn(16)
    buffer, state = model.rollout_buffer, None
    assert (buffer.reward_targets == 1).all() and (buffer.rewards == 1).all()
    for observation in range(5):
        state = inspect(model, observation, state, action=buffer.actions[5 + observation]).state
    value = inspect(model, 5, state).value[0]
    assert abs(value) > 1e-3
    assert buffer.returns[9, 0] == pytest.approx(1 if terminated else 1 + 0.9 * value, abs=1e-5)


def test_next_observations_are_the_terminal_ones_and_cover_the_last_step(algo):
    buffer = small(algo, Counter(), n_steps=12).learn(12).rollout_buffer
    assert buffer.next_observations_at(np.arange(12))[None].tolist() == [1, 2, 3, 4, 5, 1, 2, 3, 4, 5, 1, 2]


def test_inspect_gives_the_rollouts_values_and_probabilities_across_rollouts(algo):
    carried = [None]

    def replay(model):
        buffer = model.rollout_buffer
        for step in range(16):
            seen = inspect(
                model, buffer.observations[step], carried[0], buffer.episode_starts[step], buffer.actions[step]
            )
            np.testing.assert_allclose(seen.value, buffer.values[step], atol=1e-4)
            taken = seen.action_probs[np.arange(3), buffer.actions[step]]
            np.testing.assert_allclose(np.log(taken), buffer.log_probs[step], atol=1e-4)
            carried[0] = seen.state

    model = small(algo, vec(Noise, 3, lengths=(10, 40)), **frozen(algo))
    model.policy.action_net.weight.data.normal_(0, 0.3)
    model.learn(3 * 48, AfterRollout(replay))
    assert carried[0] is not None and not model.rollout_buffer.episode_starts[0].all()


@pytest.mark.parametrize(("n_steps", "batch_size"), [(16, 32), (18, 7), (64, None)])
def test_no_gradient_reaches_past_the_backpropagation_length(algo, n_steps, batch_size):
    model = small(algo, vec(Noise, 2, lengths=(500, 500)), n_steps=n_steps, batch_size=batch_size, bptt_steps=4).learn(
        1
    )
    buffer, covered = model.rollout_buffer, []
    buffer.returns[:] = np.arange(2 * n_steps).reshape(n_steps, 2)  # Each step's row
    for batch in buffer.minibatches(model.batch_size, np.random.default_rng(0), model.device):
        rows = batch.steps(batch.extras["returns"]).long().numpy()
        covered += rows.tolist()
        batch.observations.requires_grad_()
        model.policy.unroll(batch).z[-1, ::2].sum().backward()
        reached = set(rows[batch.steps(batch.observations.grad).any(1)] // 2)
        assert reached == set(range(rows[-1] // 2 // 4 * 4, rows[-1] // 2 + 1))
    assert sorted(covered) == list(range(2 * n_steps))


def test_batch_size_counts_transitions():
    model = small(AISPPO, vec(Noise, 4), n_steps=128, batch_size=64).learn(1)
    batches = model.rollout_buffer.minibatches(64, np.random.default_rng(0), model.device)
    assert [batch.rewards.numel() for batch in batches] == [64] * 8


def test_a_hook_on_the_optimiser_sees_every_step():
    model, steps = small(AISPPO, Noise(), batch_size=8, n_epochs=3), []
    model.policy.optimizer.register_step_post_hook(lambda *_: steps.append(1))
    model.learn(16)
    assert len(steps) == 6


def test_the_ais_loss_is_weighted_as_documented(algo):
    def losses(**options):
        model = small(algo, Noise(lengths=(50, 50)), batch_size=None, **frozen(algo), **options)
        model.policy.ais.heads.termination.bias.data.fill_(-30)  # Rightly sure that the episode goes on
        model.learn(16)
        return [logged(model, name) for name in ("loss", "ais_reward_loss", "ais_transition_loss")]

    without, *absent = losses(ais_coef=0)
    total, reward, transition = losses(ais_coef=3, ais_lambda=0.25, transition_share=1)
    assert absent == [None, None]
    assert total == pytest.approx(without + 3 * (0.25 * reward + 0.75 * transition), rel=1e-4)


def changed_parts(model):
    before = {name: value.clone() for name, value in model.policy.named_parameters()}
    model.learn(32)
    return {name.split(".")[0] for name, value in model.policy.named_parameters() if not th.equal(value, before[name])}


@pytest.mark.parametrize(
    ("rate", "parts"),
    [
        ("learning_rate", {"mlp_extractor", "action_net"}),
        ("critic_learning_rate", {"mlp_extractor", "value_net", "advantage_net"}),
        ("ais_learning_rate", {"ais"}),
    ],
)
def test_each_step_size_moves_its_own_networks(rate, parts):
    assert changed_parts(small(AISActorCritic, Noise(), **frozen(AISActorCritic) | {rate: lambda _: 0.01})) == parts


def test_the_published_set_up():
    def memory_gradient(**options):
        model = small(AISActorCritic, Noise(), max_grad_norm=np.inf, **frozen(AISActorCritic), **options).learn(16)
        return model.policy.features_extractor.memory.layers[0].weight.grad

    assert th.equal(*(memory_gradient(stop_gradient=True, vf_coef=coef, ent_coef=coef) for coef in (0, 9)))
    assert not th.equal(*(memory_gradient(vf_coef=coef, ent_coef=coef) for coef in (0, 9)))
    assert "value_net" not in changed_parts(small(AISActorCritic, Noise(), monte_carlo=True, stop_gradient=True))
