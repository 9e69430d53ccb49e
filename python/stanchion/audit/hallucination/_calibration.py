"""From signals to the probability that an answer is wrong."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special

from stanchion._arrays import Floats, Labels
from stanchion._options import check_integer, check_number
from stanchion.audit.hallucination import _files, _rows, _settings
from stanchion.audit.hallucination._labelled import Labelled, collect
from stanchion.audit.hallucination._questions import PROVENANCE
from stanchion.audit.hallucination._results import Detection
from stanchion.audit.hallucination.checking.checker import CONTRADICTED, NO_VERDICT, contradicted
from stanchion.audit.hallucination.checking.measuring import Case, measure
from stanchion.common.files.fields import Row, key_of, number_of, text_of, texts_of
from stanchion.common.files.stored import digest, load_state, save_state
from stanchion.common.files.tables import Source
from stanchion.common.lm.messages import without_thoughts

MIN_ROWS_OF_EACH_KIND = 10
_KIND, _FORMAT_VERSION = "hallucination calibration", 1
_FOLDS, _REPEATS = 10, 5
_OF_STATES = ("avg_wd", "eigen_wd", "response_wd", "eigen_score", "token_entropy")
_LOGARITHMIC = ("eigen_wd", "answer_length")  # they span orders of magnitude


@dataclass(frozen=True, eq=False)
class Calibration:
    """A logistic regression from signals to the probability of a wrong answer.

    Make one with `fit` or `load`. It holds for questions like those that it was fitted on.

    Attributes:
        signals: The fields that it reads.
        settings: The detector's settings in the fitted rows. A detector takes them over, and
            refuses others.
    """

    signals: tuple[str, ...]
    settings: Mapping[str, Any]
    _weights: Floats = field(repr=False)  # one per signal, then the intercept
    _held_out: Floats = field(repr=False)  # each fitted row's probability, from fits without it
    _wrong: Labels = field(repr=False)
    _sample_counts: Sequence[int] = field(default=(), repr=False)
    _sources: Sequence[str] = field(default=(), repr=False)
    _model: str | None = field(default=None, repr=False)  # its name

    @classmethod
    def fit(
        cls, rows: Source, *, signals: Sequence[str] | None = None, seed: int = 0
    ) -> "Calibration":
        """Fits on scored rows that have labels: ten wrong and ten right at least.

        Args:
            rows: The detector's output, or its file.
            signals: Any numeric fields, your own included. By default all the detector's.
            seed: For the cross-validation behind `threshold`.
        """
        return fit_labelled(collect(rows, signals), seed)

    def predict(self, scored: Detection | Row) -> float:
        """The probability that a detection's or a scored row's response is wrong.

        Whatever was fitted, it is at least 0.95 if all samples contradict the response, and at
        least 0.5 for a refusal or a tool call.
        """
        row = vars(scored) if isinstance(scored, Detection) else scored
        return max(self._regressed(row), _least_risk(row))

    def _regressed(self, row: Row) -> float:
        self._require_like_fitted(row)
        # One that was fitted on output of format 1 knows the user's own `risk` by that name.
        is_own = "checker" not in self.settings and key_of(row, "input_risk") is not None
        values = [
            number_of(row, "input_risk" if is_own and name == "risk" else name)
            for name in self.signals
        ]
        if None in values:
            missing = self.signals[values.index(None)]
            raise ValueError(f"the calibration needs {missing}, which this row lacks")
        return float(_predict(self._weights, _features(self.signals, np.array([values])))[0])

    def apply(
        self, rows: Iterable[Row], *, error_rate: float | None = None
    ) -> Iterator[dict[str, Any]]:
        """Yields scored rows with `p_wrong` set, and `flagged` if an error rate is given.

        No model runs. Failed rows pass unchanged. Rows unlike the fitted ones raise ValueError.
        """
        return map(self._judge_of_rows(error_rate), rows)

    def _judge_of_rows(self, error_rate: float | None) -> Callable[[Row], dict[str, Any]]:
        threshold = None if error_rate is None else self.threshold(error_rate)
        stamp = {"calibration": self._digest(), "error_rate": error_rate}

        def judged(row: Row) -> dict[str, Any]:
            output = dict(row)
            if row.get(_rows.ERROR) is None:
                output |= self._judge(row, threshold)
                if provenance := _rows.provenance_of(row):
                    output[PROVENANCE] = provenance | stamp
            return output

        return judged

    def apply_file(
        self, source: str | Path, output: str | Path, *, error_rate: float | None = None
    ) -> _files.RunSummary:
        """`apply` from the detector's output to a JSON Lines or CSV file, which it replaces."""
        return _files.judge_file(self, Path(source), Path(output), error_rate)

    @property
    def held_out(self) -> Floats:
        """Each fitted row's probability, from fits without it."""
        return self._held_out.copy()

    def threshold(self, error_rate: float, *, confidence: float = 0.9) -> float:
        """The highest probability to accept, so that at most `error_rate` of accepted are wrong.

        It is the highest at which the cross-validated rows' error rate has a one-sided
        Clopper-Pearson bound, at `confidence`, within `error_rate`. Raises if there is none.
        """
        error_rate = check_number("error_rate", error_rate, "(0, 1)")
        confidence = check_number("confidence", confidence, "[0.5, 1)")
        levels, level_of = np.unique(self._held_out, return_inverse=True)
        accepted = np.bincount(level_of).cumsum()
        errors = np.bincount(level_of, self._wrong).cumsum()
        bounds = np.where(
            errors < accepted, special.betaincinv(errors + 1, accepted - errors, confidence), 1
        )
        if not (bounds <= error_rate).any():
            raise ValueError(
                f"error_rate must be at least {np.ceil(bounds.min() * 1000) / 1000}, the lowest "
                f"that these {len(self._wrong)} labelled rows support, got {error_rate}"
            )
        return float(levels[bounds <= error_rate][-1])

    def save(self, path: str | Path) -> None:
        """Writes one safetensors file. It holds no text of the fitted rows."""
        details = {
            "signals": self.signals,
            "settings": self.settings,
            "sample_counts": self._sample_counts,
            "sources": self._sources,
            "model": self._model,
        }
        arrays = {"weights": self._weights, "held_out": self._held_out, "wrong": self._wrong}
        save_state(path, _KIND, _FORMAT_VERSION, details, arrays)

    @classmethod
    def load(cls, path: str | Path) -> "Calibration":
        details, arrays = load_state(path, _KIND, _FORMAT_VERSION)
        try:
            return cls(
                tuple(details["signals"]),
                details["settings"],
                arrays["weights"],
                arrays["held_out"],
                arrays["wrong"],
                details["sample_counts"],
                details["sources"],
                details.get("model"),
            )
        except KeyError as error:
            raise ValueError(f"{path} is damaged: it lacks {error}") from None

    def _digest(self) -> str:
        return digest(self._weights)

    def _judge(self, row: Row, threshold: float | None) -> dict[str, Any]:
        if text_of(row, "response") == "" or (
            _rows.has_verdict(row) and row["kind"] == "empty"
        ):  # there is nothing to trust
            return {"p_wrong": None, "flagged": None if threshold is None else True}
        p_wrong = max(self._regressed(row), least := _least_risk(row))
        flagged = None if threshold is None else p_wrong > threshold or least == CONTRADICTED
        return {"p_wrong": p_wrong, "flagged": flagged}

    @property
    def _needs_model(self) -> bool:
        return "model" in self._sources or not {*self.signals}.isdisjoint(_OF_STATES)

    @property
    def _binding(self) -> dict[str, Any]:
        """The settings on which its signals depend."""
        is_drawn = not {*self._sources} <= {"none", "input"}
        bear = {
            ("nli_model",): "semantic_entropy" in self.signals,
            ("checker",): "risk" in self.signals,
            _settings.OF_THE_MODEL: self._needs_model,
            _settings.OF_THE_SERVER: is_drawn,
            _settings.OF_DRAWING: is_drawn,
            ("instruction",): is_drawn or self._needs_model,
        }
        idle = {name for names, does in bear.items() if not does for name in names}
        return {name: value for name, value in self.settings.items() if name not in idle}

    def _options(self) -> dict[str, Any]:
        """The arguments of the detector that scored its rows."""
        binding, sources = self._binding, {*self._sources}
        names = ("layer", "nli_model", "instruction", *_settings.OF_DRAWING)
        options = {name: binding.get(name) for name in names}
        if options["max_tokens"] == _settings.MAX_TOKENS:
            options["max_tokens"] = options["log_max_tokens"]
        return options | {
            "fast": str(self.settings.get("checker")).startswith("fast"),
            "model": self._model if self._needs_model else None,
            "always_draws": "none" not in sources and bool(sources - {"input"}),
        }

    def _require_settings(self, settings: Row, *, only: Sequence[str] = ()) -> None:
        fitted = {name: v for name, v in self._binding.items() if name in only or not only}
        if changes := _settings.differences(fitted, settings):
            lacks_server = fitted.get("server_model") and not settings.get("server_model")
            hint = "; give that server's URL" if lacks_server else ""
            raise ValueError(f"the calibration does not apply: it was fitted with {changes}{hint}")

    def _require_like_fitted(self, row: Row) -> None:
        if provenance := _rows.provenance_of(row):
            self._require_settings(provenance)
            if self._sources and (source := provenance.get("samples_from")) not in self._sources:
                fitted = " or ".join(map(_described, self._sources))
                raise ValueError(
                    f"the calibration does not apply: it was fitted on {fitted}, "
                    f"and this row has {_described(source)}"
                )
        # Several signals grow with the number of samples. The slack allows for a few empty ones.
        count, counts = _rows.usable_samples(row), self._sample_counts
        if count is not None and counts and not 0.8 * counts[0] <= count <= 1.25 * counts[-1]:
            fitted = " to ".join(map(str, sorted({counts[0], counts[-1]})))
            raise ValueError(
                f"the calibration does not apply: it was fitted on rows of {fitted} non-empty "
                f"samples, and this one has {count}"
            )


def _described(source: str | None) -> str:
    return "a context alone" if source == "none" else f"samples from the {source}"


def _least_risk(row: Row) -> float:
    """Labelled rows may hold no such case, and then a regression has not learnt it."""
    if "samples_contradict" in row:
        kind, is_contradicted = row.get("kind"), row["samples_contradict"]
    elif response := text_of(row, "response"):
        samples = tuple(filter(without_thoughts, texts_of(row, "samples") or ()))
        measured = measure(Case(text_of(row, "question") or "", response, (), samples), None)
        kind, is_contradicted = measured.kind, contradicted(measured).any()
    else:
        return 0
    return CONTRADICTED if is_contradicted else NO_VERDICT * (kind != "answer")


def fit_labelled(data: Labelled, seed: int) -> Calibration:
    from sklearn.model_selection import RepeatedStratifiedKFold

    data.require_each_kind(MIN_ROWS_OF_EACH_KIND)
    seed = check_integer("seed", seed, 0, 2**32 - 1)
    features, wrong = _features(data.signals, data.values), data.wrong
    held_out = np.zeros(len(wrong))
    folds = RepeatedStratifiedKFold(n_splits=_FOLDS, n_repeats=_REPEATS, random_state=seed)
    for train, test in folds.split(features, wrong):
        held_out[test] += _predict(_regress(features[train], wrong[train]), features[test])
    weights = _regress(features, wrong)
    return Calibration(
        data.signals,
        data.settings,
        weights,
        held_out / _REPEATS,
        wrong,
        data.sample_counts,
        data.sources,
        data.model,
    )


def _features(signals: Sequence[str], values: Floats) -> Floats:
    features = values.astype(np.float64)
    for column, name in enumerate(signals):
        if name in _LOGARITHMIC:
            if (lowest := features[:, column].min()) < 0:
                raise ValueError(f"{name} must not be negative, got {lowest}")
            features[:, column] = np.log1p(features[:, column])
    return features


def _regress(features: Floats, wrong: Labels) -> Floats:
    """Ridge logistic regression on standardised features, returned in the features' own units."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler

    scaler = StandardScaler().fit(features)
    model = LogisticRegression(solver="newton-cholesky").fit(scaler.transform(features), wrong)
    slopes = model.coef_[0] / scaler.scale_
    return np.append(slopes, model.intercept_[0] - slopes @ scaler.mean_)


def _predict(weights: Floats, features: Floats) -> Floats:
    return np.asarray(special.expit(features @ weights[:-1] + weights[-1]))
