"""Pictures of a MiniGrid episode."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure
from minigrid.core.constants import COLOR_TO_IDX, OBJECT_TO_IDX
from minigrid.core.grid import Grid
from PIL import Image

from sb3_ais.algorithms.base import AISAlgorithm
from sb3_ais.analysis.insight import Insight, inspect
from sb3_ais.envs.minigrid import MiniGridSpace, wrap_if_raw

TILE = 24


class Moment(NamedTuple):
    """One step: what the agent made of it, then the observation and the world that followed."""

    insight: Insight
    observation: np.ndarray
    world: np.ndarray


def _play(model: AISAlgorithm, env: gym.Env, seed: int) -> Iterator[Moment]:
    if not isinstance(model.observation_space, MiniGridSpace):
        raise ValueError("These pictures need an agent that was trained on raw MiniGrid, or through MiniGridWrapper.")
    env, game = wrap_if_raw(env), env.unwrapped
    observation, _ = env.reset(seed=seed)
    state, done = None, False
    while not done:
        masks = env.get_wrapper_attr("action_masks")() if model.policy.expects_masks else None
        action, _ = model.predict(observation, state, np.array([state is None]), action_masks=masks)
        insight = inspect(model, observation, state, action=action, action_masks=masks)
        observation, _, terminated, truncated, _ = env.step(action)
        state, done = insight.state, terminated or truncated
        yield Moment(insight, observation, game.get_frame(tile_size=TILE))  # type: ignore[attr-defined]


def _render_view(cells: np.ndarray) -> np.ndarray:
    """Draw a view. MiniGrid decodes only its own objects and colours, so any other is drawn as grey floor."""
    foreign = (cells[..., :2] > [OBJECT_TO_IDX["agent"], COLOR_TO_IDX["grey"]]).any(-1, keepdims=True)
    cells = np.where(foreign, [OBJECT_TO_IDX["floor"], COLOR_TO_IDX["grey"], 0], cells)
    grid, visible = Grid.decode(np.where(cells[..., :1] == OBJECT_TO_IDX["agent"], 0, cells))
    return grid.render(TILE, (len(cells) // 2, len(cells) - 1), 3, visible)


def record_gif(model: AISAlgorithm, env: gym.Env, path: str | os.PathLike[str], seeds: range = range(3)) -> None:
    """Save an animation of one episode of a MiniGrid ``env`` for each seed."""
    frames = [Image.fromarray(moment.world) for seed in seeds for moment in _play(model, env, seed)]
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=150, loop=0)


def draw_predictions(
    model: AISAlgorithm, env: gym.Env, path: str | os.PathLike[str], seed: int = 0, n_columns: int = 8
) -> None:
    """
    Draw steps of a MiniGrid episode: the view that the agent predicted, above the one that came and the world.

    :param model: An agent that was trained with the AIS loss
    :param env: A MiniGrid env, raw or in ``MiniGridWrapper``
    :param path: The picture's file
    :param seed: The level
    :param n_columns: How many steps to show, evenly spaced
    """
    if not model.ais.predicts_observations:
        raise ValueError(
            "This agent was not trained to predict views: that takes learn() with ais_coef above 0, ais_lambda below 1 "
            "and no ais_target='z'."
        )
    moments = list(_play(model, env, seed))
    steps = np.unique(np.linspace(0, len(moments) - 1, n_columns).round().astype(int))
    space: Any = model.observation_space
    figure = Figure(figsize=(1.5 * len(steps) + 0.3, 4.9), layout="constrained")
    panels = figure.subplots(3, len(steps), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for column, step in zip(panels.T, steps, strict=True):
        insight, observation, world = moments[step]
        for axes, entries in zip(column, (insight.next_observation["probs"][0].argmax(1), observation), strict=False):
            axes.imshow(_render_view(entries[: np.prod(space.view_shape)].reshape(space.view_shape)))
        column[2].imshow(world)
        column[0].set_title(f"{step + 1}: {env.unwrapped.actions(insight.action[0]).name}")  # type: ignore[attr-defined]
    for axes, label in zip(panels[:, 0], ("predicted view", "real view", "world"), strict=True):
        axes.set_ylabel(label)
    figure.savefig(path, dpi=90)
