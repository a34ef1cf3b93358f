"""Logged episodes, end to end in the rows of a replay."""

import copy
from typing import Any

import numpy as np
import torch as th

from sb3_ais.data.episodes import Group, as_episodes, count_steps, groups_of
from sb3_ais.data.replay import ACTED, SHOWN, START, TERMINATED, Replay, require_room
from sb3_ais.data.rollout import discounted_sums
from sb3_ais.layout import Layout


class Log:
    """
    A checked copy of a dataset. Its episodes are mixed, so any range of its rows is a fair sample.

    :param episodes: See ``as_episodes``
    :param layout: The observation's layout
    :param actions: The networks' ``Actions``
    """

    def __init__(self, episodes: Any, layout: Layout, actions: Any):
        episodes, actions = as_episodes(episodes), copy.deepcopy(actions).cpu()
        self.n_steps = count_steps(episodes)
        self.rows = range(self.n_steps + len(episodes))
        require_room(len(self.rows), Replay.row_bytes(layout, actions.space, 0), "use fewer episodes")
        self.replay = replay = Replay(len(self.rows), layout, actions.space, 1, 0)
        for group in groups_of(episodes, layout, actions.space, actions.width):
            self._add(group, actions)
        #: Whether the episodes have rewards, and masks that their observations do not hold
        self.has_rewards, self.has_masks = (name in group.arrays for name in ("rewards", "action_masks"))
        replay.n_added = replay.n_fresh = self.n_steps
        self.flags, self.rewards = (replay.arrays[name][: len(self.rows), 0] for name in ("flags", "rewards"))
        #: The first row of each episode
        self.firsts = np.flatnonzero(self.flags & START)

    def _add(self, group: Group, actions: Any) -> None:
        replay, given, lengths = self.replay, group.arrays, group.lengths
        own, first = replay.arrays, replay.heads[0] + 1
        steps = first + np.arange(lengths.sum()) + np.arange(len(lengths)).repeat(lengths)
        replay.heads[0] = steps[-1] + 1
        rows, seen = slice(first, steps[-1] + 2), {}
        for leaf in replay.layout.leaves:
            name = "observation", leaf.key
            own[name][rows, 0] = seen[leaf.key] = leaf.of({leaf.key: given[name].astype(own[name].dtype, copy=False)})
        taken = actions.from_env(th.from_numpy(given["actions"].astype(np.float64)))
        own["actions"][steps, 0], own["rewards"][steps, 0] = taken.numpy(), given.get("rewards", 0)
        own["flags"][rows] = SHOWN
        own["flags"][steps, 0] |= ACTED | TERMINATED * given["terminations"].astype(np.uint8)
        own["flags"][steps[lengths.cumsum() - lengths]] |= START
        if "action_masks" in given:
            masks = actions.check_masks(given["action_masks"], len(steps))
        elif (masks := actions.masks(seen)) is not None:
            masks = masks[steps - first]
        if masks is not None:
            group.require_none(actions.ruled_out(taken, masks), "actions", "its mask rules the action out")
            own.setdefault("forbidden", np.zeros((replay.capacity, 1, actions.width), bool))[steps, 0] = ~masks

    def split(self, share: float, most: int) -> tuple[range, range]:
        """Rows to train on, and about this share of them to hold out: whole episodes, if there are enough."""
        total = len(self.rows)
        size = max(2, min(round(share * total), most))
        cut = self.firsts[np.abs(self.firsts - (total - size)).argmin()]
        cut = int(cut if cut and size / 2 <= total - cut <= 2 * size else total - size)
        cut += not self.flags[cut] & ACTED
        return (range(cut), range(cut, total)) if share and cut > 1 else (self.rows, self.rows)

    def lanes(self, rows: range, most: int, rng: np.random.Generator | None) -> np.ndarray:
        """Cut rows where episodes start, into at most so many lanes of about equal length. Return all their edges."""
        places = np.arange(1, most) + (0 if rng is None else rng.uniform(-0.5, 0.5, most - 1))
        cuts = self.firsts[
            self.firsts.searchsorted(rows.start + places * len(rows) / most).clip(max=len(self.firsts) - 1)
        ]
        return np.unique([rows.start, *cuts[(cuts > rows.start) & (cuts < rows.stop)], rows.stop])

    def returns(self, gamma: float) -> np.ndarray:
        """The discounted rewards from each row on. An episode that was cut short goes on at the mean reward."""
        acted = self.flags & ACTED != 0
        tail = self.rewards.sum(dtype=np.float64) / self.n_steps / (1 - gamma) if gamma < 1 else 0.0
        terms, discounts = np.where(acted, self.rewards, np.float32(tail)), acted & (self.flags & TERMINATED == 0)
        returns, carry = np.empty_like(terms), 0.0
        for stop in range(len(terms), 0, -(1 << 16)):
            some = slice(max(stop - (1 << 16), 0), stop)
            sums = discounted_sums(terms[some][::-1, None], gamma * discounts[some][::-1, None], carry)[::-1, 0]
            returns[some], carry = sums, sums[0]
        return returns
