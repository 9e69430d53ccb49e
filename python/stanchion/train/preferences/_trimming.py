"""Which clicks are too fast to count. In the model, 1/time has an exponential tail."""

import warnings

import numpy as np

from stanchion._arrays import Floats

FEWEST_ROWS = 20  # to fit a boundary, or to tell which clicks are too fast
_MARGIN = 5  # clean data loses a row beyond the tail with a chance below exp(−5)
_GAP = 8  # in units of the tail's scale
_MOST_STRAY = 0.2  # of the rows


def too_fast(seconds: Floats, delay: float) -> float:
    """Cuts at a wide gap among the fastest clicks, and far beyond the tail of the others."""
    if len(seconds) < FEWEST_ROWS:
        return 0.0
    speeds = np.sort(1 / (seconds - delay))[::-1]
    strays, after_gap = _before_gap(speeds)
    lower, upper = np.quantile(speeds[strays:], [0.5, 0.9])
    scale = (upper - lower) / np.log(0.5 / 0.1) or np.inf
    beyond_tail = upper + 2 * scale * (np.log(0.1 * len(seconds)) + _MARGIN)
    return float(delay + 1 / min(beyond_tail, after_gap))


def _before_gap(speeds: Floats) -> tuple[int, float]:
    """How many lie before the last wide gap, and its middle. The next rows give the scale."""
    most, width = int(_MOST_STRAY * len(speeds)), max(len(speeds) // 10, FEWEST_ROWS // 2)
    sums = speeds[: most + width + 1].cumsum()
    scales = (sums[width:-1] - sums[:most]) / width - speeds[width + 1 : most + width + 1]
    gaps = speeds[:most] - speeds[1 : most + 1]
    are_distinct = speeds[1 : most + 1] > speeds[width + 1 : most + width + 1]
    if not len(wide := np.flatnonzero((gaps > _GAP * scales) & are_distinct)):
        return 0, np.inf
    return int(wide[-1]) + 1, float(speeds[wide[-1]] - gaps[wide[-1]] / 2)


def warn_of_missing_tail(seconds: Floats, min_time: float, cutoff: float) -> None:
    """The fastest real answers carry most of the weight, and decide the boundary."""
    just_below = int(((seconds < min_time) & (seconds >= min_time / 1.5)).sum())
    shortest = seconds.min(where=seconds >= cutoff, initial=np.inf)
    tied, many = int((seconds == shortest).sum()), max(10, len(seconds) / 200)
    if just_below > many:
        cause = f"{just_below:,} times lie just below min_time; if they are real answers"
    elif tied > 4 * many:
        cause = f"{tied:,} times equal the shortest, {shortest:g} s; if they were rounded or capped"
    else:
        return
    warnings.warn(f"{cause}, the estimate is biased, and even its sign may be wrong", stacklevel=2)
