"""The eight value functions. Each is a weighted mean of f over fillers of absent features."""

import math
import warnings
from itertools import product

import numpy as np
from scipy.special import softmax

from stanchion._arrays import Floats, Labels
from stanchion._options import check_integer, check_number
from stanchion.audit.shapley._columns import CELLS_AT_ONCE, Columns, Function
from stanchion.audit.shapley._population import Population, gaps, nearest
from stanchion.common.files.fields import plain_name

VARIANTS = (
    "zero",
    "mean",
    "marginal",
    "joint_marginal",
    "uniform",
    "conditional",
    "filtered_conditional",
    "counterfactual",
)
_BANDWIDTH = 0.5


class Game:
    """A row is filled from the set of its nearest anchor. Only counterfactuals have several."""

    def __init__(
        self,
        f: Function,
        columns: Columns,
        background: Floats,
        variant: str,
        size: int,
        threshold: float,
        seed: int,
    ) -> None:
        self.variant = plain_name(variant)
        if self.variant not in VARIANTS:
            raise ValueError(f"variant must be one of {', '.join(VARIANTS)}, got {variant!r}")
        size = check_integer("background_size", size, 1)
        self.threshold = check_number("threshold", threshold, "(-inf, inf)")
        self.rng = np.random.default_rng(check_integer("seed", seed, 0))
        self.f, self.columns, self.width = f, columns, len(columns.names)
        self.population = Population(background, columns.is_category)
        self.failed_searches = 0
        if self.variant == "counterfactual":
            self.anchors, sets, weights = self._counterfactuals(size)
        else:
            rows, counts = self._fillers(size)
            self.anchors, sets, weights = rows[:1], rows[None], counts[None]
        outputs = self.predict(sets.reshape(-1, self.width)).reshape(weights.shape)
        # In order of output, so that neighbours are alike for `draw`.
        order = outputs.argsort(1, kind="stable")
        self._sets = np.take_along_axis(sets, order[..., None], 1)
        self._weights = np.take_along_axis(weights / weights.sum(1, keepdims=True), order, 1)
        self.bases: Floats = (self._weights * np.take_along_axis(outputs, order, 1)).sum(1)
        self.size = sets.shape[1]

    def predict(self, rows: Floats) -> Floats:
        return self.columns.predict(self.f, rows)

    def anchor_of(self, rows: Floats) -> np.ndarray:
        return nearest(rows, self.anchors, self.population.spread, self.columns.is_category)

    def worth(self, rows: Floats, masks: Labels) -> Floats:
        """v(S) for each row and each of the masks, which are (m, d) or (rows, m, d)."""
        masks = np.broadcast_to(masks, (len(rows), *masks.shape[-2:]))
        anchors, worths = self.anchor_of(rows), np.empty(masks.shape[:2])
        pairs = max(1, CELLS_AT_ONCE // (self.size * self.width))
        mask_step, row_step = min(pairs, masks.shape[1]), max(1, pairs // masks.shape[1])
        for i, j in product(range(0, len(rows), row_step), range(0, masks.shape[1], mask_step)):
            these, place = slice(i, i + row_step), np.s_[i : i + row_step, j : j + mask_step]
            fillers = self._sets[anchors[these]][:, None]
            mixed = np.where(masks[place][:, :, None], rows[these, None, None], fillers)
            outputs = self.predict(mixed.reshape(-1, self.width)).reshape(mixed.shape[:3])
            weights = self._weights_of(rows[these], anchors[these], masks[place])
            worths[place] = (outputs * weights).sum(2)
        return worths

    def draw(self, rows: Floats, masks: Labels, quantiles: Floats) -> Floats:
        """As `worth`, from one filler each. Over uniform quantiles, one per row, it is unbiased."""
        anchors = self.anchor_of(rows)
        totals = self._weights_of(rows, anchors, masks).cumsum(2)
        chosen = (totals < quantiles[:, None, None] * totals[..., -1:]).sum(2)
        mixed = np.where(masks, rows[:, None], self._sets[anchors[:, None], chosen])
        return self.predict(mixed.reshape(-1, self.width)).reshape(masks.shape[:2])

    def _weights_of(self, rows: Floats, anchors: np.ndarray, masks: Labels) -> Floats:
        if self.variant != "conditional":
            return self._weights.take(anchors[:, None], 0)
        apart = gaps(rows, self._sets[0], self.population.spread, self.columns.is_category)
        weights: Floats = softmax(masks @ apart.mT / (-_BANDWIDTH * self.width), axis=2)
        return weights

    def _fillers(self, size: int) -> tuple[Floats, Floats]:
        population = self.population
        if self.variant in ("zero", "mean"):
            is_kept = population.is_category | (self.variant == "mean")
            rows = np.where(is_kept, population.centre(), 0)[None]
        elif self.variant == "uniform":
            rows = population.uniform(size, self.rng)
        elif self.variant == "filtered_conditional":
            rows = self._ranked()[: min(size, -(-len(population.rows) // 2))]
        elif self.variant == "joint_marginal":
            return self._independent(size)
        elif len(rows := population.rows) > size:
            rows = self._one_per_bin(self._ranked(), size)
        return rows, np.ones(len(rows))

    def _ranked(self) -> Floats:
        return self.population.rows[self.predict(self.population.rows).argsort(kind="stable")]

    def _one_per_bin(self, ranked: Floats, size: int) -> Floats:
        places = (np.arange(size) + self.rng.random(size)) * len(ranked) / size
        return ranked.take(places.astype(int), 0)

    def _independent(self, size: int) -> tuple[Floats, Floats]:
        """Every combination of the columns' values, if there are few enough."""
        values, counts = zip(
            *(np.unique(column, return_counts=True) for column in self.population.rows.T),
            strict=True,
        )
        if math.prod(map(len, values)) <= size:
            return np.array([*product(*values)]), np.array([*product(*counts)], float).prod(1)
        draws = [self._one_per_bin(column, size) for column in self._ranked().T]
        return self.rng.permuted(np.transpose(draws), axis=0), np.ones(size)

    def _counterfactuals(self, size: int) -> tuple[Floats, Floats, Floats]:
        anchors = self._fillers(size)[0]
        sets, counts = self.population.counterfactuals(
            anchors, size, lambda rows, _: self.predict(rows) < self.threshold, self.rng
        )
        if not counts.any():
            outputs = self.predict(anchors)
            raise ValueError(
                f"no counterfactual has an output below the threshold, {self.threshold:g}; "
                f"pass one within f's range, {outputs.min():.3g} to {outputs.max():.3g}"
            )
        self.failed_searches = int((counts == 0).sum())
        if self.failed_searches:
            warnings.warn(
                f"no counterfactual was found for {self.failed_searches} of {len(anchors)} "
                "background rows; the rows nearest to them use the next nearest",
                stacklevel=4,
            )
        weights = (np.arange(size) < counts[:, None]).astype(float)
        return anchors[counts > 0], sets[counts > 0], weights[counts > 0]
