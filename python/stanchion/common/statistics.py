"""Estimates with 95% confidence intervals."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

Floats = NDArray[np.float64]
Labels = NDArray[np.bool_]

_Z = float(special.ndtri(0.975))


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
    margin = special.stdtrit(len(runs) - 1, 0.975) * runs.std(ddof=1) / len(runs) ** 0.5
    return Estimate(*(float(runs.mean() + sign * margin) for sign in (0, -1, 1)))


def percentile_interval(value: float, draws: ArrayLike) -> Estimate:
    """From a bootstrap's draws, of which the undefined ones are left out."""
    defined = (found := np.asarray(draws, dtype=np.float64))[np.isfinite(found)]
    if not (len(defined) and np.isfinite(value)):
        return Estimate(float(value), np.nan, np.nan)
    return Estimate(float(value), *np.quantile(defined, [0.025, 0.975]).tolist())


def ratio_by_group(
    values: ArrayLike, totals: ArrayLike, groups: ArrayLike, *, seed: int
) -> Estimate:
    """sum(values) / sum(totals), with a bootstrap over groups, whose rows may be alike."""
    codes = np.unique(np.asarray(groups), return_inverse=True)[1]
    sums = np.array([np.bincount(codes, np.asarray(part, float)) for part in (values, totals)])
    rng, count = np.random.default_rng(seed), sums.shape[1]
    draws = np.array(
        [sums @ np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(1000)]
    )
    with np.errstate(all="ignore"):
        value, ratios = sums[0].sum() / sums[1].sum(), draws[:, 0] / draws[:, 1]
    found = percentile_interval(value if np.isfinite(value) else np.nan, ratios)
    if found.low == found.high and value in (0, 1):  # no draw can show a miss that the sample lacks
        return share(np.full(count, value))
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
    low, high = special.expit(special.logit(value) + np.array([-margin, margin]))
    return Estimate(value, float(low), float(high))


def auroc_difference(scores: Floats, others: Floats, positive: Labels) -> Estimate:
    """AUROC of `scores` minus that of `others` on the same rows, with DeLong's paired interval."""
    pairs = zip(_placements(scores, positive), _placements(others, positive), strict=True)
    value, error = _mean_and_error(*(ours - theirs for ours, theirs in pairs))
    return Estimate(value, value - _Z * error, value + _Z * error)


def calibration_error(probabilities: Floats, positive: Labels, *, bins: int = 10) -> float:
    """The mean gap between predicted and observed rates, over bins that hold equally many rows."""
    edges = np.quantile(probabilities, np.arange(1, bins) / bins)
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
