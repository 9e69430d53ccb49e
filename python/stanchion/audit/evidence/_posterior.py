"""What a model believes after the data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from stanchion._arrays import Floats, as_finite
from stanchion._options import check_integer


class Fit(NamedTuple):
    """A model is the linear one, plus some terms with random coefficients."""

    log_ratio: float  # its log evidence less the design's log_best
    terms: Callable[[Floats], Floats]
    term_fits: Floats  # each term's own linear fit
    mean: Floats  # of the coefficients
    covariance: Floats
    curvatures: Floats = np.empty(0)  # weighted points of their posterior
    weights: Floats = np.empty(0)
    standard_error: float = 0.0


def moments(points: Floats, weights: Floats) -> tuple[Floats, Floats]:
    mean = weights @ points
    return mean, (points - mean).T * weights @ (points - mean)


@dataclass(frozen=True, eq=False)
class Curvature:
    """The posterior of q in y = … + q·x²; or for several inputs, of the symmetric Q in xᵀQx."""

    mean: Any
    std: Any
    low: Any  # of the central 95%
    high: Any
    _points: Floats = field(repr=False)
    _weights: Floats = field(repr=False)

    @classmethod
    def _of(cls, points: Floats, weights: Floats) -> Self:
        mean = np.average(points, 0, weights)
        std = np.average((points - mean) ** 2, 0, weights) ** 0.5
        low, high = _quantiles(points, weights, [0.025, 0.975])
        mean, std, low, high = (
            part.tolist() if points.ndim == 1 else part for part in (mean, std, low, high)
        )
        return cls(mean, std, low, high, points, weights)

    def quantile(self, shares: Any) -> Floats:
        if (abs(as_finite("shares", shares) - 0.5) > 0.5).any():
            raise ValueError(f"shares must be from 0 to 1, got {shares}")
        return _quantiles(self._points, self._weights, shares)

    def sample(self, count: int, *, seed: int = 0) -> Floats:
        rng = np.random.default_rng(check_integer("seed", seed, 0))
        if self._points.ndim == 1:
            return self.quantile(rng.random(check_integer("count", count, 1)))
        return rng.choice(self._points, check_integer("count", count, 1), p=self._weights)


def _quantiles(points: Floats, weights: Floats, shares: Any) -> Floats:
    def of(values: Floats) -> Any:
        order = values.argsort()
        return np.interp(shares, weights[order].cumsum() - weights[order] / 2, values[order])

    return np.apply_along_axis(of, 0, points)
