"""How the eight variants differ on one case."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from stanchion._arrays import Floats
from stanchion._options import check_integer
from stanchion.audit.shapley._columns import Columns, Function, Rows
from stanchion.audit.shapley._estimators import attribute
from stanchion.audit.shapley._game import VARIANTS, Game
from stanchion.common.figures import literal, new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class Disagreement:
    values: Floats  # (variants, features), in the order of VARIANTS
    standard_errors: Floats
    feature_names: list[Any]

    @property
    def leading_features(self) -> dict[str, Any]:
        """Each variant's feature of the largest |φ|."""
        names = [self.feature_names[k] for k in np.abs(self.values).argmax(1)]
        return dict(zip(VARIANTS, names, strict=True))

    @property
    def contested_features(self) -> list[Any]:
        """Those that clearly raise the output for one variant, and lower it for another."""
        margins = 2 * self.standard_errors + 0.01 * np.abs(self.values).max()
        is_contested = (self.values > margins).any(0) & (self.values < -margins).any(0)
        return [self.feature_names[k] for k in np.flatnonzero(is_contested)]

    def plot(self, *, features: int = 10) -> "Figure":
        """The values of the most influential features, a column for each variant."""
        count = check_integer("features", features, 1)
        shown = (-np.abs(self.values).max(0)).argsort()[:count]
        table, figure = self.values[:, shown].T, new_figure(9, 1.8 + 0.35 * len(shown))
        axes, limit = figure.subplots(), np.abs(table).max() or 1
        axes.imshow(table, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
        decimals = max(0, 2 - int(np.ceil(np.log10(limit / 3))))
        for (row, column), value in np.ndenumerate(table):
            colour = "white" if abs(value) > 0.6 * limit else "black"
            axes.text(column, row, f"{value:+z.{decimals}f}", ha="center", va="center", c=colour)
        axes.set_xticks(
            range(len(VARIANTS)), [name.replace("_", "\n") for name in VARIANTS], size=8
        )
        axes.set_yticks(range(len(shown)), [literal(self.feature_names[k]) for k in shown])
        axes.set_title("Shapley values of one case, by what replaces an absent feature")
        return figure


def compare(
    f: Function,
    row: Rows,
    background: Rows,
    *,
    coalitions: int | None = None,
    background_size: int = 100,
    categorical: Sequence[Any] = (),
    threshold: float | None = None,
    seed: int = 0,
) -> Disagreement:
    """Explains one row with every variant, as `sample` would."""
    columns = Columns.of({"row": row, "background": background}, categorical)
    if (count := len(columns.encode("row", row))) != 1:
        raise ValueError(f"row must be a single one, got {count}")
    known = columns.encode("background", background)
    games = (Game(f, columns, known, v, background_size, threshold, seed) for v in VARIANTS)
    found = [attribute(game, row, coalitions, False) for game in games]
    values, errors = (
        np.vstack([getattr(each, name) for each in found]) for name in ("values", "standard_errors")
    )
    return Disagreement(values, errors, list(columns.names))
