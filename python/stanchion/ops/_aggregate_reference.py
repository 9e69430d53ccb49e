"""The aggregation rules, as they are defined."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist

from stanchion._arrays import FloatArray


def aggregate(
    vectors: FloatArray, members: NDArray[np.int64], faulty: int, rule: str
) -> tuple[FloatArray, bool]:
    results = np.zeros((len(members), vectors.shape[1]), vectors.dtype)
    for result, group in zip(results, members, strict=True):
        rows = vectors[group[group >= 0]].astype(np.float64)
        if not np.isfinite(rows).all():
            return results, False
        result[:] = _apply(rule, rows, faulty - int(np.sum(group < 0)))
    return results, True


def _apply(rule: str, rows: FloatArray, faulty: int) -> Any:
    if rule == "median":
        return np.median(rows, axis=0)
    kept, squares = len(rows) - faulty, cdist(rows, rows, "sqeuclidean")
    nearest = np.sort(squares)[:, :kept]
    central = nearest.sum(1).argmin()
    if rule == "krum":
        return rows[central]
    if rule == "geometric_median":
        return _geometric_median(rows[squares[central] <= 1e12 * nearest[central, -1]])
    if rule == "nnm_trimmed_mean":
        rows = np.array([rows[near].mean(0) for near in squares.argsort(kind="stable")[:, :kept]])
    return np.sort(rows, axis=0)[faulty:kept].mean(0)


def _geometric_median(rows: FloatArray) -> Any:
    """Weiszfeld's iteration, with the distance to the medoid kept exact."""
    medoid = rows[cdist(rows, rows).sum(1).argmin()]
    others = rows[(rows != medoid).any(1)] - medoid
    copies, offset = len(rows) - len(others), np.zeros_like(medoid)
    for _ in range(10_000):
        pulls = 1 / np.linalg.norm(others - offset, axis=1)
        if (force := np.linalg.norm(pulls @ others)) <= copies:
            return medoid
        before, offset = offset, (1 - copies / force) * (pulls @ others) / pulls.sum()
        if np.linalg.norm(offset - before) * pulls.mean() < 1e-13:
            break
    return medoid + offset
