import warnings

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ais import AISPPO
from tests.toys import ACTION_SPACES, Noise, small, vec, weights


def test_an_episode_start_resets_only_its_own_row(algo):
    model, observation = small(algo, Noise()), np.ones((2, 3), np.float32)
    _, fresh = model.predict(observation, deterministic=True)
    _, carried = model.predict(observation, fresh, deterministic=True)
    _, mixed = model.predict(observation, fresh, np.array([True, False]), deterministic=True)
    np.testing.assert_array_equal(mixed[0], [fresh[0][0], carried[0][1]])
    assert not np.allclose(fresh, carried)


def test_shapes(algo):
    model = small(algo, Noise(), policy_kwargs={"n_lstm_layers": 2})
    action, state = model.predict(np.zeros(3))
    assert action.shape == () and model.predict(np.zeros((4, 3)))[0].shape == (4,)
    h, c = model.policy.memory_state(state)
    assert h.shape == c.shape == (2, 1, 16) and (abs(h) <= abs(c)).all()
    with pytest.raises(ValueError, match=r"shape \(1, 74\).*shape \(4, 74\)"):
        model.predict(np.zeros((4, 3)), state)
    with pytest.raises(ValueError, match=r"\(2, 1, 16\), \(2, 1, 16\)"):
        model.predict(np.zeros(3), (h, c))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros(4),), r"shape \(4,\); expected \(3,\)"),
        ((np.full(3, np.nan),), "observation is NaN"),
        (((np.zeros(3), {}),), "pass the observation"),
        ((np.zeros((2, 3)), None, [True]), "episode_start has shape"),
        ((np.zeros(3), None, None, False, [True, True]), "masks have shape"),
        ((np.zeros(3), None, None, False, [False] * 3), "rules out every action"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        small(AISPPO, Noise()).predict(*arguments)


def test_a_loop_without_a_state_warns_once(algo):
    model = small(algo, Noise())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(10):
            evaluate_policy(model, vec(Noise, 1, lengths=(1, 1)), 1)
        assert not caught
        for _ in range(30):
            model.predict(np.zeros(3))
    assert len(caught) == 1 and "no memory" in str(caught[0].message)


@pytest.mark.parametrize(
    "options",
    [{}, {"policy_kwargs": {"memory": "gru", "n_lstm_layers": 2, "lstm_kwargs": {"dropout": 0.3}}}, {"use_sde": True}],
)
def test_evaluation_does_not_change_training(algo, options):
    def train(evaluate, seed=0):
        env, other = (vec(Noise, n, action_space=ACTION_SPACES[2]) for n in (2, 1))
        callback = EvalCallback(other, eval_freq=7, deterministic=False, verbose=0) if evaluate else None
        return weights(small(algo, env, seed=seed, **options).learn(96, callback))

    assert th.equal(train(False), train(True)) and not th.equal(train(False), train(False, seed=1))


def test_the_policys_methods_agree(algo, seeded):
    policy = small(algo, Noise(), policy_kwargs={"enable_critic_lstm": True}).policy
    policy.action_net.weight.data.normal_()
    assert policy.extract_features(th.ones(2, 3)).shape == (2, 128)
    observations, starts = th.randn(2, 6, 3), (th.rand(2, 6) < 0.3).float()
    state, steps = (policy.initial_state(2),), []
    for observation, start in zip(observations.unbind(1), starts.unbind(1), strict=True):
        law, proposed = policy.get_distribution(observation, state, start)
        expected_values = policy.predict_values(observation, state, start)
        actions, values, log_probs, state = policy(observation, state, start)
        th.testing.assert_close((values, log_probs), (expected_values, law.log_prob(actions)))
        np.testing.assert_allclose(policy.with_action(proposed, actions)[0], state[0].detach())
        steps.append((actions, values, log_probs, law.entropy()))
    actions, *expected = (th.stack(parts, 1).flatten(0, 1) for parts in zip(*steps, strict=True))
    found = policy.evaluate_actions(observations.flatten(0, 1), actions, (policy.initial_state(2),), starts.flatten())
    th.testing.assert_close(list(found), expected, rtol=1e-4, atol=1e-4)


def test_torchs_thread_count_is_restored():
    before = th.get_num_threads()
    th.set_num_threads(2)
    try:
        inside = set()
        model = small(AISPPO, Noise()).learn(16, lambda *_: inside.add(th.get_num_threads()) or True)
        model.predict(np.zeros(3))
        assert inside == {1} and th.get_num_threads() == 2
    finally:
        th.set_num_threads(before)
