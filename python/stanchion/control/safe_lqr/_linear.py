"""What a known linear system x' = Ax + Bu + w allows: Riccati's gain, and constraints on states."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg, optimize, spatial

from stanchion._arrays import Floats, as_finite
from stanchion._options import check_number
from stanchion.control._precision import PRECISE
from stanchion.control.safe_lqr._policy import Policy
from stanchion.control.safe_lqr._sets import Polytope, Region, as_polytope

_MOST_CHECKED = 10  # entries of a state; a box has 2ⁿ vertices


@dataclass(frozen=True, eq=False)
class Riccati:
    gain: Floats
    cost_matrix: Floats  # P: without noise, the cost from x is xᵀPx


def riccati(a: Any, b: Any, q: Any, r: Any, *, discount: float = 1.0) -> Riccati:
    """The best gain without constraints, for the cost xᵀQx + uᵀRu."""
    root = check_number("discount", discount, "(0, 1]") ** 0.5
    a, b = (root * matrix for matrix in _dynamics(a, b))
    q, r = (
        as_finite(name, np.atleast_2d(matrix), (size, size))
        for name, matrix, size in zip("qr", (q, r), b.shape, strict=True)
    )
    q, r = (q + q.T) / 2, (r + r.T) / 2  # only this part counts in the cost
    try:
        costs = linalg.solve_discrete_are(a, b, q, r)
    except np.linalg.LinAlgError as error:
        raise ValueError(f"no gain stabilises this system: {error}") from None
    return Riccati(np.linalg.solve(r + b.T @ costs @ b, b.T @ costs @ a), costs)


def keep_inside(
    a: Any, b: Any, *, states: Region, actions: Region, disturbances: Region, check: bool = True
) -> Callable[[Floats], Polytope]:
    """The `actions` that keep the next state among `states`, whatever the disturbance.

    Args:
        check: Proves that each of the `states` has such an action, or raises
            `EmptyActionSetError` with a vertex that has none. That needs a bounded set.
    """
    a, b = _dynamics(a, b)
    allowed, limits = (
        as_polytope("states", states, len(a)),
        as_polytope("actions", actions, b.shape[1]),
    )
    noise = as_polytope("disturbances", disturbances, len(a))
    room = allowed.bound - [row @ _farthest("disturbances", noise, row) for row in allowed.matrix]
    matrix, bound = np.vstack([limits.matrix, allowed.matrix @ b]), np.append(limits.bound, room)
    pull = np.vstack([np.zeros((len(limits.bound), len(a))), allowed.matrix @ a])

    def safe_actions(rows: Floats) -> Polytope:
        return Polytope(matrix, bound - rows @ pull.T)

    if check:
        # The policy's own test, since a linear program's tolerance would let more pass.
        std = abs(_normalised(Polytope(matrix, bound))[1]).max() or 1
        Policy(np.zeros(b.T.shape), std, safe_actions).mode(_vertices(allowed))
    return safe_actions


def _dynamics(a: Any, b: Any) -> tuple[Floats, Floats]:
    a, b = np.atleast_2d(as_finite("a", a)), as_finite("b", b)
    b = b.reshape(-1, 1) if b.ndim < 2 else b
    if b.ndim != 2 or a.shape != (len(b), len(b)):
        raise ValueError(f"a and b must have shapes (n, n) and (n, m), got {a.shape} and {b.shape}")
    return a, b


def _normalised(region: Polytope) -> tuple[Floats, Floats]:
    lengths = np.linalg.norm(region.matrix, axis=1)
    is_face = lengths > 0
    return region.matrix[is_face] / lengths[is_face, None], region.bound[is_face] / lengths[is_face]


def _farthest(name: str, region: Polytope, direction: Floats) -> Floats:
    """Everything is scaled to about 1, since the solver's tolerances are absolute."""
    matrix, bound = _normalised(region)
    unit, aim = abs(bound).max(initial=0) or 1, direction / (abs(direction).max() or 1)
    found = optimize.linprog(-aim, matrix, bound / unit, bounds=(None, None), options=PRECISE)
    if not found.success:
        raise ValueError(f"{name} must be a bounded set, and not empty")
    return np.asarray(unit * found.x)


def _vertices(region: Polytope) -> Floats:
    if (size := region.matrix.shape[1]) > _MOST_CHECKED:
        raise ValueError(f"check takes states of up to {_MOST_CHECKED} entries, got {size}")
    axes = np.vstack([np.eye(size), -np.eye(size)])
    reach = np.array([axis @ _farthest("with check, states", region, axis) for axis in axes])
    if size == 1:
        return np.asarray(reach[:, None] * axes)
    matrix, bound = _normalised(region)
    ball = _farthest(
        "states", Polytope(np.c_[matrix, np.ones(len(bound))], bound), np.eye(size + 1)[-1]
    )
    if ball[-1] <= 0:
        raise ValueError("with check, states must have an interior")
    return np.asarray(spatial.HalfspaceIntersection(np.c_[matrix, -bound], ball[:-1]).intersections)
