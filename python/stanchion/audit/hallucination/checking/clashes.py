"""Signs that a context has a term, but says something else of it."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from stanchion._arrays import Floats, Labels
from stanchion.audit.hallucination.checking.index import Index, rarities
from stanchion.audit.hallucination.checking.terms import Kind, Term

_REACH = 2  # terms, within which two count as near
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
    found = np.zeros(len(terms))
    facts = [k for k, term in enumerate(terms) if term.kind in _RIVALS and index.places(term)]
    if not facts:
        return found
    keys, weights = {term.key for term in terms}, rarities(holds)
    total, own = weights.sum(), holds[facts]
    rests = weights @ holds / total - own * weights[facts, None] / total
    for k, has, rest in zip(facts, own, rests, strict=True):
        if rest[has].max() == (most := rest.max()):
            continue
        # Several fields of one record fit its name alike, and only one of them has the rival.
        fitting = np.flatnonzero(rest == most).tolist()
        others = (other for number in fitting for other in index.segments[number].terms)
        if any(o.kind in _RIVALS[terms[k].kind] and o.key not in keys for o in others):
            # A summary joins sentences, so the fit must be nearly whole to count.
            whole = most / max(weights @ holds.any(1) / total - weights[k] / total, 1e-9)
            found[k] = (most - rest[has].max()) * whole**4
    return found


class Layout:
    """A context's terms in one row, with a gap after each segment.

    A set of places in that row is the bits of an integer, so a shift finds all their neighbours.
    """

    def __init__(self, index: Index) -> None:
        self._index = index
        self._starts = [0, *accumulate(len(each.terms) + _REACH for each in index.segments)]
        self._negated = self._fields = self._unknown = 0
        kinds = dict.fromkeys(Kind, 0)
        for number, segment in enumerate(index.segments):
            self._fields |= segment.is_field and self._of_segment(number)
            self._unknown |= segment.is_unknown and self._of_segment(number)
            for place, term in enumerate(segment.terms, self._starts[number]):
                if term.kind:
                    kinds[term.kind] |= 1 << place
                if term.negated:
                    self._negated |= 1 << place
        self._rivals = {kind: sum(kinds[each] for each in own) for kind, own in _RIVALS.items()}

    def comparisons(self, terms: Sequence[Term], best: int | None) -> list[tuple[float, ...]]:
        """For each term of a sentence: the share of its neighbours that are never near it, its
        `_replacements`, and its `_polarity`."""
        places = [
            sum({1 << self._starts[number] + place for number, place in self._index.places(term)})
            for term in terms
        ]
        near = [each << 1 | each << 2 | each >> 1 | each >> 2 for each in places]
        paired = [False, *(bool(a & b) for a, b in zip(near, places[1:], strict=False)), False]
        in_best = 0 if best is None else self._of_segment(best)
        return [
            (
                (1 - sum(sides) / 2) * (len(terms) > 1),
                self._replacements(k, term, places, near[k]),
                *self._polarity(term, places[k], in_best),
            )
            for k, (term, sides) in enumerate(zip(terms, pairwise(paired), strict=True))
        ]

    def _of_segment(self, number: int) -> int:
        return (1 << self._starts[number + 1]) - (1 << self._starts[number])

    def _replacements(self, k: int, term: Term, places: list[int], near: int) -> int:
        """How many of its neighbours stand beside another name or number, and never beside it."""
        if not (rivals := self._rivals.get(term.kind, 0) & ~places[k]):
            return 0
        return sum(
            bool(places[other] << _REACH + k - other & rivals << _REACH)
            for other in range(max(k - _REACH, 0), min(k + _REACH + 1, len(places)))
            if other != k and not places[other] & near
        )

    def _polarity(self, term: Term, places: int, in_best: int) -> tuple[float, ...]:
        """The shares of its places that are flipped, also in the best segment and among fields,
        and of its fields that have no value; and whether one states it."""
        if term.kind is Kind.NEGATION or not places:
            return 0, 0, 0, 0, 0
        flipped = places & ~self._unknown & (~self._negated if term.negated else self._negated)
        fields = places & self._fields
        return (
            _share(flipped, places),
            _share(flipped, places & in_best),
            _share(flipped, fields),
            _share(self._unknown, fields),
            bool(fields & ~flipped & ~self._unknown),
        )


def _share(part: int, whole: int) -> float:
    return whole and (part & whole).bit_count() / whole.bit_count()
