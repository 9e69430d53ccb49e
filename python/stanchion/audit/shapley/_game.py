"""The eight value functions. Each is a weighted mean of f over fillers of absent features."""

import math
import warnings
from itertools import product

import numpy as np

from stanchion._arrays import Floats, Labels
from stanchion._options import check_integer, check_number
from stanchion.audit.shapley._columns import CELLS_AT_ONCE, Columns, Function
from stanchion.audit.shapley._dependence import Dependence
from stanchion.audit.shapley._population import Population, nearest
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


class Game:
    """A row is filled from the set of its nearest anchor. Only counterfactuals have several."""

    def __init__(
        self,
        f: Function,
        columns: Columns,
        background: Floats,
        variant: str,
        size: int,
        threshold: float | None,
        seed: int,
    ) -> None:
        self.variant = plain_name(variant)
        if self.variant not in VARIANTS:
            raise ValueError(f"variant must be one of {', '.join(VARIANTS)}, got {variant!r}")
        size = check_integer("background_size", size, 1)
        if threshold is not None:
            check_number("threshold", threshold, "(-inf, inf)")
        self.rng = np.random.default_rng(check_integer("seed", seed, 0))
        self.f, self.columns, self.width = f, columns, len(columns.names)
        self.population = Population(background, columns.is_category)
        self.failed_searches = 0
        if self.variant == "counterfactual":
            self.anchors, sets, weights = self._counterfactuals(size, threshold)
        else:
            rows, counts = self._fillers(size)
            self.anchors, sets, weights = rows[:1], rows[None], counts[None]
        outputs = self.predict(sets.reshape(-1, self.width)).reshape(weights.shape)
        # In order of output, so that neighbours are alike for `draw`.
        order = outputs.argsort(1, kind="stable")
        self._sets = np.take_along_axis(sets, order[..., None], 1)
        self._weights = np.take_along_axis(weights / weights.sum(1, keepdims=True), order, 1)
        self.bases: Floats = (self._weights * np.take_along_axis(outputs, order, 1)).sum(1)
        self.size, self._dependence = sets.shape[1], None
        self.cells = self.width * max(self.width, self.size)  # that a mask may take, for one row
        if self.variant == "conditional":
            self._dependence = Dependence(background, columns.is_category, self._sets[0], self.rng)
            self.cells = self._dependence.size * max(self._dependence.size, self.size)

    def predict(self, rows: Floats) -> Floats:
        return self.columns.predict(self.f, rows)

    def anchor_of(self, rows: Floats) -> np.ndarray:
        return nearest(rows, self.anchors, self.population.spread, self.columns.is_category)

    def worth(self, rows: Floats, masks: Labels) -> Floats:
        """v(S) for each row and each of the masks, which are (m, d) or (rows, m, d)."""
        if masks.ndim == 3:
            pairs_of = zip(rows[:, None], masks, strict=True)
            return np.vstack([self.worth(*pair) for pair in pairs_of])
        anchors, worths = self.anchor_of(rows), np.empty((len(rows), len(masks)))
        pairs = max(1, CELLS_AT_ONCE // self.cells)
        mask_step, row_step = min(pairs, len(masks)), max(1, pairs // len(masks))
        for i, j in product(range(0, len(rows), row_step), range(0, len(masks), mask_step)):
            these, some = slice(i, i + row_step), slice(j, j + mask_step)
            if self._dependence is None:
                fillers = self._sets[anchors[these]][:, None]
            else:
                fillers = self._dependence.fill(rows[these], masks[some])
            mixed = np.where(masks[some, None], rows[these, None, None], fillers)
            outputs = self.predict(mixed.reshape(-1, self.width)).reshape(mixed.shape[:3])
            worths[these, some] = (outputs * self._weights[anchors[these], None]).sum(2)
        return worths

    def draw(self, rows: Floats, ranks: np.ndarray, quantiles: Floats) -> Floats:
        """v(S) as features join by rank, and then as they leave in that order: (rows, 2d).

        Each row has one filler. Over uniform quantiles it is unbiased.
        """
        anchors, growing = self.anchor_of(rows), ranks[:, None] < np.arange(self.width)[:, None]
        totals = self._weights[anchors].cumsum(1)
        chosen = (totals < quantiles[:, None] * totals[:, -1:]).sum(1)
        fillers = self._sets[anchors, chosen][:, None]
        if self._dependence is not None:
            up, down = (
                self._dependence.fill_in_order(rows, order, chosen)
                for order in (ranks, self.width - 1 - ranks)
            )
            fillers = np.hstack([up[:, :-1], down[:, :0:-1]])
        mixed = np.where(np.hstack([growing, ~growing]), rows[:, None], fillers)
        return self.predict(mixed.reshape(-1, self.width)).reshape(len(rows), -1)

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

    def _counterfactuals(self, size: int, threshold: float | None) -> tuple[Floats, Floats, Floats]:
        anchors = self._fillers(size)[0]
        outputs = self.predict(anchors)
        level = usual_threshold(outputs) if threshold is None else threshold
        sets, counts = self.population.counterfactuals(
            anchors, size, lambda rows, _: self.predict(rows) < level, self.rng
        )
        if not counts.any():
            raise ValueError(
                f"no counterfactual has an output below the threshold, {level:g}; "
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


def usual_threshold(outputs: Floats) -> float:
    """0 for log-odds and ½ for probabilities. Other outputs are split at their median."""
    if outputs.min() < 0:
        return 0.0
    return 0.5 if outputs.min() < 0.5 and outputs.max() <= 1 else float(np.median(outputs))
