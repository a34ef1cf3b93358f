import copy
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_ais import AISPPO
from sb3_ais.backends.cpu import crew
from tests.toys import BOX, Noise, vec, weights

MIXED = spaces.Dict(numbers=BOX, ids=spaces.MultiDiscrete([3] * 20))


@pytest.fixture
def eager_crew(monkeypatch):
    """Share even the smallest job, however busy the machine is."""
    monkeypatch.setattr(crew, "_crew", crew.Crew())
    monkeypatch.setattr(crew, "LEAST_WORK", 1)
    monkeypatch.setattr(crew, "FAIR_SHARE", 0)
    monkeypatch.setattr(crew, "PATIENCE", 100)
    before = th.get_num_threads()
    yield crew._crew
    th.set_num_threads(before)


def build(**options):
    env = vec(Noise, 7, observation_space=copy.deepcopy(MIXED))
    return AISPPO("MlpLstmPolicy", env, n_steps=20, bptt_steps=8, batch_size=100, n_epochs=1, seed=0, **options)


@pytest.mark.parametrize(
    "options",
    [{}, {"policy_kwargs": {"memory": "gru"}}, {"ipm": "mmd"}, {"policy_kwargs": {"lstm_hidden_size": 700}}],
    ids=["default", "gru", "in torch", "wide"],
)
def test_a_seed_gives_the_same_weights_on_any_number_of_threads(eager_crew, options):
    results = []
    for threads in (1, 2, 3):
        th.set_num_threads(threads)
        results.append(weights(build(**options).learn(280)))
        assert len(eager_crew.awake) == threads - 1 and th.get_num_threads() == threads
    assert th.equal(results[0], results[1]) and th.equal(results[0], results[2])


@pytest.mark.parametrize("threads", [1, 2])
def test_a_step_that_lingers_is_over_before_anyone_looks(eager_crew, threads):
    th.set_num_threads(threads)
    model, seen = build().learn(140), []
    blocks = [next(model.rollout_buffer.epochs(50, 1, np.random.default_rng(0), model.device)) for _ in range(3)]
    blocks[2].sequences.extras["returns"][:, blocks[2].edges[1] - 1] = np.nan

    def look(_=None):
        assert eager_crew.unfinished is None
        seen.append(weights(model))

    with pytest.raises(ValueError, match="gradient is NaN"):
        model.make_learner().train((look() or block for block in blocks), look, observe=False)
    assert th.equal(seen[-2], weights(model)) and not th.equal(seen[-4], seen[-2])


def test_models_may_learn_side_by_side(eager_crew, monkeypatch):
    monkeypatch.setattr(crew, "allowed_threads", lambda: 2)
    models = [build() for _ in range(3)]
    with ThreadPoolExecutor(2) as pool:
        results = [weights(model) for model in pool.map(lambda model: model.learn(700), models[:2])]
    assert all(th.equal(result, weights(alone)) for alone in [models[2].learn(700)] for result in results)


def learn_and_tell(queue):
    queue.put((weights(build().learn(140)).numpy(), len(crew._crew.awake)))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="Needs fork")
def test_a_forked_process_gets_its_own_helpers(eager_crew, monkeypatch):
    monkeypatch.setattr(crew, "allowed_threads", lambda: 2)
    expected, context = weights(build().learn(140)).numpy(), multiprocessing.get_context("fork")
    with eager_crew.lock:
        context.Process(target=learn_and_tell, args=[queue := context.Queue()]).start()
    result, helpers = queue.get(timeout=100)
    assert np.array_equal(result, expected) and helpers == 1


def test_a_crew_that_lacks_cores_shrinks_for_a_while(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(crew, "_crew", crew.Crew())
    monkeypatch.setattr(crew, "allowed_threads", lambda: 8)
    monkeypatch.setattr(crew, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))
    assert [crew.threads_for(size * crew.LEAST_WORK) for size in (0.1, 3, 100)] == [1, 3, 8]
    crew._crew.note(8, wall=1, cpu=7.5)
    assert crew.threads_for(1e12) == 8
    for rest in (1, 2, 4):
        crew._crew.note(8, wall=1, cpu=2.5)
        now[0] += rest - 0.01
        assert crew.threads_for(1e12) == 2
        now[0] += 0.02
        assert crew.threads_for(1e12) == 8
