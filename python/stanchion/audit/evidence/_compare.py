"""The three models' evidence on the user's data, in the user's units."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

import numpy as np
from scipy import linalg

from stanchion._arrays import Floats, as_finite
from stanchion._options import check_choice, check_integer, check_number
from stanchion.audit.evidence import _exact, _sampled
from stanchion.audit.evidence._design import Design, linear_terms
from stanchion.audit.evidence._posterior import Curvature, Fit
from stanchion.audit.evidence._priors import GaussianPrior, Prior
from stanchion.audit.evidence._residuals import are_noise
from stanchion.common.figures import literal, new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Model = Literal["linear", "smooth", "routed"]
Gate = Literal["linear", "sigmoid"]

MOST_INPUTS = 10
_PREDICTED_AT_ONCE, _MOST_CHECKED, _MOST_DRAWN = 8192, 50_000, 3000


class Prediction(NamedTuple):
    mean: Floats
    std: Floats  # of the curve; a new observation has the noise too


class _Units(NamedTuple):
    x_centre: Floats
    x_scale: Floats
    y_centre: float
    y_scale: float


class _Setting(NamedTuple):
    design: Design
    units: _Units
    gate: Gate
    seed: int
    is_noise_given: bool

    def some_points(self, most: int) -> tuple[Floats, Floats]:
        """In random order, and in the user's units."""
        design, units, *_ = self
        count = len(design.y)
        rows = np.random.default_rng(self.seed).choice(count, min(most, count), replace=False)
        return units.x_centre + units.x_scale * design.x[
            rows
        ], units.y_centre + units.y_scale * design.y[rows]

    def fits(self, prior: Prior) -> dict[str, Fit]:
        design, size = self.design, prior._size()
        if design.x.shape[1] > 1:
            routed = _sampled.routed(design, size, self.seed)
        elif self.gate == "sigmoid":
            routed, size = _exact.sigmoid(design, size), size / 4  # the sigmoid's slope at 0
        else:
            routed = _exact.routed(design, prior)
        return {
            "linear": _exact.linear(design),
            "smooth": _exact.smooth(design, size),
            "routed": routed,
        }

    def evidence(self, prior: Prior) -> "Evidence":
        fits, (design, units, *_) = self.fits(prior), self
        base = design.log_best - len(design.y) * float(np.log(units.y_scale))
        routed, factor = fits["routed"], units.y_scale / np.outer(units.x_scale, units.x_scale)
        found = Evidence(
            {name: base + fit.log_ratio for name, fit in fits.items()},
            routed.standard_error,
            design.noise * units.y_scale,
            Curvature._of(routed.curvatures * factor.squeeze(), routed.weights),
            prior,
            True,
            self,
            fits,
        )
        x, y = self.some_points(_MOST_CHECKED)
        curve = found.predict(x, model=found._leader).mean
        noise = design.noise if self.is_noise_given else None
        scaled = x / x.std(0).clip(1e-300), curve, (y - curve) / units.y_scale
        return replace(found, fits=are_noise(*scaled, noise))


@dataclass(frozen=True, eq=False)
class Evidence:
    log_evidence: dict[str, float]  # of y, for "linear", "smooth" and "routed"
    standard_error: float  # of the routed one, which is sampled if there are several inputs
    noise: float
    curvature: Curvature  # under the routed model
    prior: Prior
    fits: bool  # whether the leading model leaves residuals that are only noise
    _setting: _Setting = field(repr=False)
    _fits: dict[str, Fit] = field(repr=False)

    @property
    def winner(self) -> Model | None:
        """The model with the most evidence; or None if it does not fit, and so none does."""
        return self._leader if self.fits else None

    @property
    def _leader(self) -> Model:
        models: tuple[Model, ...] = get_args(Model)
        return max(models, key=lambda model: self._fits[model].log_ratio)

    def log_bayes_factor(self, model: Model, against: Model) -> float:
        return self._fit(model).log_ratio - self._fit(against).log_ratio

    def predict(self, x: Any, *, model: Model = "routed") -> Prediction:
        fit, (design, units, *_) = self._fit(model), self._setting
        rows = _columns(x)
        if rows.shape[1] != design.x.shape[1]:
            raise ValueError(f"x must have {design.x.shape[1]} columns, got shape {np.shape(x)}")
        rows, (means, variances) = (rows - units.x_centre) / units.x_scale, np.empty((2, len(rows)))
        for first in range(0, len(rows), _PREDICTED_AT_ONCE):
            some = np.s_[first : first + _PREDICTED_AT_ONCE]
            lines = linear_terms(rows[some])
            bends = fit.terms(rows[some]) - lines @ fit.term_fits
            means[some] = lines @ design.line + bends @ fit.mean
            variances[some] = (linalg.solve_triangular(design.linear_root, lines.T, "T") ** 2).sum(
                0
            )
            variances[some] += (bends @ fit.covariance * bends).sum(1).clip(0)
        return Prediction(units.y_centre + units.y_scale * means, units.y_scale * variances**0.5)

    def sensitivity(
        self, factors: Iterable[float] = (0.1, 0.3, 1, 3, 10)
    ) -> dict[float, "Evidence"]:
        """The same comparison, with the prior's curvature multiplied by each factor."""
        checked = [check_number("a factor", factor, "(0, inf)") for factor in factors]
        return {factor: self._setting.evidence(self.prior._times(factor)) for factor in checked}

    def plot(self, *, x_label: str = "x", y_label: str = "y") -> "Figure":
        """The data with the models' curves, and the leader's residuals."""
        (x, y), figure = self._setting.some_points(_MOST_DRAWN), new_figure(8, 5.5)
        above, below = figure.subplots(2, sharex=True, height_ratios=[2, 1])
        curve = self.predict(x, model=self._leader).mean
        along, dots = x[:, 0] if x.shape[1] == 1 else curve, {"s": 10, "c": "grey", "linewidths": 0}
        above.scatter(along, y, **dots), below.scatter(along, y - curve, **dots)
        if x.shape[1] == 1:
            grid = np.linspace(x.min(), x.max(), 200)
            for model, style in zip(get_args(Model), ("-", "--", ":"), strict=True):
                above.plot(grid, self.predict(grid, model=model).mean, style, label=model)
            above.legend()
        verdict = f"The evidence favours {self.winner}" if self.fits else "No model fits"
        above.set(ylabel=literal(y_label), title=verdict)
        below.axhline(0, color="black", linewidth=0.8)
        across = literal(x_label) if x.shape[1] == 1 else f"prediction of {self._leader}"
        below.set(xlabel=across, ylabel=f"residual of {self._leader}")
        return figure

    def _fit(self, model: str) -> Fit:
        if model not in self._fits:
            raise ValueError(f"a model must be linear, smooth or routed, got {model!r}")
        return self._fits[model]


def compare(
    x: Any,
    y: Any,
    *,
    noise: float | None = None,
    prior: Prior | None = None,
    gate: Gate = "linear",
    standardize: bool = True,
    seed: int = 0,
) -> Evidence:
    """The evidence for a line, for a quadratic with a Gaussian prior, and for two routed lines.

    Args:
        x: (n,), or (n, inputs) with up to ten inputs.
        noise: y's deviation around the curve. By default, that around the least-squares quadratic.
        prior: By default `GaussianPrior()`.
        gate: ½ + ax, or sigmoid(ax). A sigmoid takes one input and a Gaussian prior.
        standardize: Whether the priors apply to x and y with mean 0 and deviation 1.
    """
    rows, prior = _columns(x), GaussianPrior() if prior is None else prior
    if (values := as_finite("y", y)).shape not in ((len(rows),), (len(rows), 1)):
        raise ValueError(f"y must have a number for each of {len(rows)} rows, got {values.shape}")
    check_integer("the number of inputs", rows.shape[1], 1, MOST_INPUTS)
    if not isinstance(prior, Prior):
        raise TypeError(f"prior must be a GaussianPrior or a UniformPrior, got {prior!r}")
    check_choice("gate", gate, ("linear", "sigmoid"))
    if (rows.shape[1] > 1) + (gate == "sigmoid") + (not isinstance(prior, GaussianPrior)) > 1:
        raise ValueError("several inputs, a sigmoid gate and a uniform prior cannot be combined")
    if len(flat := np.flatnonzero(np.ptp(rows, 0) == 0)):
        raise ValueError(f"x must vary, but its column {flat[0]} is always {rows[0, flat[0]]:g}")
    units = _Units(np.zeros(rows.shape[1]), np.ones(rows.shape[1]), 0, 1)
    if standardize:
        if np.ptp(values) == 0:
            raise ValueError(f"y must vary to be standardized, but is always {values.flat[0]:g}")
        units = _Units(rows.mean(0), rows.std(0), float(values.mean()), float(values.std()))
    design = Design(
        (rows - units.x_centre) / units.x_scale,
        (values.ravel() - units.y_centre) / units.y_scale,
        None if noise is None else check_number("noise", noise, "(0, inf)") / units.y_scale,
    )
    seed = check_integer("seed", seed, 0)
    return _Setting(design, units, gate, seed, noise is not None).evidence(prior)


def _columns(x: Any) -> Floats:
    rows = as_finite("x", x)
    if rows.ndim > 2 or not rows.size:
        raise ValueError(f"x must have shape (n,) or (n, inputs), got {rows.shape}")
    return rows if rows.ndim == 2 else rows.reshape(-1, 1)
