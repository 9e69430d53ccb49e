"""What words alone show about each term of a response, against the context."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from stanchion._arrays import FloatArray, Floats, Labels
from stanchion.audit.hallucination.checking.clashes import (
    are_near,
    misplacements,
    polarity_of,
    replacements,
    reversals,
)
from stanchion.audit.hallucination.checking.index import Index, covering
from stanchion.audit.hallucination.checking.passages import Segment
from stanchion.audit.hallucination.checking.terms import Kind, Sentence, Term

# With 1 where more of it can only mean more risk, and -1 where it can only mean less.
FEATURES = {
    "missing": 1,
    "missing, with its relatives": 1,
    "in the question": 0,
    "is a number": 0,
    "is a name": 0,
    "is a negation": 0,
    "is negated": 0,
    "not in the best segment": 1,
    "not near the best segment": 1,
    "apart from its neighbours": 1,
    "beside neither neighbour": 1,
    "another stands in its place": 1,
    "negated on one side only": 1,
    "negated on one side, in the best segment": 1,
    "denied by a field": 1,
    "unknown to a field": 1,
    "stated by a field": -1,
    "missing among 3": 1,
    "missing among 7": 1,
    "missing among 15": 1,
    "unpaired among 7": 1,
    "flipped among 5": 1,
    "sentence: share missing": 1,
    "sentence: numbers missing": 1,
    "sentence: names missing": 1,
    "sentence: not in the best segment": 1,
    "sentence: not near the best segment": 1,
    "sentence: unpaired": 1,
    "sentence: denied or unknown": 1,
    "sentence: clashes with the best segment": 1,
    "only in fields that deny it or lack it": 1,
    "given to something else": 1,
    "sentence: given to something else": 1,
    "sentence: terms missing": 1,
    "reversed": 1,
    "sentence: reversed": 1,
    "sentence: terms": 0,
    "sentence: leads on": -1,
    "window: share missing": 1,
    "context has fields": 0,
}
_CITATION = re.compile(
    r"\[\^?\d{1,2}(?:, ?\d{1,2})*\]|\b(?:ref: )?(?:passages?|sources?|documents?|steps?) #?\d{1,2}"
    r"(?:(?:, ?| and |, and | & )\d{1,2})*\b",
    re.IGNORECASE,
)
_PREMISE_BYTES, _SHORT_CONTEXT_BYTES = 480, 320


class Grounding(NamedTuple):
    """`features` has a row for each term of each sentence."""

    features: FloatArray
    premises: list[str]  # for each sentence, the part of the context that bears on it
    evidence: list[list[Segment | None]]  # for each term of each sentence


def without_citations(sentence: Sentence) -> Sentence:
    """The 2 of "[2]" or "step 2" is no claim, so a sentence may be left with no terms."""
    spans = [found.span() for found in _CITATION.finditer(sentence.text)]
    kept = [
        t for t in sentence.terms if not any(a <= t.start - sentence.start < b for a, b in spans)
    ]
    return sentence._replace(terms=kept)


def ground(sentences: Sequence[Sentence], question: Sequence[Term], index: Index) -> Grounding:
    asked = {term.key for term in question}
    fields = np.array([segment.is_field for segment in index.segments], bool)
    parts, premises, evidence = [], [], []
    for sentence in sentences:
        holds = index.holds(sentence.terms)
        # "90 days" belongs where the question's words are.
        sought = np.vstack([holds, index.holds(question)]) if is_terse(sentence) else holds
        chosen = covering(sought, 8) or covering(index.holds(question), 1)
        columns, places = _terms(sentence.terms, index, holds, chosen, asked, fields)
        columns["sentence: leads on"] = sentence.text.rstrip("*").endswith(":")
        parts.append(columns)
        premises.append(_premise(index, chosen))
        evidence.append([None if k is None else index.segments[k] for k in places])
    shared = {
        "window: share missing": np.concatenate([part["missing"] for part in parts]).mean(),
        "context has fields": fields.any(),
    }
    features = np.empty((sum(len(s.terms) for s in sentences), len(FEATURES)), np.float32)
    first = 0
    for sentence, part in zip(sentences, parts, strict=True):
        rows, part = features[first : (first := first + len(sentence.terms))], part | shared
        for column, name in enumerate(FEATURES):
            rows[:, column] = part[name]
    return Grounding(features, premises, evidence)


def is_terse(sentence: Sentence) -> bool:
    """Whether it means little without the question."""
    return len(sentence.terms) <= 4 and sentence.text.count(" ") <= 4


def _terms(
    terms: Sequence[Term],
    index: Index,
    holds: Labels,
    chosen: list[int],
    asked: set[str],
    fields: Labels,
) -> tuple[dict[str, Any], list[int | None]]:
    """The features of one sentence, and for each term the segment that bears most on it."""
    count, kinds = len(terms), np.array([term.kind for term in terms])
    is_asked = np.array([term.key in asked for term in terms])
    is_negation = kinds == Kind.NEGATION
    missing = ~holds.any(1) & ~is_asked
    best = chosen[:1]
    in_best = holds[:, best].sum(1) > 0
    near_best = holds[:, max(best[0] - 1, 0) : best[0] + 2].any(1) if best else in_best
    # How many of the six terms around each one every segment has.
    around = _neighbours(count, 3)
    company, found_around = around @ holds, around @ holds.any(1)
    apart = 1 - (company * holds).max(1, initial=0) / found_around.clip(min=1)
    places = [index.places(term) for term in terms]
    paired = [are_near(a, b) for a, b in pairwise(places)]
    unpaired = 1 - (np.array([False, *paired]) + np.array([*paired, False]).astype(float)) / 2
    polarity = np.array(
        [polarity_of(t, p, index, best) for t, p in zip(terms, places, strict=True)]
    )
    flipped, flipped_in_best, denied, unknown, stated = (polarity * ~is_negation[:, None]).T

    clash, misplaced, opposed = 0.0, np.zeros(count), np.zeros(count)
    if best:
        theirs = index.segments[best[0]].terms
        alike = in_best[~is_negation].mean() if not is_negation.all() else 0
        is_negative = any(term.kind is Kind.NEGATION for term in theirs)
        clash = alike * (flipped_in_best.any() and is_negative != is_negation.any())
        opposed = reversals(terms, theirs)
        misplaced = misplacements(terms, holds, index) * ~is_asked

    def among(values: Floats, reach: int) -> Floats:
        return np.asarray(_averaging(count, reach) @ values)

    columns = {
        "missing": missing,
        "missing, with its relatives": missing & [t.key[:5] not in index.beginnings for t in terms],
        "in the question": is_asked,
        "is a number": kinds == Kind.NUMBER,
        "is a name": (kinds == Kind.NAME) + (kinds == Kind.OPENING) / 2,
        "is a negation": is_negation,
        "is negated": [term.negated for term in terms],
        "not in the best segment": ~in_best,
        "not near the best segment": ~near_best,
        "apart from its neighbours": apart * (found_around > 0),
        "beside neither neighbour": unpaired * (count > 1),
        "another stands in its place": [
            replacements(k, terms, places, index) for k in range(count)
        ],
        "negated on one side only": flipped,
        "negated on one side, in the best segment": flipped_in_best,
        "denied by a field": denied,
        "unknown to a field": unknown,
        "stated by a field": stated,
        "missing among 3": among(missing, 1),
        "missing among 7": among(missing, 3),
        "missing among 15": among(missing, 7),
        "unpaired among 7": among(unpaired, 3) * (count > 1),
        "flipped among 5": among(flipped_in_best, 2),
        "sentence: share missing": missing.mean(),
        "sentence: numbers missing": (missing & (kinds == Kind.NUMBER)).sum(),
        "sentence: names missing": (missing & (kinds == Kind.NAME)).sum(),
        "sentence: not in the best segment": 1 - in_best.mean(),
        "sentence: not near the best segment": 1 - near_best.mean(),
        "sentence: unpaired": unpaired.mean() * (count > 1),
        "sentence: denied or unknown": np.maximum(denied, unknown).max(),
        "sentence: clashes with the best segment": clash,
        "only in fields that deny it or lack it": (denied + unknown) * ~(holds & ~fields).any(1),
        "given to something else": misplaced,
        "sentence: given to something else": misplaced.max(),
        "sentence: terms missing": missing.sum(),
        "reversed": opposed,
        "sentence: reversed": opposed.max(),
        "sentence: terms": count,
    }
    merits = company + holds / 2 + 4 * (holds & fields) * np.maximum(denied, unknown)[:, None]
    merits[:, best] += 1.25
    has_any = merits.max(1, initial=0) > 0
    return columns, [
        int(row.argmax()) if has else None for row, has in zip(merits, has_any, strict=True)
    ]


@lru_cache(maxsize=256)
def _neighbours(count: int, reach: int) -> Floats:
    gaps = np.abs(np.subtract.outer(np.arange(count), np.arange(count)))
    return np.asarray((gaps <= reach) & (gaps > 0), float)


@lru_cache(maxsize=256)
def _averaging(count: int, reach: int) -> Floats:
    weights = _neighbours(count, reach) + np.eye(count)
    return np.asarray(weights / weights.sum(1, keepdims=True))


def _premise(index: Index, chosen: list[int]) -> str:
    """The segments that cover a sentence, and the one before the best, for its pronouns."""
    if index.size <= _SHORT_CONTEXT_BYTES:
        return " ".join(segment.text for segment in index.segments)
    kept, size = list[int](), 0
    for number in [*chosen, max(chosen[0] - 1, 0)] if chosen else range(3):
        fits = number < len(index.sizes) and size + index.sizes[number] <= _PREMISE_BYTES
        if number not in kept and (fits or not kept):
            kept.append(number)
            size += index.sizes[number]
    return " ".join(index.segments[number].text for number in sorted(kept))
