"""What RecurrentPPO trains on, we train on, and never towards a false target."""

import gymnasium as gym
import numpy as np
import pytest
import supersuit
import torch as th
from gymnasium import spaces
from pettingzoo import ParallelEnv
from stable_baselines3.common.vec_env import VecEnvWrapper, VecFrameStack, VecMonitor, VecNormalize

from sb3_ais import AISPPO
from tests.toys import SEED, Counter, Cue, frozen, logged, recent_return, small, vec, weights


class TwoCues(ParallelEnv):
    """Two agents, each with a ``Cue`` of its own."""

    metadata, render_mode, possible_agents = {"name": "cues"}, None, ["a", "b"]

    def __init__(self):
        self.games = {agent: Cue(delay=0) for agent in self.possible_agents}
        for index, game in enumerate(self.games.values()):
            game.reset(seed=SEED + index)

    def observation_space(self, agent):
        return self.games[agent].observation_space

    def action_space(self, agent):
        return Cue.action_space

    def _by_agent(self, results):
        return tuple(dict(zip(self.possible_agents, part, strict=True)) for part in zip(*results, strict=True))

    def reset(self, seed=None, options=None):
        self.agents = self.possible_agents[:]
        return self._by_agent([game.reset() for game in self.games.values()])

    def step(self, actions):
        self.agents = []
        return self._by_agent([game.step(actions[agent]) for agent, game in self.games.items()])


def test_pettingzoo_through_supersuit(seeded):
    env = supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(TwoCues()), 4, 0, "stable_baselines3")
    assert recent_return(AISPPO("MlpLstmPolicy", VecMonitor(env)).learn(10_000)) > 0.8


class Careless(VecEnvWrapper):
    """Replaces each last observation."""

    def __init__(self, venv, replacement):
        super().__init__(venv)
        self.replacement = replacement

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        *results, infos = self.venv.step_wait()
        for info in infos:
            if info.pop("terminal_observation", None) is not None and self.replacement is not None:
                info["terminal_observation"] = self.replacement
        return *results, infos


@pytest.mark.parametrize(
    ("replacement", "terminated"),
    [(None, True), (None, False), (np.zeros(7), False), ({"raw": 1}, False), (6, True), (-1, True), (np.nan, True)],
)
def test_a_step_without_a_sound_last_observation_has_no_target(algo, replacement, terminated):
    env = Careless(vec(Counter, 1, terminated=terminated), replacement)
    model = small(algo, env, gamma=0.5, **frozen(algo)).learn(32)
    buffer = model.rollout_buffer
    assert buffer.dones.sum() == 3 and (buffer.followed == ~buffer.dones).all()
    assert logged(model, "ais_transition_loss") == pytest.approx(np.log(6), abs=0.2)
    expected = 1 + 0.5 * (not terminated) * buffer.values[buffer.dones]
    np.testing.assert_allclose(buffer.returns[buffer.dones], expected, rtol=1e-5)


def test_episodes_of_one_step_without_last_observations(algo):
    model = small(algo, Careless(vec(Cue, 2, delay=0), None))
    before = weights(model)
    assert not th.equal(weights(model.learn(64)), before) and not model.ais.predicts_observations


def test_a_counter_that_leaves_its_space_as_it_ends(algo):
    def make(terminated):
        env = Counter(terminated)
        env.observation_space = spaces.Discrete(5)
        return env

    assert small(algo, make(terminated=True)).learn(32).ais.predicts_observations
    with pytest.raises(ValueError, match="outside its space at the end of a truncated episode"):
        small(algo, make(terminated=False)).learn(32)


class Clock(gym.Env):
    """Shows 1 to 6 and a constant. If ``thrifty``, always in the same array."""

    observation_space = spaces.Dict(time=spaces.Box(0, 9, (1,)), constant=spaces.Box(0, 9, (1,)))
    action_space = spaces.Discrete(2)

    def __init__(self, thrifty):
        self.thrifty, self.time = thrifty, np.zeros(1, np.float32)

    def _show(self):
        return {"time": self.time if self.thrifty else self.time.copy(), "constant": np.float32([3])}

    def reset(self, *, seed=None, options=None):
        self.time[:] = 1
        return self._show(), {}

    def step(self, action):
        self.time += 1
        return self._show(), 0.0, False, bool(self.time[0] == 6), {}


@pytest.mark.parametrize("thrifty", [False, True])
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: VecFrameStack(env, 3), VecNormalize])
def test_an_env_that_rewrites_one_array(wrap, flat, thrifty):
    def make():
        env = Clock(thrifty)
        space = env.observation_space["time"]
        return gym.wrappers.TransformObservation(env, lambda parts: parts["time"], space) if flat else env

    buffer = small(AISPPO, wrap(vec(make, 2)), seed=SEED).learn(64).rollout_buffer
    assert buffer.dones.any() and (buffer.followed == (~buffer.dones | (not thrifty))).all()
    rows, key = np.flatnonzero(buffer.followed), None if flat else "time"
    assert (buffer.next_observations_at(rows)[key][:, -1] > buffer.observations_at(rows)[key][:, -1] - 0.5).all()


def test_an_env_whose_observation_never_changes_has_only_rewards_to_learn_from():
    env = gym.wrappers.TransformObservation(Counter(), lambda _: {"previous_reward": np.float32([0])}, None)
    env.observation_space = spaces.Dict(previous_reward=spaces.Box(0, 1))
    model = small(AISPPO, env).learn(32)
    assert model.ais.predicts_rewards and not model.ais.predicts_observations
