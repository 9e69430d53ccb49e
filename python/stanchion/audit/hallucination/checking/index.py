"""Finding the segments of evidence that bear on a sentence."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import reduce
from itertools import islice, takewhile

import numpy as np

from stanchion._arrays import Floats, Labels
from stanchion.audit.hallucination.checking.passages import Segment
from stanchion.audit.hallucination.checking.terms import (
    Sentence,
    Term,
)

_FEW, _CANDIDATES = 400, 8  # segments
_LEAST_GAIN = 0.45  # of a further segment: a term that at most four have


class Index:
    """Where each term occurs among some segments."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = segments
        self.sizes = np.array([len(segment.text.encode()) + 1 for segment in segments], int)
        self.size = int(self.sizes.sum())
        self._holders: dict[tuple[str, tuple[str, ...]], set[int]] = {}
        self._exact: dict[str, list[tuple[int, int]]] = defaultdict(list)
        self._loose: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for number, segment in enumerate(segments):
            for place, term in enumerate(segment.terms):
                self._exact[term.key].append((number, place))
                for other in term.also:
                    (self._exact if other[:1] == "=" else self._loose)[other].append(
                        (number, place)
                    )
        self.beginnings = {key[:5] for key in self._exact if key[0] not in "#="}

    def places(self, term: Term) -> list[tuple[int, int]]:
        """Each as a segment's number, and a place among its terms."""
        found = self._exact.get(term.key, []) + self._loose.get(term.key, [])
        for other in term.also:
            found += self._exact.get(other, [])
        return found

    def holds(self, terms: Sequence[Term]) -> Labels:
        """For each term, which segments have it."""
        width = len(self.segments)
        found = np.zeros((len(terms), width), bool)
        found.put([k * width + n for k, t in enumerate(terms) for n, _ in self.places(t)], True)
        return found

    def narrowed(self, sentences: Sequence[Sentence], budget: int) -> "Index":
        """The segments that bear most on these sentences, with their neighbours, up to a size."""
        if self.size <= budget:
            return self
        if len(self.segments) <= _FEW:
            return self._best(sentences, budget)
        found = {k + step for s in sentences for k in self._candidates(s) for step in (-1, 0, 1)}
        kept = [k for k in sorted(found | {0}) if 0 <= k < len(self.segments)]
        return Index([self.segments[k] for k in kept])._best(sentences, budget)

    def _candidates(self, sentence: Sentence) -> set[int]:
        """A few segments, found without a look at the others, so that time grows linearly."""
        for term in sentence.terms:
            if (term.key, term.also) not in self._holders:
                self._holders[term.key, term.also] = {number for number, _ in self.places(term)}
        holders = sorted(
            filter(None, (self._holders[t.key, t.also] for t in sentence.terms)), key=len
        )
        scores = Counter[int]()
        for each in takewhile(lambda each: len(each) <= _FEW, holders):
            scores.update(dict.fromkeys(each, _FEW // len(each)))
        found = {number for number, _ in scores.most_common(_CANDIDATES)}
        for first in range(min(3, len(holders))):  # the rarest terms may be the wrong ones
            start = set(islice(holders[first], 10 * _FEW))
            common = reduce(lambda kept, each: kept & each or kept, holders[first + 1 :], start)
            found.update(islice(common, _CANDIDATES))
        return found

    def _best(self, sentences: Sequence[Sentence], budget: int) -> "Index":
        merits = np.zeros(len(self.segments))
        for sentence in sentences:
            holds = self.holds(sentence.terms)
            scores = rarities(holds) @ holds
            merits = np.maximum(merits, scores / (scores.max() or 1) / 2)
            for rank, number in enumerate(covering(holds, 3)):
                merits[number] = max(merits[number], 1 - rank / 10)
        around = np.pad(merits, 1)
        merits = np.maximum(merits, 0.6 * np.maximum(around[2:], around[:-2]))
        order = np.argsort(-merits, kind="stable")
        chosen = np.sort(order[self.sizes[order].cumsum() <= budget])
        return Index([self.segments[number] for number in chosen])


def rarities(holds: Labels) -> Floats:
    """A term that few segments have says more about where a sentence belongs."""
    return np.asarray(1 / np.sqrt(np.maximum(holds.sum(1), 1)))


def covering(holds: Labels, most: int) -> list[int]:
    """The segment with the most of the terms, then that with the most of the others, and so on."""
    weights, chosen, least = rarities(holds), list[int](), 0.0
    while len(chosen) < most and holds.size:
        gains = weights @ holds
        if gains[best := int(gains.argmax())] <= least:
            break
        chosen.append(best)
        weights[holds[:, best]], least = 0, _LEAST_GAIN
    return chosen
