"""Priors on the gate's slope a and the experts' contrast δ, and what they induce on q = aδ."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Self

import numpy as np
from scipy import special

from stanchion._arrays import Floats, as_array, as_finite
from stanchion._options import check_integer, check_number


class _Prior:
    def density(self, curvatures: Any) -> Floats:
        """Of q, in closed form."""
        return np.exp(self._log_density(as_array("curvatures", curvatures)))

    def _log_density(self, q: Floats) -> Floats:
        raise NotImplementedError


@dataclass(frozen=True)
class GaussianPrior(_Prior):
    """a and δ each have the variance s = `scale`. Then q has the density K₀(|q|/s)/(πs).

    >>> GaussianPrior().density([0.1, 1]).round(6)
    array([0.77256 , 0.134016])
    """

    scale: float = 1.0

    def __post_init__(self) -> None:
        check_number("scale", self.scale, "[1e-50, 1e50]")

    def rlct(self, inputs: int = 1) -> tuple[float, int]:
        """The real log canonical threshold and its multiplicity, if the truth is linear."""
        return check_integer("inputs", inputs, 1) + 0.5, 2

    def _log_density(self, q: Floats) -> Floats:
        size = abs(q) / self.scale
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(special.k0e(size) / np.pi / self.scale) - size)

    def _size(self) -> float:
        """The root mean square of q."""
        return self.scale

    def _times(self, factor: float) -> Self:
        return replace(self, scale=self.scale * factor)

    def _breaks(self, centre: float, width: float) -> list[float]:
        """The posterior's ends and sharp features, under a Gaussian likelihood."""
        mode = np.sign(centre) * max(abs(centre) - width**2 / self.scale, 0)
        reach = 12 * width if mode else min(12 * width, 1e6 * self.scale)
        return [min(mode, 0) - reach, max(mode, 0) + reach, 0, mode - reach, mode, mode + reach]


@dataclass(frozen=True)
class UniformPrior(_Prior):
    """a is uniform on the interval `gate`, and δ on `contrast`."""

    gate: tuple[float, float] = (-1, 1)
    contrast: tuple[float, float] = (-1, 1)

    def __post_init__(self) -> None:
        for name in ("gate", "contrast"):
            low, high = as_finite(name, getattr(self, name), (2,))
            if not low < high:
                raise ValueError(f"{name} must be a lower and a higher end, got {low:g}, {high:g}")

    def rlct(self) -> tuple[float, int]:
        """If the truth is linear. The multiplicity is 2 if the support reaches a = δ = 0."""
        if not (count := sum(low <= 0 <= high for low, high in (self.gate, self.contrast))):
            raise ValueError("gate or contrast must hold 0, or the model cannot be linear")
        return 1.5, count

    def _log_density(self, q: Floats) -> Floats:
        """∫ da/|a| along the fibre, a quadrant at a time."""
        total, size = np.zeros_like(q), abs(q).clip(np.finfo(np.float64).tiny)
        for signs in product((1, -1), repeat=2):
            (a0, a1), (d0, d1) = (
                np.sort(sign * np.array(ends, float)).clip(0)
                for sign, ends in zip(signs, (self.gate, self.contrast), strict=True)
            )
            if a1 and d1:
                ratios = np.minimum(a1, size / d0 if d0 else np.inf) / np.maximum(a0, size / d1)
                total += np.log(ratios.clip(1)) * ((q >= 0) == (signs[0] == signs[1]))
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(total / np.ptp(self.gate) / np.ptp(self.contrast)))

    def _size(self) -> float:
        squares = [(a * a + a * b + b * b) / 3 for a, b in (self.gate, self.contrast)]
        return float(np.prod(squares) ** 0.5)

    def _times(self, factor: float) -> Self:
        return replace(self, contrast=(self.contrast[0] * factor, self.contrast[1] * factor))

    def _breaks(self, centre: float, width: float) -> list[float]:
        corners = np.outer(self.gate, self.contrast).ravel()
        low, high = corners.min(), corners.max()
        around = np.clip(centre, low, high) + 12 * width * np.arange(-1, 2)
        return list(np.clip([*corners, 0, *around], low, high))


Prior = GaussianPrior | UniformPrior
