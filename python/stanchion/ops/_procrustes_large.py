"""Procrustes problems that are too large for the Jacobi kernel, through BLAS and LAPACK."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np

from stanchion import _cpu
from stanchion.ops._arrays import FloatArray

_BLOCK_ROWS, _BLOCK_VALUES = 2048, 2**17  # at least; a block is summed in the input's type
_WORST_SQUARED_CONDITION = 1e7  # times float64's rounding, this is still below float32's

_blas_lock = threading.Lock()


@cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def solve(source: FloatArray, target: FloatArray, proper: bool) -> tuple[FloatArray, bool]:
    maps = np.empty((len(source), source.shape[2], target.shape[2]), source.dtype)
    smallest = 1e-25 if source.dtype == np.float32 else 1e-250

    def solve_one(k: int, spread: Callable[..., Iterator[Any]] = map) -> bool:
        product = _cross_covariance(source[k], target[k], spread)
        is_in_range = bool(smallest < np.abs(product).max() < 1e300)
        # By a power of two, so that the scale of the input changes no bit.
        product = np.ldexp(product, -np.frexp(np.abs(product).max())[1])
        maps[k] = _polar(np.nan_to_num(product, posinf=0, neginf=0), proper, maps.dtype)
        return is_in_range

    # With threads of its own, BLAS would sum in an order that depends on their number.
    with _blas_lock, _blas().limit(limits=1), ThreadPoolExecutor(_cpu.num_threads()) as pool:
        if len(maps) == 1:
            return maps, solve_one(0, pool.map)
        return maps, all(list(pool.map(solve_one, range(len(maps)))))


def _cross_covariance(
    source: FloatArray, target: FloatArray, spread: Callable[..., Iterator[Any]]
) -> FloatArray:
    step = max(_BLOCK_ROWS, _BLOCK_VALUES // max(source.shape[1], target.shape[1]))

    def multiply(first: int) -> Any:
        with np.errstate(all="ignore"):
            return source[first : first + step].T @ target[first : first + step]

    total = np.zeros((source.shape[1], target.shape[1]))
    with np.errstate(all="ignore"):
        for product in spread(multiply, range(0, len(source), step)):
            total += product
    return total


def _polar(matrix: FloatArray, proper: bool, dtype: np.dtype[Any]) -> Any:
    if len(matrix) < matrix.shape[1]:
        return _polar(matrix.T, proper, dtype).T
    if dtype == np.float32 and not proper:
        # Under half the time of an SVD, and as exact as float32 can show, unless it is singular.
        squares, v = np.linalg.eigh(matrix.T @ matrix)
        if squares[0] * _WORST_SQUARED_CONDITION > squares[-1]:
            half = v * squares**-0.25
            return matrix @ (half @ half.T)
    try:
        u, _, vt = np.linalg.svd(matrix, full_matrices=False)
    except np.linalg.LinAlgError:  # the fast driver fails on rare matrices
        from scipy.linalg import svd

        u, _, vt = svd(matrix, full_matrices=False, lapack_driver="gesvd")
    if proper and np.linalg.det(u @ vt) < 0:
        u[:, -1] *= -1
    return u @ vt
