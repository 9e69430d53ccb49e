"""The rows of the table, from any scorer's results."""

from collections.abc import Iterator, Sequence

import numpy as np
from sklearn.metrics import average_precision_score, roc_auc_score

from stanchion.audit.hallucination.checking.terms import Span
from stanchion.common.statistics import calibration_error
from stanchion.experiments.hallucination._examples import Example
from stanchion.experiments.hallucination._generated import CHANGES
from stanchion.experiments.hallucination._scorers import Scored

Results = Sequence[tuple[Example, Scored]]

GROUNDED, SHORT = ("qa", "summary", "data2txt"), ("SAC3", "SciQ", "SQuAD")


def measures(results: Results) -> dict[str, float]:
    """Those for which there are examples."""
    return {name: float(value) for name, value in _measures(results)}


def of_tasks(results: Results, *tasks: str) -> Results:
    return [(example, scored) for example, scored in results if example.task in tasks]


def _measures(results: Results) -> Iterator[tuple[str, float]]:
    if biographies := of_tasks(results, "biography"):
        risks, wrong = _by_labelled_sentence(biographies)
        yield "WikiBio, NonFact AUC-PR", average_precision_score(wrong, risks)
        yield "WikiBio, Factual AUC-PR", average_precision_score(~wrong, -risks)
    for task in (*GROUNDED, *SHORT):
        if own := of_tasks(results, task):
            yield f"{task} AUROC", _auroc(own)
    if all(of_tasks(results, task) for task in SHORT):
        yield (
            "short answers, mean AUROC",
            float(np.mean([_auroc(of_tasks(results, t)) for t in SHORT])),
        )
    if grounded := of_tasks(results, *GROUNDED):
        yield "span F1", _span_f1(grounded)
    for form in ("excerpt", "made up"):
        for change in CHANGES:
            if of_tasks(results, changed := f"{form}, {change}"):
                yield f"{changed} AUROC", _auroc(of_tasks(results, changed, f"{form}, reworded"))


def calibration(results: Results) -> float:
    wrong = np.array([example.wrong for example, _ in results])
    return calibration_error(np.array([scored.risk for _, scored in results]), wrong)


def _auroc(results: Results) -> float:
    return float(roc_auc_score(*zip(*((e.wrong, s.risk) for e, s in results), strict=True)))


def _by_labelled_sentence(results: Results) -> tuple[np.ndarray, np.ndarray]:
    """The set's sentences are not always ours, so each takes the highest that it overlaps."""
    pairs = [
        (max((r for (a, b), r in scored.sentences if a < end and start < b), default=0), wrong)
        for example, scored in results
        for (start, end), wrong in example.sentences
    ]
    risks, labels = zip(*pairs, strict=True)
    return np.array(risks), np.array(labels)


def _characters(spans: Sequence[Span]) -> set[int]:
    return {k for start, end in spans for k in range(start, end)}


def _span_f1(results: Results) -> float:
    """By characters. A baseline marks whole sentences, at its best threshold on these rows."""
    labelled = [_characters(example.spans) for example, _ in results]
    parts = [
        (risk, len(own & _characters([span])), span[1] - span[0])
        for own, (_, scored) in zip(labelled, results, strict=True)
        for span, risk in (
            scored.sentences if scored.spans is None else [(each, 1.0) for each in scored.spans]
        )
    ]
    risks, hits, sizes = np.array(sorted(parts, reverse=True)).reshape(-1, 3).T
    f1 = 2 * hits.cumsum() / (sizes.cumsum() + sum(map(len, labelled)))
    return float(f1[np.diff(risks, append=-1) != 0].max(initial=0))
