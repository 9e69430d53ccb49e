"""Procrustes' problem, as its solution is defined."""

import numpy as np

from stanchion._arrays import FloatArray


def solve(source: FloatArray, target: FloatArray, proper: bool) -> tuple[FloatArray, bool]:
    with np.errstate(all="ignore"):
        products = source.astype(np.float64).mT @ target.astype(np.float64)
    largest = np.abs(products).max((1, 2))
    is_in_range = (largest > 1e-250) & (largest < 1e300)
    u, _, vt = np.linalg.svd(np.where(is_in_range[:, None, None], products, 0), full_matrices=False)
    if proper:
        u[np.linalg.det(u @ vt) < 0, :, -1] *= -1
    return (u @ vt).astype(source.dtype), bool(is_in_range.all())
