"""Logged episodes as users hold them, and reading them into checked arrays."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_ais.layout import Layout, Leaf

#: The steps that are checked at once
GROUP_STEPS = 1 << 16
_NUMBER, _FLAG = (Layout(space).leaves[0] for space in (spaces.Box(-np.inf, np.inf, ()), spaces.Box(0, 1, (), np.int8)))


def import_minari() -> Any:
    try:
        import minari
    except ImportError as error:
        raise ImportError('Minari datasets need an extra: pip install "sb3_ais[minari]".') from error
    return minari


class Episodes(list[dict[str, Any]]):
    """
    A list of dicts with Minari's fields, which also knows its spaces.

    :param episodes: Each has ``observations``, one more than its ``actions``. It may have ``rewards``,
        ``terminations``, ``truncations`` and ``action_masks``.
    :param observation_space: The space of an observation
    :param action_space: That of an action
    """

    def __init__(self, episodes: Iterable[dict[str, Any]], observation_space: spaces.Space, action_space: spaces.Space):
        super().__init__(episodes)
        self.observation_space, self.action_space = observation_space, action_space

    def to_minari(self, dataset_id: str, **details: Any) -> Any:
        """Store them as a local Minari dataset, and return that. The details are Minari's, such as ``description``."""
        minari = import_minari()
        if not all("rewards" in episode for episode in self):
            raise ValueError("A Minari dataset needs rewards, and an episode has none.")
        buffers = []
        for episode in self:
            never = np.zeros(len(episode["actions"]), bool)
            fields = {name: episode.get(name, never) for name in ("actions", "rewards", "terminations", "truncations")}
            infos = {"action_masks": episode["action_masks"]} if "action_masks" in episode else None
            buffers.append(
                minari.data_collector.EpisodeBuffer(**fields, observations=episode["observations"], infos=infos)
            )
        own = {"observation_space": self.observation_space, "action_space": self.action_space, "jpeg_encoding": False}
        return minari.create_dataset_from_buffers(dataset_id, buffers, **own | details)


def as_episodes(episodes: Any) -> Any:
    """A Minari dataset or a list, from either, from the id of a local dataset, or from one episode."""
    if isinstance(episodes, str | os.PathLike):
        episodes = import_minari().load_dataset(os.fspath(episodes))
    elif isinstance(episodes, Mapping):
        episodes = [episodes]
    elif not isinstance(episodes, Iterable):
        raise TypeError(f"Expected a Minari dataset or a list of episodes, not {episodes!r}.")
    elif not (isinstance(episodes, list) or hasattr(episodes, "iterate_episodes")):
        episodes = list(episodes)
    if not len(episodes):
        raise ValueError("The dataset is empty: it needs at least one episode.")
    return episodes


def _field(episode: Any, name: str) -> Any:
    if isinstance(episode, Mapping):
        return episode.get(name)
    return (getattr(episode, "infos", None) or {}).get(name) if name == "action_masks" else getattr(episode, name, None)


def without_rewards(episodes: Any) -> list[dict[str, Any]]:
    """The same episodes, as if none had been logged."""
    names = "observations", "actions", "terminations", "truncations", "action_masks"
    return [{name: _field(episode, name) for name in names} for episode in as_episodes(episodes)]


def _count(episode: Any, index: int) -> int:
    if missing := [name for name in ("observations", "actions") if _field(episode, name) is None]:
        raise ValueError(f"Episode {index} has no {missing[0]!r}. It must be a dict with Minari's fields.")
    actions = _field(episode, "actions")
    if np.isscalar(actions) or getattr(actions, "ndim", 1) == 0 or not len(actions):
        raise ValueError(f"Episode {index} has no steps: its 'actions' must hold one for each.")
    return len(actions)


def count_steps(episodes: Any) -> int:
    """The steps of all episodes."""
    return (
        sum(map(_count, episodes, range(len(episodes)), strict=True))
        if isinstance(episodes, list)
        else episodes.total_steps
    )


def _as_array(values: Any, leaf: Leaf, length: int, what: str) -> np.ndarray:
    try:
        array = np.asarray(values)
        array = array if array.dtype.kind in "biuf" else array.astype(np.float64)
    except (TypeError, ValueError) as error:
        for step, value in enumerate(values if isinstance(values, Iterable) else ()):
            _as_array_of_step(value, leaf, f"{what}, step {step}")
        raise ValueError(f"{what}: {error}.") from error
    shape = length, *leaf.shape
    if array.shape == shape:
        return array
    if array.shape[:1] != (length,):
        extra = " That is one more than the actions, since it holds what followed the last." * ("observations" in what)
        raise ValueError(f"{what}: the length is {len(np.atleast_1d(array))}, and must be {length}.{extra}")
    if leaf.holds_bytes and array.shape[1:] == (*shape[2:], shape[1]):
        return np.moveaxis(array, -1, 1)
    if [side for side in array.shape[1:] if side != 1] != [side for side in leaf.shape if side != 1]:
        raise ValueError(f"{what}: a step has shape {array.shape[1:]}, and the space has {leaf.shape}.")
    return array.reshape(shape)


def _as_array_of_step(value: Any, leaf: Leaf, what: str) -> None:
    try:
        np.asarray(value, np.float64).reshape(leaf.shape)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{what}: {value!r:.80} is not numbers of shape {leaf.shape}.") from error


def _by_key(observations: Any, layout: Layout, what: str) -> dict[Any, Any]:
    """Each array's values at all steps, from Minari's form or from a list of observations."""
    if hasattr(layout.space, "encode"):  # MiniGrid's own observations
        if isinstance(observations, Mapping):
            observations = [
                dict(zip(observations, row, strict=True)) for row in zip(*observations.values(), strict=True)
            ]
        if isinstance(observations[0], Mapping):
            observations = [layout.space.encode(dict(observation)) for observation in observations]
    found: dict[Any, Any] = {}
    for leaf in layout.leaves:
        try:
            if leaf.key is None:
                found[None] = observations
            elif isinstance(observations, list | np.ndarray):
                found[leaf.key] = [observation[leaf.key] for observation in observations]
            else:
                found[leaf.key] = observations[leaf.key]
        except (KeyError, IndexError, TypeError) as error:
            raise ValueError(f"{what} lack {leaf.key!r}, which is in the space {layout.space}.") from error
    return found


def _faults(values: np.ndarray, leaf: Leaf) -> np.ndarray:
    """Which entries of a batch are not in their space."""
    space: Any = leaf.space
    if leaf.kind == "categorical":
        low, high = (side.reshape(leaf.shape) for side in (leaf.first, leaf.first + leaf.counts - 1))
        high = high if leaf.top_ids is None else np.where(leaf.top_ids <= high, 255, high)
    else:
        low, high = space.low, space.high
    with np.errstate(all="ignore"):
        if space.dtype.kind == "f":  # Limits are exact only in that dtype
            values = values.astype(space.dtype, copy=False)
            return ~((values >= low) & (values <= high) & np.isfinite(values))
        whole = values % 1 == 0 if values.dtype.kind == "f" else True
        return ~((values >= low) & (values <= high) & whole)


class Group:
    """
    Some episodes end to end. ``arrays`` has a row for each observation, or for each step, by the name of the field.

    :param episodes: Each one's index in the dataset, and its arrays
    :param leaves: What each field must hold
    """

    def __init__(self, episodes: Sequence[tuple[int, dict[Any, np.ndarray]]], leaves: dict[Any, Leaf]):
        self.indices, parts = zip(*episodes, strict=True)
        self.lengths = np.array([len(part["actions"]) for part in parts])
        self.arrays = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        for name, values in self.arrays.items():
            faults, space = _faults(values, leaves[name]), leaves[name].space
            if faults.any():
                value = values[faults][0]
                advice = "is not allowed" if np.isnan(value) or leaves[name] is _NUMBER else f"is outside {space}"
                advice = "is neither True nor False" if leaves[name] is _FLAG else advice
                self.require_none(faults, name, f"the value {'NaN' if np.isnan(value) else value} {advice}")
        lasts = self.lengths.cumsum() - 1
        for name in self.arrays.keys() & {"terminations", "truncations"}:
            early = self.arrays[name] != 0
            early[lasts] = False
            self.require_none(early, name, "the episode ends before its last step. Split it there")

    def require_none(self, faults: np.ndarray, name: Any, problem: str) -> None:
        """Raise a ``ValueError`` that names the first row of a field with a fault, if there is one."""
        for row in faults.reshape(len(faults), -1).any(1).nonzero()[0][:1]:
            ends = (self.lengths + isinstance(name, tuple)).cumsum()
            place = ends.searchsorted(row, "right")
            step = row - (ends[place - 1] if place else 0)
            raise ValueError(f"Episode {self.indices[place]}, {_label(name)}, step {step}: {problem}.")


def _label(name: Any) -> str:
    if isinstance(name, str):
        return repr(name)
    return "'observations'" + ("" if name[1] is None else f"[{name[1]!r}]")


def groups_of(episodes: Any, layout: Layout, action_space: spaces.Space, n_options: int) -> Iterator[Group]:
    """
    Check the episodes, and serve them in an order that is mixed, but always the same.

    An array of the observation is under ``("observation", key)``.

    :param n_options: The size of an action mask
    """
    order = np.random.default_rng(0).permutation(len(episodes))
    mixed = (
        map(episodes.__getitem__, order)
        if isinstance(episodes, list)
        else episodes.iterate_episodes(episodes.episode_indices[order])
    )
    fields = {
        "actions": Layout(action_space).leaves[0],
        "rewards": _NUMBER,
        "terminations": _FLAG,
        "truncations": _FLAG,
    }
    fields["action_masks"] = Layout(spaces.MultiBinary(max(n_options, 1))).leaves[0]
    leaves = {("observation", leaf.key): leaf for leaf in layout.leaves} | fields
    waiting, size, first = [], 0, None
    most = GROUP_STEPS // max(1, sum(leaf.size for leaf in layout.leaves) // 64)
    for index, episode in zip(order.tolist(), mixed, strict=True):
        length, where = _count(episode, index), f"Episode {index}"
        seen = _by_key(_field(episode, "observations"), layout, f"{where}: the 'observations'")
        given: dict[Any, Any] = {("observation", key): values for key, values in seen.items()}
        given |= {name: values for name in fields if (values := _field(episode, name)) is not None}
        given = dict.fromkeys(("terminations", "truncations"), np.zeros(length, bool)) | given
        first = first or (index, given.keys())
        for name in given.keys() ^ first[1]:
            raise ValueError(f"Only one of the episodes {first[0]} and {index} has {name!r}: give it to all or none.")
        arrays = {
            name: _as_array(values, leaves[name], length + (name not in fields), f"{where}, {_label(name)}")
            for name, values in given.items()
        }
        waiting.append((index, arrays))
        if (size := size + length) >= most:
            yield Group(waiting, leaves)
            waiting, size = [], 0
    if waiting:
        yield Group(waiting, leaves)
