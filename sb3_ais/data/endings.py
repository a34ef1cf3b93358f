"""The last observations of a rollout's episodes. A VecEnv hands them over on the side, and not always in good order."""

import math
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize

from sb3_ais.envs.probe import layers_of
from sb3_ais.layout import Arrays, Key, Layout, Leaf, require_finite


def _equal_rows(first: np.ndarray, second: np.ndarray, tolerance: float = 0.0) -> np.ndarray:
    equal = np.isclose(first, second, rtol=0, atol=tolerance) if tolerance else first == second
    return equal.reshape(len(first), -1).all(1)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [side for side in shape if side != 1]


class Endings:
    """
    Gather last observations, and tell which can be believed.

    :param layout: The observation's layout
    :param venv: The VecEnv that they come from
    """

    def __init__(self, layout: Layout, venv: VecEnv):
        self.layout, self.venv = layout, venv
        stacks = [layer.stacked_obs.n_stack for layer in layers_of(venv) if isinstance(layer, VecFrameStack)]
        self.n_frames = math.prod(stacks)
        #: How far a ``VecNormalize`` may move a constant from one step to the next
        self.drift = 0.01 if any(isinstance(layer, VecNormalize) for layer in layers_of(venv)) else 0.0
        #: The arrays, each with an axis of ``_newest_frames``, that have been seen to survive a reset
        self.trusted: set[tuple[Key, int]] = set()
        self.clear()

    def clear(self) -> None:
        """Start a rollout."""
        self.rows: list[int] = []
        self.parts: list[list[Any]] = []

    def add(self, row: int, observation: Any) -> None:
        """Copy what came with the step at ``row``, unless it is missing or has another form than an observation."""
        if observation is None:
            return
        parts = []
        for leaf in self.layout.leaves:
            try:
                value = leaf.of(observation)
                array = np.array(value)
            except KeyError, IndexError, TypeError, ValueError:
                return
            if array.dtype.kind not in "biuf":
                return
            if array.shape != leaf.shape:
                if _squeezed(array.shape) != _squeezed(leaf.shape):
                    return
                array = array.reshape(leaf.shape)
            parts.append(array)
            if isinstance(value, int | np.generic):  # Which no reset can rewrite
                self.trusted.add((leaf.key, 0))
        self.rows.append(row)
        self.parts.append(parts)

    def _newest_frames(self, leaf: Leaf) -> dict[int, Any]:
        """Indices into a batch, of which one picks what the env showed last. Frames lie along either outer axis."""
        if self.n_frames == 1 or not leaf.shape:
            return {0: ...}
        first, last = (slice(-(leaf.shape[axis] // self.n_frames), None) for axis in (0, -1))
        return {0: (slice(None), first), -1: (..., last)}

    def _overwritten(self, leaf: Leaf, values: np.ndarray, before: np.ndarray, after: np.ndarray) -> Any:
        """Where an env that reuses one array may have left the next episode's first observation in it."""
        doubted: Any = False
        for axis, index in self._newest_frames(leaf).items():
            if (leaf.key, axis) in self.trusted:
                continue
            if not _equal_rows(values[index].astype(after.dtype), after[index]).all():
                self.trusted.add((leaf.key, axis))
            else:  # A part of the observation that simply stays as it was casts no doubt on the others.
                doubted |= len(self.layout.leaves) == 1 or ~_equal_rows(after[index], before[index], self.drift)
        return doubted

    def believed(self, cut: np.ndarray, before: Arrays, after: Arrays) -> tuple[np.ndarray, Arrays]:
        """
        Return the rows that have a sound last observation, and those observations. Each argument matches ``rows``.

        :param cut: Whether the episode was cut short. Then the observation is one to act on, so it must be in order.
        :param before: The observations before the last ones
        :param after: The first observations of the next episodes
        """
        sound, arrays = np.ones(len(self.rows), bool), {}
        for leaf, parts in zip(self.layout.leaves, zip(*self.parts, strict=True), strict=True):
            arrays[leaf.key] = values = np.array(parts)
            flat = values.reshape(len(values), -1)
            if leaf.kind == "categorical":
                fits = ((flat >= leaf.first) & (flat < leaf.first + leaf.counts)).all(1)
                if not fits[cut].all():
                    raise ValueError(f"The {leaf.name} is outside its space at the end of a truncated episode.")
            else:
                require_finite(flat[cut], leaf.name, "at the end of a truncated episode")
                fits = np.isfinite(flat).all(1)
            values[~fits] = 0
            sound &= fits & np.logical_not(self._overwritten(leaf, values, before[leaf.key], after[leaf.key]))
        return np.array(self.rows)[sound], {key: values[sound] for key, values in arrays.items()}
