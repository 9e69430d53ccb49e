"""The mean preference, its interval, and the answer that choices alone would give."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from stanchion._arrays import Floats
from stanchion._options import check_integer
from stanchion.common.progress import track
from stanchion.train.preferences._choices import bradley_terry
from stanchion.train.preferences._diffusion import weight_of
from stanchion.train.preferences._inputs import (
    as_codes,
    as_features,
    as_seconds,
    as_signs,
    dependence,
)
from stanchion.train.preferences._timing import Fitter, Method, Timing

Value = Any  # a float, or with features an array of one number for each
Numbers = NDArray[np.intp]

_FEWEST_RESAMPLES = 20


@dataclass(frozen=True, eq=False)
class Group(Timing):
    rows: int  # that were used
    mean: Value  # NaN if its features are collinear


@dataclass(frozen=True, eq=False)
class Preference:
    """In units of drift: a labeller with drift v chooses +1 with probability σ(2·boundary·v)."""

    mean: Value
    low: Value  # of the 95% interval; NaN without resamples
    high: Value
    bradley_terry: Value  # from the choices alone, in the same units; NaN if they are separable
    boundary: float  # with groups, this and the delay are means over the rows
    delay: float
    rows: int  # that were used
    trimmed: int  # too-fast clicks, which were not
    groups: dict[Any, Group]


class _Rows(NamedTuple):
    signs: Floats
    seconds: Floats
    features: Floats
    labellers: Numbers

    def at(self, rows: Any) -> "_Rows":
        return _Rows(*(array[rows] for array in self))


class _Fit(NamedTuple):
    """Of one group. Its sums add up to the normal equations of all."""

    boundary: float
    delay: float
    gram: Floats
    moments: Floats


def estimate(
    choices: Any,
    times: Any,
    *,
    features: Any = None,
    boundary: float | None = None,
    delay: float | None = None,
    min_time: float | None = None,
    method: Method = "auto",
    groups: Any = None,
    labellers: Any = None,
    resamples: int = 200,
    seed: int = 0,
    progress: bool = False,
) -> Preference:
    """The population's mean preference for one option, or its mean weight on each feature.

    Args:
        choices: ±1, 0/1 or booleans; 1 is for the first option.
        times: In seconds.
        features: The first option's less the second's: an array, a data frame or a dict of columns.
        boundary: How much evidence a labeller waits for. None estimates it.
        delay: The seconds of each time that go to reading and clicking. None estimates it.
        min_time: Faster clicks are left out, as are any far faster than the rest. 0 keeps all.
        method: For the boundary and delay. "laplace" assumes nothing of the population, and
            refines the "paper"'s; "likelihood" takes it as a mixture of normals, and is
            steadier. "auto" is the second, unless the delay is given.
        groups: A label per row. Each group gets its own boundary and delay.
        labellers: A label per row, if some answered several times. It widens the interval.
        resamples: Of the bootstrap, which estimates the boundary anew each time. 0 for no interval.
    """
    fitter, seconds = Fitter(boundary, delay, min_time, method), as_seconds(times, min_time)
    count, rng = len(seconds), np.random.default_rng(check_integer("seed", seed, 0))
    if 0 < check_integer("resamples", resamples, 0) < _FEWEST_RESAMPLES:
        raise ValueError(f"resamples must be 0 or at least {_FEWEST_RESAMPLES}, got {resamples}")
    matrix, names = as_features(np.ones(count) if features is None else features, count)
    people = np.arange(count) if labellers is None else as_codes("labellers", labellers, count)[1]
    given = _by_group(_Rows(as_signs(choices, count), seconds, matrix, people), groups)
    cutoffs = {label: _cutoff(label, rows, fitter) for label, rows in given.items()}
    parts = [
        rows if rows.seconds.min() >= cutoff else rows.at(rows.seconds >= cutoff)
        for rows, cutoff in zip(given.values(), cutoffs.values(), strict=True)
    ]
    fits, sizes = [_fit(rows, fitter) for rows in parts], [len(rows.signs) for rows in parts]
    if cause := dependence(np.sum([fit.gram for fit in fits], 0), names):
        raise ValueError(f"features must not be collinear, but {cause}")

    def plain(values: Floats) -> Value:
        return float(values[0]) if features is None else values

    mean = _solve(fits)
    margin = _margin(parts, fitter, resamples, rng, progress) if resamples else mean * np.nan
    by_group = {
        label: Group(
            fit.boundary,
            fit.delay,
            cutoffs[label],
            len(given[label].signs) - size,
            size,
            plain(mean * np.nan if dependence(fit.gram, names) else _solve([fit])),
        )
        for label, fit, size in zip(given, fits, sizes, strict=True)
    }
    pairs = zip(parts, fits, strict=True)
    signed = [rows.features * (2 * fit.boundary * rows.signs)[:, None] for rows, fit in pairs]
    return Preference(
        plain(mean),
        plain(mean - margin),
        plain(mean + margin),
        plain(bradley_terry(np.concatenate(signed))),
        float(np.average([fit.boundary for fit in fits], weights=sizes)),
        float(np.average([fit.delay for fit in fits], weights=sizes)),
        sum(sizes),
        count - sum(sizes),
        {} if groups is None else by_group,
    )


def _by_group(rows: _Rows, groups: Any) -> dict[Any, _Rows]:
    if groups is None:
        return {None: rows}
    labels, codes = as_codes("groups", groups, len(rows.signs))
    members = np.split(codes.argsort(kind="stable"), np.bincount(codes).cumsum()[:-1])
    return dict(zip(labels, map(rows.at, members), strict=True))


def _cutoff(label: Any, rows: _Rows, fitter: Fitter) -> float:
    try:
        return fitter.cutoff(rows.seconds)
    except ValueError as error:
        place = "" if label is None else f"in group {label!r}, "
        raise ValueError(f"{place}{error}") from None


def _fit(rows: _Rows, fitter: Fitter, resample: int | None = None) -> _Fit:
    boundary, delay = fitter.fit(rows.seconds, resample)
    targets = rows.signs * weight_of(rows.seconds - delay, boundary)
    return _Fit(boundary, delay, rows.features.T @ rows.features, targets @ rows.features)


def _solve(fits: list[_Fit]) -> Floats:
    gram, moments = np.sum([f.gram for f in fits], 0), np.sum([f.moments for f in fits], 0)
    lengths = gram.diagonal() ** 0.5  # so that a feature's unit does not matter
    lengths[lengths == 0] = 1  # a resample may miss a rare feature
    solution = np.linalg.lstsq(gram / lengths / lengths[:, None], moments / lengths, rcond=1e-14)
    return np.asarray(solution[0] / lengths)


def _margin(
    parts: list[_Rows], fitter: Fitter, resamples: int, rng: np.random.Generator, progress: bool
) -> Floats:
    """Half of the interval, from a bootstrap over the labellers."""
    people = np.unique(np.concatenate([rows.labellers for rows in parts]))
    if len(people) < 2:
        raise ValueError("an interval needs two labellers; pass resamples=0 for none")
    counts, means = np.zeros(people[-1] + 1, np.intp), []
    for k in track(
        range(resamples), "Resampling", total=resamples, unit="resample", progress=progress
    ):
        counts[people] = np.bincount(rng.integers(len(people), size=len(people)), None, len(people))
        drawn = (r.at(np.arange(len(r.signs)).repeat(counts[r.labellers])) for r in parts)
        means.append(_solve([_fit(rows, fitter, k) for rows in drawn if len(rows.signs) > 0]))
    return np.asarray(special.stdtrit(len(people) - 1, 0.975) * np.std(means, axis=0, ddof=1))
