"""The scheduler's cost model: what a request costs, and how promising it is to serve it."""

import math
from collections.abc import Callable

import numpy as np

from stanchion import _cpu
from stanchion._arrays import HOST, Array, Placement, as_doubles, library_of
from stanchion.ops import _scheduler_reference
from stanchion.ops._backend import Backend, choose, on_gpu

LARGEST_VALUE = 1e100  # so that no product overflows
_LARGEST_BITS = np.float64(LARGEST_VALUE).view(np.uint64)

_COSTS: dict[str, Callable[[Array, Array], Array]] = {
    "cpu": _cpu.service_costs,
    "cuda": on_gpu("scheduler", "service_costs"),
    "reference": _scheduler_reference.service_costs,
}
_INDICES: dict[str, Callable[[Array, Array, Array | None], Array]] = {
    "cpu": _cpu.gittins_indices,
    "cuda": on_gpu("scheduler", "gittins_indices"),
    "reference": _scheduler_reference.gittins_indices,
}


def service_cost(input_tokens: Array, output_tokens: Array, *, backend: Backend = "auto") -> Array:
    """O²/2 + I·O, in float64: the KV memory that a request holds, summed over its steps.

    The two arguments broadcast. With the tokens generated so far as O, it is the request's age.

    Example:
        >>> service_cost(100, [10, 50, 400])
        array([  1050.,   6250., 120000.])
    """
    placement = Placement.of("input_tokens and output_tokens", [input_tokens, output_tokens])
    compute, work = choose("scheduler", _COSTS, backend, placement)
    arrays = {"input_tokens": input_tokens, "output_tokens": output_tokens}
    arrays = {name: _amounts(name, value, work) for name, value in arrays.items()}
    shape = _common_shape({name: array.shape for name, array in arrays.items()})
    inputs, outputs = (_expanded(array, shape).reshape(-1) for array in arrays.values())
    return placement.place(compute(inputs, outputs).reshape(shape))


def gittins_index(
    costs: Array, ages: Array, *, weights: Array | None = None, backend: Backend = "auto"
) -> Array:
    """The least expected further cost per chance of finishing. Serve the lowest first.

    For a cost X that is drawn from the samples, the index at age a is the minimum over b > a of
    E[min(X, b) − a | X > a] / P(X ≤ b | X > a). Where no sample exceeds a, it is a.

    Args:
        costs: Samples, of shape (..., n), in any order.
        ages: The costs spent so far, of shape (..., k). The leading axes broadcast.
        weights: Of the samples, on any scale; equal by default. They broadcast with `costs`.
        backend: "auto" chooses by the input's device. A named backend runs or raises.

    Returns:
        A float64 array of shape (..., k).

    Example:
        >>> gittins_index([1050, 6250, 120000], [0, 6250], weights=[5, 3, 2])
        array([  2100., 113750.])
    """
    placement = Placement.of("costs, ages and weights", [costs, ages, weights])
    compute, work = choose("scheduler", _INDICES, backend, placement)
    costs, ages = _amounts("costs", costs, work), _amounts("ages", ages, work)
    if costs.ndim == 0 or costs.shape[-1] == 0 or ages.ndim == 0:
        raise ValueError(
            "costs must have shape (..., n) with n > 0, and ages (..., k); "
            f"got {tuple(costs.shape)} and {tuple(ages.shape)}"
        )
    if weights is not None:
        weights = _amounts("weights", weights, work)
        shape = _common_shape({"costs": costs.shape, "weights": weights.shape})
        costs, weights = _expanded(costs, shape), _normalised(_expanded(weights, shape))
    batch = _common_shape({"costs": costs.shape[:-1], "ages": ages.shape[:-1]}, "leading axes")
    shape = (*batch, ages.shape[-1])
    if math.prod(costs.shape[:-1]) == 1:  # one distribution is sorted once, for all ages
        batch, ages = (), ages.reshape(-1)
    rows = math.prod(batch)

    def as_rows(array: Array) -> Array:
        width = array.shape[-1]
        return (_expanded(array, (*batch, width)) if batch else array).reshape(rows, width)

    found = compute(as_rows(costs), as_rows(ages), None if weights is None else as_rows(weights))
    return placement.place(found.reshape(shape))


def _amounts(name: str, value: Array, work: Placement) -> Array:
    array = as_doubles(work.floats(name, value))
    # As integers, the bits of negative numbers and of NaN are all larger, so one pass finds them.
    if work == HOST and array.view(np.uint64).max(initial=0) <= _LARGEST_BITS:
        return array
    is_bad = ~((array >= 0) & (array <= LARGEST_VALUE))  # but -0.0 is fine
    if is_bad.any():
        at = library_of(array).argwhere(is_bad)[0].tolist()
        raise ValueError(
            f"{name}{at or ''} must be from 0 to {LARGEST_VALUE:g}, got {float(array[*at])}"
        )
    return array


def _normalised(weights: Array) -> Array:
    library = library_of(weights)
    largest = library.amax(weights, axis=-1, keepdims=True)
    if not largest.all():
        at = library.argwhere(largest == 0)[0][:-1].tolist()
        raise ValueError(f"weights{at or ''} must not all be 0")
    return weights / largest


def _common_shape(shapes: dict[str, tuple[int, ...]], what: str = "shapes") -> tuple[int, ...]:
    first, second = map(tuple, shapes.values())
    try:
        return first if first == second else np.broadcast_shapes(first, second)
    except ValueError:
        raise ValueError(
            f"{' and '.join(shapes)} must have {what} that broadcast, got {first} and {second}"
        ) from None


def _expanded(array: Array, shape: tuple[int, ...]) -> Array:
    if array.shape == shape:
        return array
    if isinstance(array, np.ndarray):
        return np.broadcast_to(array, shape).copy()
    return array.expand(shape).contiguous()
