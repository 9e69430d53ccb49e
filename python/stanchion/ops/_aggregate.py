"""Averages that a few arbitrary rows cannot carry away."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from stanchion import _cpu
from stanchion._arrays import Array, Placement, as_floats, library_of
from stanchion._options import RobustRule, check_choice, check_integer
from stanchion.ops import _aggregate_reference
from stanchion.ops._backend import Backend, choose, on_gpu

Members = NDArray[np.int64]  # the rows of each group; -1 for one that is left out as faulty

MOST_ROWS = 1024

# Each also says whether all that it read was surely finite.
Compute = Callable[[Array, Members, int, str], tuple[Array, bool]]
_BACKENDS: dict[str, Compute] = {
    "cpu": _cpu.aggregate,
    "cuda": on_gpu("aggregate", "aggregate"),
    "triton": on_gpu("aggregate", "aggregate"),
    "reference": _aggregate_reference.aggregate,
}


def robust_aggregate(
    vectors: Array, *, faulty: int, rule: RobustRule = "nnm_trimmed_mean", backend: Backend = "auto"
) -> Array:
    """One vector from n, of which up to `faulty` may be anything.

    A row with NaN or infinity is left out, and counts as one of the `faulty`.

    Args:
        vectors: Of shape (n, d), with 2·faulty < n ≤ 1,024.
        rule: "trimmed_mean" drops each coordinate's `faulty` largest and smallest values.
            "nnm_trimmed_mean" first replaces each row by the mean of its n − faulty nearest.
            "krum" takes the row with the least squared distances to those. "median" is by
            coordinate, and "geometric_median" has the least sum of distances.
        backend: "auto" chooses by the input's device. A named backend runs or raises.

    Example:
        >>> robust_aggregate([[0, 0], [1, 0], [0, 2], [3, 3], [100, -100]], faulty=1)
        array([1.  , 1.25])
    """
    placement = Placement.of("vectors", [vectors])
    compute, work = choose("aggregate", _BACKENDS, backend, placement)
    matrix = _matrix("vectors", vectors, work)
    members = np.arange(len(matrix))[None]
    return placement.place(_aggregate(compute, matrix, members, faulty, rule)[0])


def robust_aggregate_round(
    models: Array,
    peers: Array,
    *,
    faulty: int,
    rule: RobustRule = "nnm_trimmed_mean",
    backend: Backend = "auto",
) -> Array:
    """For each i, `robust_aggregate(models[[i, *peers[i]]])`, bit for bit and without copies.

    Args:
        models: Of shape (n, d).
        peers: Row numbers, of shape (m, s) with m ≤ n. Later models are only read.

    Returns:
        An array of shape (m, d).

    Example:
        >>> robust_aggregate_round([[1], [2], [4], [99]], [[1, 3], [0, 2]], faulty=1, rule="median")
        array([[2.],
               [2.]])
    """
    placement = Placement.of("models", [models])
    compute, work = choose("aggregate", _BACKENDS, backend, placement)
    matrix = _matrix("models", models, work)
    numbers = as_floats("peers", peers)
    if numbers.ndim != 2 or len(numbers) > len(matrix):
        raise ValueError(f"peers must have shape (m, s), m ≤ {len(matrix)}; got {numbers.shape}")
    is_row = (numbers >= 0) & (numbers < len(matrix)) & (numbers == numbers.round())
    if not is_row.all():
        at = np.argwhere(~is_row)[0].tolist()
        raise ValueError(
            f"peers{at} must be a row from 0 to {len(matrix) - 1}, got {numbers[*at]:g}"
        )
    members = np.column_stack([np.arange(len(numbers)), numbers.astype(np.int64)])
    return placement.place(_aggregate(compute, matrix, members, faulty, rule))


def _matrix(name: str, value: Array, work: Placement) -> Array:
    matrix = work.floats(name, value)
    if matrix.ndim != 2 or not len(matrix):
        raise ValueError(f"{name} must have shape (n, d) with n > 0, got {tuple(matrix.shape)}")
    return matrix


def _aggregate(compute: Compute, matrix: Array, members: Members, faulty: int, rule: str) -> Array:
    check_choice("rule", rule, RobustRule)
    count, faulty = members.shape[1], check_integer("faulty", faulty, 0)
    if count > MOST_ROWS:
        raise ValueError(f"at most {MOST_ROWS:,} rows can be aggregated at once, got {count:,}")
    if 2 * faulty >= count:
        raise ValueError(f"faulty must be under half of the {count} rows, got {faulty}")
    # Looking for bad rows first would take as long as the fastest rules themselves.
    results, is_finite = compute(matrix, members, faulty, rule)
    if is_finite:
        return results
    is_bad = np.array([not library_of(row).isfinite(row).all() for row in matrix])[members]
    if (counts := is_bad.sum(1)).max(initial=0) > faulty:
        node = counts.argmax()
        whose = f" of node {node}" if len(members) > 1 else ""
        raise ValueError(
            f"at most faulty={faulty} rows{whose} may hold NaN or infinity, "
            f"got rows {members[node, is_bad[node]].tolist()}"
        )
    return (
        compute(matrix, np.where(is_bad, -1, members), faulty, rule)[0] if is_bad.any() else results
    )
