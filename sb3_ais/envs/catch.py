"""A small task with pixels, in which the agent must remember what it saw."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

#: Cells a side, and pixels a side of a cell
SIDE, CELL = 8, 5
#: The ball shows in this many rows at the top, which is just enough to see where it is heading.
LIT_ROWS = 2
#: Pixels a side of a cell in a rendered frame
FRAME_CELL = 32


class BlindCatch(gym.Env):
    """
    Move a paddle left, not at all or right, to catch a falling ball that bounces off the walls and soon goes dark.

    The observation is a 40 x 40 grey image. The last of an episode's seven steps pays 1 for a catch, or else 0.

    :param render_mode: ``"human"`` for a window, or ``"rgb_array"``. Frames show the ball in red once it is dark.
    """

    metadata = {"render_modes": ["human", "rgb_array"], "render_fps": 8}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise ValueError(f"There is no render mode {render_mode!r}: use one of {self.metadata['render_modes']}.")
        self.render_mode = render_mode
        self._clock: Any = None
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
        if self.render_mode == "human":
            self.render()
        return self._image(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.paddle = min(max(self.paddle + int(action) - 1, 0), SIDE - 1)
        if not 0 <= self.column + self.drift < SIDE:
            self.drift = -self.drift
        self.row, self.column = self.row + 1, self.column + self.drift
        landed = self.row == SIDE - 1
        if self.render_mode == "human":
            self.render()
        return self._image(), float(landed and self.column == self.paddle), landed, False, {}

    def render(self) -> Any:
        cells = self._image()[0, ::CELL, ::CELL, None].repeat(3, 2)
        if self.row >= LIT_ROWS:
            cells[self.row, self.column] = (200, 40, 40)
        frame = cells.repeat(FRAME_CELL, 0).repeat(FRAME_CELL, 1)
        if self.render_mode == "human":
            import pygame

            window = pygame.display.get_surface()
            if window is None or self._clock is None:
                window, self._clock = pygame.display.set_mode(frame.shape[:2]), pygame.time.Clock()
            pygame.surfarray.blit_array(window, frame.swapaxes(0, 1))
            pygame.event.pump()
            pygame.display.flip()
            self._clock.tick(self.metadata["render_fps"])
        return frame if self.render_mode == "rgb_array" else None

    def close(self) -> None:
        if self._clock is not None:
            import pygame

            pygame.display.quit()
            self._clock = None
