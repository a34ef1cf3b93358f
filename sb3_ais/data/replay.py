"""A ring of past steps for each env, served as sequences."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch as th
from gymnasium import spaces

from sb3_ais.data.rollout import block_size, fitted
from sb3_ais.data.sequences import Sequences, as_array
from sb3_ais.layout import Arrays, Layout

#: Rows from one stored state to the next, and the rows of a *slot*. A sequence begins where a slot does.
STATE_ROWS, SLOT = 32, 8
#: A row's flags: an action was taken; an episode starts; the action ended it for good; the observation is real
ACTED, START, TERMINATED, SHOWN = 1, 2, 4, 8
#: The least error that a priority stands for, in the critic's units
LEAST_ERROR = 1e-3


def require_room(rows: int, row_bytes: float, advice: str) -> None:
    """Refuse rows that cannot fit in memory. The system would promise it, and kill the process when it is used."""
    if rows * row_bytes > (memory := psutil.virtual_memory().total):
        raise ValueError(
            f"A replay of {rows:,} steps takes {rows * row_bytes / 1e9:,.1f} GB, and this machine has "
            f"{memory / 1e9:,.1f}: {advice}."
        )


class Draw(NamedTuple):
    """Sequences to train on: the env and the first row of each, and its weight in a loss."""

    envs: np.ndarray
    firsts: np.ndarray
    weights: np.ndarray


class Replay:
    """
    Each env has a stream of *rows*, counted from 0. A row is an observation, and mostly the action taken on it.

    An episode's last observation has a row too. So what followed a step is always in the next row, no observation is
    stored twice, and one pass along a sequence also values its time-outs.

    :param buffer_size: The rows to keep, of all envs together
    :param layout: The observation's layout
    :param action_space: The action space
    :param n_envs: Number of envs
    :param state_dim: Size of a recurrent state
    :param priority: Draw a slot in proportion to this power of its largest error; 0 draws evenly
    :param correction: The power of the weights that undo that preference; 1 undoes it wholly
    """

    def __init__(
        self,
        buffer_size: int,
        layout: Layout,
        action_space: spaces.Space,
        n_envs: int,
        state_dim: int,
        priority: float = 0.0,
        correction: float = 0.5,
    ):
        self.buffer_size, self.layout, self.action_space, self.n_envs = buffer_size, layout, action_space, n_envs
        self.priority, self.correction = priority, correction
        # The oldest rows are of no use once the state before them has gone.
        self.capacity = STATE_ROWS * (math.ceil(buffer_size / n_envs / STATE_ROWS) + 1)
        forms = self._forms(layout, action_space)
        self.arrays = {name: np.zeros((self.capacity, n_envs, *shape), dtype) for name, (shape, dtype) in forms.items()}
        self.arrays["states"] = np.zeros((self.capacity // STATE_ROWS, n_envs, state_dim), np.float32)
        self.arrays["errors"] = np.zeros((self.capacity // SLOT, n_envs), np.float32)
        #: Each env's newest row, which waits for its action, and its first that ``fresh`` has not served
        self.heads, self.served = np.full(n_envs, -1), np.zeros(n_envs, np.int64)
        #: Steps that were ever added, and how many of them ``fresh`` has not served
        self.n_added = self.n_fresh = 0
        self.largest_error, self._all = 1.0, np.arange(n_envs)

    @staticmethod
    def _forms(layout: Layout, space: Any) -> dict[Any, tuple[tuple[int, ...], Any]]:
        """The shape and dtype of what each row holds."""
        if isinstance(space, spaces.Box):
            actions = (space.low.size,), np.dtype(np.float32)
        else:
            actions = space.shape, np.min_scalar_type(np.max(space.nvec if hasattr(space, "nvec") else space.n))
        forms: dict[Any, Any] = {("observation", leaf.key): (leaf.shape, leaf.space.dtype) for leaf in layout.leaves}
        return forms | {"actions": actions, "rewards": ((), np.float32), "flags": ((), np.uint8)}

    @classmethod
    def row_bytes(cls, layout: Layout, action_space: spaces.Space, state_dim: int) -> float:
        """The memory of a row, without masks or a bonus."""
        forms = cls._forms(layout, action_space).values()
        return sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in forms) + 4 * state_dim / STATE_ROWS

    @property
    def oldest(self) -> np.ndarray:
        """Each env's first row that is still there."""
        return np.maximum(self.heads // STATE_ROWS * STATE_ROWS + STATE_ROWS - self.capacity, 0)

    def size(self) -> int:
        """How many steps it holds."""
        return int(np.count_nonzero(self.arrays["flags"] & ACTED))

    def _as_rows(self, arrays: Arrays) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for leaf in self.layout.leaves:
            name = "observation", leaf.key
            self.arrays[name], values = fitted(leaf, self.arrays[name], arrays[leaf.key])
            yield self.arrays[name], values

    def show(self, arrays: Arrays, flags: Any, state: Any, envs: np.ndarray | None = None) -> None:
        """Give some envs, by default all, a new row. The arguments are of all, and the state is from before it."""
        pairs, own, envs = list(self._as_rows(arrays)), self.arrays, self._all if envs is None else envs
        self.heads[envs] += 1
        rows = self.heads[envs] % self.capacity
        for place in (rows % STATE_ROWS == 0).nonzero()[0].tolist():
            row, env = rows[place], envs[place]
            own["states"][row // STATE_ROWS, env] = as_array(state[env])
            own["flags"][row : row + STATE_ROWS, env] = own["errors"][row // SLOT : (row + STATE_ROWS) // SLOT, env] = 0
        for store, values in pairs:
            store[rows, envs] = values[envs]
        own["flags"][rows, envs] = flags

    def begin(self, arrays: Arrays, starts: np.ndarray, state: Any) -> None:
        """Go on from these observations. Unless an env's newest row holds its own, an episode starts there."""
        newest = self.heads % self.capacity, self._all
        same = (self.heads >= 0) & (~starts | (self.arrays["flags"][newest] & START != 0))
        for store, values in self._as_rows(arrays):
            same &= (store[newest] == values).reshape(self.n_envs, -1).all(1)
        self.show(arrays, START | SHOWN, state, (~same).nonzero()[0])

    def add(self, choices: np.ndarray, rewards: np.ndarray, terminated: np.ndarray, **others: Any) -> None:
        """Complete each env's newest row. The others are ``bonuses`` and ``forbidden`` actions, or None for none."""
        own, rows = self.arrays, self.heads % self.capacity
        newest = rows, self._all
        own["actions"][newest], own["rewards"][newest] = choices, rewards
        own["flags"][newest] |= ACTED | TERMINATED * terminated.astype(np.uint8)
        for name, values in others.items():
            if values is not None and name not in own:
                own[name] = np.zeros((self.capacity, *values.shape), values.dtype)
            if name in own:
                own[name][newest] = 0 if values is None else values
        if self.priority:
            own["errors"][rows // SLOT, self._all] = self.largest_error**self.priority
        self.n_added, self.n_fresh = self.n_added + self.n_envs, self.n_fresh + self.n_envs

    def _places(self, rows: np.ndarray, envs: np.ndarray) -> np.ndarray:
        return np.minimum(rows, self.heads[envs]) % self.capacity * self.n_envs + envs

    def _flags(self, rows: np.ndarray, envs: np.ndarray) -> np.ndarray:
        return self.arrays["flags"].take(self._places(rows, envs)) * (rows <= self.heads[envs])

    def draw(self, count: int, length: int, rng: np.random.Generator) -> Draw:
        """Draw slots in which something was done, and for each a sequence of ``length`` rows that holds it."""
        oldest, weights = self.oldest // SLOT, np.ones(count, np.float32)
        if self.priority:
            errors = self.arrays["errors"][: self.heads.max() // SLOT + 1].ravel()
            totals = errors.cumsum(dtype=np.float64)
            places = totals.searchsorted((1 - rng.random(count)) * totals[-1])
            slots, envs = np.divmod(places, self.n_envs)
            slots = oldest[envs] + (slots - oldest[envs]) % (self.capacity // SLOT)
            weights = errors[places] ** -self.correction
        else:
            totals = (self.heads // SLOT + 1 - oldest).cumsum()
            (slots, envs), empty = np.zeros((2, count), np.int64), np.ones(count, bool)
            while empty.any():
                places = rng.integers(totals[-1], size=empty.sum())
                envs[empty] = some = totals.searchsorted(places, "right")
                slots[empty] = self.heads[some] // SLOT + 1 + places - totals[some]
                empty = ~(self._flags(SLOT * slots + np.arange(SLOT)[:, None], envs) & ACTED).any(0)
        firsts = np.maximum(slots - rng.integers(length // SLOT, size=count), oldest[envs])
        return Draw(envs, SLOT * firsts, weights / weights.mean())

    def set_errors(self, draw: Draw, errors: np.ndarray) -> None:
        """Renew the priorities of the drawn rows, from the size of their errors, (time, batch)."""
        errors = errors.reshape(-1, SLOT, len(draw.envs)).max(1) + LEAST_ERROR
        slots, envs = np.broadcast_arrays(draw.firsts // SLOT + np.arange(len(errors))[:, None], draw.envs)
        places = slots % (self.capacity // SLOT), envs
        kept = (slots <= self.heads[envs] // SLOT) & (self.arrays["errors"][places] > 0)
        self.arrays["errors"][places[0][kept], envs[kept]] = errors[kept] ** self.priority
        self.largest_error = max(float(errors.max()), 0.99 * self.largest_error)

    def state_before(self, draw: Draw, burn_in: int) -> tuple[np.ndarray, np.ndarray]:
        """The last stored state at least ``burn_in`` rows before each sequence, or else the oldest, and its row."""
        rows = np.maximum((draw.firsts - burn_in) // STATE_ROWS * STATE_ROWS, self.oldest[draw.envs])
        return self.arrays["states"][rows % self.capacity // STATE_ROWS, draw.envs], rows

    def sequences(
        self, firsts: np.ndarray, envs: np.ndarray, length: int, read: Callable[[Arrays], Any], device: th.device
    ) -> Sequences:
        """
        Serve runs of rows, with no state. All count as valid, and the extra ``acted`` tells which are steps.

        :param read: Makes tensors of the stored observations
        """
        rows, own = firsts + np.arange(length + 1)[:, None], self.arrays
        places, flags = self._places(rows, envs), self._flags(rows, envs)

        def pick(name: Any, places: np.ndarray = places[:-1]) -> np.ndarray:
            return own[name].reshape(-1, *own[name].shape[2:]).take(places, 0)

        def tensor(array: np.ndarray) -> th.Tensor:
            return th.from_numpy(array).to(device)

        seen = read({leaf.key: pick(("observation", leaf.key), places) for leaf in self.layout.leaves})
        actions, rewards, acted = pick("actions"), pick("rewards"), flags[:-1] & ACTED != 0
        return Sequences(
            self.layout.join({key: part[:-1] for key, part in seen.items()}),
            tensor(actions if actions.dtype.kind == "f" else actions.astype(np.int64)),
            tensor(rewards + pick("bonuses") if "bonuses" in own else rewards),
            self.layout.join({key: part[1:] for key, part in seen.items()}),
            terminated=tensor(flags[:-1] & TERMINATED != 0),
            starts=tensor(flags[:-1] & START != 0),
            followed=tensor(acted & (flags[1:] & SHOWN != 0)),
            reward_targets=tensor(rewards),
            action_masks=tensor(~(pick("forbidden") & acted[..., None])) if "forbidden" in own else None,
            extras={"acted": tensor(acted)},
        )

    def fresh(self) -> Iterator[list[tuple[np.ndarray, np.ndarray]]]:
        """The rows and envs of the steps since the last call: in groups of blocks that are cheap to copy."""
        firsts, size = np.maximum(self.served, self.oldest), block_size(self.layout)
        self.served, self.n_fresh, most = self.heads.copy(), 0, math.ceil(4096 / self.n_envs)
        for offset in range(0, (self.heads - firsts).max(), most):
            rows, envs = np.broadcast_arrays(firsts + offset + np.arange(most)[:, None], self._all)
            acted = self._flags(rows, envs) & ACTED != 0
            if count := acted.sum():
                parts = (np.split(part[acted], range(size, count, size)) for part in (rows, envs))
                yield list(zip(*parts, strict=True))

    def contents(self) -> dict[str, Any]:
        """All that it holds, as plain values and arrays."""
        chunks = self.heads.max() // STATE_ROWS + 1
        arrays = {
            name: array[: chunks * STATE_ROWS * len(array) // self.capacity] for name, array in self.arrays.items()
        }
        names = "buffer_size", "action_space", "heads", "served", "n_added", "n_fresh", "priority", "largest_error"
        return {name: getattr(self, name) for name in names} | {
            "arrays": arrays,
            "observation_space": self.layout.space,
        }

    def restore(self, contents: dict[str, Any]) -> None:
        """Take over the ``contents`` of a replay of the same form."""
        for name, saved in contents["arrays"].items():
            length = len(self.arrays[name]) if name in self.arrays else self.capacity
            self.arrays[name] = np.zeros((length, *saved.shape[1:]), saved.dtype)
            self.arrays[name][: len(saved)] = saved
        for name in ("heads", "served", "n_added", "n_fresh", "largest_error"):
            setattr(self, name, contents[name])
        if self.priority != contents["priority"]:
            used = (self.arrays["flags"] & ACTED).reshape(-1, SLOT, self.n_envs).any(1)
            self.arrays["errors"][:] = used * self.largest_error**self.priority
