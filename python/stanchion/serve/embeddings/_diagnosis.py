"""Signs that embeddings are not what they are taken for."""

import warnings
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from stanchion.serve.embeddings._maps import Map
from stanchion.serve.embeddings._pairs import Pairs
from stanchion.serve.embeddings._vectors import Vectors, rescaled

_FEWEST_ROWS, _MOST_ROWS, _DIRECTIONS = 20, 500, 16
_FEWEST_TO_TELL = 5
_SWAPPED = "they look like the other model's. Were old and new swapped?"


class MismatchWarning(UserWarning):
    """Embeddings look as if another model had made them, or as if some were paired wrongly."""


def require_related(new: Vectors, old: Vectors) -> None:
    """Any two models agree somewhat on which items are alike. Shuffled rows do not."""
    count = min(len(new), _MOST_ROWS)
    if count < _FEWEST_ROWS:
        return
    centred = (rescaled(rows[:count] - rows[:count].mean(0)) for rows in (new, old))
    a, b = ((rows @ rows.T)[np.triu_indices(count, 1)] for rows in centred)
    if min(a.std(), b.std()) < 1e-6:  # all are equally alike
        return
    if (agreement := np.corrcoef(a, b)[0, 1]) < max(0.05, 4 / len(a) ** 0.5):
        raise ValueError(
            "the pairs look shuffled: the two models' similarities between items have a "
            f"correlation of {agreement:.2f}. Row i of new and of old must embed one item"
        )


def warn_if_partly_shuffled(pairs: Pairs, fitted: Map) -> None:
    """Half of wrong pairs are less alike than two random items."""
    if (count := pairs.held_out) >= _FEWEST_ROWS:
        scores = fitted(pairs.new[:count]) @ pairs.old[:count].T
        unlike = np.sum(scores.diagonal() < np.median(scores, axis=1))
        if unlike >= max(4, 0.04 * count):
            warnings.warn(
                f"about {min(1, 2 * unlike / count):.0%} of the pairs look shuffled, or the models "
                "have little in common",
                MismatchWarning,
                stacklevel=4,
            )


@dataclass(frozen=True)
class Signature:
    """Each model's leading directions, and the mean share of an embedding that lies in them."""

    new_directions: Vectors
    old_directions: Vectors
    shares: Vectors  # of new and old rows, in the new directions less the old; then new in new
    # Directions that mostly the new model uses, and the old. They tell even close relatives apart.
    own_directions: Vectors | None

    @classmethod
    def of(cls, pairs: Pairs) -> Self:
        training, count = pairs.training_moments, pairs.held_out
        new, old = (
            np.linalg.eigh(moment)[1][:, -min(_DIRECTIONS, max(1, len(moment) // 4)) :].astype("f4")
            for moment in (training.xx, training.yy)
        )
        shares = np.zeros(3, np.float32)
        if count >= _FEWEST_ROWS:
            shares[2] = _shares(pairs.new[:count], new).mean()
            if len(new) == len(old):
                a, b = (
                    _shares(r[:count], new) - _shares(r[:count], old)
                    for r in (pairs.new, pairs.old)
                )
                if np.quantile(a, 0.2) > np.quantile(b, 0.8) + 1e-3:  # the two can be told apart
                    shares[:2] = a.mean(), b.mean()
        return cls(new, old, shares, _own_directions(pairs))

    def mismatch(self, rows: Vectors, side: Literal["new", "old"]) -> str | None:
        """Why `rows` do not look like that model's."""
        if self.own_directions is not None:
            like_new = np.mean(_leanings(rows, self.own_directions) > 0)
            right = like_new if side == "new" else 1 - like_new
            if len(rows) >= _FEWEST_TO_TELL and right < (0.1 if len(rows) < _FEWEST_ROWS else 0.3):
                return _SWAPPED
        if len(rows) < _FEWEST_ROWS:
            return None
        as_new, as_old, usual = self.shares
        if as_new > as_old:
            lead = np.mean(_shares(rows, self.new_directions) - _shares(rows, self.old_directions))
            newness = (lead - as_old) / (as_new - as_old)
            if newness < 0.4 if side == "new" else newness > 0.6:
                return _SWAPPED
        by_chance = self.new_directions.shape[1] / len(self.new_directions)
        is_telling = side == "new" and usual > 3 * by_chance
        if is_telling and _shares(rows, self.new_directions).mean() < 1.5 * by_chance:
            return "they look like a third model's, or like items of another kind than the pairs"
        return None


def _own_directions(pairs: Pairs) -> Vectors | None:
    """None unless they place most of the held-out pairs rightly."""
    moments, count = pairs.training_moments, pairs.held_out
    if count < _FEWEST_ROWS or pairs.new.shape != pairs.old.shape:
        return None
    width = len(moments.xx)
    floor = 0.02 * moments.count / width * np.eye(width)  # or rounding would decide
    # Not SciPy's generalised `eigh`: its BLAS has threads of its own, which contend with NumPy's.
    whitener = np.linalg.inv(np.linalg.cholesky(moments.xx + moments.yy + 2 * floor))
    directions = whitener.T @ np.linalg.eigh(whitener @ (moments.xx + floor) @ whitener.T)[1]
    most = max(1, min(4 * _DIRECTIONS, width // 4))
    own = np.array([directions[:, -most:], directions[:, :most]], np.float32)
    new, old = (_leanings(rows[:count], own) for rows in (pairs.new, pairs.old))
    return own if min(np.mean(new > 0), np.mean(old < 0)) >= 0.85 else None


def _leanings(rows: Vectors, own_directions: Vectors) -> Vectors:
    return _shares(rows, own_directions[0]) - _shares(rows, own_directions[1])


def _shares(rows: Vectors, directions: Vectors) -> Vectors:
    return np.asarray(np.square(rows @ directions).sum(1))
