"""MiniGrid's observations, declared as what they are: category ids."""

import itertools
import math
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from minigrid.core.constants import COLOR_TO_IDX, OBJECT_TO_IDX, STATE_TO_IDX
from minigrid.core.mission import MissionSpace
from minigrid.core.world_object import WorldObj
from minigrid.envs.babyai.core.roomgrid_level import BabyAIMissionSpace
from stable_baselines3.common.vec_env import VecEnv, VecTransposeImage, is_vecenv_wrapped

from sb3_ais.envs.batched import LIBRARIES, wrappers_of
from sb3_ais.envs.probe import env_has, layers_of
from sb3_ais.layout import Key, fold_ids, parts_of

#: The fewest categories of a cell's object, colour and state. The fourth state is the agent's heading in a full view.
LEAST_COUNTS = (11, 6, 4)
#: The same where a custom object may appear: its ``encode`` need not use MiniGrid's tables, and states seldom do.
CUSTOM_COUNTS = (16, 10, 16)

# BabyAI's grammar. Its longest sentence joins four "put" instructions of 17 words each.
BABYAI_WORDS = (
    ", a after and ball behind blue box door front go green grey in key left next object of on open pick purple put "
    "red right the then to up yellow you your"
)
BABYAI_LENGTH = 72
MAX_MISSIONS = 100_000


def _has_custom_subclass(cls: type) -> bool:
    below: list[type] = cls.__subclasses__()
    return any(not sub.__module__.startswith(LIBRARIES) or _has_custom_subclass(sub) for sub in below)


def cell_counts(envs: Iterable[gym.Env] | None) -> list[int]:
    """
    The categories of a cell's object, colour and state, by MiniGrid's tables as they are now.

    :param envs: The envs that will show the cells; None if they are out of reach
    """
    layers = [layer for env in envs or () for layer in (*wrappers_of(env), env.unwrapped)]
    stock = layers and all(type(layer).__module__.startswith(LIBRARIES) for layer in layers)
    least = CUSTOM_COUNTS if not stock and _has_custom_subclass(WorldObj) else LEAST_COUNTS
    tables = OBJECT_TO_IDX, COLOR_TO_IDX, STATE_TO_IDX
    return [max(count, max(table.values()) + 1) for count, table in zip(least, tables, strict=True)]


class MissionTokens:
    """
    Missions as tokens: one for each slot that varies in a MiniGrid template, or one for each BabyAI word.

    :param space: The env's mission space
    """

    def __init__(self, space: MissionSpace):
        self.words: dict[str, int] = {}
        self.missions: dict[str, list[int]] = {}
        if isinstance(space, BabyAIMissionSpace):
            self.words = {word: token for token, word in enumerate(BABYAI_WORDS.split(), start=1)}
            self.counts = [len(self.words) + 1] * BABYAI_LENGTH
            return
        slots = space.ordered_placeholders or []
        self.counts = [len(slot) for slot in slots if len(slot) > 1]
        if math.prod(self.counts) > MAX_MISSIONS:
            raise ValueError(f"The env has over {MAX_MISSIONS:,} missions: use MiniGridWrapper(env, mission=False).")
        for choice in itertools.product(*slots):
            tokens = [slot.index(value) for slot, value in zip(slots, choice, strict=True) if len(slot) > 1]
            self.missions[space.mission_func(*choice)] = tokens

    def __call__(self, mission: str) -> list[int]:
        if mission in self.missions:
            return self.missions[mission]
        tokens = [self.words.get(word, 0) for word in mission.replace(",", " ,").split()]
        if not self.words or not all(tokens) or len(tokens) > BABYAI_LENGTH:
            raise ValueError(
                f"The mission {mission!r} is not in the env's mission space. Declare it there, or leave missions out "
                "with MiniGridWrapper(env, mission=False)."
            )
        return tokens + [0] * (BABYAI_LENGTH - len(tokens))


class _Counts(np.ndarray):
    """SB3 sizes its inputs with ``sum(nvec)``, and RecurrentPPO's LSTM refuses a NumPy integer."""

    def __iter__(self) -> Any:
        return iter(self.tolist())

    def __array_wrap__(self, array: np.ndarray, context: Any = None, return_scalar: bool = False, /) -> Any:
        return array[()] if return_scalar else np.asarray(array)


class MiniGridSpace(spaces.MultiDiscrete):
    """
    A flat MiniGrid observation: the view in C order, the direction, then any mission tokens.

    The space is saved with a model, which is how ``predict`` can take raw observations.

    :param raw: The env's own observation space
    :param mission: Whether to keep a mission that varies
    :param cell: Categories of a cell's object, colour and state
    """

    def __init__(self, raw: Any, mission: bool, cell: list[int]):
        width, height, _ = raw["image"].shape
        tokens = MissionTokens(raw["mission"]) if mission else None
        self.tokens = tokens if tokens and tokens.counts else None
        mission_counts = self.tokens.counts if self.tokens else []
        self.view_shape = (width, height, 3)
        self.n_constant = len(mission_counts)
        counts = [*cell * (width * height), 4, *mission_counts]
        super().__init__(counts, dtype=np.uint8 if max(counts) < 256 else np.int32)  # type: ignore[arg-type]
        self.nvec = self.nvec.astype(np.int64).view(_Counts)

    def __eq__(self, other: object) -> bool:
        """Ignore the cells' categories: they depend on what is imported, and a saved model must fit regardless."""
        if not isinstance(other, MiniGridSpace):
            return super().__eq__(other)
        size = math.prod(self.view_shape)
        return self.view_shape == other.view_shape and np.array_equal(self.nvec[size:], other.nvec[size:])

    @cached_property
    def top_ids(self) -> np.ndarray:
        """The value of each entry above which ``fold_ids`` applies: only the view's ids are open-ended."""
        top: np.ndarray = (self.nvec - 1).astype(self.dtype)
        top[math.prod(self.view_shape) :] = np.iinfo(top.dtype).max
        return top

    def encode(self, observation: Any) -> Any:
        """Flatten a raw observation; pass a flat one through."""
        if not isinstance(observation, dict):
            return observation
        tail = [observation["direction"], *(self.tokens(observation["mission"]) if self.tokens else ())]
        flat = np.concatenate([observation["image"].ravel(), np.array(tail, dtype=self.dtype)])
        return fold_ids(flat, self.top_ids) if flat.shape == self.shape else flat


class MiniGridWrapper(gym.ObservationWrapper):
    """
    Make a MiniGrid or BabyAI env fit SB3, with a flat ``MultiDiscrete`` observation.

    :param env: The env, with its own ``Dict`` observation
    :param mission: Append the mission as tokens, if it varies between episodes
    """

    def __init__(self, env: gym.Env, mission: bool = True):
        super().__init__(env)
        raw = env.observation_space
        if not (
            isinstance(raw, spaces.Dict)
            and set(raw.keys()) == {"image", "direction", "mission"}
            and has_mission(raw)
            and _holds_cells(raw["image"], env.get_wrapper_attr)
        ):
            raise ValueError(
                f"MiniGridWrapper needs MiniGrid's own image, direction and mission, and got {raw}. Apply it before "
                "wrappers that add to the observation; after one that changes the image, use ImgObsWrapper instead."
            )
        self.observation_space = self._space = MiniGridSpace(raw, mission, cell_counts([env]))

    def observation(self, observation: dict[str, Any]) -> np.ndarray:
        return self._space.encode(observation)

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        # MiniGrid's 0 is an integer, and so would a ``SubprocVecEnv``'s array be, to which no bonus can be added.
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, float(reward), terminated, truncated, info


def has_mission(space: spaces.Space) -> bool:
    """Whether this is the space of a raw MiniGrid env, which SB3 cannot vectorise."""
    return isinstance(parts_of(space).get("mission"), MissionSpace)


def wrap_if_raw(env: gym.Env) -> gym.Env:
    """Apply ``MiniGridWrapper`` to a raw MiniGrid env; return any other as it is."""
    return MiniGridWrapper(env) if has_mission(env.observation_space) else env


def _holds_cells(space: spaces.Space, get_attr: Any, transposed: bool = False) -> bool:
    """Whether ``space`` has one cell of ids for each tile in view, or in the whole grid. Pixels have many more."""
    if not isinstance(space, spaces.Box) or len(space.shape) != 3 or space.dtype != np.uint8:
        return False
    *tiles, channels = np.roll(space.shape, -1) if transposed else space.shape
    return channels % 3 == 0 and tiles in ([get_attr("agent_view_size")] * 2, [get_attr("width"), get_attr("height")])


def find_id_counts(venv: VecEnv) -> dict[Key, np.ndarray]:
    """
    Find MiniGrid views that are declared as images, as ``ImgObsWrapper`` leaves them, stacked or not.

    :return: For each such array, the number of categories of each of its entries
    """
    images = {key: space for key, space in parts_of(venv.observation_space).items() if len(space.shape or ()) == 3}
    if not images or not env_has(venv, "gen_obs_grid"):
        return {}
    transposed = is_vecenv_wrapped(venv, VecTransposeImage)
    found, cell = {}, cell_counts(getattr(layers_of(venv)[-1], "envs", None))
    for key, space in images.items():
        if _holds_cells(space, lambda name: venv.get_attr(name, 0)[0], transposed):
            assert space.shape is not None
            counts = np.resize(cell, space.shape[0 if transposed else 2])
            found[key] = np.broadcast_to(counts[:, None, None] if transposed else counts, space.shape).copy()
    return found
