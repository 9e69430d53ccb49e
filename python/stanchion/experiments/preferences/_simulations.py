"""Labellers who answer once each, and whose mean preference is known."""

import timeit
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from stanchion.train.preferences import estimate, simulate

BOUNDARY, MEAN, DELAY = 1.25, 0.375, 0.3
CHOICES, KNOWN, OURS, PAPERS = "Bradley-Terry", "known timing", "the default", "paper's estimate"
DELAYED, IGNORED = "the default, with a delay", "delay ignored"
TWO_TYPES, NORMAL, SKEWED = POPULATIONS = "two types", "normal", "skewed"
_REPEATS = {300: 40, 1000: 40, 3000: 20, 10_000: 20, 30_000: 10, 100_000: 6, 1_000_000: 2}
_QUICK_REPEATS = {300: 10, 3000: 5, 30_000: 2}
_BOUNDARIES: dict[str, dict[str, Any]] = {
    KNOWN: {"boundary": BOUNDARY, "delay": 0},
    OURS: {},
    PAPERS: {"method": "paper", "delay": 0},
}
_DELAYS: dict[str, dict[str, Any]] = {
    IGNORED: {"delay": 0},
    OURS: {},
    "three scales": {"method": "laplace"},
}


def measure(seed: int, *, quick: bool) -> dict[str, Any]:
    """Errors of the mean, and whether intervals hold it, for each of several data sets."""
    rng = np.random.default_rng(seed)

    def data_sets(population: str, size: int, count: int, delay: float = 0) -> Iterator[Any]:
        for _ in range(count):
            drifts = {
                TWO_TYPES: np.where(rng.random(size) < 0.25, 3, -0.5),
                NORMAL: rng.normal(MEAN, 1, size),
                SKEWED: MEAN - 1.5 + rng.exponential(1.5, size),
            }[population]
            yield simulate(drifts, boundary=BOUNDARY, delay=delay, seed=int(rng.integers(2**32)))

    def errors(data: Any, methods: dict[str, dict[str, Any]]) -> dict[str, float]:
        found = {name: estimate(*data, resamples=0, **options) for name, options in methods.items()}
        choices = {CHOICES: found[KNOWN].bradley_terry - MEAN} if KNOWN in found else {}
        return choices | {name: result.mean - MEAN for name, result in found.items()}

    def covers(data: Any) -> dict[str, bool]:
        found = {k: estimate(*data, resamples=20, **options) for k, options in _BOUNDARIES.items()}
        found[DELAYED] = estimate(data[0], data[1] + DELAY, resamples=20)
        return {name: result.low <= MEAN <= result.high for name, result in found.items()}

    repeats, intervals = (_QUICK_REPEATS, 2) if quick else (_REPEATS, 30)
    return {
        population: {
            "errors": {
                size: [errors(data, _BOUNDARIES) for data in data_sets(population, size, count)]
                for size, count in repeats.items()
            },
            "coverage": {
                size: [covers(data) for data in data_sets(population, size, intervals)]
                for size in (1000, 10_000)
            },
            "delayed": [errors(data, _DELAYS) for data in data_sets(population, 10_000, 4, DELAY)],
        }
        for population in POPULATIONS
    }


def seconds(rows: int) -> dict[str, float]:
    """The median of five estimates without intervals."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=(rows, 4))
    drifts = (features * rng.normal(MEAN, 1, features.shape)).sum(1)
    call = partial(estimate, *simulate(drifts, boundary=BOUNDARY), resamples=0)
    calls = {"no features": call, "four features": partial(call, features=features)}
    return {k: float(np.median(timeit.repeat(run, number=1, repeat=5))) for k, run in calls.items()}
