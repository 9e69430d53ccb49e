"""Shapley values from all coalitions, or from a sample of them."""

from collections.abc import Sequence
from itertools import combinations
from math import comb
from typing import Any

import numpy as np

from stanchion._arrays import Floats, Labels
from stanchion._options import check_integer
from stanchion.audit.shapley._attribution import Attribution, efficient
from stanchion.audit.shapley._columns import CELLS_AT_ONCE, Columns, Function, Rows
from stanchion.audit.shapley._game import Game
from stanchion.common.progress import track

MAX_EXACT_FEATURES = 20
MAX_COALITIONS = 2**MAX_EXACT_FEATURES


def exact(
    f: Function,
    rows: Rows,
    background: Rows,
    *,
    variant: str = "marginal",
    background_size: int = 100,
    categorical: Sequence[Any] = (),
    threshold: float | None = None,
    seed: int = 0,
    progress: bool = False,
) -> Attribution:
    """The Shapley values of f at each row, from all 2^d coalitions of up to 20 features.

    Args:
        f: Takes rows of the kind given here, and returns a number for each, such as the log-odds.
        rows: An array or a data frame. Values may be missing.
        background: Rows like those that the model was trained on.
        variant: What replaces an absent feature; one of `VARIANTS`.
        background_size: The most rows that are averaged over, which `variant` makes.
        categorical: Columns whose numbers are categories. Text, truth values and pandas'
            categories need no mention.
        threshold: Counterfactuals have an output below it. By default 0 for log-odds, ½ for
            probabilities, and else the median output.

    >>> f = lambda x: x[:, 0] * x[:, 1] + x[:, 2]
    >>> exact(f, [[2, 3, 1]], [[0, 0, 0], [2, 2, 2]], variant="zero").values.round(9)
    array([[3., 3., 1.]])
    """
    columns = Columns.of({"rows": rows, "background": background}, categorical)
    if (width := len(columns.names)) > MAX_EXACT_FEATURES:
        raise ValueError(
            f"rows must have at most {MAX_EXACT_FEATURES} columns, got {width}; use sample"
        )
    known = columns.encode("background", background)
    game = Game(f, columns, known, variant, background_size, threshold, seed)
    return attribute(game, rows, 2**width, progress)


def sample(
    f: Function,
    rows: Rows,
    background: Rows,
    *,
    variant: str = "marginal",
    coalitions: int | None = None,
    background_size: int = 100,
    categorical: Sequence[Any] = (),
    threshold: float | None = None,
    seed: int = 0,
    progress: bool = False,
) -> Attribution:
    """As `exact`, for any number of features, with the standard errors of sampling coalitions.

    Args:
        coalitions: How many each row gets: at least 6d, and by default 512 or 16d.
    """
    columns = Columns.of({"rows": rows, "background": background}, categorical)
    known = columns.encode("background", background)
    game = Game(f, columns, known, variant, background_size, threshold, seed)
    return attribute(game, rows, coalitions, progress)


def attribute(game: Game, rows: Rows, coalitions: int | None, progress: bool) -> Attribution:
    matrix, width = game.columns.encode("rows", rows), game.width
    budget = max(512, 16 * width) if coalitions is None else coalitions
    budget = check_integer("coalitions", budget, min(6 * width, 2**width), MAX_COALITIONS)
    design = _Everything(width) if budget >= 2**width else _Pairs(width, budget, game.rng)
    outputs, bases = game.predict(matrix), game.bases[game.anchor_of(matrix)]
    values, errors = np.zeros((2, *matrix.shape))
    step = max(1, CELLS_AT_ONCE // (design.masks.size * game.size))
    firsts = range(0, len(matrix), step)
    for first in track(firsts, "Explaining", unit="batch", progress=progress):
        these = slice(first, first + step)
        gains = game.worth(matrix[these], design.masks) - bases[these, None]
        values[these], errors[these] = design.solve(gains, (outputs - bases)[these])
    names = list(game.columns.names)
    return Attribution(
        values, bases, outputs, errors, names, game.variant, game.failed_searches, rows
    )


class _Everything:
    def __init__(self, width: int) -> None:
        self.masks: Labels = np.indices((2,) * width, np.bool_).reshape(width, -1).T
        by_size = np.array([1 / (width * comb(width - 1, k)) for k in range(width)] + [0])
        self._weights = by_size[self.masks.sum(1)].reshape((2,) * width)

    def solve(self, gains: Floats, totals: Floats) -> tuple[Floats, Floats]:
        cube, width = gains.reshape(-1, *self._weights.shape), self._weights.ndim
        values = np.transpose(
            [
                np.diff(cube, axis=k + 1).reshape(len(cube), -1) @ self._weights.take(0, k).ravel()
                for k in range(width)
            ]
        )
        return values, np.zeros_like(values)


class _Pairs:
    """KernelSHAP's regression, on the differences between coalitions and their complements.

    The smallest coalitions weigh most, and are listed whole while they take at most half of the
    budget. The rest are drawn independently, which gives the standard errors.
    """

    def __init__(self, width: int, coalitions: int, rng: np.random.Generator) -> None:
        listed: list[Labels] = []
        pairs, weights = coalitions // 2, []
        sizes = np.arange(1, width // 2 + 1)
        mass = np.where(2 * sizes == width, 0.5, 1) / (sizes * (width - sizes))
        while len(sizes) > 1 and len(listed) + (count := comb(width, sizes[0])) <= pairs / 2:
            listed += [np.isin(range(width), s) for s in combinations(range(width), sizes[0])]
            weights += [mass[0] / count] * count
            sizes, mass = sizes[1:], mass[1:]
        self._drawn = pairs - len(listed)
        drawn_sizes = rng.choice(sizes, (self._drawn, 1), p=mass / mass.sum())
        half = np.vstack([*listed, rng.random((self._drawn, width)).argsort(1) < drawn_sizes])
        self.masks: Labels = np.vstack([half, ~half])
        self._shares = half.mean(1)
        self._design = half - self._shares[:, None]
        weighted = self._design.T * np.array(weights + [mass.sum() / self._drawn] * self._drawn)
        # No row of the design has a part along (1, ..., 1); adding one makes it invertible.
        self._solver = np.linalg.solve(weighted @ self._design + 1 / width, weighted)
        self._leverage = np.einsum("pj,jp->p", self._design, self._solver)

    def solve(self, gains: Floats, totals: Floats) -> tuple[Floats, Floats]:
        inside, outside = np.split(gains, 2, axis=1)
        targets = (inside - outside) / 2 - totals[:, None] * (self._shares - 0.5)
        centred = targets @ self._solver.T
        # The jackknife: how the values move when one drawn pair is left out.
        residuals = ((targets - centred @ self._design.T) / (1 - self._leverage))[:, -self._drawn :]
        solver = self._solver[:, -self._drawn :]
        variances = residuals**2 @ solver.T**2 - (residuals @ solver.T) ** 2 / self._drawn
        return efficient(centred, totals), np.sqrt(variances.clip(0))
