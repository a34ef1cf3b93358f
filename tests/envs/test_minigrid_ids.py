"""MiniGrid envs with objects, colours and states of the user's own."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from minigrid.core.constants import COLOR_TO_IDX, OBJECT_TO_IDX, STATE_TO_IDX
from minigrid.core.world_object import Floor, WorldObj
from minigrid.envs import EmptyEnv
from minigrid.wrappers import ImgObsWrapper
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_ais import AISPPO, NoveltyBonus
from sb3_ais.analysis import export_onnx
from sb3_ais.envs import MiniGridWrapper, make_minigrid_vec_env
from sb3_ais.layout import fold_ids
from tests.envs.twins import step_both

EMPTY = "MiniGrid-Empty-5x5-v0"
#: Where the tile ahead of the agent is in its view
AHEAD = (3, 5)
START = np.ones(1, bool)


class Tile(WorldObj):
    def __init__(self, code):
        super().__init__("floor", "red")
        self.code = code

    def encode(self):
        return self.code


class Cue(EmptyEnv):
    """One of two tiles lies ahead. Action 0 names the first, and any other the second."""

    def __init__(self, *tiles):
        super().__init__(size=5)
        self.tiles = tiles

    def _gen_grid(self, width, height):
        super()._gen_grid(width, height)
        self.cue = self._rand_int(0, 2)
        self.put_obj(self.tiles[self.cue](), 2, 1)

    def step(self, action):
        return self.gen_obs(), float(bool(action) == self.cue), True, False, {}


def coded(*codes):
    return Cue(*(lambda code=code: Tile(code) for code in codes))


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.setitem(OBJECT_TO_IDX, "sand", 11)
    monkeypatch.setitem(OBJECT_TO_IDX, "ice", 30)
    monkeypatch.setitem(COLOR_TO_IDX, "orange", 12)
    monkeypatch.setitem(STATE_TO_IDX, "frozen", 20)


@pytest.mark.usefixtures("registered")
@pytest.mark.parametrize("code", [(11, 0, 0), (30, 12, 20), (3, 0, 15)])
def test_registered_ids_are_kept(code):
    env = MiniGridWrapper(coded(code, code))
    observation, _ = env.reset(seed=0)
    assert tuple(observation[:147].reshape(7, 7, 3)[AHEAD]) == code and env.observation_space.contains(observation)


@pytest.mark.parametrize("wrapper", [MiniGridWrapper, ImgObsWrapper])
@pytest.mark.parametrize("codes", [((11, 0, 0), (12, 0, 0)), ((3, 0, 100), (3, 0, 200))], ids=str)
def test_it_trains_on_unregistered_ids_and_tells_them_apart(wrapper, codes):
    model = AISPPO("MlpLstmPolicy", make_vec_env(lambda: wrapper(coded(*codes)), 4, 0), n_steps=8, seed=0)
    before = model.policy.parameters_to_vector()
    assert (model.learn(64, NoveltyBonus()).policy.parameters_to_vector() != before).any()
    env, seen = wrapper(coded(*codes)), set()
    for episode in range(8):
        _, state = model.predict(env.reset(seed=episode)[0], None, START, deterministic=True)
        seen.add((env.unwrapped.cue, state[0].tobytes()))
    assert len(seen) == len({state for _, state in seen}) == 2


@pytest.mark.parametrize("wrapper", [lambda env: env, ImgObsWrapper])
def test_ids_that_are_registered_only_after_the_model_is_built(wrapper, monkeypatch):
    env = wrapper(Cue(lambda: WorldObj("sand", "red"), lambda: Floor("orange")))
    model = AISPPO("MlpLstmPolicy", env, n_steps=16)
    monkeypatch.setitem(OBJECT_TO_IDX, "sand", 11)
    monkeypatch.setitem(COLOR_TO_IDX, "orange", 60)
    assert model.learn(16).num_timesteps == 16


def test_a_stock_env_and_a_custom_one_train_side_by_side():
    venv = DummyVecEnv([lambda: MiniGridWrapper(EmptyEnv(5)), lambda: MiniGridWrapper(coded((3, 0, 9), (13, 8, 0)))])
    assert AISPPO("MlpLstmPolicy", venv, n_steps=16).learn(32, NoveltyBonus()).num_timesteps == 32


def test_the_fast_vec_env_shows_new_ids_as_the_plain_one_does(monkeypatch):
    monkeypatch.setitem(OBJECT_TO_IDX, "sand", 11)
    venvs = make_minigrid_vec_env(EMPTY, 1, 0), make_vec_env(EMPTY, 1, 0, wrapper_class=MiniGridWrapper)
    monkeypatch.setitem(COLOR_TO_IDX, "orange", 6)
    for venv in venvs:
        venv.reset()
        venv.env_method("put_obj", WorldObj("sand", "red"), 2, 1)
        venv.env_method("put_obj", Floor("orange"), 1, 2)
    views = [step_both(*venvs, [action])[0][0] for action in (6, 1, 1, 1)]
    assert views[0][:147].reshape(7, 7, 3)[AHEAD][0] == 11 and all(map(venvs[0].observation_space.contains, views))


@pytest.mark.parametrize("algo", [AISPPO, PPO])
def test_a_saved_model_fits_whatever_has_been_registered_since(algo, tmp_path, request):
    before = MiniGridWrapper(gym.make(EMPTY))
    model = algo("MlpLstmPolicy" if algo is AISPPO else "MlpPolicy", before, n_steps=64)
    model.save(tmp_path / "model")
    request.getfixturevalue("registered")
    env = MiniGridWrapper(gym.make(EMPTY))
    assert env.observation_space.nvec[:3].tolist() == [31, 13, 21] and before.observation_space.nvec[0] == 11
    loaded, (observation, _) = algo.load(tmp_path / "model", env), env.reset()
    np.testing.assert_equal(*(agent.predict(observation, deterministic=True) for agent in (model, loaded)))
    assert loaded.learn(64).num_timesteps == 64
    for other in (gym.make(EMPTY, agent_view_size=5), gym.make("MiniGrid-Fetch-5x5-N2-v0")):
        with pytest.raises(ValueError, match="spaces do not match"):
            loaded.set_env(MiniGridWrapper(other))


def test_a_model_reads_an_env_with_more_categories_as_it_would_its_own(request):
    own = MiniGridWrapper(coded((30, 12, 20), (30, 12, 20)))
    model = AISPPO("MlpLstmPolicy", own, n_steps=16)
    request.getfixturevalue("registered")
    envs = own, own.unwrapped, MiniGridWrapper(own.unwrapped)
    first, *others = (model.predict(env.reset(seed=0)[0], None, START, deterministic=True) for env in envs)
    np.testing.assert_equal(others, [first, first])
    model.set_env(envs[-1])
    assert model.learn(1).num_timesteps > 0


def test_an_exported_model_folds_ids_too(tmp_path):
    env = ImgObsWrapper(coded((40, 50, 60), (40, 50, 60)))
    model, (observation, _) = AISPPO("MlpLstmPolicy", env), env.reset(seed=0)
    export_onnx(model, tmp_path / "step.onnx")
    _, expected = model.predict(observation, deterministic=True)
    session = onnxruntime.InferenceSession(tmp_path / "step.onnx")
    state = np.zeros((1, session.get_outputs()[1].shape[1]), np.float32)
    given = {"observation": observation.transpose(2, 0, 1)[None], "state": state, "episode_start": START}
    np.testing.assert_allclose(session.run(["next_state"], given)[0].ravel(), np.ravel(expected[0]), atol=1e-5)


@pytest.mark.parametrize("count", [4, 11, 255, 256])
def test_folding_keeps_known_ids_and_spreads_the_others(count):
    ids, top = np.arange(256, dtype=np.uint8), np.full(256, count - 1, np.uint8)
    folded = fold_ids(ids, top)
    beyond = folded[count : 2 * count - 1].tolist()
    assert folded.dtype == np.uint8 and (folded[:count] == ids[:count]).all() and folded.max() < count
    assert beyond == list(range(count - 1, 0, -1))[: len(beyond)] and folded[1:].all()
    assert th.equal(fold_ids(th.as_tensor(ids), top), th.as_tensor(folded))
