"""Fillers that agree with the features that are present, by a Gaussian copula of the background.

A number keeps its filler's residual, and moves by what the present features predict. A level, or
whether a value is missing, is drawn from its predicted chances at the filler's own quantile. So
only values that the background has are ever filled in.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg, special

from stanchion._arrays import Floats, Labels

_FEW_VALUES, _MOST_LEVELS = 8, 256  # of a number that counts as levels; of all columns together
_RIDGE = 1e-6
_DOUBT = 3  # a correlation must be this many times its square by chance to count at all


@dataclass(frozen=True)
class _Column:
    """Its raw terms are an indicator for each level, and then a number's normal score."""

    levels: Floats  # for a number: missing, and 0 for present
    values: Floats  # of a number, rising
    scores: Floats
    is_category: bool

    def level_of(self, cells: Floats) -> Any:
        """The last level also stands for the rare ones."""
        own = np.where(np.isnan(cells), np.nan, 0) if len(self.values) else cells
        apart = np.abs(
            np.nan_to_num(own, nan=1e300)[:, None] - np.nan_to_num(self.levels, nan=1e300)
        )
        is_rare = self.is_category & (apart.min(1) > 0)
        return np.where(is_rare, len(self.levels) - 1, apart.argmin(1))

    def terms(self, cells: Floats) -> Floats:
        found = self.level_of(cells)[:, None] == np.arange(len(self.levels))
        if not len(self.values):
            return np.asarray(found, float)
        return np.column_stack([found, np.nan_to_num(np.interp(cells, self.values, self.scores))])


def _column_of(cells: Floats, is_category: bool, most: int) -> _Column:
    values, counts = np.unique(cells, return_counts=True)
    if is_category or len(values) <= min(_FEW_VALUES, len(cells) / 4) or np.isnan(values[0]):
        common = values[(-counts).argsort(kind="stable")[: most if is_category else None]]
        return _Column(common if is_category else values, np.empty(0), np.empty(0), is_category)
    is_present = ~np.isnan(values)
    counts = counts[is_present]
    scores = special.ndtri((counts.cumsum() - counts / 2) / counts.sum())
    return _Column(np.array([0, np.nan][: 2 - is_present.all()]), values[is_present], scores, False)


class Dependence:
    def __init__(
        self, rows: Floats, is_category: Labels, fillers: Floats, rng: np.random.Generator
    ) -> None:
        most = max(4, _MOST_LEVELS // max(1, int(is_category.sum())))
        self._columns = [_column_of(*each, most) for each in zip(rows.T, is_category, strict=True)]
        terms = [column.terms(cells) for column, cells in zip(self._columns, rows.T, strict=True)]
        self._ends = np.cumsum([part.shape[1] for part in terms])
        self._mean = np.concatenate([part.mean(0) for part in terms])
        whiteners = [*map(_whitener, terms)]
        self._owners = np.repeat(range(len(terms)), [each.shape[1] for each in whiteners])
        self._to_latent = linalg.block_diag(*whiteners)
        self._to_terms = linalg.block_diag(*map(np.linalg.pinv, whiteners))
        self._correlation = _shrunk(self._latent(rows), self._owners, len(terms))
        self._fillers, self._latent_fillers = fillers, self._latent(fillers)
        self._jitter, self.size = rng.random(fillers.shape), len(self._mean)

    def fill(self, rows: Floats, masks: Labels) -> Floats:
        """(rows, masks, fillers, columns), for masks (m, columns) that all rows share."""
        kept = masks[:, self._owners]
        inner = self._correlation * (kept[:, None] & kept[..., None])
        inner += ~kept[:, None] * np.eye(kept.shape[1])
        maps = np.linalg.solve(inner, kept[..., None] * self._correlation) @ self._to_terms
        of_rows = (self._latent(rows) @ maps).swapaxes(0, 1)[:, :, None]
        return self._filled(of_rows, self._latent_fillers @ maps, np.arange(len(self._fillers)))

    def fill_in_order(self, rows: Floats, ranks: Any, chosen: Any) -> Floats:
        """(rows, k, columns) given each row's first k columns by rank, from one filler each.

        One Cholesky factor serves all k.
        """
        places = ranks[:, self._owners]
        order, each = places.argsort(1, kind="stable"), np.arange(len(rows))[:, None]
        factor = np.linalg.cholesky(self._correlation[order[..., None], order[:, None]])
        both = np.stack([self._latent(rows), self._latent_fillers[chosen]], 2)
        news = np.linalg.solve(factor, both[each, order])
        is_known = places[each, order][:, None] < np.arange(ranks.shape[1] + 1)[:, None]
        effects = factor.mT @ self._to_terms[order]
        of_rows, of_fillers = ((is_known * news[:, None, :, k]) @ effects for k in (0, 1))
        return self._filled(of_rows, of_fillers, chosen[:, None])

    def _latent(self, rows: Floats) -> Floats:
        terms = [column.terms(cells) for column, cells in zip(self._columns, rows.T, strict=True)]
        return np.asarray((np.hstack(terms) - self._mean) @ self._to_latent)

    def _filled(self, of_rows: Floats, of_fillers: Floats, chosen: Any) -> Floats:
        """From the terms that the present features predict, less their means."""
        shape = np.broadcast_shapes(of_rows.shape, of_fillers.shape)[:-1]
        found = np.empty((len(self._columns), *shape))
        for k, (column, end) in enumerate(zip(self._columns, self._ends, strict=True)):
            own, count = self._fillers[:, k], len(column.levels)
            span = np.s_[end - count - bool(len(column.values)) : end - bool(len(column.values))]
            found[k] = own[chosen]
            if count > 1:
                usual, level = self._mean[span], column.level_of(own)
                quantile = usual.cumsum()[level] - usual[level] * (0.01 + 0.98 * self._jitter[:, k])
                totals = np.maximum(usual + of_rows[..., span], 0).cumsum(-1)
                drawn = (totals < quantile[chosen, None] * totals[..., -1:]).sum(-1)
                found[k] = np.where(drawn == level[chosen], found[k], column.levels[drawn])
            if len(column.values):
                score = (
                    column.terms(own)[chosen, -1] + of_rows[..., end - 1] - of_fillers[..., end - 1]
                )
                nearest = ((column.scores[1:] + column.scores[:-1]) / 2).searchsorted(score)
                found[k] = np.where(np.isnan(found[k]), np.nan, column.values[nearest])
        return np.moveaxis(found, 0, -1)


def _whitener(terms: Floats) -> Floats:
    centred = terms - terms.mean(0)
    variances, directions = np.linalg.eigh(centred.T @ centred / len(terms))
    return np.asarray(directions[:, variances > 1e-9] / np.sqrt(variances[variances > 1e-9]))


def _shrunk(latent: Floats, owners: Any, width: int) -> Floats:
    """The correlations, without what chance would give. Perfect ones stay whole."""
    found, members = latent.T @ latent / len(latent), np.equal.outer(range(width), owners)
    strength, sizes = members @ found**2 @ members.T + 1e-30, members.sum(1)
    unexplained = 1 - strength / np.maximum(np.minimum.outer(sizes, sizes), 1)
    by_chance = np.outer(sizes, sizes) * unexplained**2 / len(latent)
    kept = np.maximum(1 - _DOUBT * by_chance / strength, 0)[owners[:, None], owners]
    values, vectors = np.linalg.eigh(found * kept)
    # Shrinking can leave it nearly singular where the rows are not, and slopes would blow up.
    measured = np.einsum("ij,ik,kj->j", vectors, found, vectors, optimize=True)
    return np.asarray(vectors * np.maximum(values, measured / 2 + _RIDGE) @ vectors.T)
