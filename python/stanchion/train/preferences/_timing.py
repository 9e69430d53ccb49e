"""The boundary and the delay that labellers share."""

from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy import optimize

from stanchion._arrays import Floats
from stanchion._options import check_choice, check_number
from stanchion.train.preferences._diffusion import log_density
from stanchion.train.preferences._inputs import as_seconds, as_signs
from stanchion.train.preferences._trimming import FEWEST_ROWS, too_fast, warn_of_missing_tail

Method = Literal["auto", "laplace", "likelihood", "paper"]

_LARGEST_DELAY = 0.95  # of the shortest time
_BIN_WIDTH = 0.005  # of log time


@dataclass(frozen=True)
class Timing:
    boundary: float
    delay: float
    min_time: float  # faster clicks were left out
    trimmed: int  # their number


def fit_timing(
    choices: Any,
    times: Any,
    *,
    boundary: float | None = None,
    delay: float | None = 0.0,
    min_time: float | None = None,
    method: Method = "auto",
) -> Timing:
    """What `reward_loss` needs. The arguments are those of `estimate`."""
    fitter, seconds = Fitter(boundary, delay, min_time, method), as_seconds(times, min_time)
    signs, cutoff = as_signs(choices, len(seconds)), fitter.cutoff(seconds)
    if fitter.reads_choices and abs(signs.mean()) == 1:
        raise ValueError(
            "choices must say which side was chosen, for the likelihood, but all are alike; "
            'pass the real sides, or method="laplace"'
        )
    is_kept = seconds >= cutoff
    return Timing(*fitter.fit(signs[is_kept], seconds[is_kept]), cutoff, int((~is_kept).sum()))


class Fitter:
    """What is None is estimated."""

    def __init__(
        self, boundary: float | None, delay: float | None, min_time: float | None, method: str
    ) -> None:
        check_choice("method", method, Method)
        self._boundary = (
            None if boundary is None else check_number("boundary", boundary, "(0, inf)")
        )
        self._delay = None if delay is None else check_number("delay", delay, "[0, inf)")
        self._cutoff = None if min_time is None else check_number("min_time", min_time, "[0, inf)")
        self._method = method if method != "auto" else "likelihood" if delay is None else "laplace"
        self.is_fixed = boundary is not None and delay is not None
        self.reads_choices = self._method == "likelihood" and not self.is_fixed

    def cutoff(self, seconds: Floats) -> float:
        """The shortest time that counts. It raises unless the rows that remain can be fitted."""
        kept, delay = seconds[seconds >= (self._cutoff or 0)], self._delay or 0
        if early := int((kept <= delay).sum()):
            raise ValueError(
                f"times must exceed the delay of {delay:g} s, and {early} do not; lower it, or "
                "leave them out with min_time"
            )
        if len(kept) < (fewest := 1 if self.is_fixed else FEWEST_ROWS):
            advice = "" if self.is_fixed else " to estimate a boundary or delay"
            raise ValueError(f"at least {fewest} times must be left{advice}, got {len(kept)}")
        if not self.is_fixed and kept.min() == kept.max():
            raise ValueError(f"times must vary, but all are {kept[0]:g}")
        cutoff = 0 if self._cutoff == 0 else max(self._cutoff or 0, too_fast(kept, delay))
        warn_of_missing_tail(seconds, self._cutoff or 0, cutoff)
        return cutoff

    def fit(self, signs: Floats, seconds: Floats) -> tuple[float, float]:
        """The boundary and the delay."""
        if self._boundary is not None and self._delay is not None:
            return self._boundary, self._delay
        if self._method == "likelihood":
            return _by_likelihood(signs, seconds, self._boundary, self._delay)
        return _by_laplace(seconds, self._boundary, self._delay, is_papers=self._method == "paper")


def _by_laplace(
    seconds: Floats, boundary: float | None, delay: float | None, *, is_papers: bool
) -> tuple[float, float]:
    """−log mean exp(−λT) tends to λ·delay + boundary·√(2λ) + a constant."""
    shortest, rate = seconds.min(), np.log(len(seconds)) ** 1.5
    latest, extra = _LARGEST_DELAY * shortest, seconds - shortest
    if not is_papers:  # whose λ suits only times near a second
        rate /= np.median(seconds) - (latest if delay is None else delay)

    @cache
    def level(rate: float) -> float:
        return float(rate * shortest - np.log(np.exp(np.maximum(-rate * extra, -70)).mean()))

    def slope(rate: float, delay: float) -> float:
        return float((level(4 * rate) - level(rate) - 3 * rate * delay) / (2 * rate) ** 0.5)

    if delay is None:
        rate /= 1 if is_papers else 6
        if boundary is None:
            delay = (level(9 * rate) - 2 * level(4 * rate) + level(rate)) / (2 * rate)
        else:
            delay = (slope(rate, 0) - boundary) * (2 * rate) ** 0.5 / (3 * rate)
        delay = float(np.clip(delay, 0, latest))
        return boundary or slope(rate, delay), delay
    if is_papers:
        return slope(rate, delay), delay
    # At the paper's λ a few fastest clicks decide. At lower ones the bias, c/λ, can be removed.
    high = slope(rate / 2, delay)
    return max(high + (high - slope(rate / 8, delay)) / 3, high / 2), delay


def _by_likelihood(
    signs: Floats, seconds: Floats, boundary: float | None, delay: float | None
) -> tuple[float, float]:
    """Of normally distributed drifts, on narrow bins so that a step's cost does not grow."""
    unit, latest = float(np.median(seconds)), _LARGEST_DELAY * seconds.min()
    z, times, shares = _binned(signs, seconds, delay or 0)

    def timing(x: Floats) -> tuple[float, float]:
        return boundary or np.exp(x[0]) * unit**0.5, x[1] * latest if delay is None else delay

    def cost(x: Floats) -> float:
        (b, pause), mean, variance = timing(x), x[2] / unit**0.5, x[3] / unit
        t = times - pause
        spread = 1 + variance * t
        tilt = (variance * b * b + 2 * z * b * mean - mean * mean * t) / (2 * spread)
        return -float(shares @ (tilt - np.log(spread * b**4) / 2 + log_density(t / b**2)))

    bounds = [(-8, 4), (0, 1), (-100, 100), (0, 1e4)]
    best = optimize.minimize(cost, [0, 0.5, 0, 1], bounds=bounds, method="L-BFGS-B", tol=1e-12)
    if not np.isfinite(best.fun) or best.status == 1:
        raise FloatingPointError("the likelihood has no maximum; try the method laplace")
    found = timing(best.x)
    return float(found[0]), float(found[1])


def _binned(signs: Floats, seconds: Floats, delay: float) -> tuple[NDArray[Any], Floats, Floats]:
    """Each bin's choice, mean time and share of the rows."""
    logs = np.log(seconds - delay)
    bins = 2 * ((logs - logs.min()) / _BIN_WIDTH).astype(np.intp) + (signs > 0)
    counts = np.bincount(bins)
    used = np.flatnonzero(counts)
    return (
        used % 2 * 2 - 1,
        np.bincount(bins, seconds)[used] / counts[used],
        counts[used] / len(bins),
    )
