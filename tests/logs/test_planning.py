"""From logs to a finite model, and to an agent."""

import itertools

import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ais import AIS, Agent, PlannedAgent, plan, record
from sb3_ais.analysis import certify, export_onnx
from sb3_ais.envs import batch_finite
from sb3_ais.tabular import POMDP, read_pomdp, solve_mdp, start_belief, tiger, update_belief, write_pomdp
from sb3_ais.tabular.models import estimation
from sb3_ais.tabular.models.estimation import Counts, Steps, expected_counts
from tests.logs.test_learning import SIZES
from tests.toys import ACTION_SPACES, BOX, SEED, Counter, Cue, Masked, Noise, vec


def planned(episodes, discount=0.9, steps=1000, **options):
    ais = AIS(episodes.observation_space, episodes.action_space, **SIZES).fit(episodes, steps, seed=SEED)
    return plan(ais, episodes, discount, **{"time_limit": 0.5} | options)


@pytest.fixture(scope="module")
def listener():
    return planned(
        record(None, batch_finite(make_vec_env("sb3_ais/Tiger-v0", 50)), 15_000, seed=50 * SEED), 0.95, 10_000
    )


@pytest.fixture(scope="module")
def namer():
    return planned(record(None, Cue(2), 900, seed=SEED), n_cells=30)


def test_expected_counts_are_those_over_all_paths(monkeypatch):
    rng = np.random.default_rng(0)
    sizes = 2, 2, 3, 4
    steps = Steps(rng.integers(3, size=7), np.array([1, 0, 1, -1, 0, 1, -1]), rng.integers(4, size=7))
    laws = Counts(*(rng.random(part.shape) for part in Counts.of(steps, np.zeros(7, int), sizes))).laws()
    paths = [Counts.of(steps, np.array(states), sizes) for states in itertools.product(range(2), repeat=7)]
    chances = np.array([np.prod([(law**part).prod() for law, part in zip(laws, path, strict=True)]) for path in paths])
    counts, score = expected_counts(steps, laws)
    assert score == pytest.approx(np.log(chances.sum()))
    for found, parts in zip(counts, zip(*paths, strict=True), strict=True):
        np.testing.assert_allclose(found, np.average(parts, 0, chances), atol=1e-9)
    for stretch in (1, 2, 3):
        monkeypatch.setattr(estimation, "STRETCH", stretch)
        turned = estimation._turned(laws)
        assert estimation._expect._function(steps, turned, turned, False) == pytest.approx(score)


def test_it_finds_the_tiger(listener):
    assert isinstance(listener.model, POMDP) and listener.model.n_states < 8
    assert certify(listener, tiger(), episodes=20, max_nodes=50, time_limit=0.2).controller_value > 15


def test_its_memory_is_the_models_belief(listener):
    (episode,), state = record(listener, "sb3_ais/Tiger-v0", 20, seed=0), None
    model, seen = listener.model, episode["observations"]
    belief = start_belief(model, seen[0])
    for step, action in enumerate(episode["actions"]):
        _, state = listener.predict(seen[step], state)
        np.testing.assert_allclose(state[0][0, : model.n_states - 1], belief[:-1] / belief[:-1].sum(), atol=1e-4)
        belief = update_belief(model, belief, action, seen[step + 1])


def test_cells_serve_any_observation(namer):
    assert evaluate_policy(namer, vec(Cue, 130, delay=2), 130)[0] == 1
    assert namer.value == pytest.approx(0.81, abs=0.1)


@pytest.mark.parametrize("name", ["listener", "namer"])
def test_it_is_saved_written_and_exported(name, request, tmp_path):
    agent = request.getfixturevalue(name)
    agent.save(tmp_path / "agent")
    (episode, *_) = record(agent, Cue(2) if name == "namer" else "sb3_ais/Tiger-v0", 20, seed=0)
    runner = Agent(PlannedAgent.load(tmp_path / "agent"))
    assert [runner.act(seen) for seen in episode["observations"][:-1]] == episode["actions"].tolist()
    write_pomdp(agent.model, tmp_path / "model.POMDP")
    assert solve_mdp(read_pomdp(tmp_path / "model.POMDP")).value == pytest.approx(solve_mdp(agent.model).value)
    if name == "listener":
        export_onnx(agent, tmp_path / "agent.onnx")
        session, state = onnxruntime.InferenceSession(tmp_path / "agent.onnx"), agent.initial_state(1).numpy()
        for seen, action in zip(episode["observations"], episode["actions"], strict=False):
            found, state = session.run(None, {"observation": seen[None], "state": state, "episode_start": [False]})
            assert found == action


def test_it_shuns_what_the_logs_never_did():
    episodes = record(lambda _: 1, Counter(True), 200)
    for episode in episodes:
        episode["rewards"] *= -1
    assert record(planned(episodes), Counter(True), 5)[0]["actions"].tolist() == [1] * 5


@pytest.mark.parametrize("space", [ACTION_SPACES[0], *ACTION_SPACES[4:]])
def test_it_obeys_masks(space):
    env = Masked(space)
    record(planned(record(None, env, 200, seed=0)), env, 40)
    assert not env.violations


def test_what_it_cannot_plan_is_refused():
    episodes = record(None, Noise(), 20)
    for space, discount, message in [
        (BOX, 0.9, "AISSAC"),
        (spaces.Discrete(3), 1, "below 1"),
        (spaces.Discrete(3), 0.9, r"ais\.fit"),
    ]:
        with pytest.raises(ValueError, match=message):
            plan(AIS(BOX, space), episodes, discount)
