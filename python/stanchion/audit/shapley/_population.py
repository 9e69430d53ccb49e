"""The background rows: their spread, distances to them, and random changes within their range."""

from collections.abc import Callable

import numpy as np

from stanchion._arrays import Floats, Labels
from stanchion.audit.shapley._columns import CELLS_AT_ONCE

_SWEEPS = 3  # of a search over all columns


class Population:
    def __init__(self, rows: Floats, is_category: Labels) -> None:
        self.rows, self.is_category = rows, is_category
        # A column that is always missing stays so.
        self._present = [c[~np.isnan(c)] if not np.isnan(c).all() else c[:1] for c in rows.T]
        self._choices = [
            np.unique(c) if is_level else np.array([c.min(), c.max()])
            for c, is_level in zip(self._present, is_category, strict=True)
        ]
        self.spread = np.array([c.std() if np.ptp(c) > 0 else 0.0 for c in self._present])

    def centre(self) -> Floats:
        """Means, and the modes of categories."""
        centre = np.array([column.mean() for column in self._present])
        for k in np.flatnonzero(self.is_category):
            levels, counts = np.unique(self._present[k], return_counts=True)
            centre[k] = levels[counts.argmax()]
        return centre

    def blurred(self, rows: Floats) -> Floats:
        """For each, the centre of the five rows that are nearest to it."""
        apart = (gaps(row[None], self.rows, self.spread, self.is_category)[0] for row in rows)
        near = (self.rows[each.sum(1).argsort(kind="stable")[:5]] for each in apart)
        return np.array([Population(each, self.is_category).centre() for each in near])

    def uniform(self, count: int, rng: np.random.Generator) -> Floats:
        """Each column is stratified, so that few rows cover its range evenly."""
        rows = np.empty((count, len(self._choices)))
        for k, choices in enumerate(self._choices):
            shares = (rng.permutation(count) + rng.random(count)) / count
            if self.is_category[k]:
                rows[:, k] = choices[(shares * len(choices)).astype(int)]
            else:
                rows[:, k] = choices[0] + shares * (choices[1] - choices[0])
        return rows

    def counterfactuals(
        self,
        starts: Floats,
        count: int,
        is_valid: Callable[[Floats, np.ndarray], Labels],
        rng: np.random.Generator,
    ) -> tuple[Floats, np.ndarray]:
        """Up to `count` for each start, and how many were found. Few changes are tried first.

        `is_valid` takes candidates and the numbers of their starts.
        """
        width, tries = starts.shape[1], max(count, 64)
        step = max(1, CELLS_AT_ONCE // (tries * width))
        found, counts = np.repeat(starts[:, None], count, 1), np.zeros(len(starts), int)
        for changes in np.tile(np.unique(np.geomspace(1, width, 12).round()), _SWEEPS):
            waiting = np.flatnonzero(counts < count)
            for first in range(0, len(waiting), step):
                owners = np.repeat(these := waiting[first : first + step], tries)
                is_changed = rng.random((len(owners), width)).argsort(1) < changes
                candidates = np.where(is_changed, self.uniform(len(owners), rng), starts[owners])
                hits = is_valid(candidates, owners).reshape(-1, tries)
                groups = candidates.reshape(-1, tries, width)
                for start, group, is_hit in zip(these, groups, hits, strict=True):
                    new = group[is_hit][: count - counts[start]]
                    found[start, counts[start] : counts[start] + len(new)] = new
                    counts[start] += len(new)
        return found, counts


def gaps(rows: Floats, others: Floats, spread: Floats, is_category: Labels) -> Floats:
    """(rows, others, columns), in standard deviations.

    Unequal categories, and a value against a missing one, are 1 apart. A constant column counts 0.
    """
    difference = np.abs(rows[:, None] - others)
    scaled = np.where(is_category, difference > 0, difference / np.where(spread, spread, np.inf))
    one_is_missing = np.isnan(rows)[:, None] != np.isnan(others)
    return np.where(np.isnan(difference), one_is_missing, scaled)


def nearest(rows: Floats, others: Floats, spread: Floats, is_category: Labels) -> np.ndarray:
    if len(others) == 1:
        return np.zeros(len(rows), int)
    parts = np.array_split(rows, 1 + len(rows) * others.size // CELLS_AT_ONCE)
    return np.concatenate([gaps(p, others, spread, is_category).sum(2).argmin(1) for p in parts])
