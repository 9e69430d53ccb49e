"""The paper's proxies for the quality of an explanation."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from stanchion._arrays import Floats
from stanchion._options import check_integer
from stanchion.audit.shapley._attribution import Attribution
from stanchion.audit.shapley._columns import Columns, Function, Rows
from stanchion.audit.shapley._game import Game

_NOISE, _REDRAWN, _FLOOR = 0.1, 0.5, 1e-5
_SMALLEST_SPAN = 0.01  # bits between a curve's ends, below which rescaling would explode


@dataclass(frozen=True, eq=False)
class Metrics:
    """A value for each row, or NaN where it is undefined."""

    sparsity: Floats  # ‖φ‖₁/‖φ‖₂; lower is sparser
    sensitivity: Floats  # the mean of ‖Δφ‖₂/(|Δf| + 1e-5) over small changes of the row
    contrastivity: Floats  # that ratio against a counterfactual of the other class
    deletion: Floats  # the area under a curve from 1 to 0; lower is more faithful
    insertion: Floats  # the area under a curve from 0 to 1; higher is more faithful


def evaluate(
    explain: Callable[[Rows], Attribution],
    f: Function,
    rows: Rows,
    background: Rows,
    *,
    perturbations: int = 100,
    background_size: int = 100,
    categorical: Sequence[Any] = (),
    threshold: float = 0.0,
    seed: int = 0,
) -> Metrics:
    """Scores `explain`, which it calls on `perturbations` + 2 rows for each.

    `f` gives log-odds. The curves hide features in the way of the explanation's own variant. Pass
    the options that `explain` was made with.
    """
    columns = Columns.of({"rows": rows, "background": background}, categorical)
    matrix, known = columns.encode("rows", rows), columns.encode("background", background)
    count, own = check_integer("perturbations", perturbations, 1), explain(columns.decode(matrix))
    game = Game(f, columns, known, own.variant, background_size, threshold, seed)

    if ((outputs := game.predict(known)) >= 0).all() and (outputs <= 1).all():
        warnings.warn("f looks like a probability, and the curves need log-odds", stacklevel=2)

    def ratios(others: Floats, owners: np.ndarray) -> Floats:
        found = explain(columns.decode(others))
        moved = np.linalg.norm(found.values - own.values[owners], axis=1)
        return np.asarray(moved / (np.abs(found.outputs - own.outputs[owners]) + _FLOOR))

    def is_opposite(candidates: Floats, owners: np.ndarray) -> np.ndarray:
        return np.asarray(
            (game.predict(candidates) < threshold) != (own.outputs[owners] < threshold)
        )

    everyone, norms = np.arange(len(matrix)), np.linalg.norm(own.values, axis=1)
    changes = [ratios(_perturbed(game, matrix), everyone) for _ in range(count)]
    opposites, found = game.population.counterfactuals(matrix, 1, is_opposite, game.rng)
    ranks = (-np.abs(own.values)).argsort(1, kind="stable").argsort(1)
    revealed = ranks[:, None] < np.arange(game.width + 1)[:, None]
    return Metrics(
        sparsity=np.abs(own.values).sum(1) / np.where(norms, norms, np.nan),
        sensitivity=np.mean(changes, axis=0),
        contrastivity=np.where(found, ratios(opposites[:, 0], everyone), np.nan),
        deletion=1 - _area(game.worth(matrix, ~revealed)),
        insertion=_area(game.worth(matrix, revealed)),
    )


def _perturbed(game: Game, rows: Floats) -> Floats:
    population, rng = game.population, game.rng
    drawn = rng.integers(len(population.rows), size=rows.shape)
    levels = np.where(
        rng.random(rows.shape) < _REDRAWN, np.take_along_axis(population.rows, drawn, 0), rows
    )
    numbers = rows + _NOISE * population.spread * rng.standard_normal(rows.shape)
    return np.where(population.is_category, levels, numbers)


def _area(log_odds: Floats) -> Floats:
    """Under the prediction's entropy, rescaled to run from 0 to 1."""
    bits = (
        special.entr(special.expit(log_odds)) + special.entr(special.expit(-log_odds))
    ) / np.log(2)
    span = bits[:, -1:] - bits[:, :1]
    curves = (bits - bits[:, :1]) / np.where(np.abs(span) < _SMALLEST_SPAN, np.nan, span)
    return np.asarray(np.trapezoid(curves, dx=1 / (curves.shape[1] - 1)))
