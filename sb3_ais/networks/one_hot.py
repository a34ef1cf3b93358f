"""One-hot inputs: SB3's preprocessing in one indexed operation, and a linear layer that never builds them."""

from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_ais.layout import Leaf
from sb3_ais.networks import fast
from sb3_ais.networks.kernels.rows import spread_rows, sum_rows


class OneHot(nn.Module):
    """
    Concatenate the one-hot codes of an array's entries.

    :param counts: Number of categories of each entry
    :param first: Lowest category of each entry
    """

    offsets: th.Tensor

    def __init__(self, counts: np.ndarray, first: np.ndarray | int = 0):
        super().__init__()
        self.width = int(counts.sum())
        self.register_buffer("offsets", th.as_tensor(counts.cumsum() - counts - first), persistent=False)

    def forward(self, ids: th.Tensor) -> th.Tensor:
        columns = ids.reshape(ids.shape[0], -1).long() + self.offsets
        return th.zeros(ids.shape[0], self.width, device=ids.device).scatter_(1, columns, 1.0)


class _SumRows(th.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: th.Tensor, ids: np.ndarray, layer: "OneHotLinear") -> th.Tensor:
        out = np.zeros((len(ids), table.shape[1]), np.float32)
        ctx.ids, ctx.layer = layer.add_rows(table.detach().numpy(), ids, out), layer
        return th.from_numpy(out)

    @staticmethod
    def backward(ctx: Any, grad: th.Tensor) -> tuple[th.Tensor, None, None]:  # type: ignore[override]
        layer = ctx.layer
        table = th.zeros_like(layer.table)
        spread_rows(grad.contiguous().numpy(), ctx.ids, layer.leaf.first, layer.starts, layer.skipped, table.numpy())
        return table, None, None


class OneHotLinear(nn.Module):
    """
    A linear layer on the one-hot codes of a categorical array: a sum of one row of a table per entry.

    In a wide array the lowest category of each entry adds nothing. A bias does its work, so nothing is lost, and
    most of a grid is "empty" or "unseen", so most of the sum is saved.

    :param leaf: The array
    :param width: Number of outputs
    :param std: Deviation of the initial weights
    """

    kept: th.Tensor

    def __init__(self, leaf: Leaf, width: int, std: float):
        super().__init__()
        self.leaf = leaf
        self.one_hot = OneHot(leaf.counts, leaf.first)
        self.starts = leaf.counts.cumsum() - leaf.counts
        self.skipped = 0 if leaf.size > 16 else -1
        kept = th.ones(self.one_hot.width)
        kept[self.starts] = float(self.skipped != 0)
        self.register_buffer("kept", kept, persistent=False)
        self.table = nn.Parameter(std * th.randn(self.one_hot.width, width) * kept[:, None])

    def forward(self, ids: th.Tensor) -> th.Tensor:
        table = self.table
        return _SumRows.apply(table, ids.numpy(), self) if fast.suits(table) else self.dense(ids)

    def dense(self, ids: th.Tensor) -> th.Tensor:
        """The same as a matrix product, for accelerators and export."""
        return (self.one_hot(ids) * self.kept) @ self.table

    def add_rows(self, table: np.ndarray, ids: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Add the layer's output to ``out``. Return the ids as the kernels take them."""
        leaf = self.leaf
        ids = ids.reshape(len(ids), -1)
        if ids.dtype != np.uint8:
            ids = ids.astype(np.int64, copy=False)
        if ids.shape[1] != len(leaf.counts):
            raise ValueError(f"The {leaf.name} has {ids.shape[1]} entries; expected {len(leaf.counts)}.")
        entry = sum_rows(table, ids, leaf.first, leaf.counts, self.starts, self.skipped, out)
        if entry >= 0:
            low = leaf.first[entry]
            raise ValueError(
                f"Entry {entry} of the {leaf.name} is outside its space, which runs from {low} to "
                f"{low + leaf.counts[entry] - 1}. Fix the env's observation_space."
            )
        return ids
