"""Estimates with 95% confidence intervals."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import scipy  # which loads its parts when they are first used
from numpy.typing import ArrayLike

from stanchion._arrays import Floats, Labels

_Z = NormalDist().inv_cdf(0.975)
_BINS = 10


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% confidence interval."""

    value: float
    low: float
    high: float


def share(values: Floats) -> Estimate:
    """The mean of values in [0, 1], with Wilson's interval, which is wide for fractional ones."""
    value, weight = float(np.mean(values)), _Z**2 / len(values)
    centre = (value + weight / 2) / (1 + weight)
    margin = (weight * value * (1 - value) + weight**2 / 4) ** 0.5 / (1 + weight)
    return Estimate(
        value, max(0.0, min(value, centre - margin)), min(1.0, max(value, centre + margin))
    )


def mean_of_runs(values: ArrayLike) -> Estimate:
    """With Student's interval, for two or more independent runs."""
    runs = np.asarray(values, dtype=np.float64)
    margin = scipy.special.stdtrit(len(runs) - 1, 0.975) * runs.std(ddof=1) / len(runs) ** 0.5
    return Estimate(*(float(runs.mean() + sign * margin) for sign in (0, -1, 1)))


def percentile_interval(value: float, draws: ArrayLike) -> Estimate:
    """From a bootstrap's draws, of which the undefined ones are left out."""
    defined = (found := np.asarray(draws, dtype=np.float64))[np.isfinite(found)]
    if not (len(defined) and np.isfinite(value)):
        return Estimate(float(value), np.nan, np.nan)
    return Estimate(float(value), *np.quantile(defined, [0.025, 0.975]).tolist())


def resampled_counts(count: int, seed: int, resamples: int = 1000) -> Iterator[Floats]:
    """How often each of `count` groups occurs: in the sample, and then in each bootstrap draw.

    One group shows nothing of the spread between groups, and gets no draws.
    """
    yield np.ones(count)
    rng = np.random.default_rng(seed)
    for _ in range(resamples if count > 1 else 0):
        yield np.bincount(rng.integers(count, size=count), minlength=count).astype(np.float64)


def ratio_by_group(
    values: ArrayLike, totals: ArrayLike, groups: ArrayLike, *, seed: int, is_share: bool = True
) -> Estimate:
    """sum(values) / sum(totals), with a bootstrap over groups, whose rows may be alike."""
    codes = np.unique(np.asarray(groups), return_inverse=True)[1]
    sums = np.array([np.bincount(codes, np.asarray(part, float)) for part in (values, totals)])
    tops, bottoms = np.transpose([sums @ each for each in resampled_counts(sums.shape[1], seed)])
    value, *draws = tops / np.where(bottoms, bottoms, np.nan)
    found = percentile_interval(value, draws)
    # No draw can show a miss that the sample lacks.
    if is_share and value in (0, 1) and not found.low < found.high:
        return share(np.full(sums.shape[1], value))
    return found


def auroc(scores: Floats, positive: Labels) -> Estimate:
    """With DeLong's interval, on the logit scale so that it stays inside [0, 1]."""
    value, error = _mean_and_error(*_placements(scores, positive))
    if value in (0, 1):
        # Perfect separation shows no variance. Of k disjoint pairs, all are ordered rightly with
        # probability AUROC^k, which gives an exact bound.
        bound = 0.025 ** (1 / min(positive.sum(), (~positive).sum()))
        return Estimate(value, *((float(bound), 1.0) if value else (0.0, float(1 - bound))))
    margin = _Z * error / (value * (1 - value))
    low, high = scipy.special.expit(scipy.special.logit(value) + np.array([-margin, margin]))
    return Estimate(value, float(low), float(high))


def auroc_difference(scores: Floats, others: Floats, positive: Labels) -> Estimate:
    """AUROC of `scores` minus that of `others` on the same rows, with DeLong's paired interval."""
    pairs = zip(_placements(scores, positive), _placements(others, positive), strict=True)
    value, error = _mean_and_error(*(ours - theirs for ours, theirs in pairs))
    return Estimate(value, value - _Z * error, value + _Z * error)


def calibration_error(probabilities: Floats, positive: Labels) -> float:
    """The mean gap between predicted and observed rates, over bins that hold equally many rows."""
    edges = np.quantile(probabilities, np.arange(1, _BINS) / _BINS)
    gaps = np.bincount(np.searchsorted(edges, probabilities), probabilities - positive)
    return float(np.abs(gaps).sum() / len(positive))


def _placements(scores: Floats, positive: Labels) -> tuple[Floats, Floats]:
    """For each positive row, then each negative, the share of the other class that it beats."""

    def share_below(values: Floats, others: Floats) -> Floats:
        others = np.sort(others)
        counts = others.searchsorted(values, "left") + others.searchsorted(values, "right")
        return counts / (2 * len(others))

    high, low = scores[positive], scores[~positive]
    return share_below(high, low), 1 - share_below(low, high)


def _mean_and_error(positives: Floats, negatives: Floats) -> tuple[float, float]:
    variance = positives.var(ddof=1) / len(positives) + negatives.var(ddof=1) / len(negatives)
    return float(positives.mean()), float(np.sqrt(variance))
