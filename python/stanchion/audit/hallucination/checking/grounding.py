"""What words alone show about each term of a response, against the context."""

import re
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from stanchion._arrays import FloatArray, Floats, Labels
from stanchion.audit.hallucination.checking.clashes import Layout, misplacements, reversals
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
    "context is long": -1,
}
_CITATION = re.compile(
    r"\[\^?\d{1,2}(?:, ?\d{1,2})*\]|\b(?:ref: )?(?:passages?|sources?|documents?|steps?) #?\d{1,2}"
    r"(?:(?:, ?| and |, and | & )\d{1,2})*\b",
    re.IGNORECASE,
)
_PREMISE_BYTES, _SHORT_CONTEXT_BYTES = 480, 320
_SHORT_BYTES = 700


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
    terms = [term for sentence in sentences for term in sentence.terms]
    holds, runs = index.holds(terms), _Runs([len(sentence.terms) for sentence in sentences])
    asks, chosen = index.holds(question), []
    for sentence, rows in zip(sentences, runs.slices, strict=True):
        # "90 days" belongs where the question's words are.
        sought = np.vstack([holds[rows], asks]) if is_terse(sentence) else holds[rows]
        chosen.append(covering(sought, 8) or covering(asks, 1))
    best = [own[0] if own else None for own in chosen]
    asked = {term.key for term in question}
    columns, merits = _features(sentences, runs, asked, index, holds, best)
    features = np.empty((len(terms), len(FEATURES)), np.float32)
    for column, name in enumerate(FEATURES):
        features[:, column] = columns[name]
    # The first column stands for none, and wins where no segment has any merit.
    candidates = [None, *index.segments]
    evidence = [candidates[k] for k in np.hstack([np.zeros((len(terms), 1)), merits]).argmax(1)]
    premises = [_premise(index, own) for own in chosen]
    return Grounding(features, premises, [evidence[rows] for rows in runs.slices])


def is_terse(sentence: Sentence) -> bool:
    """Whether it means little without the question."""
    return len(sentence.terms) <= 4 and sentence.text.count(" ") <= 4


class _Runs:
    """The sentences of a row of terms. Each method gives a value for every term."""

    def __init__(self, counts: list[int]) -> None:
        self.slices = [slice(*ends) for ends in pairwise([0, *accumulate(counts)])]
        self._starts = np.array([each.start for each in self.slices])
        self._sentence = np.repeat(np.arange(len(counts)), counts)
        self.count = self.spread(counts)
        self._first = self.spread(self._starts)

    def spread(self, by_sentence: Any) -> Any:
        return np.asarray(by_sentence)[self._sentence]

    def total(self, values: Any) -> Any:
        return self.spread(np.add.reduceat(values, self._starts, dtype=float))

    def mean(self, values: Any) -> Any:
        return self.total(values) / self.count

    def most(self, values: Any) -> Any:
        return self.spread(np.maximum.reduceat(values, self._starts))

    def around(self, values: Any, reach: int) -> tuple[Any, Any]:
        """The sum over it and its neighbours in the sentence, and how many those are."""
        sums, places = np.zeros((len(values) + 1, *values.shape[1:])), np.arange(len(values))
        np.cumsum(values, 0, out=sums[1:])
        first = np.maximum(places - reach, self._first)
        last = np.minimum(places + reach + 1, self._first + self.count)
        return sums[last] - sums[first], last - first

    def among(self, values: Any, reach: int) -> Any:
        return np.divide(*self.around(values, reach))


def _features(
    sentences: Sequence[Sentence],
    runs: _Runs,
    asked: set[str],
    index: Index,
    holds: Labels,
    best: list[int | None],
) -> tuple[dict[str, Any], Floats]:
    """The features by name, and for each term how much each segment bears on it."""
    terms = [term for sentence in sentences for term in sentence.terms]
    kinds = np.array([term.kind for term in terms])
    is_number, is_name, is_negation = (kinds == k for k in (Kind.NUMBER, Kind.NAME, Kind.NEGATION))
    is_asked, is_held = np.array([term.key in asked for term in terms]), holds.any(1)
    fields = np.array([segment.is_field for segment in index.segments], bool)
    missing = ~is_held & ~is_asked
    places = runs.spread([-2 if each is None else each for each in best])
    from_best = np.abs(places[:, None] - np.arange(len(index.segments)))
    in_best, near_best = ((holds & (from_best <= reach)).any(1) for reach in (0, 1))
    # How many of the six terms around each one every segment has.
    company, found_around = (runs.around(each, 3)[0] - each for each in (holds, is_held))
    apart = 1 - (company * holds).max(1, initial=0) / np.maximum(found_around, 1)

    layout, compared = Layout(index), []
    misplaced, opposed, is_negative = np.zeros((3, len(terms)))
    for sentence, rows, number in zip(sentences, runs.slices, best, strict=True):
        compared += layout.comparisons(sentence.terms, number)
        if number is not None:
            theirs = index.segments[number].terms
            is_negative[rows] = any(term.kind is Kind.NEGATION for term in theirs)
            opposed[rows] = reversals(sentence.terms, theirs)
            misplaced[rows] = misplacements(sentence.terms, holds[rows], index)
    misplaced *= ~is_asked
    unpaired, replaced, flipped, flipped_in_best, denied, unknown, stated = np.array(compared).T
    alike = runs.total(in_best & ~is_negation) / np.maximum(runs.total(~is_negation), 1)
    clash = alike * (runs.most(flipped_in_best) > 0) * (is_negative != runs.most(is_negation))
    unstated = np.maximum(denied, unknown)

    columns = {
        "missing": missing,
        "missing, with its relatives": missing & [t.key[:5] not in index.beginnings for t in terms],
        "in the question": is_asked,
        "is a number": is_number,
        "is a name": is_name + (kinds == Kind.OPENING) / 2,
        "is a negation": is_negation,
        "is negated": [term.negated for term in terms],
        "not in the best segment": ~in_best,
        "not near the best segment": ~near_best,
        "apart from its neighbours": apart * (found_around > 0),
        "beside neither neighbour": unpaired,
        "another stands in its place": replaced,
        "negated on one side only": flipped,
        "negated on one side, in the best segment": flipped_in_best,
        "denied by a field": denied,
        "unknown to a field": unknown,
        "stated by a field": stated,
        "missing among 3": runs.among(missing, 1),
        "missing among 7": runs.among(missing, 3),
        "missing among 15": runs.among(missing, 7),
        "unpaired among 7": runs.among(unpaired, 3),
        "flipped among 5": runs.among(flipped_in_best, 2),
        "sentence: share missing": runs.mean(missing),
        "sentence: numbers missing": runs.total(missing & is_number),
        "sentence: names missing": runs.total(missing & is_name),
        "sentence: not in the best segment": 1 - runs.mean(in_best),
        "sentence: not near the best segment": 1 - runs.mean(near_best),
        "sentence: unpaired": runs.mean(unpaired),
        "sentence: denied or unknown": runs.most(unstated),
        "sentence: clashes with the best segment": clash,
        "only in fields that deny it or lack it": (denied + unknown) * ~(holds & ~fields).any(1),
        "given to something else": misplaced,
        "sentence: given to something else": runs.most(misplaced),
        "sentence: terms missing": runs.total(missing),
        "reversed": opposed,
        "sentence: reversed": runs.most(opposed),
        "sentence: terms": runs.count,
        "sentence: leads on": runs.spread([s.text.rstrip("*").endswith(":") for s in sentences]),
        "window: share missing": missing.mean(),
        "context has fields": fields.any(),
        # A short context leaves less room for a word that it lacks to follow from it.
        "context is long": index.size > _SHORT_BYTES,
    }
    in_fields = 4 * (holds & fields) * unstated[:, None]
    return columns, company + holds / 2 + in_fields + 1.25 * (from_best == 0)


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
