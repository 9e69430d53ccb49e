"""The orthogonal map that best turns one set of rows into another."""

import math
from collections.abc import Callable

import numpy as np

from stanchion import _cpu
from stanchion._arrays import HOST, Array, FloatArray, Placement, as_doubles
from stanchion.ops import _procrustes_large, _procrustes_reference
from stanchion.ops._backend import Backend, choose, on_gpu

_JACOBI_COLUMNS, _JACOBI_ROWS = 32, 16_384


def _on_cpu(source: FloatArray, target: FloatArray, proper: bool) -> tuple[FloatArray, bool]:
    is_narrow = max(source.shape[2], target.shape[2]) <= _JACOBI_COLUMNS
    if is_narrow and source.shape[1] <= _JACOBI_ROWS:
        return _cpu.procrustes(source, target, proper)
    return _procrustes_large.solve(source, target, proper)


# Each also says whether all cross-covariances were finite, and surely did not underflow.
_BACKENDS: dict[str, Callable[[Array, Array, bool], tuple[Array, bool]]] = {
    "cpu": _on_cpu,
    "cuda": on_gpu("procrustes", "with_cuda"),
    "triton": on_gpu("procrustes", "with_triton"),
    "reference": _procrustes_reference.solve,
}


def procrustes(
    source: Array, target: Array, *, proper: bool = False, backend: Backend = "auto"
) -> Array:
    """R = UVᵀ for the SVD of sourceᵀ·target, so that `source @ R` comes close to `target`.

    Of all matrices with orthonormal rows or columns, R maximises the inner product of those two.
    Unless source is the wider, it also minimises their distance. If sourceᵀ·target is singular,
    many do, and R is one of them.

    Args:
        source: Of shape (..., n, a). Rows are not centred.
        target: Of shape (..., n, b).
        proper: Allows only rotations, and no reflection. It needs a = b.
        backend: "auto" chooses by the input's device. A named backend runs or raises.

    Returns:
        An array of shape (..., a, b): float32 if neither input is wider than that.

    Example:
        >>> (procrustes([[1, 0], [0, 1]], [[1, 2], [-1, 1]]) * 13**0.5).round(9)
        array([[ 2.,  3.],
               [-3.,  2.]])
    """
    placement = Placement.of("source and target", [source, target])
    solve, work = choose("procrustes", _BACKENDS, backend, placement)
    x, y = work.floats("source", source), work.floats("target", target)
    if x.ndim < 2 or x.shape[:-1] != y.shape[:-1] or 0 in (*x.shape[-2:], y.shape[-1]):
        raise ValueError(
            "source and target must have shapes (..., n, a) and (..., n, b), with n, a and b "
            f"above 0; got {tuple(x.shape)} and {tuple(y.shape)}"
        )
    if proper and x.shape != y.shape:
        raise ValueError(f"proper needs equal widths, got {x.shape[-1]} and {y.shape[-1]}")
    if x.dtype != y.dtype:
        x, y = as_doubles(x), as_doubles(y)
    batch = x.shape[:-2]
    x, y = (rows.reshape(math.prod(batch), *rows.shape[-2:]) for rows in (x, y))
    # Looking at the input first would take as long as the smallest problems themselves.
    maps, is_in_range = solve(x, y, bool(proper))
    if not is_in_range:
        x = work.place(_rescaled("source", HOST.place(x), batch))
        y = work.place(_rescaled("target", HOST.place(y), batch))
        maps, _ = solve(x, y, bool(proper))
    return placement.place(maps.reshape(*batch, *maps.shape[1:]))


def _rescaled(name: str, matrices: FloatArray, batch: tuple[int, ...]) -> FloatArray:
    """Each by a power of two, which changes no digit of it, or of the result."""
    largest = np.maximum(matrices.max((1, 2)), -matrices.min((1, 2)))
    if not np.isfinite(largest).all():
        given = matrices.reshape(*batch, *matrices.shape[1:])
        at = np.argwhere(~np.isfinite(given))[0].tolist()
        raise ValueError(f"{name} must be finite, got {given[*at]} at {at}")
    return np.asarray(np.ldexp(matrices, -np.frexp(largest)[1][:, None, None]))
