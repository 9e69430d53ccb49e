"""Token sequences as one tree, which a transformer can take in a single pass without padding."""

from collections.abc import Hashable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

ROOT = -1


class TokenTree:
    """Nodes are numbered as they are added, so a parent comes before its children."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.depths: list[int] = []
        self._children: dict[tuple[int, int, Hashable], int] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, parent: int, token: int) -> int:
        self.tokens.append(token)
        self.parents.append(parent)
        self.depths.append(0 if parent == ROOT else self.depths[parent] + 1)
        return len(self) - 1

    def plant(self, tokens: Sequence[int], below: int = ROOT, owner: Hashable = None) -> list[int]:
        """The nodes of `tokens`. Those that the same owner has planted already are reused."""
        path = []
        for token in tokens:
            if (below, token, owner) not in self._children:
                self._children[below, token, owner] = self.add(below, token)
            below = self._children[below, token, owner]
            path.append(below)
        return path

    def sight(self) -> NDArray[np.bool_]:
        """Row k marks node k and its ancestors."""
        sight = np.eye(len(self), dtype=bool)
        for node, parent in enumerate(self.parents):
            if parent != ROOT:
                sight[node] |= sight[parent]
        return sight


def attention_mask(
    sight: NDArray[np.bool_], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """The additive 4-D mask that shows each row of `sight` only the columns that it marks."""
    mask = torch.zeros(1, 1, *sight.shape, dtype=dtype, device=device)
    return mask.masked_fill_(torch.as_tensor(~sight, device=device), torch.finfo(dtype).min)
