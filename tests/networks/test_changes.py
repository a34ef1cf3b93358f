import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_ais import AIS, AISPPO, Sequences
from sb3_ais.envs import PreviousReward
from sb3_ais.layout import CHANGES
from tests.toys import BOX, SEED, Noise, small, vec

WIDE = spaces.Box(-np.inf, np.inf, (1,), np.float64)


def test_steps_arrays_and_sequences_give_the_differences_within_episodes():
    ais = AIS(WIDE, spaces.Discrete(2))
    seen = 1e9 + th.tensor([0.0, 0.25, 0.75, 5, 4, 4], dtype=th.float64).view(6, 1, 1)
    starts, expected = th.tensor([1, 0, 0, 1, 0, 0]).bool().view(6, 1), [0, 0.25, 0.5, 0, -1, 0]
    states, memo = [ais.initial_state(1)], np.zeros((1, 3), np.float32)
    for observation, start, change in zip(seen, starts, expected, strict=True):
        extended, state = ais.read(observation, states[-1] * ~start)
        arrays, memo = ais.changes.step_arrays({None: observation.numpy()}, memo, ~start.numpy())
        assert (
            extended[CHANGES].item() == arrays[CHANGES].item() == change and (memo == state[:, ais.memo].numpy()).all()
        )
        states.append(state)
    for first in range(5):
        some, zeros = slice(first, 5), th.zeros(5 - first, 1)
        followed = ~starts[first + 1 :]
        batch = Sequences(
            seen[some],
            zeros.long(),
            zeros,
            seen[first + 1 :],
            starts=starts[some],
            followed=followed,
            state=states[first],
        )
        assert ais.read_batch(batch)[CHANGES].flatten().tolist() == expected[some]
        assert ais.changes.after(batch)[CHANGES].flatten().tolist() == expected[first + 1 :]


def test_only_the_numbers_of_the_world_have_changes():
    image = spaces.Box(0, 255, (1, 36, 36), np.uint8)
    env = PreviousReward(Noise(spaces.Dict(a=BOX, b=spaces.Discrete(3), c=image, d=WIDE)))
    assert small(AISPPO, env).learn(32).ais.changes.size == 4
    assert small(AISPPO, env, policy_kwargs={"read_changes": False}).learn(32).ais.changes.size == 0
    with pytest.raises(ValueError, match="also reads the changes"):
        AIS(BOX, spaces.Discrete(2)).generator.encoder(th.zeros(1, 3))


class Drift(gym.Env):
    """Pays for naming the direction of a step that is a ten-thousandth of the position's spread."""

    observation_space, action_space = WIDE, spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.up, self.left = 1e4 * self.np_random.normal(size=1), -1, 10
        return self.position, {}

    def step(self, action):
        reward, self.up, self.left = float(action == self.up), self.np_random.integers(2), self.left - 1
        self.position = self.position + 2 * self.up - 1
        return self.position, reward, self.left == 0, False, {}


def test_a_code_for_no_reading_does_not_set_the_scale_of_the_changes():
    rng = np.random.default_rng(0)
    env = gym.wrappers.TransformObservation(Drift(), lambda seen: np.where(rng.random() < 0.3, -1e7, seen), None)
    gain = small(AISPPO, env, n_steps=256, seed=0).learn(1024).ais.generator.encoder.standardiser.gain
    assert 0.5 < 1 / gain[1] < 1.1


def test_a_tiny_velocity_is_seen():
    returns = []
    for on in (True, False):
        model = AISPPO("MlpLstmPolicy", vec(Drift, 8), policy_kwargs={"read_changes": on}, seed=SEED).learn(10_000)
        returns.append(np.mean([episode["r"] for episode in model.ep_info_buffer]))
    assert returns[0] > 7.5 > 5.5 > returns[1]
