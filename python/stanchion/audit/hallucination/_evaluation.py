"""How well the signals tell wrong answers from right ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from stanchion._arrays import Floats, Labels
from stanchion.audit.hallucination._calibration import MIN_ROWS_OF_EACH_KIND, fit_labelled
from stanchion.audit.hallucination._labelled import collect
from stanchion.common import statistics
from stanchion.common.files.tables import Source
from stanchion.common.statistics import Estimate

COMBINED = "combined"
_REJECTED_PERCENT = range(0, 100, 5)


@dataclass(frozen=True)
class SignalQuality:
    """One signal's quality. Each estimate has a `value`, and a 95% interval `low` to `high`.

    Attributes:
        auroc: The chance that a wrong answer scores above a right one.
        differences: This signal's AUROC minus each other signal's, paired on the same rows.
        rejection_curve: The error rate that is left after withholding the highest-scoring 0, 5,
            ..., 95 percent of the answers.
        calibration_error: For a probability, its mean gap to the observed rate, in ten bins.
    """

    auroc: Estimate
    differences: Mapping[str, Estimate]
    rejection_curve: Mapping[int, float]
    calibration_error: float | None


@dataclass(frozen=True)
class SpanQuality:
    """The marked characters against the labelled ones, beside the F1 of marking everything."""

    precision: float
    recall: float
    f1: float
    f1_of_everything: float


@dataclass(frozen=True)
class Evaluation:
    """Of the `rows` used, `wrong` had a wrong answer. `skipped` others lacked a label or a signal.

    Beside the signals, `signals` holds "p_wrong" if every row has it; and, given ten wrong and ten
    right answers, "combined": a calibration over all signals, scored by cross-validation.
    `spans` is None unless some rows have labelled spans.
    """

    rows: int
    wrong: int
    skipped: int
    signals: Mapping[str, SignalQuality]
    spans: SpanQuality | None = None


def evaluate(rows: Source, *, signals: Sequence[str] | None = None, seed: int = 0) -> Evaluation:
    """Measures the signals on scored rows that have `correct`, labelled `spans` or `answers`.

    Args:
        rows: The detector's output, or its file.
        signals: Any numeric fields, your own included. By default all the detector's.
        seed: For the cross-validation.
    """
    data = collect(rows, signals)
    data.require_each_kind(2)
    wrong = data.wrong
    scores = dict(zip(data.signals, data.values.T, strict=True))
    if not np.isnan(data.p_wrong).any():
        scores["p_wrong"] = data.p_wrong
    if min(wrong.sum(), (~wrong).sum()) >= MIN_ROWS_OF_EACH_KIND:
        scores[COMBINED] = fit_labelled(data, seed)._held_out

    def quality(name: str) -> SignalQuality:
        values, others = scores[name], [other for other in scores if other != name]
        is_probability = (
            name in ("risk", "p_wrong", COMBINED) and 0 <= values.min() <= values.max() <= 1
        )
        return SignalQuality(
            statistics.auroc(values, wrong),
            {other: statistics.auroc_difference(values, scores[other], wrong) for other in others},
            _rejection_curve(values, wrong),
            statistics.calibration_error(values, wrong) if is_probability else None,
        )

    qualities = {name: quality(name) for name in scores}
    both, labelled, marked, whole = data.span_counts
    spans = None
    if labelled:
        f1s = 2 * both / (labelled + marked), 2 * labelled / (labelled + whole)
        spans = SpanQuality(both / (marked or 1), both / labelled, *f1s)
    return Evaluation(len(wrong), int(wrong.sum()), data.skipped, qualities, spans)


def _rejection_curve(scores: Floats, wrong: Labels) -> dict[int, float]:
    """Tied rows are withheld in equal parts, so the order of the file does not matter."""
    level_of = np.unique(scores, return_inverse=True)[1]
    accepted = np.append(0, np.bincount(level_of).cumsum())
    errors = np.append(0, np.bincount(level_of, wrong).cumsum())
    kept = {percent: len(wrong) * (1 - percent / 100) for percent in _REJECTED_PERCENT}
    return {percent: float(np.interp(n, accepted, errors) / n) for percent, n in kept.items()}
