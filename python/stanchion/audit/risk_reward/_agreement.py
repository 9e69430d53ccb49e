"""How far raters agree."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stanchion._arrays import as_array
from stanchion._options import check_choice

Level = Literal["ordinal", "interval", "nominal"]

_MOST_LEVELS = 1000


@dataclass(frozen=True)
class Agreement:
    """Over the tasks with two or more ratings. What is undefined is NaN."""

    alpha: float  # Krippendorff's
    exact: float  # the share of pairs of ratings that are equal, weighted as for alpha
    within_one: float
    tasks: int


def agreement(ratings: ArrayLike, *, level: Level = "ordinal") -> Agreement:
    """For a row of ratings from each rater, with NaN or None where one is missing.

    >>> rows = [[1, 2, 3, 4, 5, 3], [1, 2, 4, 4, 5, None], [2, 2, 3, 5, 5, 3]]
    >>> round(agreement(rows).alpha, 4)
    0.9193
    """
    table = as_array("ratings", ratings)
    if table.ndim != 2 or np.isinf(table).any():
        raise ValueError(f"ratings must be finite, of shape (raters, tasks), got {table.shape}")
    check_choice("level", level, ("ordinal", "interval", "nominal"))
    table = table[:, (~np.isnan(table)).sum(0) > 1]
    if len(values := np.unique(table[~np.isnan(table)])) > _MOST_LEVELS:
        raise ValueError(f"ratings must have at most {_MOST_LEVELS} levels, got {len(values)}")
    counts = np.array([(table == value).sum(0) for value in values])
    return agreement_of_counts(counts.reshape(len(values), table.shape[1]).T, values, level)


def agreement_of_counts(
    counts: NDArray[Any], values: NDArray[Any], level: Level = "ordinal"
) -> Agreement:
    """`counts` says how often each task got each of the `values`."""
    if not len(counts := counts[counts.sum(1) > 1]):
        return Agreement(np.nan, np.nan, np.nan, 0)
    weighted = counts / (counts.sum(1, keepdims=True) - 1)
    pairs, margins = weighted.T @ counts - np.diag(weighted.sum(0)), counts.sum(0)
    places = margins.cumsum() - margins / 2 if level == "ordinal" else values
    distances = 1 - np.eye(len(values)) if level == "nominal" else (places[:, None] - places) ** 2
    total, expected = margins.sum(), margins @ distances @ margins
    alpha = 1 - (total - 1) * (pairs * distances).sum() / expected if expected else np.nan
    near = pairs[np.abs(values[:, None] - values) <= 1].sum()
    return Agreement(float(alpha), float(pairs.trace() / total), float(near / total), len(counts))
