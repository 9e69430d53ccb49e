"""Shapley values with what they explain, and how far two sets of them agree."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from stanchion._arrays import Floats, as_finite
from stanchion._options import check_integer
from stanchion.common.figures import literal, new_figure
from stanchion.common.statistics import Estimate, mean_of_runs

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class Attribution:
    """For each row, `base_values + values.sum(1) == outputs`."""

    values: Floats  # (rows, features)
    base_values: Floats
    outputs: Floats
    standard_errors: Floats | None  # None from an amortiser, which has its `error` instead
    feature_names: list[Any]
    variant: str
    failed_searches: int  # background rows without a counterfactual
    rows: Any = field(repr=False)

    def plot(self, *, features: int = 15) -> "Figure":
        """The most influential features: a bar each for one row, and else a dot for each row."""
        sizes = np.abs(self.values).mean(0)
        shown = (-sizes).argsort(kind="stable")[: check_integer("features", features, 1)]
        figure, values = new_figure(8, 1.5 + 0.35 * len(shown)), self.values[:, shown]
        axes, places = figure.subplots(), np.arange(len(shown))
        if len(values) == 1:
            axes.barh(places, values[0], color=np.where(values[0] > 0, "C3", "C0"))
        else:
            jitter = np.random.default_rng(0).uniform(-0.25, 0.25, values.shape)
            axes.scatter(values, places + jitter, s=12, alpha=0.6, linewidths=0)
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set_yticks(places, [literal(self.feature_names[k]) for k in shown])
        axes.set(ylim=(len(shown) - 0.5, -0.5), xlabel="change in the model's output")
        rows = "one row" if len(values) == 1 else f"{len(values):,} rows"
        axes.set_title(f"Shapley values of {rows} ({self.variant.replace('_', ' ')})")
        return figure

    def to_shap(self) -> Any:
        """A `shap.Explanation`, for shap's plots."""
        import shap

        if not hasattr(self.rows, "iloc"):
            names = [f"Feature {name}" for name in self.feature_names]
            data = np.atleast_2d(self.rows)
            return shap.Explanation(self.values, self.base_values, data, feature_names=names)
        # Its plots need numbers, and show the levels' names in their place.
        data, shown = np.empty(self.values.shape), np.empty(self.values.shape, object)
        for k, name in enumerate(self.feature_names):
            if (column := self.rows[name]).dtype.kind in "iuf":
                shown[:, k] = data[:, k] = column.to_numpy(float, na_value=np.nan)
            else:
                shown[:, k] = np.where(column.isna(), "(missing)", [*map(str, column)]).tolist()
                data[:, k] = np.unique(shown[:, k], return_inverse=True)[1]
        names = [*map(str, self.feature_names)]
        return shap.Explanation(self.values, self.base_values, data, shown, feature_names=names)


@dataclass(frozen=True)
class Fidelity:
    """Means over rows. A row whose reference is all zeros counts only for `mse`."""

    relative_error: Estimate  # ‖φ − reference‖₂ / ‖reference‖₂
    recall: Estimate  # the share of the k largest |φ| that are among the reference's k largest
    mse: Estimate
    rows: int


def fidelity(values: ArrayLike, reference: ArrayLike, *, k: int = 3) -> Fidelity:
    """How near the values of each row are to its reference values."""
    truth = np.atleast_2d(as_finite("reference", reference))
    found = as_finite("values", np.atleast_2d(values), truth.shape)
    k = min(check_integer("k", k, 1), truth.shape[1])
    squares, norms = (found - truth) ** 2, np.linalg.norm(truth, axis=1)
    chosen = np.take_along_axis(np.abs(truth), (-np.abs(found)).argsort(1)[:, :k], 1)
    hits = chosen >= np.sort(np.abs(truth), 1)[:, [-k]]  # of tied features, any will do
    is_scored = norms > 1e-12 * norms.max()
    errors = np.sqrt(squares.sum(1))[is_scored] / norms[is_scored]
    recalls = hits.mean(1)[is_scored]
    return Fidelity(_mean(errors), _mean(recalls), _mean(squares.mean(1)), len(truth))


def efficient(values: Floats, totals: Floats) -> Floats:
    """The nearest values that add up to each row's total."""
    shifted: Floats = values + ((totals - values.sum(1)) / values.shape[1])[:, None]
    return shifted


def _mean(values: Floats) -> Estimate:
    if len(values) > 1:
        return mean_of_runs(values)
    return Estimate(float(values[0]) if len(values) else np.nan, np.nan, np.nan)
