import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_ais import AISPPO, Agent
from tests.toys import ACTION_SPACES, Masked, Noise, lively, small, vec

FAR = {"observation_space": spaces.Box(500, 900, (3,)), "action_space": ACTION_SPACES[2]}


@pytest.mark.parametrize("source", ["model", "file", "policy file", "file and a new VecNormalize", "weights"])
def test_it_acts_on_raw_observations_as_predict_does_on_normalised_ones(algo, source, tmp_path):
    env = VecNormalize(vec(Noise, 3, **FAR), clip_obs=1.5)
    model = lively(small(algo, env).learn(96))
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    fresh = small(algo, Noise(**FAR))
    fresh.set_parameters(tmp_path / "model")
    agent = Agent(
        {
            "model": lambda: model,
            "weights": lambda: fresh,
            "file": lambda: algo.load(tmp_path / "model"),
            "policy file": lambda: type(model.policy).load(tmp_path / "policy"),
            "file and a new VecNormalize": lambda: algo.load(tmp_path / "model", VecNormalize(vec(Noise, 3, **FAR))),
        }[source]()
    )
    env.training = False
    observation, state, starts = env.reset(), None, np.ones(3, bool)
    for _ in range(30):
        action, state = model.predict(observation, state, starts, deterministic=True)
        np.testing.assert_allclose(agent.act(env.get_original_obs()), action, atol=1e-4)
        observation, _, starts, _ = env.step(action)
        agent.reset(starts)


def test_each_agent_has_a_memory_of_its_own():
    model, observation = lively(small(AISPPO, Noise(**FAR)).learn(32)), np.full(3, 600)
    one, other = Agent(model), Agent(model)
    first, second = one.act(observation), one.act(observation)
    assert first.shape == (2,) and (first != second).any() and (other.act(observation) == first).all()
    with pytest.raises(ValueError, match="NaN"):
        other.act(np.full(3, np.nan))
    assert (other.act(observation) == second).all()
    for dones in (None, True):
        one.reset(dones)
        assert (one.act(observation, executed_action=[1, 1]) == first).all()


def test_the_executed_action_replaces_the_chosen_one():
    model, observation = lively(small(AISPPO, Noise(**FAR)).learn(32)), np.full(3, 600)
    agent = Agent(model)
    agent.act(observation)
    _, state = model.predict(observation, deterministic=True)
    told, untold = (
        model.predict(observation, s, deterministic=True)[0] for s in (model.policy.with_action(state, [0.3, 1]), state)
    )
    assert (agent.act(observation, executed_action=[0.3, 1]) == told).all() and (told != untold).any()


def test_it_obeys_masks():
    env = Masked()
    agent, (observation, _) = Agent(small(AISPPO, Masked()).learn(16), deterministic=False), env.reset(seed=0)
    for _ in range(30):
        observation = env.step(agent.act(observation, env.action_masks()))[0]
    assert env.violations == 0 and len({int(action) for action in env.taken}) == 3


def test_bad_input():
    agent = Agent(small(AISPPO, Noise()))
    agent.act(np.zeros((2, 3)))
    with pytest.raises(ValueError, match="each of the 2 envs"):
        agent.reset([True])
    with pytest.raises(ValueError, match="outside the action space"):
        agent.act(np.zeros((2, 3)), executed_action=[0, 3])
    with pytest.raises(ValueError, match=r"reset\(\)"):
        agent.act(np.zeros((5, 3)))
    with pytest.raises(TypeError, match="load"):
        Agent("model.zip")


def test_normalising_that_cannot_be_repeated_is_refused():
    env = VecFrameStack(VecNormalize(vec(Noise, 2)), 2)
    model = small(AISPPO, env).learn(32)
    with pytest.raises(ValueError, match="VecNormalize outermost"):
        Agent(model)
    assert Agent(model, raw=False).act(env.reset()).shape == (2,)
    flipped = type("Flipped", (VecNormalize,), {"_normalize_obs": lambda _, obs, __: -obs})(vec(Noise, 2))
    with pytest.raises(ValueError, match="Flipped normalises in a way of its own"):
        Agent(small(AISPPO, flipped).learn(32))


def test_training_on_without_the_vec_normalize_is_refused(tmp_path):
    small(AISPPO, VecNormalize(vec(Noise, 2))).learn(32).save(tmp_path / "model")
    with pytest.raises(ValueError, match="trained with a VecNormalize"):
        AISPPO.load(tmp_path / "model", Noise()).learn(32)
