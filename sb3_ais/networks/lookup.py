"""A memory that looks things up: fast weights, or linear attention (Schlag, Irie and Schmidhuber, ICML 2021)."""

import math

import torch as th
from torch import nn

from sb3_ais.networks.memory import Memory

#: Steps computed at once. Work within a block is quadratic in this, and linear in the number of blocks.
BLOCK = 128
#: The factors with which the input and the clock enter a key. The input's share is much the same at every step, and at
#: the clock's size it would make all keys alike.
INPUT_GAIN, CLOCK_GAIN = 0.1, 2.0


class LookupMemory(Memory):
    """
    Each step files a value under a key, and reads the earlier values by how well their keys fit its query.

    Values are made from the input. Keys and queries are made from the input and a clock, so a step can ask for what
    came with something, or for what came at some time. The state is the sum of keys times values, and then the time.

    :param input_dim: Size of an input
    :param hidden_size: Size of a value, and so of the output
    :param horizon: The clock tells this many steps in a row apart. A value fades to 1/e in four times as many.
    :param keys: Size of a key: about the number of things that can be kept apart
    """

    rates: th.Tensor

    def __init__(self, input_dim: int, hidden_size: int, horizon: int = 128, keys: int = 64):
        super().__init__()
        hands = math.ceil(horizon / 2)
        self.keys, self.output_dim, self.state_dim = keys, hidden_size, keys * hidden_size + 1
        self.period, self.decay = 4 * hands, 1 - 1 / (4 * horizon)
        self.of_input = nn.Linear(input_dim, 2 * keys + hidden_size)
        self.of_clock = nn.Linear(2 * hands, 2 * keys, bias=False)
        self.register_buffer("rates", math.pi * (th.arange(hands) + 0.5) / hands, persistent=False)

    def _project(self, inputs: th.Tensor, times: th.Tensor) -> tuple[th.Tensor, ...]:
        """The queries, keys and values."""
        addresses, values = self.of_input(inputs).split([2 * self.keys, self.output_dim], -1)
        angles = times[..., None] * self.rates
        addresses = INPUT_GAIN * addresses + CLOCK_GAIN * self.of_clock(th.cat([angles.sin(), angles.cos()], -1))
        return *addresses.chunk(2, -1), values

    def _bounded(self, read: th.Tensor) -> th.Tensor:
        return read * (read.square().mean(-1, keepdim=True) + self.keys).rsqrt()

    def _state(self, table: th.Tensor, times: th.Tensor) -> th.Tensor:
        return th.cat([table.flatten(1), (times[:, None] + 1) % self.period], 1)

    def step(self, inputs: th.Tensor, state: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        table, times = state[:, :-1].reshape(-1, self.keys, self.output_dim), state[:, -1].detach()
        query, key, value = self._project(inputs, times)
        after = th.baddbmm(table, key[:, :, None], value[:, None], beta=self.decay)
        return self._bounded((query[:, None] @ table)[:, 0]), self._state(after, times)

    def _block(self, inputs: th.Tensor, state: th.Tensor, starts: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """``forward`` with the batch first."""
        steps = th.arange(starts.shape[1], device=starts.device)
        began = th.where(starts, steps, -1).cummax(1)[0]
        carried = began < 0  # Still the episode of the state
        times = th.where(carried, state[:, -1:].detach() + steps, steps - began) % self.period
        queries, keys, values = self._project(inputs, times)
        table, ages = state[:, :-1].reshape(-1, self.keys, self.output_dim), steps[:, None] - steps - 1
        together = began[:, :, None] == began[:, None]
        fits = (queries @ keys.mT) * (together * ((ages >= 0) * self.decay ** ages.clamp(min=0)))
        read = fits @ values + (queries @ table) * (carried * self.decay**steps)[..., None]
        kept = keys * (together[:, -1] * self.decay ** steps.flip(0))[..., None]
        table = table * (carried[:, -1] * self.decay ** len(steps))[:, None, None] + kept.mT @ values
        return self._bounded(read), self._state(table, times[:, -1])

    def forward(self, inputs: th.Tensor, state: th.Tensor, episode_starts: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        outputs = []
        for some, starts in zip(inputs.split(BLOCK), episode_starts.bool().split(BLOCK), strict=True):
            output, state = self._block(some.transpose(0, 1), state, starts.T)
            outputs.append(output.transpose(0, 1))
        return th.cat(outputs), state
