"""The boundary and delay under which the times are likeliest, with drifts from a few normals."""

from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

from stanchion._arrays import Floats
from stanchion.train.preferences._diffusion import log_density

LARGEST_DELAY = 0.95  # of the shortest time
_BIN_WIDTH = 0.02  # of log time
# Each mixture's first means, as drift times boundary. A few keen labellers look much like a nearer
# boundary: the small mixture errs toward that, and the large one the other way.
MIXTURES = ((0.5, 3.0), (0.3, 1.5, 4.0, 9.0))
_MOST_STRAY, _EVIDENCE = 0.02, 6.0  # a share of the clicks, and the nats that they must explain


class Fitted(NamedTuple):
    boundary: float
    delay: float
    log_likelihood: float
    stray_until: float  # the slowest of the fast clicks that are likelier stray than real


def fit_times(
    seconds: Floats,
    boundary: float | None,
    delay: float | None,
    pulls: tuple[float, ...],
    *,
    with_strays: bool = False,
) -> Fitted:
    """On narrow bins, so that a step's cost does not grow. What is None is estimated.

    The choices are not read: with so free a population, they say little about the timing.
    """
    unit, shortest = float(np.median(seconds)), seconds.min()
    times, shares = _binned(seconds / unit, (0.9 * shortest if delay is None else delay) / unit)
    latest = LARGEST_DELAY * (np.quantile(seconds, _MOST_STRAY) if with_strays else shortest) / unit
    stray = (times < 1) * with_strays  # the density of clicks at random

    def parts(x: Floats) -> tuple[Any, ...]:
        """`x` is log b, the delay, the log share of strays; and each component's log weight, mean
        and variance."""
        u = np.maximum((times - x[1]) * np.exp(-2 * x[0]), 1e-6)
        (weights, mean, variance), z = x[3:].reshape(3, -1, 1), np.array([1, -1])[:, None, None]
        spread, weights = 1 + variance * u, weights - np.logaddexp.reduce(weights)
        tilt = (variance + 2 * z * mean - mean**2 * u) / (2 * spread)
        logs = weights + tilt - np.log(spread) / 2
        top = logs.max((0, 1))
        each = np.exp(np.maximum(logs - top, -50))
        total, base = each.sum((0, 1)), log_density(np.outer([1, 1 + 1e-6], u))
        real = top + np.log(total / 2) + base[0] - 2 * x[0] + np.log1p(-np.exp(x[2]))
        whole = np.where(stray, np.logaddexp(real, x[2]), real)
        mass = shares * np.exp(real - whole)
        each *= mass / total
        by_u = mass * (base[1] - base[0]) / (1e-6 * u)
        by_u -= (each * (mean**2 + variance * (1 + 2 * tilt)) / (2 * spread)).sum((0, 1))
        slopes = [
            [-2 * (by_u @ u + mass.sum()), -by_u.sum() * np.exp(-2 * x[0])],
            [1 - mass.sum() / -np.expm1(x[2])],
            each.sum((0, 2)) - mass.sum() * np.exp(weights[:, 0]),
            (each * (z - mean * u) / spread).sum((0, 2)),
            (each * (1 - u * (1 + 2 * tilt)) / (2 * spread)).sum((0, 2)),
        ]
        return -shares @ whole, -np.concatenate(slopes), real - whole

    count = len(pulls)
    bounds = [
        (-8, 4) if boundary is None else (np.log(boundary / unit**0.5),) * 2,
        (0, latest) if delay is None else (delay / unit,) * 2,
        (-20, np.log(_MOST_STRAY)) if with_strays else (-40, -40),
        *[(-10, 10)] * count + [(0, 200)] * count + [(0, 1e4)] * count,
    ]
    start = np.clip(
        [0.2, 0.6 * latest, -6, *[0] * count, *pulls, *[0.3] * count], *np.transpose(bounds)
    )
    best = optimize.minimize(
        lambda x: parts(x)[:2],
        start,
        jac=True,
        bounds=bounds,
        method="SLSQP",
        options={"maxiter": 300, "ftol": 1e-3 / len(seconds)},
    )
    if not np.isfinite(best.fun):
        raise FloatingPointError("the likelihood has no maximum; try the method laplace")
    first_real = int(np.argmax((parts(best.x)[2] > -np.log(2)) | (times >= 1)))
    return Fitted(
        boundary or float(np.exp(best.x[0]) * unit**0.5),
        float(best.x[1] * unit) if delay is None else delay,
        -best.fun * len(seconds),
        float(unit * times[first_real - 1 : first_real + 1].mean()) if first_real else 0.0,
    )


def stray_cutoff(seconds: Floats, boundary: float | None) -> float:
    """One click that is faster than the delay would hold the estimate of it down."""
    plain, mixed = (
        fit_times(seconds, boundary, None, MIXTURES[0], with_strays=s) for s in (False, True)
    )
    return mixed.stray_until if mixed.log_likelihood > plain.log_likelihood + _EVIDENCE else 0.0


def _binned(times: Floats, start: float) -> tuple[Floats, Floats]:
    """Each bin's mean time and share of the rows."""
    logs = np.log(times - start)
    bins = ((logs - logs.min()) / _BIN_WIDTH).astype(np.intp)
    counts = np.bincount(bins)
    used = np.flatnonzero(counts)
    return np.bincount(bins, times)[used] / counts[used], counts[used] / len(bins)
