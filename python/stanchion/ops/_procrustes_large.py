"""Procrustes problems that are too large for the Jacobi kernel, by a product and LAPACK."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np

from stanchion import _cpu
from stanchion._arrays import FloatArray

_BLOCK_ROWS, _BLOCK_VALUES = 2048, 2**17  # at least
_WORST_SQUARED_CONDITION = 1e7  # times float64's rounding, this is still below float32's
_NARROW, _CLOSE_COSINE = 32, 0.999

Spread = Callable[..., Iterator[Any]]  # like `map`

_blas_lock = threading.Lock()


@cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def solve(source: FloatArray, target: FloatArray, proper: bool) -> tuple[FloatArray, bool]:
    maps = np.empty((len(source), source.shape[2], target.shape[2]), source.dtype)
    smallest = 1e-25 if source.dtype == np.float32 else 1e-250

    def solve_one(k: int, spread: Spread = map) -> bool:
        x, y = source[k], target[k]
        # Of narrow rows, reading takes longer than multiplying in float64.
        is_rounded = x.dtype == np.float32 and max(x.shape[1], y.shape[1]) > _NARROW
        product = _cpu.cross_product(x, y) if is_rounded else _in_doubles(x, y, spread)
        if not smallest < np.abs(product).max() < 1e300:
            maps[k] = np.eye(*product.shape)
            return False
        if (
            x.dtype == np.float32
            and not proper
            and (found := _polar_by_square(product)) is not None
        ):
            maps[k] = found
            return True
        maps[k] = _polar(product, proper)
        if is_rounded and _is_close_fit(x, y, np.sum(maps[k] * product), spread):
            maps[k] = _polar(_in_doubles(x, y, spread), proper)
        return True

    # With threads of its own, BLAS would sum in an order that depends on their number.
    with _blas_lock, _blas().limit(limits=1), ThreadPoolExecutor(_cpu.num_threads()) as pool:
        if len(maps) == 1:
            return maps, solve_one(0, pool.map)
        return maps, all(list(pool.map(solve_one, range(len(maps)))))


def _in_doubles(source: FloatArray, target: FloatArray, spread: Spread) -> Any:
    step = max(_BLOCK_ROWS, _BLOCK_VALUES // max(source.shape[1], target.shape[1]))

    def multiply(first: int) -> Any:
        x, y = (
            rows[first : first + step].astype(np.float64, copy=False) for rows in (source, target)
        )
        with np.errstate(all="ignore"):
            return x.T @ y

    total = np.zeros((source.shape[1], target.shape[1]))
    with np.errstate(all="ignore"):
        for product in spread(multiply, range(0, len(source), step)):
            total += product
    return total


def _is_close_fit(
    source: FloatArray, target: FloatArray, inner_product: float, spread: Spread
) -> bool:
    """Then float32's rounding would be much of the loss, as for points far from the origin."""
    a, b = spread(lambda x: np.einsum("ij,ij->i", x, x).sum(dtype=np.float64), (source, target))
    return not inner_product < _CLOSE_COSINE * np.sqrt(a * b) < np.inf


def _polar_by_square(matrix: FloatArray) -> Any:
    """Under half the time of an SVD, and as exact as float32 can show. None if nearly singular."""
    is_wide = len(matrix) < matrix.shape[1]
    tall = _near_one(matrix.T if is_wide else matrix)
    squares, v = np.linalg.eigh(tall.T @ tall)
    if squares[0] * _WORST_SQUARED_CONDITION <= squares[-1]:
        return None
    half = v * squares**-0.25
    result = tall @ (half @ half.T)
    return result.T if is_wide else result


def _polar(matrix: FloatArray, proper: bool) -> Any:
    try:
        u, _, vt = np.linalg.svd(_near_one(matrix), full_matrices=False)
    except np.linalg.LinAlgError:  # the fast driver fails on rare matrices
        from scipy.linalg import svd

        u, _, vt = svd(_near_one(matrix), full_matrices=False, lapack_driver="gesvd")
    if proper and np.linalg.det(u @ vt) < 0:
        u[:, -1] *= -1
    return u @ vt


def _near_one(matrix: FloatArray) -> Any:
    """Scaled by a power of two, so that the scale of the input changes no bit."""
    return np.ldexp(matrix, -np.frexp(np.abs(matrix).max())[1])
