"""Tiny envs and helpers that the tests share."""

import os

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

#: Tests must pass on any CPU, where the same seed is another run. ``TEST_SEED=7 pytest`` checks their margins.
SEED = int(os.environ.get("TEST_SEED", "0"))
BOX = spaces.Box(-1, 1, (3,), np.float32)
ACTION_SPACES = [
    spaces.Discrete(3),
    spaces.Discrete(3, start=-1),
    spaces.Box(-2, 2, (2,), np.float32),
    spaces.Box(0, 1, (2, 2), np.float32),
    spaces.MultiDiscrete([2, 4]),
    spaces.MultiBinary(3),
]


class Noise(gym.Env):
    """Random observations and rewards, in episodes of random length. It insists on legal actions."""

    def __init__(self, observation_space=BOX, action_space=ACTION_SPACES[0], lengths=(3, 12)):
        self.observation_space, self.action_space, self.lengths = observation_space, action_space, lengths
        self.taken = []

    def _observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(self.lengths[0], self.lengths[1] + 1)
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.taken.append(action)
        self.left -= 1
        ends, cut = self.left == 0, self.np_random.random() < 0.5
        return self._observe(), self.np_random.normal(), bool(ends and not cut), bool(ends and cut), {}


class Counter(gym.Env):
    """Shows 0 to 5 and pays 1 a step. After five steps it is cut off, terminates, or both."""

    observation_space = spaces.Discrete(6)
    action_space = spaces.Discrete(2)

    def __init__(self, terminated=False, truncated=True):
        self.ending = terminated, truncated

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        return self.time, 1.0, *(self.ending if self.time == 5 else (False, False)), {}


class Cue(gym.Env):
    """Shows one of two cues, then pays for naming it ``delay`` steps later."""

    action_space = spaces.Discrete(2)

    def __init__(self, delay=5, reward=1.0, scale=1.0):
        self.delay, self.reward, self.scale = delay, reward, scale
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float32)

    def _show(self, value):
        return np.array([self.scale * (5 + value)], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = self.np_random.integers(2), 0
        return self._show(2 * self.cue - 1), {}

    def step(self, action):
        self.time += 1
        ends = self.time > self.delay
        return self._show(0), self.reward * float(ends and action == self.cue), ends, False, {}


class Aim(Cue):
    """The cue is named by the sign of an action in odd units."""

    action_space = spaces.Box(100, 300, (1,))

    def step(self, action):
        return super().step(int(action[0] > 200))


class Masked(Noise):
    """Allows a random part of the actions, and counts each forbidden one that it is given."""

    def __init__(self, action_space=ACTION_SPACES[0], allow_all=False):
        super().__init__(BOX, action_space)
        binary = isinstance(action_space, spaces.MultiBinary)
        self.counts = (
            [2] * action_space.n
            if binary
            else np.ravel(getattr(action_space, "nvec", None) if action_space.shape else action_space.n)
        )
        self.allow_all, self.rng, self.violations = allow_all, np.random.default_rng(0), 0

    def _observe(self):
        self.masks = [self.allow_all | (self.rng.permutation(n) < self.rng.integers(1, n + 1)) for n in self.counts]
        return super()._observe()

    def action_masks(self):
        return np.concatenate(self.masks)

    def step(self, action):
        self.violations += not all(mask[choice] for mask, choice in zip(self.masks, np.ravel(action), strict=True))
        return super().step(action)


class AfterRollout(BaseCallback):
    """Calls a function with the model when a rollout is complete, before the update."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def _on_step(self):
        return True

    def _on_rollout_end(self):
        self.function(self.model)


def vec(env_class, n_envs, **kwargs):
    return make_vec_env(lambda: env_class(**kwargs), n_envs, seed=SEED)


def small(algo, env, policy="MlpLstmPolicy", policy_kwargs=None, **kwargs):
    """A model that is quick to build and train."""
    policy_kwargs = {"lstm_hidden_size": 16, "ais_hidden_size": 16} | (policy_kwargs or {})
    epochs = {} if algo.action_values else {"n_epochs": 3}
    return algo(policy, env, **{"n_steps": 16, "seed": SEED, "policy_kwargs": policy_kwargs} | epochs | kwargs)


def lively(model):
    """Give a model weights under which the likeliest action changes often."""
    generator = th.Generator().manual_seed(0)
    model.policy.mlp_extractor.policy_net[0].weight.data.normal_(0, 1, generator=generator)
    model.policy.action_net.weight.data.normal_(0, 0.3, generator=generator)
    return model


def frozen(algo):
    """Arguments under which nothing is learnt."""
    rates = ["learning_rate"] + ["critic_learning_rate", "ais_learning_rate"] * algo.action_values
    return dict.fromkeys(rates, 0.0)


def weights(model):
    return th.nn.utils.parameters_to_vector(model.policy.parameters()).detach().clone()


def recent_return(model):
    return np.mean([episode["r"] for episode in model.ep_info_buffer])


def logged(model, name):
    return model.logger.name_to_value.get(f"train/{name}")


def whole_batch(model):
    return next(model.rollout_buffer.minibatches(10**6, np.random.default_rng(0), model.device))


def whole_loss(model):
    """The loss and the logs of one minibatch that holds the whole rollout."""
    return model.make_learner().loss(whole_batch(model))


def replaying(algo, env, policy_kwargs=None, **kwargs):
    """Like ``small``, for an algorithm that learns from replay."""
    sizes = {"lstm_hidden_size": 16, "ais_hidden_size": 16, "net_arch": [16]}
    if "features_extractor_class" not in (policy_kwargs or {}):
        sizes["features_extractor_kwargs"] = {"features_dim": 16}
    given = {"learning_starts": 20, "batch_size": 32, "train_freq": 8, "gradient_steps": 2, "buffer_size": 5000}
    return algo("MlpLstmPolicy", env, policy_kwargs=sizes | (policy_kwargs or {}), **{"seed": SEED} | given | kwargs)


def stored(model, length=None):
    """All that a model's replay holds, from each env's oldest row, with the state before that."""
    replay = model.replay_buffer
    envs, firsts = np.arange(replay.n_envs), replay.oldest
    state = th.from_numpy(replay.arrays["states"][firsts % replay.capacity // 32, envs])
    return model.make_targets().reader.sequences(firsts, envs, length or (replay.heads - firsts).max() + 1, state)
