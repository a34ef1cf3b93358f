"""``ais_target="z"``: the transition head predicts what a slow copy of the extractor makes of the next step."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch as th

from sb3_ais import AISPPO
from sb3_ais.analysis import certify, draw_predictions, inspect
from sb3_ais.networks.ais import SLOW_RATE
from tests.toys import AfterRollout, Counter, Noise, frozen, logged, small, vec

Z = {"ais_target": "z"}


@pytest.mark.parametrize(("n_steps", "share"), [(16, 1.0), (18, 1.0), (18, 0.3)])
def test_each_target_is_the_z_of_the_next_step_of_the_same_episode(algo, n_steps, share, monkeypatch):
    options = {"n_steps": n_steps, "bptt_steps": 4, "batch_size": None, "transition_share": share}
    model = small(algo, vec(Noise, 3), policy_kwargs=Z, **options, **frozen(algo))
    policy, buffer, pairs = model.policy, model.rollout_buffer, []
    loss = policy.ais.heads.transition_loss
    monkeypatch.setattr(policy.ais.heads, "transition_loss", lambda *args: pairs.append(args[1:]) or loss(*args))
    model.learn(1)

    # Nothing was learnt, so single steps of the policy give the z of both extractors.
    zs, state = [], None
    for step in range(n_steps):
        seen = inspect(model, buffer.observations[step], state, buffer.episode_starts[step], buffer.actions[step])
        zs, state = [*zs, th.tensor(seen.z)], seen.state
    zs = th.cat(zs)
    *both, known = pairs[0]
    inputs, targets = (part[known] for part in both)
    rows = th.cdist(inputs[:, : zs.shape[1]], zs).argmin(1)
    allowed = {row for row in range(len(zs) - 3) if row // 3 % 4 < 3 and not buffer.dones.flat[row]}
    assert set(rows.tolist()) <= allowed and len(known) == np.ceil(share * len(zs))
    assert len(rows) == len(allowed) if share == 1 else len(rows) > 0
    th.testing.assert_close(targets, zs[rows + 3], rtol=0, atol=1e-3)
    assert not targets.requires_grad


def test_the_copy_trails_the_extractor(algo):
    model = small(algo, Noise(), policy_kwargs=Z).learn(32)
    fast, slow = (
        copy.deepcopy(e.encoder.bias) for e in (model.policy.features_extractor, model.policy.ais.slow_generator)
    )
    assert not th.allclose(fast, slow)
    th.testing.assert_close(model.learn(1).policy.ais.slow_generator.encoder.bias, slow.lerp(fast, SLOW_RATE))


def test_the_next_z_is_learnt():
    losses, env = [], Counter()
    model = small(AISPPO, env, policy_kwargs=Z, learning_rate=0.003)
    model.learn(3000, AfterRollout(lambda _: losses.append(logged(model, "ais_transition_loss"))), None)
    first = inspect(model, 0)
    second = inspect(model, 1, first.state)
    guess = first.next_z["means"][..., 0]
    assert losses[-1] < losses[1] / 2 and first.next_observation is None
    assert np.linalg.norm(guess - second.z) < np.linalg.norm(guess - first.z) / 2


def test_episodes_of_one_step_have_no_next_z(algo):
    model = small(algo, Noise(lengths=(1, 1)), policy_kwargs=Z).learn(32, log_interval=None)
    assert logged(model, "ais_transition_loss") == 0 and logged(model, "ais_reward_loss") > 0
    assert model.ais.heads.trained.tolist() == [1, 0, 1]


def test_what_needs_a_predicted_observation_says_so(tmp_path):
    env = gym.make("MiniGrid-Empty-5x5-v0")
    with pytest.raises(ValueError, match="ais_target='z'"):
        draw_predictions(small(AISPPO, env, policy_kwargs=Z), env, tmp_path / "steps.png")
    tiger = small(AISPPO, "sb3_ais/Tiger-v0", policy_kwargs=Z)
    assert certify(tiger, "sb3_ais/Tiger-v0", episodes=20, max_nodes=5).to_dict()["estimates"]["errors"] is None


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match="Unknown ais_target 'state'"):
        small(AISPPO, Noise(), policy_kwargs={"ais_target": "state"})
    with pytest.raises(ValueError, match="bptt_steps at least 2"):
        small(AISPPO, Noise(), policy_kwargs=Z, bptt_steps=1)
