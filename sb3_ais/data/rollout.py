"""One rollout, stored dense and time-major, and served as minibatches of sequences."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch as th

from sb3_ais._jit import njit
from sb3_ais.data.endings import Endings
from sb3_ais.data.sequences import Block, Sequences, as_array
from sb3_ais.layout import Arrays, Layout, Leaf


@njit
def _accumulate(sums: np.ndarray, discounts: np.ndarray) -> None:
    for step in range(1, len(sums)):
        for column in range(sums.shape[1]):
            sums[step, column] += discounts[step, column] * sums[step - 1, column]


def discounted_sums(terms: np.ndarray, discounts: np.ndarray, carry: Any = 0.0) -> np.ndarray:
    """Run ``sums[t] = terms[t] + discounts[t] * sums[t - 1]`` down a matrix, from ``carry``."""
    sums = np.array(terms, np.float64, order="C")
    sums[0] += discounts[0] * carry
    _accumulate(sums, np.array(discounts, np.float64, order="C"))
    return sums


def fitted(leaf: Leaf, store: np.ndarray, values: Any) -> tuple[np.ndarray, np.ndarray]:
    """A store of (time, n_envs, ...) in a dtype that holds the envs' values, and those in the shape of one time."""
    values, shape = np.asarray(values), store.shape[1:]
    # ``VecNormalize`` hands on floats under a space of integers.
    if values.dtype != store.dtype and values.dtype.kind == "f" and leaf.kind != "categorical":
        store = store.astype(np.result_type(store, values), copy=False)
    if values.size != math.prod(shape):
        raise ValueError(f"The envs' {leaf.name} has shape {values.shape}; its space makes that {shape}.")
    return store, values.reshape(shape)


def block_size(layout: Layout) -> int:
    """So many observations are small enough to copy as floats."""
    return min(max(2**21 // sum(leaf.size for leaf in layout.leaves), 1), 4096)


class Rollout:
    """
    The steps of all envs between two updates. Per-step arrays are (n_steps, n_envs, ...), and a *row* is
    ``step * n_envs + env``.

    Each observation is stored once, in its own dtype, and a recurrent state only where a sequence starts.

    :param layout: The observation's layout
    :param n_steps: Steps per env
    :param n_envs: Number of envs
    :param bptt_steps: Length of a sequence
    :param state_dim: Size of a recurrent state
    :param in_env_units: Converts the policy's choices to SB3's actions
    """

    #: Fills ``returns`` and ``advantages`` from the rest; the algorithm sets it
    fill_targets: Callable[[], None]

    def __init__(
        self,
        layout: Layout,
        n_steps: int,
        n_envs: int,
        bptt_steps: int,
        state_dim: int,
        in_env_units: Callable[[np.ndarray], np.ndarray] = np.asarray,
    ):
        self.in_env_units = in_env_units
        self.layout, self.buffer_size, self.n_envs, self.bptt_steps = layout, n_steps, n_envs, bptt_steps
        self.block_size = block_size(layout)
        shape = (n_steps, n_envs)
        # One more step holds the observation that follows the rollout.
        self._observations = {
            leaf.key: np.zeros((n_steps + 1, n_envs, *leaf.shape), leaf.space.dtype) for leaf in layout.leaves
        }
        self.states = np.zeros((math.ceil(n_steps / bptt_steps), n_envs, state_dim), np.float32)
        self.episode_starts = np.zeros(shape, bool)
        self.dones, self.truncated = np.zeros((2, *shape), bool)
        #: Whether the observation that followed the step is known
        self.followed = np.ones(shape, bool)
        #: The env's rewards, which the reward head predicts
        self.reward_targets = np.zeros(shape, np.float32)
        #: The rewards that the agent maximises: the same, plus whatever callbacks added
        self.rewards = np.zeros(shape, np.float32)
        self.values, self.log_probs, self.returns, self.advantages = np.zeros((4, *shape), np.float32)
        #: Q at each step, and the value of what follows one that is truncated or ends the rollout
        self.action_values, self.bootstraps = np.zeros((2, *shape), np.float32)
        #: Other per-step arrays, made on first use: the policy's choices, and any action masks
        self.fields: dict[str, np.ndarray] = {}
        self.reset()

    @property
    def observations(self) -> Any:
        return self.layout.join({key: store[:-1] for key, store in self._observations.items()})

    @property
    def choices(self) -> np.ndarray:
        """The actions as the policy holds them."""
        return self.fields["choices"]

    @property
    def actions(self) -> np.ndarray:
        """The actions in the env's units, unclipped and read-only."""
        return np.broadcast_to(self.in_env_units(self.choices), self.choices.shape)

    def reset(self) -> None:
        self._last_rows = np.zeros(0, np.int64)
        self._last_observations: Arrays = {}
        self.fields.clear()
        self.truncated[:] = False
        self.pos, self.full = 0, False

    def store_observation(self, step: int, observation: Any) -> Arrays:
        """Store what the envs showed before ``step``, and return the stored arrays."""
        stored = {}
        for leaf in self.layout.leaves:
            self._observations[leaf.key], values = fitted(leaf, self._observations[leaf.key], leaf.of(observation))
            stored[leaf.key] = slot = self._observations[leaf.key][step]
            slot[...] = values
        return stored

    def store_state(self, step: int, state: Any) -> None:
        """Store the state before ``step``, if a sequence starts there."""
        if step % self.bptt_steps == 0:
            self.states[step // self.bptt_steps] = as_array(state)

    def store_field(self, name: str, step: int, values: np.ndarray) -> None:
        if name not in self.fields:
            # Ones, so that a step without masks allows everything
            self.fields[name] = np.ones((self.buffer_size, *values.shape), values.dtype)
        self.fields[name][step] = values

    def store_endings(self, endings: Endings) -> None:
        """Store the episodes' last observations, which the VecEnv's resets have replaced. The rest must be in."""
        self.followed[:] = ~self.dones
        if endings.rows:
            rows = np.array(endings.rows)
            around = self.observations_at(rows), self.observations_at(rows + self.n_envs)
            self._last_rows, self._last_observations = endings.believed(self.truncated.flat[rows], *around)
            self.followed.flat[self._last_rows] = True

    def take(self, array: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Pick rows of a per-step array."""
        return array.take(rows) if array.ndim == 2 else array.reshape(-1, *array.shape[2:]).take(rows, axis=0)

    def observations_at(self, rows: np.ndarray) -> Arrays:
        return {key: self.take(store, rows) for key, store in self._observations.items()}

    def next_observations_at(self, rows: np.ndarray) -> Arrays:
        """What followed the action of each row, as far as it is ``followed``."""
        arrays = self.observations_at(rows + self.n_envs)
        (ends,) = (self.take(self.dones, rows) & self.take(self.followed, rows)).nonzero()
        if len(ends):
            places = self._last_rows.searchsorted(rows[ends])
            for key, values in self._last_observations.items():
                arrays[key][ends] = values[places]
        return arrays

    def blocks(self, rows: np.ndarray | None = None) -> list[np.ndarray]:
        """Split ``rows``, by default all, into blocks of ``block_size``."""
        rows = np.arange(self.buffer_size * self.n_envs) if rows is None else rows
        return [rows[start : start + self.block_size] for start in range(0, len(rows), self.block_size)]

    def compute_returns(self, estimates: np.ndarray, bootstraps: np.ndarray, gamma: float, trace: float) -> None:
        """
        Fill ``returns`` with λ-returns.

        :param estimates: The critic's estimate at each step
        :param bootstraps: The value of what follows a step that ends an episode (0 if it terminated) or the rollout
        :param gamma: The discount
        :param trace: λ
        """
        going_on = ~self.dones
        going_on[-1] = False
        following = np.where(going_on, (1 - trace) * np.roll(estimates, -1, axis=0), bootstraps)
        terms, discounts = self.rewards + gamma * following, gamma * trace * going_on
        self.returns[:] = discounted_sums(terms[::-1], discounts[::-1])[::-1]

    def compute_returns_and_advantage(self, last_values: Any = None, dones: Any = None) -> None:
        """
        Bring the returns and advantages up to date after a change of ``rewards``, as SB3's method does.

        :param last_values: The values of what follows the rollout; by default the critic's
        :param dones: For which envs nothing follows; by default those whose episode ended
        """
        going_on = ~self.dones[-1]
        if last_values is not None:
            values = np.asarray(as_array(last_values))
            self.bootstraps[-1, going_on] = values.ravel()[going_on]
        if dones is not None:
            self.bootstraps[-1, going_on & np.asarray(dones, bool)] = 0
        self.fill_targets()

    def sequences(self, rows: np.ndarray, device: th.device, state: Any = None, valid: Any = None) -> Sequences:
        """Serve rows, (time, batch), with the estimates as extras. The other two are arrays for ``Sequences``."""
        tensor: Any = th.from_numpy if device.type == "cpu" else partial(th.as_tensor, device=device)

        def pick(array: np.ndarray) -> th.Tensor:
            return tensor(self.take(array, rows))

        following = self.next_observations_at(rows.ravel())
        return Sequences(
            self.layout.join({key: pick(store) for key, store in self._observations.items()}),
            pick(self.choices),
            pick(self.rewards),
            self.layout.join(
                {key: tensor(part.reshape(rows.shape + part.shape[1:])) for key, part in following.items()}
            ),
            terminated=tensor(self.dones.take(rows) & ~self.truncated.take(rows)),
            starts=pick(self.episode_starts),
            valid=None if valid is None else th.from_numpy(valid),
            followed=pick(self.followed),
            reward_targets=pick(self.reward_targets),
            action_masks=pick(self.fields["action_masks"]) if "action_masks" in self.fields else None,
            state=None if state is None else tensor(state),
            extras={name: pick(getattr(self, name)) for name in ("log_probs", "values", "returns", "advantages")},
        )

    def n_minibatches(self, batch_size: int) -> int:
        """The fewest minibatches of whole sequences that average ``batch_size`` steps or less."""
        return min(len(self.states) * self.n_envs, math.ceil(self.buffer_size * self.n_envs / batch_size))

    def _deal(self, batch_size: int, rng: np.random.Generator) -> Iterator[tuple[np.ndarray, int]]:
        """Shuffle the sequences into minibatches. Yield the indices of each, and the length of its longest."""
        total, count = len(self.states) * self.n_envs, self.n_minibatches(batch_size)
        order, rest = rng.permutation(total), self.buffer_size % self.bptt_steps
        if rest:  # Each gets its share of the short ones, so that shapes repeat
            order = order[np.argsort(order >= total - self.n_envs, kind="stable")]
        for first in range(count):
            yield order[first::count], rest if rest and order[first] >= total - self.n_envs else self.bptt_steps

    def _block(self, minibatches: list[np.ndarray], length: int, device: th.device) -> Block:
        chunk, env = np.divmod(np.concatenate(minibatches), self.n_envs)
        steps = chunk * self.bptt_steps + np.arange(length)[:, None]
        valid = steps < self.buffer_size if steps[-1].max() >= self.buffer_size else None
        rows = np.minimum(steps, self.buffer_size - 1) * self.n_envs + env
        edges = [0, *accumulate(map(len, minibatches))]
        return Block(self.sequences(rows, device, self.states[chunk, env], valid), edges)

    def minibatches(self, batch_size: int, rng: np.random.Generator, device: th.device) -> Iterator[Sequences]:
        """Shuffle the sequences and deal them out. A short one is padded with its last step."""
        for block in self.epochs(batch_size, 1, rng, device):
            yield from block.batches()

    def epochs(self, batch_size: int, n_epochs: int, rng: np.random.Generator, device: th.device) -> Iterator[Block]:
        """The ``minibatches`` of several epochs, in blocks."""
        waiting: list[np.ndarray] = []
        length = size = 0
        for sequences, own in (minibatch for _ in range(n_epochs) for minibatch in self._deal(batch_size, rng)):
            if waiting and (own != length or size + own * len(sequences) > self.block_size):
                yield self._block(waiting, length, device)
                waiting, size = [], 0
            waiting.append(sequences)
            length, size = own, size + own * len(sequences)
        yield self._block(waiting, length, device)
