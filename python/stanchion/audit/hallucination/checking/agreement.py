"""What words alone show about each sentence of a response, against the other samples."""

from collections.abc import Sequence
from itertools import combinations
from statistics import fmean
from typing import NamedTuple

import numpy as np

from stanchion._arrays import Floats, Labels
from stanchion.audit.hallucination.checking.index import Index, rarities
from stanchion.audit.hallucination.checking.passages import Segment
from stanchion.audit.hallucination.checking.terms import Kind, Sentence, Term

# More of each can only mean more risk.
FEATURES = (
    "lacking its rarest name or number",
    "lacking its names and numbers",
    "lacking its rarest term",
    "lacking its terms",
    "lacking some term",
    "lacking its terms in one sentence",
    "lacking its rarest number",
    "lacking its rarest pair of terms with a name or number",
    "names and numbers that most lack",
    "contradicting",
    "refusing",
    "differing among themselves",
)
_MOST_COMPARED = 12  # with each other
_SHORT_ANSWER_TERMS = 12


class Agreement(NamedTuple):
    """Each field has an entry for each sentence."""

    features: Floats
    lacking: list[Floats]  # for each term, the share of samples without it
    nearest: list[list[Segment | None]]  # in each sample
    coverage: Floats  # by that segment
    contradicting: Labels  # for each sample


def agree(
    sentences: Sequence[Sentence], question: Sequence[Term], samples: Sequence[Index]
) -> Agreement:
    """A sample that gives no answer has no segments, and so lacks everything."""
    asked = {term.key for term in question}
    said = {key for s in sentences for term in s.terms for key in (term.key, *term.also)}
    shared = [fmean(not sample.segments for sample in samples), _spread(samples, asked)]
    features, lacking, nearest, coverage, contradicting = [], [], [], [], []
    for sentence in sentences:
        terms = sentence.terms
        is_new = np.array([term.key not in asked for term in terms])
        is_new |= not is_new.any()
        is_fact = is_new & [term.kind in (Kind.NAME, Kind.NUMBER) for term in terms]
        if not is_fact.any():
            is_fact = is_new & [term.kind is Kind.OPENING for term in terms]
        has, paired, in_best, best = zip(
            *(_find(terms, sample, is_new) for sample in samples), strict=True
        )
        lacks = 1 - np.mean(has, axis=0)
        facts = lacks[is_fact if is_fact.any() else is_new]
        against = [
            segment is not None
            and _contradicts(terms, is_new, found, segment, asked | said, _is_short(sample))
            for found, segment, sample in zip(has, best, samples, strict=True)
        ]
        pairs = 1 - np.mean(paired, axis=0)
        covered = np.array(in_best)[:, is_new].mean(1)
        features.append(
            [
                facts.max() if is_fact.any() else facts.mean(),
                facts.mean(),
                lacks[is_new].max(),
                lacks[is_new].mean(),
                1 - np.array(has)[:, is_new].all(1).mean(),
                1 - covered.mean(),
                lacks[is_new & [term.kind is Kind.NUMBER for term in terms]].max(initial=0),
                pairs[is_fact[1:] | is_fact[:-1]].max(initial=0),
                np.log1p((lacks[is_fact] ** 4).sum()) / 2,
                fmean(against),
                *shared,
            ]
        )
        lacking.append(lacks * is_new)
        nearest.append(list(best))
        coverage.append(covered)
        contradicting.append(against)
    return Agreement(
        np.array(features), lacking, nearest, np.array(coverage), np.array(contradicting)
    )


def _find(
    terms: Sequence[Term], sample: Index, is_new: Labels
) -> tuple[Labels, Labels, Labels, Segment | None]:
    """Which terms the sample has, which neighbours share a sentence there, which terms its nearest
    sentence has, and that sentence."""
    holds = sample.holds(terms)
    has, paired = holds.sum(1) > 0, (holds[1:] & holds[:-1]).sum(1) > 0
    if not sample.segments:
        return has, paired, has, None
    best = int(((rarities(holds) * (0.3 + is_new)) @ holds).argmax())
    return has, paired, holds[:, best], sample.segments[best]


def _is_short(sample: Index) -> bool:
    return len(sample.segments) == 1 and len(sample.segments[0].terms) <= _SHORT_ANSWER_TERMS


def _contradicts(
    terms: Sequence[Term],
    is_new: Labels,
    found: Labels,
    segment: Segment,
    known: set[str],
    is_short: bool,
) -> bool:
    """Whether the segment says the same with another name or number, or with a negation."""
    absent = [term for term, gone in zip(terms, is_new & ~found, strict=True) if gone]
    others = [term for term in segment.terms if known.isdisjoint((term.key, *term.also))]
    keys = {term.key for term in segment.terms}
    plain = [term for term in terms if term.kind is not Kind.NEGATION]
    alike = fmean(term.key in keys for term in plain) if plain else 0
    if alike >= 0.75 and ("not" in keys) != (len(plain) < len(terms)):
        negated = {term.key for term in (*terms, *segment.terms) if term.negated}
        if any(term.key in negated & keys for term in plain):
            return True
    if not (absent and others):
        return False
    is_whole_answer = is_short and len(terms) <= _SHORT_ANSWER_TERMS
    if is_whole_answer and len(absent) == is_new.sum() <= 2:
        return True
    return (is_whole_answer or alike >= 0.5) and any(
        any(term.kind in kinds for term in absent) and any(term.kind in kinds for term in others)
        for kinds in [(Kind.NUMBER,), (Kind.NAME,)]
        + [(Kind.NAME, Kind.OPENING)] * (len(absent) == 1)
    )


def _spread(samples: Sequence[Index], asked: set[str]) -> float:
    """The mean share of the shorter sample's terms that the other lacks."""
    keys = [
        (own := {term.key for segment in sample.segments for term in segment.terms}) - asked or own
        for sample in samples[:_MOST_COMPARED]
    ]
    gaps = [1 - len(a & b) / (min(len(a), len(b)) or 1) for a, b in combinations(keys, 2)]
    return fmean(gaps or [0])
