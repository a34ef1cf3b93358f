"""The CUDA graphs against the reference on the same GPU, and models on their way between devices."""

import copy
import gc
import weakref

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ais import AIS, AISPPO, AISActorCritic, Learner, backends
from sb3_ais.networks.policies import AISPolicy
from sb3_ais.schedules import EntropyDecay
from tests.toys import ACTION_SPACES, BOX, SEED, Cue, Masked, Noise, small, vec, weights

needs_gpu = pytest.mark.skipif(not th.cuda.is_available(), reason="There is no GPU")
IMAGE = spaces.Box(0, 255, (1, 36, 36), np.uint8)
MIXED = spaces.Dict(a=BOX, b=spaces.MultiDiscrete([3, 5]), c=IMAGE)


@pytest.fixture
def replays(monkeypatch):
    calls, replay = [], th.cuda.CUDAGraph.replay
    monkeypatch.setattr(th.cuda.CUDAGraph, "replay", lambda graph: calls.append(replay(graph)))
    monkeypatch.setattr(th.backends.cudnn, "deterministic", True)
    return calls


def test_auto_takes_a_gpu_only_for_images_or_much_work(monkeypatch):
    vector, image = (AISPPO("MlpLstmPolicy", Noise(space), device="cpu").policy for space in (BOX, IMAGE))
    for available, expected in {False: "cpu cpu cpu", True: "cpu cuda cuda"}.items():
        monkeypatch.setattr(th.cuda, "is_available", lambda: available)  # noqa: B023
        chosen = [backends.faster_device(*case).type for case in ((vector, 128), (vector, 8192), (image, 1))]
        assert chosen == expected.split()


@needs_gpu
@pytest.mark.parametrize(
    ("algo", "env", "options"),
    [
        (AISPPO, lambda: vec(Noise, 3, observation_space=MIXED), {"clip_range_vf": 1, "clip_range": lambda f: f / 5}),
        (AISPPO, lambda: vec(Noise, 3, action_space=ACTION_SPACES[2]), {"ipm": "mmd", "memory": "gru"}),
        (AISPPO, lambda: vec(Masked, 3, action_space=ACTION_SPACES[4]), {"ais_target": "z", "memory": "mingru"}),
        (AISPPO, lambda: gym.make("MiniGrid-Empty-5x5-v0"), {"enable_critic_lstm": True}),
        (AISPPO, Noise, {"n_lstm_layers": 2, "lstm_kwargs": {"dropout": 0.5}, "normalize_advantage": False}),
        (AISActorCritic, lambda: vec(Noise, 3, action_space=ACTION_SPACES[5]), {"memory": "legendre"}),
    ],
)
def test_graphs_train_as_the_reference_does(algo, env, options, replays):
    network = {"memory", "ais_target", "enable_critic_lstm", "n_lstm_layers", "lstm_kwargs"}
    arguments = {name: value for name, value in options.items() if name not in network}
    arguments |= {"policy_kwargs": {name: options[name] for name in network & options.keys()}}
    models, changes = [], []
    for backend in ("reference", "auto"):
        assert not replays
        models.append(small(algo, env(), n_steps=10, bptt_steps=4, device="cuda", backend=backend, **arguments))
        before = weights(models[-1])
        changes.append(weights(models[-1].learn(40 * models[-1].n_envs, EntropyDecay())) - before)
    assert len(replays) > 40
    assert 0 <= (changes[0] - changes[1]).norm() < 0.01 * changes[0].norm()
    np.testing.assert_allclose(*(model.rollout_buffer.log_probs for model in models), atol=1e-3)
    logs = [model.logger.name_to_value for model in models]
    assert logs[0] == pytest.approx(logs[1], rel=0.01, abs=1e-3)


@needs_gpu
def test_a_hook_is_never_skipped(replays):
    model, calls = small(AISPPO, Noise(), device="cuda").learn(64), []
    model.policy.value_net.register_forward_hook(lambda *_: calls.append(len(replays)))
    model.learn(64)
    assert len(calls) > 8 and set(calls) == {len(replays)}


@needs_gpu
def test_weights_may_move_between_steps():
    class Move(BaseCallback):
        def _on_step(self):
            if self.n_calls % 5 == 0:
                self.model.policy.cpu()
                self.litter = [th.full_like(part, th.nan, device="cuda") for part in self.model.policy.parameters()]
                self.model.policy.cuda()
            return True

    moved, still = (small(AISPPO, Noise(), device="cuda").learn(64, callback) for callback in (Move(), None))
    th.testing.assert_close(weights(moved), weights(still), atol=1e-4, rtol=0)


@needs_gpu
@pytest.mark.parametrize(("source", "target"), [("cuda", "cpu"), ("cpu", "cuda"), ("cuda", "auto")])
def test_models_load_across_devices(algo, source, target, tmp_path):
    model = small(algo, Noise(BOX, ACTION_SPACES[2]), device=source).learn(64)
    seen = np.stack([BOX.sample() for _ in range(5)])
    for part, name in ((model, "model.zip"), (model.policy, "policy.pt"), (model.ais, "ais.zip")):
        part.save(tmp_path / name)
    loaded = algo.load(tmp_path / "model.zip", Noise(BOX, ACTION_SPACES[2]), device=target)
    assert loaded.device.type == loaded.policy.device.type == target.replace("auto", "cpu")
    for twin in (loaded, AISPolicy.load(tmp_path / "policy.pt", target), copy.deepcopy(model.policy)):
        np.testing.assert_allclose(*(m.predict(seen, deterministic=True)[0] for m in (model, twin)), atol=1e-4)
    before = weights(loaded)
    assert not th.equal(weights(loaded.learn(32, reset_num_timesteps=False)), before)
    algo("MlpLstmPolicy", loaded.env, ais=AIS.load(tmp_path / "ais.zip", source), device=target).learn(1)


@needs_gpu
def test_a_learner_takes_batches_from_the_cpu():
    model = small(AISPPO, Noise(), device="cuda").learn(16)
    batch = next(model.rollout_buffer.minibatches(16, np.random.default_rng(0), th.device("cpu")))
    logs = Learner(model.policy).train([batch] * 30)
    assert logs[-1]["loss"] < logs[0]["loss"]


@needs_gpu
def test_graphs_go_with_their_model():
    policy = weakref.ref(small(AISPPO, Noise(), device="cuda").learn(64).policy)
    gc.collect()
    assert policy() is None


@needs_gpu
def test_it_learns_to_remember():
    model = AISPPO("MlpLstmPolicy", vec(Cue, 16), device="cuda", seed=SEED).learn(20_000)
    assert evaluate_policy(model, model.env, 50)[0] > 0.9
