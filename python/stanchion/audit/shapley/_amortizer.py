"""A network that gives the Shapley values of one model in a single pass."""

from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from stanchion._arrays import Floats
from stanchion._options import check_integer
from stanchion.audit.shapley._attribution import Attribution, Fidelity, efficient, fidelity
from stanchion.audit.shapley._columns import Columns, Function, Rows, UnknownLevel, outputs_of
from stanchion.audit.shapley._estimators import attribute
from stanchion.audit.shapley._game import Game
from stanchion.audit.shapley._network import Inputs, run, with_anchors
from stanchion.audit.shapley._population import nearest
from stanchion.common.extras import require_extra
from stanchion.common.files.stored import load_state, save_state
from stanchion.common.statistics import Estimate

MAX_FEATURES = 256
_KIND, _FORMAT_VERSION = "Shapley amortiser", 1
_FEWEST_ROWS, _HELD_OUT, _PROBES = 20, 50, 16


class Amortizer:
    """Make one with `fit` or `load`.

    Attributes:
        error: Against `sample`, on up to 50 rows that were kept out of training.
    """

    error: Fidelity

    def __init__(
        self, _f: Function, _columns: Columns, _details: dict[str, Any], _arrays: dict[str, Any]
    ) -> None:
        self._f, self._columns, self._details, self._arrays = _f, _columns, _details, _arrays
        self._inputs = Inputs(*(_arrays[field.name] for field in fields(Inputs)))
        self.variant: str = _details["variant"]

    @classmethod
    def fit(
        cls,
        f: Function,
        rows: Rows,
        background: Rows | None = None,
        *,
        variant: str = "marginal",
        samples: int = 300_000,
        epochs: int = 6,
        background_size: int = 100,
        categorical: Sequence[Any] = (),
        threshold: float | None = None,
        seed: int = 0,
        progress: bool = False,
    ) -> Self:
        """Learns the values of f on rows like these. Other options are as for `exact`.

        Args:
            background: By default, `rows`.
            samples: Made-up rows to learn from. Each costs 2d rows of f; more lower the error.
        """
        require_extra("models")
        from stanchion.audit.shapley._training import mixtures, noisy_values, train

        background = rows if background is None else background
        columns = Columns.of({"rows": rows, "background": background}, categorical)
        if (width := len(columns.names)) > MAX_FEATURES:
            raise ValueError(f"rows must have at most {MAX_FEATURES} columns, got {width}")
        samples, epochs = check_integer("samples", samples, 1), check_integer("epochs", epochs, 1)
        seen, unseen = _split(columns.encode("rows", rows), check_integer("seed", seed, 0))
        known = columns.encode("background", background)
        game = Game(f, columns, known, variant, background_size, threshold, seed)
        inputs = Inputs.of(game.predict, seen, columns.is_category, len(game.anchors))
        real = game.anchors
        if len(real) > 1:  # they are the user's rows, and would be saved
            game.anchors = game.population.blurred(real)
        made_up = mixtures(seen, samples, game.rng)
        told = with_anchors(made_up, game.anchor_of(made_up), len(game.anchors))
        weights = train(inputs, told, noisy_values(game, made_up, progress), epochs, seed, progress)
        probes = game.population.uniform(_PROBES, game.rng)
        arrays = weights | vars(inputs) | {"probes": probes, "probe_outputs": game.predict(probes)}
        arrays |= {"spread": game.population.spread, "bases": game.bases}
        # A lone anchor decides nothing, and would put one of the user's rows in the file.
        arrays["anchors"] = game.anchors if len(game.anchors) > 1 else np.zeros((1, width))
        details = {"variant": game.variant, "failed_searches": game.failed_searches}
        amortizer = cls(f, columns, details, arrays)
        game.anchors = real
        reference = attribute(game, columns.decode(unseen), None, progress)
        amortizer.error = fidelity(amortizer.explain(reference.rows).values, reference.values)
        return amortizer

    def explain(self, rows: Rows) -> Attribution:
        """Calls f once, so that each row's values add up to its output less its base value."""
        columns, arrays = self._columns, self._arrays
        try:
            matrix = columns.encode("rows", rows)
        except UnknownLevel:
            columns = columns.with_levels_of("rows", rows)
            matrix = columns.encode("rows", rows)
        # Rebuilding a frame would take longer than all the rest.
        outputs = outputs_of(
            self._f, rows if columns.is_typed_alike(rows) else columns.decode(matrix)
        )
        if columns is not self._columns:
            return self._with_stand_ins(rows, matrix, outputs)
        anchors = nearest(matrix, arrays["anchors"], arrays["spread"], columns.is_category)
        bases = arrays["bases"][anchors]
        told = with_anchors(matrix, anchors, len(arrays["anchors"]))
        values = efficient(run(arrays, self._inputs, told), outputs - bases)
        failed, names = self._details["failed_searches"], list(columns.names)
        return Attribution(values, bases, outputs, None, names, self.variant, failed, rows)

    def _with_stand_ins(self, rows: Rows, matrix: Floats, outputs: Floats) -> Attribution:
        """A new level is read as the known one that f treats most alike, and gets the rest."""
        columns, is_new = self._columns.with_levels_of("rows", rows), np.zeros(matrix.shape, bool)
        for k, known in self._columns.levels.items():
            is_new[:, k] = matrix[:, k] >= len(known)
            if is_new[:, k].any():
                levels = self._inputs.levels[self._inputs.level_columns == k]
                levels = levels if len(levels) else np.array([np.nan])
                tried = matrix[is_new[:, k], None].repeat(len(levels), 1)
                tried[..., k] = levels
                found = columns.predict(self._f, np.vstack([*tried])).reshape(tried.shape[:2])
                matrix[is_new[:, k], k] = levels[abs(found - outputs[is_new[:, k], None]).argmin(1)]
        alike = self.explain(self._columns.decode(matrix))
        shares = is_new / np.maximum(is_new.sum(1, keepdims=True), 1)
        values = alike.values + shares * (outputs - alike.outputs)[:, None]
        return replace(alike, values=values, outputs=outputs, rows=rows)

    def save(self, path: str | Path) -> None:
        """One file, without the model itself."""
        details = self._details | {"columns": self._columns.to_json(), "error": asdict(self.error)}
        save_state(path, _KIND, _FORMAT_VERSION, details, self._arrays)

    @classmethod
    def load(cls, path: str | Path, f: Function) -> Self:
        """`f` must be the function that was explained, which a few made-up rows check."""
        saved, arrays = load_state(path, _KIND, _FORMAT_VERSION)
        columns, wanted = Columns.from_json(saved["columns"]), arrays["probe_outputs"]
        if np.abs(columns.predict(f, arrays["probes"]) - wanted).max() > 1e-4 * abs(wanted).max():
            raise ValueError(f"f is not the function that {path} explains; fit a new amortiser")
        details = {name: saved[name] for name in ("variant", "failed_searches")}
        amortizer, error = cls(f, columns, details, arrays), saved["error"]
        relative, recall, mse = (
            Estimate(*np.array([*error[name].values()], float).tolist())
            for name in ("relative_error", "recall", "mse")
        )
        amortizer.error = Fidelity(relative, recall, mse, error["rows"])
        return amortizer


def _split(rows: Floats, seed: int) -> tuple[Floats, Floats]:
    """No copy of a held-out row is trained on."""
    comparable = np.where(np.isnan(rows), np.inf, rows)
    _, firsts, kinds = np.unique(comparable, axis=0, return_index=True, return_inverse=True)
    if len(firsts) < _FEWEST_ROWS:
        raise ValueError(
            f"rows must have at least {_FEWEST_ROWS} distinct ones, got {len(firsts)}; use exact"
        )
    held = np.random.default_rng(seed).permutation(len(firsts))[: min(_HELD_OUT, len(firsts) // 10)]
    return rows[~np.isin(kinds.reshape(-1), held)], rows[firsts[held]]
