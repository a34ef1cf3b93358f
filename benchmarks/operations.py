"""Two tasks from operations research, in their natural units."""

from collections import deque

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Inventory(gym.Env):
    """
    Order stock for 100 days. An order takes five days to arrive, and those on their way do not show.

    Demand is Poisson, with a mean of 40 or 120 units that switches on one day in twenty. Unmet demand is lost. The
    agent sees its stock and yesterday's sales. A unit sells for $12, and costs $7 plus $0.40 a night.
    """

    observation_space = spaces.Box(0, np.inf, (2,), np.float32)
    action_space = spaces.Box(0, 200, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock, self.busy, self.orders = 200, self.np_random.random() < 0.5, deque([60] * 5)
        return np.array([self.stock, 0], np.float32), {}

    def step(self, action):
        ordered = round(float(action[0]))
        self.orders.append(ordered)
        self.stock += self.orders.popleft()
        self.busy ^= self.np_random.random() < 0.05
        sold = min(self.stock, self.np_random.poisson(120 if self.busy else 40))
        self.stock -= sold
        return np.array([self.stock, sold], np.float32), 12.0 * sold - 7 * ordered - 0.4 * self.stock, False, False, {}


class Queues(gym.Env):
    """
    Send each of 200 batches of 8 jobs, one a minute, to one of four servers.

    They finish 1, 2, 3 and 4 jobs a minute on average, in an order that is drawn for each episode. The agent sees the
    lengths of the queues, but they are reported only every eighth minute. A job costs $0.25 a minute.
    A queue holds 100 jobs, and one that finds it full costs $20.
    """

    observation_space = spaces.Box(0, 100, (4,), np.float32)
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.rates, self.minute = self.np_random.permutation([1, 2, 3, 4]), 0
        self.lengths, self.report = np.zeros((2, 4), int)
        return self.report.astype(np.float32), {}

    def step(self, action):
        self.lengths[action] += 8
        refused = max(0, self.lengths[action] - 100)
        self.lengths = (self.lengths.clip(max=100) - self.np_random.poisson(self.rates)).clip(min=0)
        self.minute += 1
        if self.minute % 8 == 0:
            self.report = self.lengths.copy()
        return self.report.astype(np.float32), -0.25 * self.lengths.sum() - 20.0 * refused, False, False, {}
