"""From a response and its evidence to a verdict on each sentence."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from statistics import mode
from typing import Any, Literal

import numpy as np

from stanchion._arrays import Floats, Labels
from stanchion.audit.hallucination.checking import languages, terms
from stanchion.audit.hallucination.checking.heads import Heads, bounds, pooled, shipped, smoothed
from stanchion.audit.hallucination.checking.kinds import ResponseKind
from stanchion.audit.hallucination.checking.measuring import (
    Case,
    Measured,
    Models,
    measure,
    measure_all,
)
from stanchion.audit.hallucination.checking.passages import Segment
from stanchion.common.lm.messages import without_thoughts

NO_VERDICT = 0.5
CONTRADICTED = 0.95  # the least risk of a sentence that all samples contradict
_UNMEASURED_SPREAD = 0.3  # around NO_VERDICT, in a language other than English
_MOSTLY = 0.7


@dataclass(frozen=True)
class Span:
    """Wrong or unsupported words, as `response[start:end]`."""

    start: int
    end: int


@dataclass(frozen=True)
class Evidence:
    """The place that bears most on a sentence.

    Attributes:
        index: Which sample, or which passage of the context; 0 if the context is one text.
        start, end: In the characters of that sample or passage.
        text: What stands there.
    """

    source: Literal["context", "samples"]
    index: int
    start: int
    end: int
    text: str


@dataclass(frozen=True)
class Sentence:
    """`response[start:end]`. It has no `evidence` if it states nothing, or nothing bears on it."""

    start: int
    end: int
    risk: float
    evidence: Evidence | None


@dataclass(frozen=True, kw_only=True)
class Verdict:
    risk: float
    kind: ResponseKind
    sentences: tuple[Sentence, ...]
    spans: tuple[Span, ...]
    samples_contradict: bool
    language_measured: bool


class Checker:
    """Threads may share it."""

    def __init__(self, *, fast: bool, device: Any = None) -> None:
        self._models = None if fast else Models(device)
        self._tier = "fast" if fast else "default"
        self.identity = f"{self._tier} {shipped(self._tier).digest()}"
        languages.identifier()  # now, so that the first answer is not slow

    def load(self) -> None:
        """The models are otherwise loaded when they are first needed."""
        if self._models:
            self._models.load()

    def check(self, case: Case) -> Verdict:
        return self.check_all([case])[0]

    def check_all(self, cases: Sequence[Case]) -> list[Verdict]:
        # The models know English alone, and words can be counted in any language.
        are_english = [*map(in_english, cases)]
        measured = iter(measure_all([*compress(cases, are_english)], self._models))
        return [
            judged(case, next(measured), shipped(self._tier))
            if is_english
            else judged(case, measure(case, None), shipped("fast"), is_english=False)
            for case, is_english in zip(cases, are_english, strict=True)
        ]


def in_english(case: Case) -> bool:
    """A record's names for its fields say nothing of the language."""
    answer = without_thoughts(case.response)
    prose = [passage[:300] for passage in case.passages if passage.strip()[:1] not in "{["]
    evidence = "".join(prose[:1] or map(without_thoughts, case.samples[:1]))
    texts = [f"{case.question[-150:]} {answer[:250]}", *[evidence] * (len(evidence.encode()) > 20)]
    return all(map(languages.is_english, texts))


def judged(case: Case, measured: Measured, heads: Heads, is_english: bool = True) -> Verdict:
    claims = measured.claims
    risks, is_contradicted = np.zeros(len(claims)), contradicted(measured)
    risk = NO_VERDICT + (CONTRADICTED - NO_VERDICT) * measured.refusing
    evidence: list[Evidence | None] = [None] * len(claims)
    marked = np.zeros(sum(len(claim.terms) for claim in claims), bool)
    if measured.term_features is not None:
        risks, marked, evidence = _against_context(case, measured, heads)
    if measured.agreement is not None:
        doubts, clashing = heads.sample_risks(measured), _contradicting(measured).mean(1)
        if case.passages:
            # Samples take different things from one context, and so say less. Long ones must clash.
            doubts *= clashing if len(claims) > 1 else doubts
        doubts = np.maximum(doubts, CONTRADICTED * np.maximum(clashing**2, is_contradicted))
        for k in np.flatnonzero(
            (doubts > risks) & ((doubts >= 0.5) | (not case.passages))
        ).tolist():
            evidence[k] = _among_samples(case, measured, k, doubts[k] >= 0.5)
        pairs = zip(claims, measured.agreement.lacking, doubts >= 0.5, strict=True)
        marked |= np.concatenate([_disputed(claim, lacking) & on for claim, lacking, on in pairs])
        # Samples that agree never lower a risk, since a model can be wrong every time.
        risks = 1 - (1 - risks) * (1 - doubts)
    if claims:
        risk = pooled(risks, heads.arrays["power"][0])

    def stated(value: float) -> float:
        spread = 1 if is_english else _UNMEASURED_SPREAD
        return round(float(NO_VERDICT + (value - NO_VERDICT) * spread), 6)

    found = {c.start: (stated(r), e) for c, r, e in zip(claims, risks, evidence, strict=True)}
    unchecked = (0.0 if claims else stated(risk), None)
    return Verdict(
        risk=stated(risk),
        kind=measured.kind,
        sentences=tuple(
            Sentence(s.start, s.end, *found.get(s.start, unchecked)) for s in measured.sentences
        ),
        spans=_spans(claims, marked),
        samples_contradict=bool(is_contradicted.any()),
        language_measured=is_english,
    )


def contradicted(measured: Measured) -> Labels:
    """For each claim, whether every sample that answers says otherwise, and most do answer."""
    if measured.agreement is None:
        return np.zeros(len(measured.claims), bool)
    answers = np.array([each is not None for each in measured.agreement.nearest[0]])
    return np.asarray(_contradicting(measured)[:, answers].all(1) & (answers.mean() > 0.5))


def _contradicting(measured: Measured) -> Labels:
    """By claim and sample. Entailment sees synonyms and opposites, for the samples that it read."""
    assert measured.agreement is not None
    against, coverage = measured.agreement.contradicting.copy(), measured.agreement.coverage
    if (logs := measured.sample_inferences) is not None:
        read, (opposed, entailed, _) = logs.shape[1], np.exp(logs).transpose(2, 0, 1)
        against[:, :read] = (against[:, :read] & (entailed < 0.5)) | (opposed > 0.95)
        # If all of those contradict, so do the others that have no more of its terms.
        is_no_nearer = coverage[:, read:] <= coverage[:, :read].max(1, keepdims=True)
        against[:, read:] |= against[:, :read].all(1, keepdims=True) & is_no_nearer
    return against


def _against_context(
    case: Case, measured: Measured, heads: Heads
) -> tuple[Floats, Labels, list[Evidence | None]]:
    claims, by_term = measured.claims, heads.term_risks(measured)
    risks, smooth = heads.context_risks(claims, by_term), smoothed(claims, by_term)
    marked, evidence = smooth >= heads.arrays["span_threshold"][0], []
    for first, count, risk, segments in zip(
        *bounds(claims), risks, measured.term_evidence, strict=True
    ):
        own = by_term[first : first + count]
        if risk >= 0.5:
            # Where one term stands out, its neighbours are only doubted for its sake.
            marked[first : first + count] &= own >= own.max() / 2
            marked[first + own.argmax()] = True
            segment = segments[int(own.argmax())]
        else:
            segment = segments[(ids := [*map(id, segments)]).index(mode(ids))]
        evidence.append(_evidence("context", case.passages, segment))
    return risks, marked, evidence


def _among_samples(case: Case, measured: Measured, k: int, is_doubted: bool) -> Evidence | None:
    agreement = measured.agreement
    assert agreement is not None
    nearest = agreement.nearest[k]
    merits = agreement.coverage[k] + [each is not None for each in nearest]
    merits += 2 * is_doubted * agreement.contradicting[k]
    return _evidence("samples", case.samples, nearest[merits.argmax()])


def _evidence(
    source: Literal["context", "samples"], texts: tuple[str, ...], segment: Segment | None
) -> Evidence | None:
    if segment is None:
        return None
    number, start, end = segment[:3]
    return Evidence(source, number, start, end, texts[number][start:end])


def _disputed(claim: terms.Sentence, lacking: Floats) -> Labels:
    """The names and numbers that most samples lack; failing those, the terms that most lack."""
    is_fact = np.array([term.kind is not terms.Kind.WORD for term in claim.terms])
    if (facts := is_fact & (lacking >= _MOSTLY)).any():
        return np.asarray(facts)
    return np.asarray(lacking >= min(lacking.max(), _MOSTLY))


def _spans(claims: list[terms.Sentence], marked: Labels) -> tuple[Span, ...]:
    """Marked terms that follow each other in a sentence are joined, with the words between them."""
    spans, flags = list[Span](), iter(marked)
    for claim in claims:
        is_open = False
        for term, is_marked in zip(claim.terms, flags, strict=False):
            if is_marked:
                spans.append(Span(spans.pop().start if is_open else term.start, term.end))
            is_open = is_marked
    return tuple(spans)
