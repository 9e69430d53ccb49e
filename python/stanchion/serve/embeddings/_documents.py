"""New documents in an old gallery, and the lengths that the old model's vectors have."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from stanchion.serve.embeddings._maps import Map
from stanchion.serve.embeddings._pairs import Pairs
from stanchion.serve.embeddings._vectors import Vectors, rescaled

# The least-squares slope itself would hide new documents behind the old ones' noise.
_TEMPERING = 0.6


@dataclass(frozen=True)
class Damping:
    """Two mapped vectors share their model's quirks, and so score higher than a mapped and an old
    one. A document is drawn toward the gallery's centre, and regains its length along `spare`.
    """

    slope: float
    shift: Vectors
    spare: Vectors  # the direction that queries use least

    @classmethod
    def of(cls, pairs: Pairs, fitted: Map, agreement: float) -> Self:
        """`agreement` is the slope of held-out old vectors on their mapped ones."""
        mapped, slope = fitted(pairs.new), float(np.clip(agreement, 0, 1) ** _TEMPERING)
        spare = np.linalg.eigh(mapped.T @ mapped)[1][:, 0]
        return cls(slope, pairs.old.mean(0) - slope * mapped.mean(0), spare)

    @classmethod
    def from_shifts(cls, fitted: Map, shifts: Vectors) -> Self:
        """For a file of version 1, which has the held-out shifts but no centres."""
        cosine = 1 - np.mean(shifts**2) / 2 if len(shifts) else 1
        spare = np.linalg.eigh(fitted.matrix.T @ fitted.matrix)[1][:, 0]
        return cls(float(np.clip(cosine, 0, 1) ** _TEMPERING), np.zeros_like(spare), spare)

    def __call__(self, mapped: Vectors) -> Vectors:
        rows = np.float32(self.slope) * mapped + self.shift
        along = rows @ self.spare
        room = np.maximum(1 - np.einsum("ij,ij->i", rows, rows), 0)
        step = np.copysign(np.sqrt(along**2 + room), along) - along
        return rescaled(rows + step[:, None] * self.spare)


@dataclass(frozen=True)
class Lengths:
    """Of the old model's vectors. They follow the new ones' by a `ratio`, or else are `usual`."""

    shortest: float
    usual: float
    longest: float
    ratio: float | None

    @classmethod
    def of(cls, pairs: Pairs) -> Self:
        new, old = pairs.log_lengths.T
        ratio = (
            float(np.exp(np.median(old - new))) if np.std(old - new) < np.std(old) / 1.2 else None
        )
        shortest, usual, longest = np.exp(np.quantile(old, [0.01, 0.5, 0.99])).tolist()
        return cls(shortest, usual, longest, None if longest < 1.01 * shortest else ratio)

    @property
    def are_unit(self) -> bool:
        return 0.99 < self.shortest <= self.longest < 1.01

    def __call__(self, new: Vectors) -> Vectors:
        """A column with the length for each new vector, as its model gave it."""
        if self.ratio is None:
            return np.full((len(new), 1), self.usual, np.float32)
        lengths = np.linalg.norm(np.asarray(new, np.float64), axis=1, keepdims=True)
        return np.asarray(self.ratio * lengths, np.float32)


UNIT = Lengths(1, 1, 1, None)
