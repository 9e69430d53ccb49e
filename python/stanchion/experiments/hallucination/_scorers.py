"""The tiers and their baselines, each scored on sources that it was not fitted on."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.linear_model import LogisticRegression

from stanchion.audit.hallucination.checking import agreement, grounding
from stanchion.audit.hallucination.checking.checker import judged
from stanchion.audit.hallucination.checking.heads import Heads, bounds
from stanchion.audit.hallucination.checking.measuring import Measured
from stanchion.audit.hallucination.checking.terms import Span
from stanchion.experiments.hallucination._examples import Example
from stanchion.experiments.hallucination._fitting import (
    Item,
    fit,
    fold_of,
    is_fitted_on,
    wrong_claims,
)

FOLDS = 5


class Scored(NamedTuple):
    risk: float
    sentences: list[tuple[Span, float]]
    spans: list[Span] | None = None  # a baseline marks whole sentences


Scorer = Callable[[Example, Measured], Scored]


def cross_validated(items: Sequence[Item], fitted: Callable[[list[Item]], Scorer]) -> list[Scored]:
    folds = [fold_of(example, FOLDS, "outer") for example, _ in items]
    found: dict[int, Scored] = {}
    for fold in sorted(set(folds)):
        scorer = fitted([item for item, own in zip(items, folds, strict=True) if own != fold])
        found |= {k: scorer(*items[k]) for k, own in enumerate(folds) if own == fold}
    return [found[k] for k in range(len(items))]


def by_heads(heads: Heads) -> Scorer:
    def score(example: Example, measured: Measured) -> Scored:
        verdict = judged(example.case, measured, heads)
        sentences = [((each.start, each.end), each.risk) for each in verdict.sentences]
        return Scored(verdict.risk, sentences, [(each.start, each.end) for each in verdict.spans])

    return score


def by_fitted_heads(items: list[Item]) -> Scorer:
    return by_heads(fit(items))


def by_word_counts(example: Example, measured: Measured) -> Scored:
    """The share of the terms that the samples lack, or else the context."""
    if not measured.claims:
        return Scored(1, [])
    starts, counts = bounds(measured.claims)
    if measured.agreement is not None:
        shares = measured.agreement.features[:, agreement.FEATURES.index("lacking its terms")]
    else:
        assert measured.term_features is not None
        missing = measured.term_features[:, [*grounding.FEATURES].index("missing")]
        shares = np.add.reduceat(missing, starts) / counts
    return _of_claims(measured, np.average(shares, weights=counts), shares)


def by_length(example: Example, measured: Measured) -> Scored:
    return _of_claims(measured, len(example.case.response), [len(c.text) for c in measured.claims])


def without_evidence(items: list[Item]) -> Scorer:
    """A logistic regression on each sentence's own words, for each task."""

    def group(example: Example) -> str:
        """Those on which nothing is fitted get the nearest task's."""
        return "generated" if example.is_generated else example.task.replace("SciQ", "SQuAD")

    hasher, models = HashingVectorizer(n_features=2**15, binary=True), {}
    for name in {group(example) for example, _ in items}:
        own = [(e, m) for e, m in items if is_fitted_on(e, m) and group(e) == name]
        words = hasher.transform(claim.text for _, measured in own for claim in measured.claims)
        wrong = np.concatenate([wrong_claims(*item) for item in own])
        models[name] = LogisticRegression(solver="liblinear").fit(words, wrong)

    def score(example: Example, measured: Measured) -> Scored:
        texts = [claim.text for claim in measured.claims] or [example.case.response]
        risks = models[group(example)].predict_proba(hasher.transform(texts))[:, 1]
        return _of_claims(measured, 1 - np.prod(1 - risks), risks)

    return score


def _of_claims(measured: Measured, risk: float, risks: Iterable[float]) -> Scored:
    pairs = zip(measured.claims, risks, strict=False)
    return Scored(float(risk), [((claim.start, claim.end), float(own)) for claim, own in pairs])
