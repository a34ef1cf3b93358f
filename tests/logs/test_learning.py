"""Fitting, imitating and learning offline."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ais import AIS, AISDQN, AISPPO, AISSAC, AISActorCritic, Episodes, estimate_value, record
from sb3_ais.algorithms.lessons import ReplayLesson, course_for
from sb3_ais.analysis import inspect
from sb3_ais.data.episodes import without_rewards
from sb3_ais.logs.summaries import summarise
from sb3_ais.training.course import Course
from tests.backends.test_tapes import assert_same_gradient
from tests.toys import (
    ACTION_SPACES,
    BOX,
    SEED,
    Aim,
    Counter,
    Cue,
    Masked,
    Noise,
    replaying,
    small,
    vec,
    weights,
)

SIZES = {"lstm_hidden_size": 16, "ais_hidden_size": 16, "features_extractor_kwargs": {"features_dim": 16}}


def build(algo, source, **options):
    return replaying(algo, source, **options) if algo in (AISSAC, AISDQN) else small(algo, source, **options)


def demonstrations(env, count):
    """The cue is named all through the episode."""
    return record(
        lambda _: env.action_space.sample() * 0 + ((120, 280) if type(env) is Aim else (0, 1))[env.cue],
        env,
        n_episodes=count,
        seed=SEED,
    )


@pytest.mark.parametrize("options", [{}, {"enable_critic_lstm": True}])
def test_playing_back_gives_the_states_of_acting(options):
    episodes = record(None, Noise(lengths=(1, 150)), 700, seed=0)
    model = small(AISPPO, episodes, policy_kwargs=options)
    course = course_for(model, episodes, 8)
    seen, rows = summarise(model.policy, course.log, 10**6), []
    observations, state = course.log.replay.arrays["observation", None][:, 0], None
    for row in range(200):
        insight = inspect(model, observations[row], state, [row in seen.starts], seen.actions[row])
        np.testing.assert_allclose(insight.z[0], seen.z[row], atol=1e-4)
        state = insight.state
    for runs in course.gathered(course.log.rows, 10, mixed=True):
        batch = course.sequences(runs)
        rows += batch.steps(batch.extras["rows"]).tolist()
        th.testing.assert_close(
            model.policy.unroll(batch).z, seen.z[batch.steps(batch.extras["rows"])], atol=1e-4, rtol=0
        )
    assert sorted(rows) == seen.steps.tolist()


@pytest.mark.parametrize("lengths", [(1, 1), (3, 12), (400, 400)])
def test_no_held_out_step_is_trained_on(lengths, monkeypatch):
    episodes, rows, sequences = (
        record(None, Noise(lengths=lengths), 400, seed=0),
        {True: set(), False: set()},
        Course.sequences,
    )

    def noting(course, runs):
        batch = sequences(course, runs)
        rows[th.is_grad_enabled()].update(() if course.forget else batch.steps(batch.extras["rows"]).tolist())
        return batch

    monkeypatch.setattr(Course, "sequences", noting)
    AIS(BOX, episodes.action_space, **SIZES).fit(episodes, 2000)
    assert not rows[True] & rows[False] and len(rows[True] | rows[False]) == 400 and 20 <= len(rows[False]) <= 80


def test_the_report_shows_where_memory_helps(seeded):
    episodes = record(None, Cue(2), 1500, seed=SEED)
    ais = AIS(episodes.observation_space, episodes.action_space, **SIZES).fit(
        episodes, 130_000, bptt_steps=8, seed=SEED
    )
    report = ais.report
    assert report.losses["reward"] < 0.3 * report.memoryless["reward"]
    assert report.memoryless["transition"] < 0.5 * report.untrained["transition"]
    assert ais.predicts_rewards and f"{report.memoryless['reward']:.3f}" in str(report)


@pytest.mark.parametrize("target", ["observation", "z"])
def test_with_no_rewards_it_claims_none(target):
    episodes = Episodes(without_rewards(record(None, Noise(), 100, seed=0)), BOX, ACTION_SPACES[0])
    ais = AIS(BOX, episodes.action_space, ais_target=target, **SIZES).fit(episodes, 500)
    assert (
        list(ais.report.losses) == ["transition"] and not ais.predicts_rewards and "raise max_steps" in str(ais.report)
    )
    for use in (AISDQN("MlpLstmPolicy", ais=ais).learn_offline, lambda logs: estimate_value(small(AISPPO, logs), logs)):
        with pytest.raises(ValueError, match="no rewards"):
            use(episodes)


def test_it_stops_on_noise_and_a_seed_repeats_it():
    episodes, found = record(None, Noise(spaces.Discrete(3)), 200, seed=0), []
    for _ in range(2):
        th.manual_seed(0)
        ais = AIS(episodes.observation_space, episodes.action_space, **SIZES)
        found.append(ais.fit(episodes, seed=1).report)
    assert found[0] == found[1] and found[0].steps < 100_000 and found[0].converged


@pytest.mark.parametrize(
    ("algo", "env"),
    [
        (AISPPO, Masked),
        (AISActorCritic, Aim),
        (AISDQN, lambda: Masked(ACTION_SPACES[4])),
        (AISSAC, lambda: Noise(BOX, ACTION_SPACES[3])),
    ],
)
def test_the_kernels_give_the_references_gradient(algo, env, seeded, exact):
    episodes = record(None, env(), 200, seed=0)
    model = build(algo, episodes)
    course = course_for(model, episodes, 8)
    lesson = ReplayLesson(model, course, 0.7, True) if algo in (AISSAC, AISDQN) else model._imitation(course)
    with th.no_grad():
        for parameter in model.policy.parameters():
            parameter += 0.05 * th.randn_like(parameter)
    assert "cloning_loss" in lesson.learner().objective.weights()
    block = lesson.block(next(course.gathered(course.log.rows, 12)), 3)
    assert_same_gradient(model, block, make_learner=lesson.learner)


@pytest.mark.parametrize(("algo", "task"), [(AISPPO, Aim), (AISActorCritic, Cue), (AISDQN, Cue), (AISSAC, Aim)])
def test_all_four_imitate_with_memory_and_learn_on(algo, task, tmp_path):
    env = task(2)
    episodes = without_rewards(demonstrations(env, 100))
    for episode in episodes:  # Or the previous action would give the cue away
        episode["actions"][:2] = episodes[0]["actions"][0]
    model = build(algo, Episodes(episodes, env.observation_space, env.action_space)).imitate(episodes, 30_000)
    model.save(tmp_path / "clone")
    model = algo.load(tmp_path / "clone", vec(task, 2, delay=2))
    assert evaluate_policy(model, model.env, 30)[0] == 1 and model.num_timesteps == 0
    before = weights(model)
    assert not weights(model.learn(48)).equal(before)


@pytest.mark.parametrize(("algo", "task"), [(AISDQN, Cue), (AISSAC, Aim)])
def test_offline_they_beat_random_logs_and_know_it(algo, task):
    env = vec(task, 4, delay=2, reward=1e3)
    episodes = record(None, env, 1500, seed=SEED)
    model = replaying(algo, episodes, learning_rate=0.005, gamma=0.9, batch_size=64)
    if algo is AISDQN:  # With a Box the estimate needs a trained z
        assert estimate_value(model, episodes) == pytest.approx(0.81 * evaluate_policy(model, env, 100)[0], abs=200)
    model.learn_offline(episodes, 600, caution=0.2)
    assert evaluate_policy(model, env, 40)[0] > 900
    assert estimate_value(model, episodes) == pytest.approx(810, rel=0.2)


@pytest.mark.parametrize(("terminated", "gamma", "value"), [(True, 0.5, 1.9375), (True, 1, 5), (False, 0.5, 2)])
def test_an_estimate_stops_at_a_termination_and_not_at_a_cut(terminated, gamma, value):
    episodes = record(None, Counter(terminated), 2000, seed=0)
    assert estimate_value(small(AISPPO, episodes), episodes, gamma) == pytest.approx(value, rel=0.03)
