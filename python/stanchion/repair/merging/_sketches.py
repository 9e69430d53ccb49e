"""A few random projections of a task's changes, by which a repeat is recognised."""

import math
from collections.abc import Mapping
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

_SIDE = 8  # a tensor X gives L·X·R, a square of this side
_SAME_TASK = 0.98  # the matrices' mean cosine; a copy in half precision stays above it


@lru_cache(2)
def _projections(height: int, width: int) -> list[Tensor]:
    rng = np.random.RandomState(0)  # whose numbers never change
    return [torch.from_numpy(rng.randn(_SIDE, side)).float() for side in (height, width)]


class Sketch:
    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._shapes, self._places = shapes, {key: k for k, key in enumerate(sorted(shapes))}
        self._is_matrix = torch.tensor([len(shapes[key]) > 1 for key in self._places])
        # One block: a small one per tensor would split the heap, and memory would grow with it.
        self.values = torch.zeros(len(shapes), _SIDE, _SIDE)

    def add(self, key: str, factors: tuple[Tensor, ...], index: slice | int | None) -> None:
        """Of a change, some of its rows or one of its experts; whole or as two factors."""
        shape = self._shapes[key][isinstance(index, int) :]
        left, right = _projections(math.prod(shape[:1]), math.prod(shape[1:]))
        product = left[:, index] if isinstance(index, slice) else left
        for factor in factors:
            product = product.to(factor.dtype) @ factor.reshape(product.shape[1], -1)
        self.values[self._places[key]] += product.float() @ right.T

    def repeats(self, other: Tensor) -> bool:
        """The matrices decide, since rounding can swamp the change of a norm's weights."""
        ours, theirs = (part[self._is_matrix].double().flatten(1) for part in (self.values, other))
        if not (is_changed := ours.any(1) | theirs.any(1)).any():
            return torch.equal(self.values, other)
        cosines = torch.cosine_similarity(ours[is_changed], theirs[is_changed], 1, 1e-150)
        return float(cosines.mean()) > _SAME_TASK
