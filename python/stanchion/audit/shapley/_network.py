"""The amortiser's network, which NumPy runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from stanchion._arrays import Floats, Labels

Singles = NDArray[np.float32]

_KNOTS, _LEVELS = 24, 64
_CANDIDATES, _CURVES = 256, 64
_ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class Inputs:
    """A number becomes ramps between the places where f bends or steps.

    A category becomes an indicator of each common level, and a missing value one of its own.
    """

    ramp_columns: NDArray[np.int64]
    starts: Floats
    slopes: Floats
    level_columns: NDArray[np.int64]
    levels: Floats

    @classmethod
    def of(
        cls, predict: Callable[[Floats], Floats], rows: Floats, is_category: Labels, anchors: int
    ) -> Self:
        ramps: list[tuple[int, float, float]] = []
        levels: list[tuple[int, float]] = [
            (rows.shape[1], k) for k in range(anchors) if anchors > 1
        ]
        for k, column in enumerate(rows.T):
            present = column[~np.isnan(column)]
            knots, counts = np.unique(present, return_counts=True)
            if is_category[k]:
                levels += [(k, level) for level in knots[(-counts).argsort()[:_LEVELS]]]
            elif len(knots) > 1:
                if len(knots) > _CANDIDATES:
                    shares = np.linspace(0, 1, _CANDIDATES)
                    knots = np.unique(np.quantile(present, shares, method="nearest"))
                varied = np.repeat(rows[:: -(-len(rows) // _CURVES), None], len(knots), 1)
                varied[..., k] = knots
                curves = predict(varied.reshape(-1, rows.shape[1])).reshape(varied.shape[:2])
                mass = np.diff(np.sort(present).searchsorted(knots, "right"), prepend=0)
                knots = _fewer_knots(knots, curves, mass)
                ramps += zip([k] * len(knots), knots, 1 / np.diff(knots), strict=False)
        (ramp_columns, starts, slopes), (level_columns, values) = (
            np.array(found, float).reshape(-1, n).T for found, n in ((ramps, 3), (levels, 2))
        )
        return cls(
            ramp_columns.astype(np.int64), starts, slopes, level_columns.astype(np.int64), values
        )

    def owners(self, width: int) -> NDArray[np.int64]:
        """The column that each input describes."""
        return np.concatenate([self.ramp_columns, self.level_columns, np.arange(width)])

    def __call__(self, rows: Floats) -> Singles:
        ramps = ((rows[:, self.ramp_columns] - self.starts) * self.slopes).astype(np.float32)
        ramps = np.fmin(np.fmax(ramps, 0), 1)  # which also makes NaN 0
        parts = ramps, rows[:, self.level_columns] == self.levels, np.isnan(rows)
        return np.concatenate(parts, axis=1, dtype=np.float32)


def _fewer_knots(knots: Floats, curves: Floats, mass: NDArray[np.int64]) -> Floats:
    """Drops, one by one, the knot that straight lines through the curves miss least."""

    def miss(left: int, right: int) -> float:
        shares = (knots[left:right] - knots[left]) / (knots[right] - knots[left])
        lines = curves[:, [left]] * (1 - shares) + curves[:, [right]] * shares
        return float(((curves[:, left:right] - lines) ** 2).sum(0) @ mass[left:right])

    def cost(n: int) -> float:
        if n in (0, len(kept) - 1):
            return np.inf
        before, knot, after = kept[n - 1 : n + 2]
        return miss(before, after) - miss(before, knot) - miss(knot, after)

    kept = list(range(len(knots)))
    costs = [cost(n) for n in kept]
    while len(kept) > _KNOTS:
        n = int(np.argmin(costs))
        del kept[n], costs[n]
        costs[n - 1 : n + 1] = cost(n - 1), cost(n)
    return knots[kept]


def with_anchors(rows: Floats, anchors: np.ndarray, count: int) -> Floats:
    """Values jump where the nearest anchor changes, so of several the network is told which."""
    return np.column_stack([rows, anchors]) if count > 1 else rows


def forward(weights: dict[str, Any], inputs: Any) -> Any:
    """For arrays and tensors alike.

    A feature's value is a sum of shapes in that feature alone, whose sizes a shared trunk sets from
    the whole row, plus a term of the trunk's own.
    """
    trunk = (inputs @ weights["first"] + weights["first_bias"]).clip(0)
    trunk = trunk + (trunk @ weights["second"] + weights["second_bias"]).clip(0)
    own = inputs @ weights["shapes"] + weights["shapes_bias"]
    shared = trunk @ weights["sizes"] + weights["sizes_bias"]
    width = weights["last"].shape[1]
    return (own * shared).reshape(len(inputs), width, -1).sum(2) + trunk @ weights["last"]


def run(weights: dict[str, Singles], inputs: Inputs, rows: Floats) -> Floats:
    parts = (rows[first : first + _ROWS_AT_ONCE] for first in range(0, len(rows), _ROWS_AT_ONCE))
    return np.concatenate([forward(weights, inputs(part)) for part in parts], dtype=np.float64)
