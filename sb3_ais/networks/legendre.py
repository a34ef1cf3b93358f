"""A linear memory for long delays: the Legendre memory unit (Voelker, Kajić and Eliasmith, NeurIPS 2019)."""

import torch as th
from torch import nn

from sb3_ais.networks.memory import Memory

#: Steps computed at once. Work within a block is quadratic in this, and linear in the number of blocks.
BLOCK = 64


class LegendreMemory(Memory):
    """
    Keep the recent past of a few learnt signals as Legendre coefficients, m' = A m + B u, and read them with one layer.

    A and B are fixed, so what happened ``horizon`` steps ago is there to be read before any gradient has reached it.

    :param input_dim: Size of an input
    :param hidden_size: Size of the output
    :param horizon: Length of the window, in steps
    :param channels: Number of signals
    :param order: Coefficients per signal. Single steps stay distinct if it is close to ``horizon``.
    """

    powers: th.Tensor
    impulse: th.Tensor

    def __init__(self, input_dim: int, hidden_size: int, horizon: int = 48, channels: int = 8, order: int = 48):
        super().__init__()
        self.channels, self.order = channels, order
        self.state_dim, self.output_dim = channels * order, hidden_size
        self.write = nn.Sequential(nn.Linear(input_dim, channels), nn.LayerNorm(channels, elementwise_affine=False))
        self.read = nn.Sequential(nn.Linear(self.state_dim, hidden_size), nn.LayerNorm(hidden_size), nn.ReLU())

        # The paper's equation 2 in the orthonormal basis, where white input gives coefficients of equal size.
        degree = th.arange(order, dtype=th.float64)
        norm, gap = (2 * degree + 1).sqrt(), degree[:, None] - degree
        system = th.zeros(order + 1, order + 1, dtype=th.float64)
        system[:order, :order] = -norm[:, None] * norm * th.where(gap < 0, (-1.0) ** gap, 1.0)
        system[:order, order] = norm
        held = th.linalg.matrix_exp(system / horizon)  # Zero-order hold
        a, b = held[:order, :order], held[:order, order] * horizon**0.5
        powers = [th.eye(order, dtype=th.float64)]
        for _ in range(BLOCK):
            powers.append(a @ powers[-1])
        stacked = th.stack(powers)
        self.register_buffer("powers", stacked[1:].mT.float().contiguous(), persistent=False)  # (A^(t+1))^T
        self.register_buffer("impulse", (stacked[:-1] @ b).float(), persistent=False)  # A^t B

    def step(self, inputs: th.Tensor, state: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        window = state.reshape(-1, self.channels, self.order) @ self.powers[0]
        state = (window + self.write(inputs)[..., None] * self.impulse[0]).flatten(1)
        return self.read(state), state

    def forward(self, inputs: th.Tensor, state: th.Tensor, episode_starts: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        blocks = []
        for signals, starts in zip(self.write(inputs).split(BLOCK), episode_starts.split(BLOCK), strict=True):
            steps, batch = starts.shape
            time = th.arange(steps, device=starts.device)
            source = (time[:, None] - time).clamp(min=0)  # (time, lag)
            episode = starts.cumsum(0)
            reaches = (episode[source] == episode[:, None]) & (time[:, None] >= time)[..., None]
            lagged = signals.index_select(0, source.flatten()).view(steps, steps, batch, -1) * reaches[..., None]
            written = lagged.flatten(2).mT @ self.impulse[:steps]  # (time, batch * channels, order)
            carried = (state.reshape(-1, self.order) @ self.powers[:steps]).view(steps, batch, -1)
            blocks.append(written.reshape(steps, batch, -1) + carried.masked_fill((episode > 0)[..., None], 0.0))
            state = blocks[-1][-1]
        return self.read(th.cat(blocks)), state
