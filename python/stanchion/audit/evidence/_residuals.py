"""Whether a model's residuals are only noise."""

from collections.abc import Iterator

import numpy as np
from scipy import spatial, stats

from stanchion._arrays import Floats

FALSE_ALARMS = 0.002  # the share of right models that the tests together reject
_FEWEST_IN_A_BIN, _MOST_FOR_NEIGHBOURS = 4, 4000


def are_noise(x: Floats, curve: Floats, residuals: Floats, noise: float | None) -> bool:
    """Rows must be in random order. `noise` is the deviation, if the user has given it."""
    axes = x.T if x.shape[1] == 1 else [*x.T, curve]
    chances = [p for axis in axes for p in _by_bins(residuals[axis.argsort(kind="stable")], noise)]
    chances += _by_neighbours(x[:_MOST_FOR_NEIGHBOURS], residuals[:_MOST_FOR_NEIGHBOURS], noise)
    if noise is not None:
        chances.append(stats.chi2.sf(residuals @ residuals / noise**2, len(residuals)))
    return bool(min(chances, default=1) * len(chances) >= FALSE_ALARMS or not chances)


def _by_bins(ordered: Floats, noise: float | None) -> Iterator[float]:
    """F tests of the means in ever finer bins."""
    count, bins = len(ordered), 3
    while bins * _FEWEST_IN_A_BIN <= count:
        labels = np.arange(count) * bins // count
        between = np.sum(np.bincount(labels, ordered) ** 2 / np.bincount(labels))
        within = max(float(ordered @ ordered - between) / (count - bins), (noise or 1e-150) ** 2)
        yield float(stats.f.sf(between / bins / within, bins, count - bins))
        bins *= 2


def _by_neighbours(x: Floats, residuals: Floats, noise: float | None) -> Iterator[float]:
    """Whether near points miss alike. Ranks keep a few outliers from deciding."""
    if len(x) < 8 or np.std(residuals) < (noise or 0) / 4 or not np.ptp(residuals):
        return
    ranks, own = stats.zscore(stats.rankdata(residuals)), np.arange(len(x))[:, None]
    near = spatial.KDTree(x).query(x, 7)[1]
    for count in (2, 7):
        pairs = np.sort(np.stack(np.broadcast_arrays(own, near[:, :count]), 2).reshape(-1, 2))
        first, second = np.unique(pairs[pairs[:, 0] != pairs[:, 1]], axis=0).T
        yield float(stats.norm.sf(ranks[first] @ ranks[second] / len(first) ** 0.5))
