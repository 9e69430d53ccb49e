"""The standard normal distribution on an interval, accurate far into its tails."""

from typing import Any

import numpy as np
from scipy import special

from stanchion._arrays import Floats

_REACH = 30  # no mass to speak of lies farther from the interval's likeliest point
_NARROW = 1e-7  # on such an interval the density is taken as flat, since differences would cancel


class Truncated:
    """Mirrored into the upper tail, where masses are kept relative to the density at `low`."""

    def __init__(self, low: Floats, high: Floats) -> None:
        self._sign = np.where(high < -low, -1.0, 1.0)
        self._low = np.maximum(low, -high).clip(-_REACH)
        self._high = np.minimum(np.maximum(high, -low), self._low.clip(0) + _REACH)
        self._width = self._high - self._low
        self._fall = self._width * (self._low + self._high) / 2  # of the log density

    def sample(self, rng: np.random.Generator, shape: Any = None) -> Floats:
        first, last = special.log_ndtr(-self._low), special.log_ndtr(-self._high)
        shares = rng.random(self._low.shape if shape is None else shape)
        points = -special.ndtri_exp(first + np.log1p(shares * np.expm1(last - first)))
        points = np.where(self._width < _NARROW, self._low + shares * self._width, points)
        return np.asarray(self._sign * points.clip(self._low, self._high))

    def mean(self) -> Floats:
        with np.errstate(divide="ignore", invalid="ignore"):
            means = (-np.expm1(-self._fall) / self._mass()).clip(self._low, self._high)
        return np.asarray(
            self._sign * np.where(self._width < _NARROW, self._low + self._width / 2, means)
        )

    def log_density(self, points: Floats) -> Floats:
        """Inside the interval. One of no width has all of its mass at a point, and gives 0."""
        points = self._sign * points
        with np.errstate(divide="ignore", invalid="ignore"):
            logs = (self._low - points) * (self._low + points) / 2 - np.log(self._mass())
        return np.asarray(
            np.where(self._width < _NARROW, -np.log(self._width + (self._width == 0)), logs)
        )

    def _mass(self) -> Floats:
        first, last = (special.erfcx(end / np.sqrt(2)) for end in (self._low, self._high))
        return np.asarray(np.sqrt(np.pi / 2) * (first - np.exp(-self._fall) * last))
