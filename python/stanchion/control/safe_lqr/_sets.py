"""Sets of actions or states. A set that depends on the state has a row for each state."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stanchion._arrays import Floats, as_array, as_finite


class EmptyActionSetError(ValueError):
    """No safe action was found in `state`, and none was taken."""

    def __init__(self, message: str, state: Floats | None = None) -> None:
        super().__init__(message)
        self.state = state


class Box:
    """low ≤ u ≤ high. Each is a number, a vector, or a row for each state; and may be infinite."""

    def __init__(self, low: Any, high: Any) -> None:
        ends = as_array("low", low), as_array("high", high)
        self.low, self.high = np.broadcast_arrays(*np.atleast_1d(*ends))

    def contains(self, points: Any) -> NDArray[np.bool_]:
        """For each row. NaN is outside."""
        return np.asarray(((self.low <= points) & (points <= self.high)).all(-1))


class Polytope:
    """matrix @ u ≤ bound. Either may have a leading axis, with an entry for each state."""

    def __init__(self, matrix: Any, bound: Any) -> None:
        self.matrix, self.bound = as_finite("matrix", matrix), as_array("bound", bound)
        if self.matrix.ndim not in (2, 3) or self.bound.shape[-1:] != self.matrix.shape[-2:-1]:
            shapes = f"{self.matrix.shape} and {self.bound.shape}"
            raise ValueError(f"matrix must have a row for each entry of bound, got {shapes}")

    def contains(self, points: Any) -> NDArray[np.bool_]:
        """For each row. NaN is outside."""
        sides = np.einsum("...km,...m->...k", self.matrix, points)
        return np.asarray((sides <= self.bound).all(-1))


Region = Box | Polytope
Actions = Region | Callable[[Floats], Region]


def as_polytope(name: str, region: Region, size: int) -> Polytope:
    """Of a set that does not depend on the state, without its infinite bounds."""
    if not isinstance(region, Region):
        raise TypeError(f"{name} must be a Box or a Polytope, got {type(region).__name__}")
    if isinstance(region, Box):
        low, high = ends_of(name, region, size)
        region = Polytope(np.vstack([np.eye(size), -np.eye(size)]), np.append(high, -low))
    if region.matrix.shape[1:] != (size,) or region.bound.ndim != 1:
        raise ValueError(f"{name} must be one set in {size} dimensions, got {region.matrix.shape}")
    is_kept = region.bound != np.inf
    return Polytope(region.matrix[is_kept], region.bound[is_kept])


def ends_of(name: str, box: Box, size: int) -> tuple[Floats, Floats]:
    if box.low.shape not in ((1,), (size,)):
        raise ValueError(f"{name} must be one box in {size} dimensions, got {box.low.shape}")
    return np.broadcast_to(box.low, size), np.broadcast_to(box.high, size)


def sets_at(actions: Actions, states: Floats, size: int) -> Region:
    """With a row for each state; and as a box if it is one, since those are sampled directly."""
    region, count = actions(states.copy()) if callable(actions) else actions, len(states)
    if isinstance(region, Box):
        if callable(actions) and region.low.ndim == 1 and region.low.size > 1:
            raise ValueError(
                f"a function's box must have a row for each state, got shape {region.low.shape}"
            )
        if region.low.shape not in ((1,), (size,), (count, 1), (count, size)):
            shapes = f"({size},) or {(count, size)}, got {region.low.shape}"
            raise ValueError(f"a box of actions must have shape {shapes}")
        low, high = (np.broadcast_to(end, (count, size)) for end in (region.low, region.high))
        require((low <= high).all(1) & (low < np.inf).all(1) & (high > -np.inf).all(1), states)
        return Box(low, high)
    if not isinstance(region, Polytope):
        raise TypeError(f"actions must be, or give, a Box or Polytope; got {type(region).__name__}")
    matrix, bound = region.matrix, region.bound
    if matrix.shape[-1] != size or {matrix.shape[:-2], bound.shape[:-1]} - {(), (count,)}:
        shapes = f"{matrix.shape} and {bound.shape}"
        raise ValueError(f"a polytope must suit {count} states and {size} inputs, got {shapes}")
    bound = np.broadcast_to(bound, (count, bound.shape[-1]))
    require(np.where(matrix.any(-1), bound > -np.inf, bound >= 0).all(1), states)
    if np.count_nonzero(matrix, axis=-1).max(initial=0) > 1:
        return Polytope(np.broadcast_to(matrix, (*bound.shape, size)), bound)
    with np.errstate(divide="ignore", invalid="ignore"):
        limits = bound[..., None] / matrix
        is_beyond = limits * matrix > bound[..., None]  # by the division's rounding
    limits = np.where(is_beyond, np.nextafter(limits, np.copysign(np.inf, -matrix)), limits)
    low = limits.max(1, where=matrix < 0, initial=-np.inf)
    return sets_at(Box(low, limits.min(1, where=matrix > 0, initial=np.inf)), states, size)


def within(limits: Box, actions: Actions, states: Floats) -> Region:
    """The actions that are also in a fixed box."""
    region = sets_at(actions, states, limits.low.size)
    if isinstance(region, Box):
        return Box(np.maximum(region.low, limits.low), np.minimum(region.high, limits.high))
    sides, rows = as_polytope("limits", limits, limits.low.size), len(states)
    return Polytope(
        np.hstack([region.matrix, np.tile(sides.matrix, (rows, 1, 1))]),
        np.hstack([region.bound, np.tile(sides.bound, (rows, 1))]),
    )


def require(has_action: Any, states: Floats, problem: str = "is empty, or NaN") -> None:
    if not has_action.all():
        state = states[has_action.argmin()]
        raise EmptyActionSetError(f"the action set {problem} in state {state.tolist()}", state)
