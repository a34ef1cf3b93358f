import json

import numpy as np
import pytest
import torch as th
from pytest import approx
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ais import AISPPO, AISActorCritic, tabular as tb
from sb3_ais.analysis import certify
from sb3_ais.envs import FiniteEnv, PreviousReward, batch_finite
from tests.tabular.random_models import random_pomdp
from tests.toys import SEED

TIGER = "sb3_ais/Tiger-v0"
SMALL = {"lstm_hidden_size": 16, "net_arch": [16]}


def test_a_trained_tiger_agent_is_certified_and_an_untrained_one_is_not():
    agent = AISPPO(
        "MlpLstmPolicy",
        batch_finite(make_vec_env(TIGER, 128, seed=SEED)),
        learning_rate=LinearSchedule(0.02, 0, 1),
        n_steps=16,
        batch_size=1024,
        n_epochs=2,
        gamma=0.8,
        gae_lambda=0,
        ent_coef=0.03,
        vf_coef=3,
        ais_coef=10,
        transition_share=1,
        policy_kwargs=SMALL | {"ais_hidden_size": 16, "features_extractor_kwargs": {"features_dim": 16}},
        seed=SEED,
    )
    before, after = certify(agent, episodes=100), certify(agent.learn(700_000))
    assert before.controller_gap > 30
    assert before.agent_gap.low > 500
    assert after.controller_gap < 3
    assert after.controller_value <= 19.371369 <= after.optimum.high
    assert after.value.high - after.value.low < 1.5
    assert before.errors is None
    assert after.errors.typical.epsilon < 1
    assert "Epsilon (reward)      at least" in str(after)
    assert json.loads(json.dumps(after.to_dict()))["guarantees"]["controller_gap"] == after.controller_gap


def sharpened(agent):
    """Make an untrained agent's actions depend on its history."""
    with th.no_grad():
        for parameter in agent.policy.parameters():
            parameter.normal_(std=0.7)
    return agent


def played_value(agent, env, discount):
    """The mean discounted return through the real env and ``predict``, with its standard error."""
    returns = []
    for _ in range(5):
        obs, state, total, going = env.reset(), None, 0, True
        for step in range(12):
            action, state = agent.predict(obs, state, np.full(env.num_envs, step == 0))
            obs, reward, done, _ = env.step(action)
            total, going = total + discount**step * reward * going, going & ~done
        returns.extend(total)
    return float(np.mean(returns)), float(np.std(returns)) / len(returns) ** 0.5


@pytest.mark.parametrize(
    ("algorithm", "seed", "sees_rewards", "normalised"),
    [
        (AISPPO, 3, False, False),
        (AISActorCritic, 2, True, False),
        (AISPPO, 7, True, True),
        (RecurrentPPO, 6, False, False),
        (PPO, 11, True, False),
    ],
)
def test_the_estimate_agrees_with_playing_the_env(algorithm, seed, sees_rewards, normalised):
    model = random_pomdp(seed)
    env = make_vec_env(lambda: FiniteEnv(model), 500, seed=0, wrapper_class=PreviousReward if sees_rewards else None)
    env = batch_finite(env)
    if normalised:
        env = VecNormalize(env, training=False, norm_reward=False, norm_obs_keys=["previous_reward"])
        env.obs_rms["previous_reward"].mean += 3
    policy = ("MultiInput" if sees_rewards else "Mlp") + ("Policy" if algorithm is PPO else "LstmPolicy")
    kwargs = {} if algorithm is PPO else SMALL | {"n_lstm_layers": 2}
    agent = sharpened(algorithm(policy, env, n_steps=16, batch_size=100, policy_kwargs=kwargs, seed=0))
    certificate = certify(agent, episodes=2000, max_nodes=20, precision=0.01)
    played, error = played_value(agent, env, model.discount)
    assert certificate.value.mean == approx(played, abs=3 * error + certificate.value.high - certificate.value.mean)
    assert certificate.controller.value(certificate.model) == approx(certificate.controller_value)
    assert certificate.has_heads == (algorithm in (AISPPO, AISActorCritic))


def test_the_interval_covers_an_exact_value():
    agent = sharpened(PPO("MlpPolicy", "sb3_ais/CheeseMaze-v0", seed=0))
    model = tb.cheese_maze()
    probs = agent.policy.get_distribution(th.arange(7)).distribution.probs.detach().double().numpy()
    exact = tb.Controller(tb.Memory.window(model, 1), probs).value(model)
    estimates = [certify(agent, episodes=100, seed=seed).value for seed in range(20)]
    assert sum(estimate.low <= exact <= estimate.high for estimate in estimates) >= 19
    greedy = certify(agent, deterministic=True)
    assert greedy.controller_value == approx(tb.Controller(tb.Memory.window(model, 1), probs.argmax(1)).value(model))
    assert greedy.value.mean == approx(greedy.controller_value, abs=greedy.value.high - greedy.value.low)


def test_an_agent_that_sees_rewards_meets_a_higher_optimum():
    # Guess a fixed coin, and learn of it only by being paid.
    model = tb.POMDP([np.eye(2)] * 2, np.ones((2, 2, 1)), np.eye(2), 0.5)
    for env, optimum in ((FiniteEnv(model), 1.0), (PreviousReward(FiniteEnv(model)), 1.5)):
        certificate = certify(AISPPO("MlpLstmPolicy", env, policy_kwargs=SMALL, seed=0), episodes=10)
        assert certificate.optimum == approx((optimum, optimum), abs=1e-3)


def test_heads_that_predict_nothing_have_known_errors():
    agent = AISPPO("MlpLstmPolicy", TIGER, policy_kwargs=SMALL, seed=0)
    agent.policy.ais.heads.trained[:] = 1
    with th.no_grad():
        for parameter in [*agent.policy.ais.heads.parameters(), *agent.policy.action_net.parameters()]:
            parameter.zero_()
    # It always listens, so it grows certain: the wrong door pays -100, and a sound has probability 0.85.
    errors = certify(agent, episodes=10, deterministic=True, max_nodes=2).errors
    assert (errors.worst.epsilon, errors.worst.delta, errors.typical.epsilon) == approx((100, 0.7, 1))


@pytest.mark.parametrize(("ais_lambda", "head", "error"), [(1, "transition", "delta"), (0, "reward", "epsilon")])
def test_a_head_that_was_not_trained_is_not_measured(ais_lambda, head, error):
    agent = AISPPO("MlpLstmPolicy", TIGER, n_steps=32, ais_lambda=ais_lambda, policy_kwargs=SMALL, seed=0).learn(32)
    certificate = certify(agent, episodes=5, max_nodes=2)
    errors = certificate.to_dict()["estimates"]["errors"]
    assert [name for name, value in errors["worst"].items() if value is None] == [error]
    assert errors["typical"][error] is errors["loss_bound"] is None
    assert f"the {head} head was not trained" in str(certificate)
    assert "alpha" not in str(certificate)


def test_epsilon_is_in_the_units_of_the_env(tmp_path):
    model = tb.POMDP(np.ones((2, 1, 1)), np.ones((2, 1, 1)), [[100], [80]], 0.5)
    env = VecNormalize(make_vec_env(lambda: FiniteEnv(model), 8), norm_obs=False)
    agent = AISPPO("MlpLstmPolicy", env, learning_rate=0.01, n_steps=16, policy_kwargs=SMALL, seed=SEED).learn(3000)
    agent.save(tmp_path / "agent")
    for each in (agent, AISPPO.load(tmp_path / "agent")):
        assert certify(each, model, episodes=5, max_nodes=2).errors.typical.epsilon < 10


@pytest.mark.parametrize("algorithm", [AISPPO, RecurrentPPO])
def test_the_statistics_of_training_are_used_or_asked_for(algorithm, tmp_path):
    model = random_pomdp(7)
    env = make_vec_env(lambda: FiniteEnv(model), 500, seed=0, wrapper_class=PreviousReward)
    env = inner = VecNormalize(batch_finite(env), False, norm_reward=False, norm_obs_keys=["previous_reward"])
    inner.obs_rms["previous_reward"].mean += 3
    env = VecNormalize(env, False, norm_reward=False, norm_obs_keys=["previous_reward"])
    env.obs_rms["previous_reward"].var *= 0.1
    agent = algorithm("MultiInputLstmPolicy", env, n_steps=2, batch_size=1000, n_epochs=1, policy_kwargs=SMALL, seed=0)
    sharpened(agent.learn(1)).save(tmp_path / "agent")
    loaded = algorithm.load(tmp_path / "agent")

    def value(*args, **kwargs):
        return certify(*args, episodes=2000, max_nodes=2, precision=0.1, **kwargs).value.mean

    played, error = played_value(agent, env, model.discount)
    expected = value(agent, model)
    assert expected == approx(played, abs=4 * error)
    assert value(loaded, env) == approx(expected, abs=1e-4)
    assert value(loaded, model, normaliser=inner) != approx(expected, abs=1e-3)
    if algorithm is AISPPO:
        assert value(loaded, model) == approx(expected, abs=1e-4)
    else:
        with pytest.raises(ValueError, match="pass that as `normaliser`"):
            value(loaded, model)


def test_the_report_leads_with_the_agent_and_offers_its_controller():
    # The agent leans to the paying action, and its controller always takes it.
    model = tb.POMDP(np.ones((2, 1, 1)), np.ones((2, 1, 1)), [[1], [0]], 0.5)
    agent = PPO("MlpPolicy", FiniteEnv(model), policy_kwargs={"net_arch": []})
    agent.policy.action_net.weight.data = th.tensor([[0.6], [0.4]]).log()
    certificate = certify(agent)
    assert (*certificate.agent_gap, certificate.controller_gap) == approx((0.8, 0.8, 0), abs=0.01)
    first = next(line for line in str(certificate).splitlines() if line.startswith(" "))
    assert first.split()[:2] == ["Agent's", "loss"]
    assert "deploy it" in str(certificate)
    agent.policy.action_net.weight.data = th.tensor([[0.4], [0.6]]).log()
    assert "worse than the agent" in str(certify(agent))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("sb3_ais/CheeseMaze-v0", "does not fit"),
        ("CartPole-v1", "not a FiniteEnv"),
        ("no-such-thing", "neither a file nor"),
        (tb.tiger().with_discount(1), "discount is 1"),
        (tb.tiger().with_discount(0.99999), "100,000 steps ahead"),
    ],
)
def test_bad_models_are_named(model, message):
    with pytest.raises(ValueError, match=message):
        certify(PPO("MlpPolicy", TIGER), model)


def test_the_largest_discount_is_the_one_in_the_manual():
    def certify_at(discount):
        # Every episode ends at once, so the horizon costs no time.
        model = tb.POMDP([[[0, 1], [0, 1]]], [[[1], [1]]], [[1, 0]], discount, terminal=[1])
        return certify(PPO("MlpPolicy", FiniteEnv(model)), episodes=2)

    assert certify_at(1 - 1 / 15_000).value.mean == approx(1)
    with pytest.raises(ValueError, match="15,001 steps ahead"):
        certify_at(1 - 1 / 15_001)


def test_an_agent_without_an_actor_is_refused():
    with pytest.raises(ValueError, match="actor-critic"):
        certify(DQN("MlpPolicy", TIGER, buffer_size=10))
