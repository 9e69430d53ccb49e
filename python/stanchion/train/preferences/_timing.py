"""The boundary and the delay that labellers share."""

from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import numpy as np

from stanchion._arrays import Floats
from stanchion._options import check_choice, check_number
from stanchion.train.preferences._inputs import as_seconds, as_signs
from stanchion.train.preferences._likelihood import LARGEST_DELAY, MIXTURES, fit_times, stray_cutoff
from stanchion.train.preferences._trimming import FEWEST_ROWS, too_fast, warn_of_missing_tail

Method = Literal["auto", "laplace", "likelihood", "paper"]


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
    delay: float | None = None,
    min_time: float | None = None,
    method: Method = "auto",
) -> Timing:
    """What `reward_loss` needs. The arguments are those of `estimate`."""
    fitter, seconds = Fitter(boundary, delay, min_time, method), as_seconds(times, min_time)
    as_signs(choices, len(seconds))
    is_kept = seconds >= (cutoff := fitter.cutoff(seconds))
    return Timing(*fitter.fit(seconds[is_kept]), cutoff, int((~is_kept).sum()))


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
        if self._cutoff != 0 and self._delay is None:
            cutoff = max(cutoff, stray_cutoff(kept[kept >= cutoff], self._boundary))
        warn_of_missing_tail(seconds, self._cutoff or 0, cutoff)
        return cutoff

    def fit(self, seconds: Floats, resample: int | None = None) -> tuple[float, float]:
        """The boundary and the delay. Resamples take turns among the mixtures, so that their
        spread also has the doubt about the population."""
        if self._boundary is not None and self._delay is not None:
            return self._boundary, self._delay
        if self._method == "likelihood":
            mixtures = MIXTURES if resample is None else [MIXTURES[resample % len(MIXTURES)]]
            fits = [fit_times(seconds, self._boundary, self._delay, m)[:2] for m in mixtures]
            boundary, delay = np.mean(fits, 0).tolist()
            return boundary, delay
        return _by_laplace(seconds, self._boundary, self._delay, is_papers=self._method == "paper")


def _by_laplace(
    seconds: Floats, boundary: float | None, delay: float | None, *, is_papers: bool
) -> tuple[float, float]:
    """−log mean exp(−λT) tends to λ·delay + boundary·√(2λ) + a constant."""
    shortest, rate = seconds.min(), np.log(len(seconds)) ** 1.5
    latest, extra = LARGEST_DELAY * shortest, seconds - shortest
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
