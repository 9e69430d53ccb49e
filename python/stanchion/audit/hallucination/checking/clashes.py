"""Signs that a context has a term, but says something else of it."""

from collections.abc import Sequence

import numpy as np

from stanchion._arrays import Floats, Labels
from stanchion.audit.hallucination.checking.index import Index, rarities
from stanchion.audit.hallucination.checking.terms import Kind, Term

_NAMES = (Kind.NAME, Kind.OPENING)
_RIVALS = {Kind.NUMBER: (Kind.NUMBER,), **dict.fromkeys(_NAMES, _NAMES)}


def reversals(terms: Sequence[Term], theirs: Sequence[Term]) -> Floats:
    """For a term right after a negation that only one side has: 1, plus its matching neighbours."""
    found, keys = np.zeros(len(terms)), [term.key for term in theirs]
    if "not" in keys or any(term.key == "not" for term in terms):
        ours, others = _after_negations(terms), _after_negations(theirs)
        for k, is_after, near in ours:
            twins = [(j, after, beside) for j, after, beside in others if keys[j] == terms[k].key]
            if twins and all(
                not terms[k].negated if after else is_after and not theirs[j].negated
                for j, after, _ in twins
            ):
                found[k] = 1 + max(len(near & beside) for _, _, beside in twins)
    return found


def _after_negations(terms: Sequence[Term]) -> list[tuple[int, bool, set[str]]]:
    """Of the other terms: each one's place, whether it follows one, and its two neighbours."""
    kept = [k for k, term in enumerate(terms) if term.kind is not Kind.NEGATION]
    keys = ["^", *(terms[k].key for k in kept), "$"]
    return [
        (k, terms[k].negated and terms[k - 1].kind is Kind.NEGATION, {keys[n], keys[n + 2]})
        for n, k in enumerate(kept)
    ]


def misplacements(terms: Sequence[Term], holds: Labels, index: Index) -> Floats:
    """For a name or number: how much better the rest fits a segment with another in its place."""
    found, weights = np.zeros(len(terms)), rarities(holds)
    keys, scores = {term.key for term in terms}, weights @ holds / weights.sum()
    for k, term in enumerate(terms):
        if term.kind in _RIVALS and holds[k].any():
            rest = scores - holds[k] * weights[k] / weights.sum()
            others = index.segments[best := int(rest.argmax())].terms
            if not holds[k, best] and any(
                o.kind in _RIVALS[term.kind] and o.key not in keys for o in others
            ):
                # A summary joins sentences, so the fit must be nearly whole to count.
                whole = rest[best] / max(1 - weights[k] / weights.sum(), 1e-9)
                found[k] = (rest[best] - rest[holds[k]].max()) * whole**4
    return found


def are_near(first: list[tuple[int, int]], second: list[tuple[int, int]]) -> bool:
    """Whether the two stand within two terms of each other somewhere."""
    places = set(second)
    return any(
        (number, place + step) in places for number, place in first for step in (1, 2, -1, -2)
    )


def polarity_of(
    term: Term, places: list[tuple[int, int]], index: Index, best: list[int]
) -> tuple[float, ...]:
    """The shares of its occurrences that are flipped, also in the best segment and among fields,
    and of its fields that have no value; and whether one states it."""
    everywhere, in_best, in_fields, unknown = [], [], [], []
    for number, place in places:
        segment = index.segments[number]
        flipped = segment.terms[place].negated != term.negated and not segment.is_unknown
        everywhere.append(flipped)
        if number in best:
            in_best.append(flipped)
        if segment.is_field:
            in_fields.append(flipped)
            unknown.append(segment.is_unknown)
    shares = [sum(each) / (len(each) or 1) for each in (everywhere, in_best, in_fields, unknown)]
    return *shares, sum(in_fields) + sum(unknown) < len(unknown)


def replacements(
    k: int, terms: Sequence[Term], places: list[list[tuple[int, int]]], index: Index
) -> int:
    """How many of its neighbours the context puts beside another name or number, and not it."""
    if (rivals := _RIVALS.get(terms[k].kind)) is None:
        return 0
    own, count = set(places[k]), 0
    for step in (-2, -1, 1, 2):
        if 0 <= k + step < len(terms) and not are_near(places[k + step], places[k]):
            count += any(
                0 <= place - step < len(others := index.segments[number].terms)
                and others[place - step].kind in rivals
                and (number, place - step) not in own
                for number, place in places[k + step]
            )
    return count
