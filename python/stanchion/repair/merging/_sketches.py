"""A few random projections of a task's changes, by which a repeat is recognised."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

_SIDE = 8  # a tensor X gives L·X·R, a square of this side
_SAME_TASK = 0.98  # the matrices' mean cosine; a copy in half precision stays above it


class Sketch:
    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._shapes, self._places = shapes, {key: k for k, key in enumerate(sorted(shapes))}
        self._is_matrix = torch.tensor([len(shapes[key]) > 1 for key in self._places])
        # One block: a small one per tensor would split the heap, and memory would grow with it.
        self.values = torch.zeros(len(shapes), _SIDE, _SIDE)

    def add(self, key: str, factors: tuple[Tensor, ...], rows: slice | None) -> None:
        """Of some rows of a change, whole or as two factors."""
        height, width = math.prod(self._shapes[key][:1]), math.prod(self._shapes[key][1:])
        rng = np.random.RandomState(0)  # whose numbers never change
        left, right = (torch.from_numpy(rng.randn(_SIDE, side)) for side in (height, width))
        product = left[:, rows or slice(None)]
        for factor in factors:
            product = product @ factor.reshape(product.shape[1], -1)
        self.values[self._places[key]] += (product @ right.T).float()

    def repeats(self, other: Tensor) -> bool:
        """The matrices decide, since rounding can swamp the change of a norm's weights."""
        ours, theirs = (part[self._is_matrix].double().flatten(1) for part in (self.values, other))
        if not (is_changed := ours.any(1) | theirs.any(1)).any():
            return torch.equal(self.values, other)
        cosines = torch.cosine_similarity(ours[is_changed], theirs[is_changed], 1, 1e-150)
        return float(cosines.mean()) > _SAME_TASK
