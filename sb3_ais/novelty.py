"""An exploration bonus for any on-policy SB3 algorithm."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback

from sb3_ais._jit import njit
from sb3_ais.envs.minigrid import find_id_counts
from sb3_ais.layout import Layout, Leaf

#: Equal bins into which an entry of a ``Box`` is cut
BINS = 16
#: Observations that an episode remembers. A later one may take an earlier one's slot, which only forgives a repeat.
SLOTS = 4096
#: The largest bonus, in typical bonuses
CAP = 10.0
#: How slowly the size of a typical bonus is forgotten, per step
DECAY = 0.999
#: The kernels allocate nothing. Without reference counts and a C wrapper they compile far sooner.
_LEAN = {"no_cfunc_wrapper": True, "_nrt": False, "error_model": "numpy"}
_FNV_BASIS, _FNV_PRIME = np.uint64(14695981039346656037), np.uint64(1099511628211)
_FIBONACCI = np.uint64(11400714819323198485)


@njit(**_LEAN)
def _observe(
    values: np.ndarray,
    offsets: np.ndarray,
    starts: np.ndarray,
    seen: np.ndarray,
    counts: np.ndarray,
    hashes: np.ndarray,
    novelty: np.ndarray,
    repeated: np.ndarray,
) -> int:
    """
    Take in one observation per env. Write its novelty and whether it is a repeat; neither at an episode's start.

    :param values: Observations, (n_envs, entries). Only the first entries, one for each offset, are read.
    :param offsets: What turns each entry's value into the index of a feature
    :return: How many of them are novel
    """
    novel_steps, n_features = 0, np.uint64(len(counts))
    for env in range(len(values)):
        if starts[env]:
            for index in range(len(counts)):
                seen[env, index] = False
            for index in range(SLOTS):
                hashes[env, index] = 0
        digest, total = _FNV_BASIS, 0.0  # FNV-1a
        for entry in range(len(offsets)):
            feature = np.uint64(np.int64(values[env, entry]) + offsets[entry])
            if feature >= n_features:
                raise ValueError("An observation is outside the env's observation space.")
            digest = (digest ^ feature) * _FNV_PRIME
            if not seen[env, feature]:
                seen[env, feature] = True
                counts[feature] += 1
                total += 1 / counts[feature]
        # FNV leaves the last entries out of most bits; Fibonacci hashing brings all of them to the top.
        slot = ((digest * _FIBONACCI) >> np.uint64(48)) % np.uint64(SLOTS)
        novelty[env], repeated[env] = 0.0 if starts[env] else total, hashes[env, slot] == digest
        hashes[env, slot] = digest
        novel_steps += novelty[env] != 0
    return novel_steps


@njit(**_LEAN)
def _pay(
    rewards: np.ndarray, novelty: np.ndarray, repeated: np.ndarray, scale: float, bonus: float, penalty: float
) -> None:
    for env in range(len(rewards)):
        size = novelty[env] * scale
        rewards[env] += bonus * (size if size < CAP else CAP)
        rewards[env] -= penalty * repeated[env]


def _categories(leaf: Leaf, values: np.ndarray) -> np.ndarray:
    """Each entry as a category, (n_envs, entries)."""
    values = values.reshape(len(values), -1)
    if leaf.kind == "categorical":
        return values
    assert isinstance(leaf.space, spaces.Box)
    low, high = leaf.space.low.ravel().astype(float), leaf.space.high.ravel().astype(float)
    return ((values - low) * (BINS / np.where(high > low, high - low, 1))).clip(0, BINS - 1).astype(np.int64)


class NoveltyBonus(BaseCallback):
    """
    Pay for seeing something rare, and charge for seeing the very same thing again.

    A *feature* is an entry of the observation together with its value. When an episode first shows one, it adds
    1 / (episodes that have shown it) to the step's novelty.

    Only the rewards that the algorithm is about to store are changed, so monitors, evaluation and the AIS's reward
    target never see the bonus. The counts are kept on the model, and so are saved and loaded with it.

    :param bonus: The reward for a typical novel step. The defaults suit tasks that pay about 1 for success.
    :param repeat_penalty: The cost of an observation that the episode has shown before
    """

    def __init__(self, bonus: float = 0.005, repeat_penalty: float = 0.003):
        super().__init__()
        self.bonus, self.repeat_penalty = float(bonus), float(repeat_penalty)
        if not (0 <= self.bonus < math.inf and 0 <= self.repeat_penalty < math.inf):
            raise ValueError(f"bonus and repeat_penalty must be at least 0, not {bonus} and {repeat_penalty}.")

    def _on_training_start(self) -> None:
        env = self.training_env
        # A loaded model keeps the categories that it was trained with.
        layout = getattr(self.model.policy, "layout", None) or Layout(self.model.observation_space, find_id_counts(env))
        self._leaves = [leaf for leaf in layout.leaves if leaf.n_changing]
        sizes: list[int] = []
        firsts: list[int] = []
        for leaf in self._leaves:
            # Gymnasium's envs often write "unbounded" as the largest float32.
            if isinstance(leaf.space, spaces.Box) and not np.abs([leaf.space.low, leaf.space.high]).max() < 1e30:
                raise ValueError(f"NoveltyBonus cuts the {leaf.name} into bins: give its Box finite limits.")
            sizes += leaf.counts[: leaf.n_changing].tolist() or [BINS] * leaf.size
            firsts += leaf.first[: leaf.n_changing].tolist() or [0] * leaf.size
        self._offsets = np.cumsum([0, *sizes[:-1]]) - firsts
        self._novelty, self._repeated = np.zeros(env.num_envs), np.zeros(env.num_envs, np.bool_)
        self._seen = np.zeros((env.num_envs, sum(sizes)), np.bool_)
        self._hashes = np.zeros((env.num_envs, SLOTS), np.uint64)
        fresh = {"counts": np.zeros(sum(sizes), np.int64), "novelty": 0.0, "novel_steps": 0.0}
        self._state: dict[str, Any] = vars(self.model).setdefault("novelty_state", fresh)
        if len(self._state["counts"]) != sum(sizes):  # They count other features
            self._state.update(fresh)
        self._observe(self.model._last_obs, np.ones(env.num_envs, bool))

    def _observe(self, observation: Any, starts: np.ndarray) -> int:
        parts = [_categories(leaf, leaf.of(observation)) for leaf in self._leaves]
        values = parts[0]
        if len(parts) != 1:
            changing = [part[:, : leaf.n_changing] for part, leaf in zip(parts, self._leaves, strict=True)]
            values = np.concatenate(changing, 1, dtype=np.int64)
        if values.shape[0] != len(self._seen) or values.shape[1] < len(self._offsets) or values.dtype.kind == "f":
            raise ValueError("An observation has another shape or dtype than the env's observation space.")
        counts = self._state["counts"]
        return _observe(values, self._offsets, starts, self._seen, counts, self._hashes, self._novelty, self._repeated)

    def _on_step(self) -> bool:
        rewards, state, scale = self.locals["rewards"], self._state, 0.0
        if rewards.dtype.kind != "f":
            raise TypeError(f"NoveltyBonus cannot add to rewards of {rewards.dtype}: have the env return floats.")
        if novel_steps := self._observe(self.locals["new_obs"], self.locals["dones"]):
            state["novelty"] = DECAY * state["novelty"] + np.add.reduce(self._novelty)
            state["novel_steps"] = DECAY * state["novel_steps"] + novel_steps
            scale = state["novel_steps"] / state["novelty"]
        _pay(rewards, self._novelty, self._repeated, scale, self.bonus, self.repeat_penalty)
        return True
