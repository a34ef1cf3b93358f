"""A small task with pixels, in which the agent must remember what it saw."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

#: Cells a side, and pixels a side of a cell
SIDE, CELL = 8, 5
#: The ball shows in this many rows at the top, which is just enough to see where it is heading.
LIT_ROWS = 2


class BlindCatch(gym.Env):
    """
    Move a paddle left, not at all or right, to catch a falling ball that bounces off the walls and soon goes dark.

    The observation is a 40 x 40 grey image. The last of an episode's seven steps pays 1 for a catch, or else 0.
    """

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, 255, (1, SIDE * CELL, SIDE * CELL), np.uint8)
        self.action_space = spaces.Discrete(3)

    def _image(self) -> np.ndarray:
        cells = np.zeros((1, SIDE, SIDE), np.uint8)
        cells[0, -1, self.paddle] = 255
        if self.row < LIT_ROWS:
            cells[0, self.row, self.column] = 255
        return cells.repeat(CELL, 1).repeat(CELL, 2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.row, self.paddle = 0, SIDE // 2
        self.column, self.drift = int(self.np_random.integers(SIDE)), int(self.np_random.integers(-1, 2))
        return self._image(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.paddle = min(max(self.paddle + int(action) - 1, 0), SIDE - 1)
        if not 0 <= self.column + self.drift < SIDE:
            self.drift = -self.drift
        self.row, self.column = self.row + 1, self.column + self.drift
        landed = self.row == SIDE - 1
        return self._image(), float(landed and self.column == self.paddle), landed, False, {}
