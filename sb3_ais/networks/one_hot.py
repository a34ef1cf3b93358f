"""One-hot inputs: SB3's preprocessing in one indexed operation, and a linear layer on them."""

import numpy as np
import torch as th
from torch import nn

from sb3_ais.layout import Leaf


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
        self.leaf.require_in_space(ids)
        return (self.one_hot(ids) * self.kept) @ self.table
