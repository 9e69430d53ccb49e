"""A small field for points, tables and tiny images."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from stanchion._options import check_integer

_FREQUENCIES = 6


class MLP(nn.Module):
    """For samples of this `shape`; with `classes`, it takes labels from 0 to one below that."""

    def __init__(
        self, shape: Sequence[int], *, classes: int | None = None, width: int = 256, depth: int = 3
    ) -> None:
        super().__init__()
        size = math.prod(check_integer("shape", side, 1) for side in shape)
        widths = [size] + [check_integer("width", width, 1)] * check_integer("depth", depth, 1)
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))
        self.time = nn.Linear(2 * _FREQUENCIES, width + 1)
        self.classes = None
        if classes is not None:
            self.classes = nn.Embedding(check_integer("classes", classes, 1), width)
            nn.init.normal_(self.classes.weight, std=0.3)
        self.output = nn.Linear(width, size)

    def forward(self, t: Tensor, x: Tensor, labels: Tensor | None = None) -> Tensor:
        flat, t = x.reshape(len(x), -1), t.reshape(-1, 1)
        angles = t * torch.arange(1, _FREQUENCIES + 1, device=x.device) * (torch.pi / 2)
        timing = self.time(torch.cat([angles.sin(), angles.cos()], 1))
        gate, condition = timing[:, :1], timing[:, 1:]
        if self.classes is not None:
            condition = condition + self.classes(_checked(labels, self.classes.num_embeddings))
        elif labels is not None:
            raise ValueError("an MLP takes labels only if it was made with classes")
        state = flat
        for layer in self.layers:
            state = nn.functional.silu(layer(state) + condition)
        # The ideal velocity is (E[data] − x)/(1 − t), so the layers need not carry the noise.
        return torch.reshape((self.output(state) + (gate - 1) * flat) / (1.1 - t), x.shape)


def _checked(labels: Tensor | None, classes: int) -> Tensor:
    if labels is None:
        raise ValueError("an MLP with classes needs the argument labels; a dataset's are not read")
    if labels.ndim > 1 or labels.is_floating_point():
        got = f"{labels.dtype} of shape {tuple(labels.shape)}"
        raise ValueError(f"labels must be one integer for each sample, got {got}")
    low, high = map(int, labels.aminmax())
    if low < 0 or high >= classes:
        raise ValueError(f"labels must be from 0 to {classes - 1}, got {low if low < 0 else high}")
    return labels
