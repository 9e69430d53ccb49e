"""Least-squares edits of a linear layer, made one at a time with the result of one batch."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from stanchion import _cpu
from stanchion._arrays import (
    Array,
    FloatArray,
    Placement,
    as_doubles,
    library_of,
    require_finite,
)
from stanchion._options import check_integer
from stanchion.ops import _edit_reference
from stanchion.ops._backend import Backend, choose, on_gpu

MAX_FEATURES = 65_536
_SYMMETRY_TOLERANCE = 1e-4  # moments that were summed in float32 are a little asymmetric
_ROWS_AT_ONCE = 256


class _State(Protocol):
    def edit(self, keys: Array, targets: Array, weight: float) -> None:
        """Or raises FloatingPointError(is_not_definite, row or None), and changes nothing."""

    def delta(self) -> Array: ...


def _cpu_state(regularizer: FloatArray, out_features: int, dtype: np.dtype) -> _State:
    from scipy import linalg

    # The transposes are in Fortran order, in which LAPACK works without a copy.
    factor = linalg.cholesky(regularizer.T, overwrite_a=True, check_finite=False)
    inverse, _ = linalg.lapack.dtrtri(factor, overwrite_c=True)
    solver = _cpu.EditSolver32 if dtype == np.float32 else _cpu.EditSolver64
    return solver(np.ascontiguousarray(inverse.T), out_features)


_BACKENDS: dict[str, Callable[[Array, int, np.dtype], _State]] = {
    "cpu": _cpu_state,
    "cuda": on_gpu("edit", "Solver"),
    "triton": on_gpu("edit", "Solver"),
    "reference": _edit_reference.Solver,
}


class EditSolver:
    """The change to a linear layer that best maps keys to targets, kept current as edits arrive.

    With the edits so far as the rows of K and R, `delta` minimises ‖K Δᵀ − R‖² + tr(Δ A Δᵀ), where
    A is the regularizer: Δ = Rᵀ K (A + Kᵀ K)⁻¹. The order of the edits does not matter, and neither
    time nor memory grows with their number. A call that raises changes nothing.

    Args:
        regularizer: A, of shape (d, d), symmetric and positive definite. It is not kept.
        out_features: The width of a target.
        dtype: Of the state and of `delta`: "float64", or "float32" for half the time and memory.
        backend: "auto" chooses by the regularizer's device. A named backend runs or raises.

    Example:
        >>> solver = EditSolver(np.eye(2), 1)
        >>> solver.add([[1, 0], [1, 1]], [[2], [4]])
        >>> solver.delta
        array([[1.6, 1.2]])
    """

    def __init__(
        self,
        regularizer: Array,
        out_features: int,
        *,
        dtype: Any = "float64",
        backend: Backend = "auto",
    ) -> None:
        self._out_features = check_integer("out_features", out_features, 1, MAX_FEATURES)
        self._dtype = _state_dtype(dtype)
        self._placement = Placement.of("regularizer", [regularizer])
        build, self._work = choose("edit", _BACKENDS, backend, self._placement)
        if hasattr(regularizer, "shape"):  # before a huge view is copied
            _require_square(tuple(regularizer.shape))
        matrix = _symmetric_copy(self._work.floats("regularizer", regularizer))
        self._in_features = len(matrix)
        try:
            self._state = build(matrix, self._out_features, self._dtype)
        except (np.linalg.LinAlgError, FloatingPointError):
            raise ValueError(
                "regularizer must be positive definite; add a small multiple of the identity"
            ) from None

    def add(self, keys: Array, targets: Array) -> None:
        """Adds t edits: keys of shape (t, d), and targets of shape (t, out_features)."""
        self._edit(keys, targets, 1.0)

    def remove(self, keys: Array, targets: Array) -> None:
        """Takes back edits, given the keys and targets with which they were added.

        The solver keeps no list of edits, so it cannot notice every one that was never added.
        """
        self._edit(keys, targets, -1.0)

    @property
    def delta(self) -> Array:
        """A new (out_features, d) array; a tensor on its device if the regularizer was one."""
        return self._placement.place(self._state.delta())

    def _edit(self, keys: Array, targets: Array, weight: float) -> None:
        keys = _rows("keys", keys, self._in_features, self._work)
        targets = _rows("targets", targets, self._out_features, self._work)
        if len(targets) != len(keys):
            raise ValueError(f"targets must have a row per key, {len(keys)}, got {len(targets)}")
        try:
            self._state.edit(keys, targets, weight)
        except FloatingPointError as error:
            is_not_definite, row = error.args
            at = "" if row is None else f"[{row}]"
            raise ValueError(
                f"keys{at} cannot be removed without losing definiteness: either it was never "
                "added, or too few digits are left; add the other edits to a new solver"
                if is_not_definite
                else f"keys{at} and targets{at} are too large for {self._dtype} at this regularizer"
            ) from None


def _state_dtype(dtype: Any) -> np.dtype:
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    if name not in ("float32", "float64"):
        raise ValueError(f"dtype must be float32 or float64, got {dtype!r}")
    return np.dtype(name)


def _rows(name: str, value: Array, width: int, work: Placement) -> Array:
    array = work.floats(name, value)
    if array.ndim != 2 or array.shape[1] != width:
        raise ValueError(f"{name} must have shape (edits, {width}), got {tuple(array.shape)}")
    require_finite(name, array)
    return as_doubles(array)


def _require_square(shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or shape[0] != shape[1] or not 1 <= shape[0] <= MAX_FEATURES:
        raise ValueError(
            f"regularizer must be square, with 1 to {MAX_FEATURES:,} rows, got shape {shape}"
        )


def _symmetric_copy(matrix: Array) -> Array:
    _require_square(tuple(matrix.shape))
    size, library = len(matrix), library_of(matrix)
    require_finite("regularizer", matrix)
    scales = abs(as_doubles(matrix.diagonal())) ** 0.5
    result = library.empty_like(matrix, dtype=library.float64)
    for first in range(0, size, _ROWS_AT_ONCE):  # to make no second copy of a large matrix
        rows = slice(first, first + _ROWS_AT_ONCE)
        half_gap = (as_doubles(matrix[:, rows].T) - matrix[rows]) / 2
        if (is_off := abs(half_gap) > _SYMMETRY_TOLERANCE * scales[rows, None] * scales).any():
            i, j = library.argwhere(is_off)[0].tolist()
            i += first
            raise ValueError(
                f"regularizer must be symmetric, got {matrix[i, j]} at [{i}, {j}] "
                f"and {matrix[j, i]} at [{j}, {i}]"
            )
        result[rows] = matrix[rows] + half_gap
    return result
