"""Exact Wasserstein distances between point clouds."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from stanchion import _cpu
from stanchion._arrays import Array, FloatArray, Placement, checked_clouds, require_finite
from stanchion.ops import _wasserstein_reference
from stanchion.ops._backend import Backend, choose, on_gpu
from stanchion.ops._clouds import Namer, too_far_apart


def _on_host(
    solve: Callable[[list[list[FloatArray]], int], Sequence[FloatArray]],
    groups: list[list[Array]],
    p: int,
    work: Placement,
    name_of: Namer,
) -> list[Array]:
    """`solve` raises FloatingPointError(group, cloud) for a cloud that is not finite."""
    arrays = [checked_clouds(name_of(index), clouds, work) for index, clouds in enumerate(groups)]
    try:
        matrices = solve(arrays, p)
    except FloatingPointError as error:
        group, index = error.args
        require_finite(f"{name_of(group)}[{index}]", arrays[group][index])
        raise
    results = []
    for group, (clouds, matrix) in enumerate(zip(arrays, matrices, strict=True)):
        dtype = clouds[0].dtype if clouds else matrix.dtype
        if matrix.max(initial=0) > np.finfo(dtype).max:
            raise too_far_apart(name_of(group), dtype)
        results.append(matrix.astype(dtype, copy=False))
    return results


_BACKENDS: dict[str, Callable[[list[list[Array]], int, Placement, Namer], list[Array]]] = {
    "cpu": partial(_on_host, _cpu.wasserstein_matrices),
    "cuda": on_gpu("wasserstein", "with_cuda"),
    "triton": on_gpu("wasserstein", "with_triton"),
    "reference": partial(_on_host, _wasserstein_reference.matrices),
}


def wasserstein_matrix(clouds: Iterable[Array], *, p: int = 2, backend: Backend = "auto") -> Array:
    """Exact Wasserstein distances between all pairs of clouds, with uniform weights.

    For clouds x of n points and y of m, W_p^p = min Σ P_st ‖x_s − y_t‖^p over all plans P whose
    rows sum to 1/n and whose columns sum to 1/m. The relative error is below 1e-5 in float32 and
    1e-9 in float64, and equal clouds are exactly 0 apart. The input is never changed.

    Args:
        clouds: K arrays or tensors of shape (n_i, d), each of at most 16,384 points.
        p: 1 or 2.
        backend: "auto" chooses by the input's device. A named backend runs or raises.

    Returns:
        A symmetric (K, K) array or, if the clouds are tensors, a tensor on their device without
        gradient. It is float32 if all clouds are float32 or narrower floats, and else float64.

    Example:
        >>> wasserstein_matrix([[[0, 0], [2, 0]], [[3, 4], [5, 4]]])
        array([[0., 5.],
               [5., 0.]])
    """
    return _matrices([clouds], p, backend, lambda _: "clouds")[0]


def wasserstein_matrices(
    groups: Iterable[Iterable[Array]], *, p: int = 2, backend: Backend = "auto"
) -> list[Array]:
    """`wasserstein_matrix` of each list of clouds, with all pairs sharing the threads.

    Groups may differ in size, width and type. No result depends on another group.
    """
    return _matrices(_as_list("groups", groups), p, backend, lambda index: f"groups[{index}]")


def _matrices(groups: list[Iterable[Array]], p: int, backend: str, name_of: Namer) -> list[Array]:
    if isinstance(p, bool) or p not in (1, 2):
        raise ValueError(f"p must be 1 or 2, got {p!r}")
    lists = [_as_list(name_of(index), clouds) for index, clouds in enumerate(groups)]
    placement = Placement.of("the clouds", [cloud for clouds in lists for cloud in clouds])
    solve, work = choose("wasserstein", _BACKENDS, backend, placement)
    matrices = solve(lists, int(p), work, name_of)
    return matrices if work == placement else [placement.place(matrix) for matrix in matrices]


def _as_list(name: str, values: Iterable[Array]) -> list[Array]:
    if not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list, got {type(values).__name__}")
    return list(values)
