"""The settings of the speed benchmark, and the same model of each for us and for the peers."""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from sb3_ais import AISPPO, backends
from sb3_ais.envs import make_minigrid_vec_env
from sb3_ais.zoo.baselines import EncoderLstmPolicy, EncoderPolicy

SPACES = {
    "vector": spaces.Box(-1, 1, (8,), np.float32),
    "discrete": spaces.Discrete(16),
    "image": spaces.Box(0, 255, (1, 84, 84), np.uint8),
}


class Noise(gym.Env):
    """A nearly free env whose episodes last about ``length`` steps whatever the agent does, so the work is equal."""

    def __init__(self, kind, length, continuous=False):
        self.observation_space = SPACES[kind]
        self.action_space = spaces.Box(-1, 1, (2,), np.float32) if continuous else spaces.Discrete(4)
        self.length = length
        self.pool = [self.observation_space.sample() for _ in range(7)]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        # The first episode is cut short at random, as if the envs had been running for a while.
        shortest, longest = (1, self.length) if seed is not None else (self.length // 2, self.length * 3 // 2)
        self.left = int(self.np_random.integers(shortest, longest + 1))
        return self.pool[self.left % 7], {}

    def step(self, action):
        self.left -= 1
        return self.pool[self.left % 7], float(self.left % 3), self.left == 0, False, {}


@dataclass(frozen=True)
class Setting:
    """One row of the benchmark."""

    kind: str
    n_envs: int
    n_steps: int
    batch_size: int
    n_epochs: int
    length: int = 0
    separate: bool = False
    layers: int = 1
    width: int = 128
    continuous: bool = False
    #: Whether the peers run their CNN on our code, as the zoo's baselines do, and not on SB3's
    lend_cnn: bool = False
    #: RecurrentPPO is expected to be bound by matrix products here, so the row is left out of the mean.
    exempt: bool = False

    def __str__(self):
        episodes = f", episodes of {self.length}" if self.length else ""
        episodes += ", our CNN for all" if self.lend_cnn else ""
        memory = f"{'separate' if self.separate else 'shared'} {self.layers} x {self.width}"
        batches = f"{self.n_envs} x {self.n_steps}, {self.batch_size}, {self.n_epochs}"
        return f"{self.kind}{episodes}{', Box actions' if self.continuous else ''} | {batches} | {memory}"

    def make_env(self):
        if self.kind in SPACES:
            return make_vec_env(lambda: Noise(self.kind, self.length, self.continuous), self.n_envs, seed=0)
        return make_minigrid_vec_env(f"MiniGrid-{self.kind}-v0", self.n_envs)

    def _with_its_cnn(self, peer):
        for cnn in peer.policy.features_extractor.cnns if not self.lend_cnn else ():
            backends.select(cnn, "reference")
        return peer

    def make_model(self, name, env=None, **options):
        arguments = {"n_steps": self.n_steps, "batch_size": self.batch_size, "n_epochs": self.n_epochs, "seed": 0}
        env = env or self.make_env()
        network = {"net_arch": {"pi": [64], "vf": [64]}}
        if name == "PPO":
            return self._with_its_cnn(PPO(EncoderPolicy, env, policy_kwargs=network, **arguments))
        network |= {
            "lstm_hidden_size": self.width,
            "n_lstm_layers": self.layers,
            "shared_lstm": not self.separate,
            "enable_critic_lstm": self.separate,
        }
        if name == "RecurrentPPO":
            return self._with_its_cnn(RecurrentPPO(EncoderLstmPolicy, env, policy_kwargs=network, **arguments))
        return AISPPO("MlpLstmPolicy", env, policy_kwargs=network | options, **arguments)


#: The learner was profiled on these.
TUNED = [
    Setting("vector", 1, 128, 128, 10, length=20, separate=True, width=256),
    Setting("vector", 1, 512, 128, 4, length=200),
    Setting("discrete", 8, 128, 256, 4, length=10),
    Setting("vector", 16, 128, 512, 4, length=500, layers=2),
    Setting("KeyCorridorS3R3", 32, 32, 256, 2),
    Setting("discrete", 256, 32, 2048, 2, length=50, separate=True),
    Setting("vector", 256, 32, 2048, 2, length=50),
    Setting("LavaCrossingS9N1", 128, 16, 512, 3),
    Setting("image", 8, 64, 256, 2, length=100, exempt=True),
    Setting("image", 8, 64, 256, 2, length=100, exempt=True, lend_cnn=True),
]
#: These were first run when the tuning was over.
HELD_OUT = [
    Setting("discrete", 1, 256, 64, 5, length=100, layers=2, width=64),
    Setting("vector", 4, 256, 128, 10, length=200, separate=True, width=64, continuous=True),
    Setting("vector", 64, 64, 1024, 3, length=30, layers=2, separate=True),
    Setting("DoorKey-5x5", 8, 128, 128, 4, separate=True, width=256),
    Setting("vector", 2, 1024, 256, 5, length=1000, width=96),
    Setting("discrete", 48, 48, 768, 4, length=25, width=192),
    Setting("MemoryS7", 16, 64, 256, 3, layers=2),
    Setting("vector", 128, 32, 1024, 2, length=80, separate=True, continuous=True),
    Setting("FourRooms", 64, 32, 512, 2, width=256),
    Setting("vector", 32, 128, 4096, 4, length=100_000, exempt=True),
]
