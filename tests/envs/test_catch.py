import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_checker import check_env

from sb3_ais.envs.catch import CELL, LIT_ROWS, SIDE, BlindCatch


def test_it_follows_the_api():
    check_env(gym.make("sb3_ais/BlindCatch-v0").unwrapped)


def test_two_frames_are_enough_to_catch_every_ball_and_the_rest_are_dark():
    env = gym.make("sb3_ais/BlindCatch-v0")
    for seed in range(60):
        first, second = (frame[0, ::CELL, ::CELL] for frame in (env.reset(seed=seed)[0], env.step(1)[0]))
        start, drift = first[0].argmax(), second[1].argmax() - first[0].argmax()
        landing = SIDE - 1 - abs((start + (SIDE - 1) * drift) % (2 * SIDE - 2) - (SIDE - 1))
        cells, ended = second, False
        while not ended:
            frame, reward, ended, _, _ = env.step(1 + np.sign(landing - cells[-1].argmax()))
            cells = frame[0, ::CELL, ::CELL]
            assert np.count_nonzero(cells) == 1
        assert reward == 1
    env.reset(seed=0)
    assert sum(env.step(0 if env.unwrapped.drift > 0 else 2)[1] for _ in range(SIDE - 1)) == 0


def test_frames_show_the_ball_that_the_agent_cannot_see():
    env = gym.make("sb3_ais/BlindCatch-v0", render_mode="rgb_array")
    env.reset(seed=0)
    for row in range(1, SIDE - 1):
        observation, frame = env.step(1)[0], env.render()
        cells = frame[:: len(frame) // SIDE, :: len(frame) // SIDE]
        assert np.argwhere(cells.any(axis=2)).tolist() == [[row, env.unwrapped.column], [SIDE - 1, SIDE // 2]]
        assert observation[0, row * CELL].any() == (row < LIT_ROWS)
    with pytest.raises(ValueError, match="no render mode 'ansi'"):
        BlindCatch("ansi")
