"""`ops.gittins_index` against its definition, vectorised in NumPy."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial

import numpy as np

from bench.contest import Contest, Result, hold
from stanchion import ops

PACKAGES = ("numpy",)
REQUESTS, AGES = 5000, 16


def numpy_indices(costs: np.ndarray, ages: np.ndarray) -> np.ndarray:
    """The definition with prefix sums, one age at a time so that it stays in the cache."""
    costs, count = np.sort(costs), costs.shape[1]
    finished = np.arange(1.0, count + 1)
    work = costs.cumsum(1) + costs * (count - finished)
    indices = np.empty_like(ages)
    for k, age in enumerate(ages.T[:, :, None]):
        is_left = costs > age
        done = count - is_left.sum(1, keepdims=True)
        spent = np.minimum(costs, age).sum(1, keepdims=True)
        with np.errstate(divide="ignore", invalid="ignore"):
            least = ((work - spent) / (finished - done)).min(1, where=is_left, initial=np.inf)
        indices[:, k] = np.where(is_left[:, -1], least, age[:, 0])
    return indices


def make_costs(samples: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    inputs = rng.integers(10, 4000, (REQUESTS, 1))
    lengths = np.ceil(rng.lognormal(5.5, 1, (REQUESTS, samples)))
    return ops.service_cost(inputs, lengths), ops.service_cost(inputs, 200 * np.arange(AGES))


def run(_: Namespace) -> Iterator[Result]:
    yield hold(partial(contest, 128))


def contest(samples: int) -> Contest:
    return Contest(
        job="Gittins index",
        size=f"{REQUESTS:,}×{samples}, {AGES} ages",
        make_input=partial(make_costs, samples),
        ours=lambda data: ops.gittins_index(*data),
        peers={"NumPy": lambda data: numpy_indices(*data)},
        rounds=15,
        floor=lambda data: data[0].max(),  # reading the samples once
        errors=lambda found: {"ours": abs(np.divide(found["ours"], found["NumPy"]) - 1).max()},
        targets={"NumPy": 10},
    )
