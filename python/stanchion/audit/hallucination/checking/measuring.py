"""Everything that is measured of a response, before any fitted head judges it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from stanchion._arrays import Floats
from stanchion.audit.hallucination.checking import grounding
from stanchion.audit.hallucination.checking.agreement import Agreement, agree
from stanchion.audit.hallucination.checking.index import Index
from stanchion.audit.hallucination.checking.kinds import ResponseKind, kind_of, states_no_fact
from stanchion.audit.hallucination.checking.passages import Segment, segments_of
from stanchion.audit.hallucination.checking.terms import (
    Sentence,
    Span,
    Term,
    sentences_of,
    terms_of,
)
from stanchion.common.lm.messages import answer_span, without_thoughts

if TYPE_CHECKING:
    from stanchion.audit.hallucination.checking.entailment import Entailment
    from stanchion.audit.hallucination.checking.reader import Reader

READER = "HuggingFaceTB/SmolLM2-135M-Instruct"
NLI_MODEL = "cross-encoder/nli-deberta-v3-xsmall"
NLI_LABELS = ("contradiction", "entailment", "neutral")

# In bytes, which bound the tokens in any script. The heads were fitted on texts of such sizes.
_ANSWER_WINDOW, _CONTEXT_WINDOW = 2000, 7000
_LONGEST_QUESTION = 400  # characters; of a longer one, the end is read
_SAMPLES_INFERRED = 8


@dataclass(frozen=True)
class Case:
    question: str
    response: str
    passages: tuple[str, ...] = ()
    samples: tuple[str, ...] = ()
    # What a server marked as a refusal: samples by their numbers, and the response.
    declined: frozenset[int] = frozenset()
    is_declined: bool = False
    skipped: frozenset[tuple[int, int]] = frozenset()  # segments, by passage and start


@dataclass(frozen=True)
class Measured:
    """`claims` are the sentences that state something. Arrays have a row for each, or for each of
    their terms."""

    kind: ResponseKind
    sentences: list[Sentence]
    claims: list[Sentence]
    refusing: float = 0.0  # for a refusal, the share of the samples that refuse too
    term_features: Floats | None = None
    term_evidence: Sequence[Sequence[Segment | None]] = ()
    reader_states: Floats | None = None
    nli_states: Floats | None = None
    context_inferences: Floats | None = None  # log-probabilities of NLI_LABELS
    agreement: Agreement | None = None
    sample_inferences: Floats | None = None  # likewise, for each of the first samples


class Models:
    """Each is loaded when it is first needed, and detectors share them."""

    def __init__(self, device: Any = None) -> None:
        self._device = device

    def load(self) -> None:
        _reader(self._device), _entailment(self._device)

    def read(self, prompt: str, text: str, terms: Sequence[Span]) -> Floats:
        return _reader(self._device).read(prompt, text, terms)

    def infer(
        self, pairs: Sequence[tuple[str, str]], terms: Sequence[Sequence[Span]] = ()
    ) -> tuple[Floats, Floats]:
        """For each premise and claim the log-probabilities of NLI_LABELS, and its terms' states."""
        from stanchion.audit.hallucination.checking.reader import by_term

        found = _entailment(self._device).infer(pairs, cut=True)
        logs = [[each.log_probabilities[label] for label in NLI_LABELS] for each in found]
        states = [
            by_term(each.states, each.spans, own) for each, own in zip(found, terms, strict=False)
        ]
        return np.reshape(logs, (-1, 3)), np.vstack(states or [np.empty((0, 0))])


@lru_cache(maxsize=1)
def _reader(device: Any) -> "Reader":
    from stanchion.audit.hallucination.checking.reader import Reader

    return Reader(READER, device)


@lru_cache(maxsize=1)
def _entailment(device: Any) -> "Entailment":
    from stanchion.audit.hallucination.checking.entailment import Entailment

    return Entailment(NLI_MODEL, device, "float32")


class _Asked(NamedTuple):
    """What a response asks of the entailment model, and how to take the answers in."""

    pairs: list[tuple[str, str]]
    terms: list[list[Span]]
    taken: Callable[[Floats, Floats], dict[str, Any]]


_NOTHING = _Asked([], [], lambda *_: {})


def measure(case: Case, models: Models | None) -> Measured:
    """Without `models`, by words alone."""
    return measure_all([case], models)[0]


def measure_all(cases: Sequence[Case], models: Models | None) -> list[Measured]:
    """The cases share the entailment model's batches."""
    found = [*map(_claims_of, cases)]
    for against, evidence in ((_against_context, "passages"), (_against_samples, "samples")):
        asked: dict[int, _Asked] = {}
        for k, case in enumerate(cases):
            if found[k].claims and getattr(case, evidence):
                fields, asked[k] = against(case, found[k].claims, models)
                found[k] = replace(found[k], **fields)
        if models and asked:
            pairs = [pair for each in asked.values() for pair in each.pairs]
            logs, states = models.infer(pairs, [t for each in asked.values() for t in each.terms])
            for k, each in asked.items():
                own_logs, logs = np.split(logs, [len(each.pairs)])
                own_states, states = np.split(states, [sum(map(len, each.terms))])
                found[k] = replace(found[k], **each.taken(own_logs, own_states))
    return found


def _claims_of(case: Case) -> Measured:
    start, end = answer_span(case.response)
    question = case.question[-_LONGEST_QUESTION:]
    kind = "refusal" if case.is_declined else kind_of(case.response[start:end], question)
    if kind == "refusal":
        refusing = [not each.segments for each in _sample_indices(case, question)]
        return Measured(kind, sentences_of(case.response, start, end), [], fmean(refusing or [0]))
    if kind != "answer":
        return Measured(kind, [], [])
    sentences = sentences_of(case.response, start, end)
    uncited = [each for each in map(grounding.without_citations, sentences) if each.terms]
    stating = uncited or sentences  # a whole answer may be "Step 2"
    claims = [each for each in stating if each.terms and not states_no_fact(each, question)]
    return Measured(kind, sentences, claims)


def _against_context(
    case: Case, claims: list[Sentence], models: Models | None
) -> tuple[dict[str, Any], _Asked]:
    question = case.question[-_LONGEST_QUESTION:]
    segments = [each for each in segments_of(case.passages) if each[:2] not in case.skipped]
    whole, asked = Index(segments), terms_of(question)
    features, evidence, premises, states = [], [], [], []
    for window in _windows(claims):
        index = whole.narrowed([*window, Sentence(0, 0, question, asked)], _CONTEXT_WINDOW)
        found = grounding.ground(window, asked, index)
        features.append(found.features)
        evidence += found.evidence
        premises += found.premises
        if models:
            first, context = window[0].start, _joined(index.segments)
            text = case.response[first : window[-1].end]
            spans = _spans([term for claim in window for term in claim.terms], -first)
            states.append(models.read(f"{context}\n\n{question}", text, spans))
    measured = {"term_features": np.vstack(features), "term_evidence": evidence}
    if not models:
        return measured, _NOTHING
    texts = [_as_claim(claim, question) for claim in claims]
    terms = [_spans(c.terms, len(text) - c.end) for c, text in zip(claims, texts, strict=True)]
    return measured | {"reader_states": np.vstack(states)}, _Asked(
        [*zip(premises, texts, strict=True)],
        terms,
        lambda logs, nli_states: {"context_inferences": logs, "nli_states": nli_states},
    )


def _against_samples(
    case: Case, claims: list[Sentence], models: Models | None
) -> tuple[dict[str, Any], _Asked]:
    question = case.question[-_LONGEST_QUESTION:]
    indices = _sample_indices(case, question)
    found = agree(claims, terms_of(question), indices)
    if not models:
        return {"agreement": found}, _NOTHING
    pairs = {
        (row, column): _as_pair(segment, claim, question)
        for row, (claim, nearest) in enumerate(zip(claims, found.nearest, strict=True))
        for column, segment in enumerate(nearest[:_SAMPLES_INFERRED])
        if segment is not None
    }

    def taken(inferred: Floats, _: Floats) -> dict[str, Any]:
        logs = np.full((len(claims), min(len(indices), _SAMPLES_INFERRED), 3), [-10.0, -10.0, 0.0])
        for place, each in zip(pairs, inferred, strict=True):
            logs[place] = each
        return {"sample_inferences": logs}

    return {"agreement": found}, _Asked([*pairs.values()], [], taken)


def _sample_indices(case: Case, question: str) -> list[Index]:
    """Empty samples are left out, and those that give no answer have no segments."""
    indices = []
    for number, sample in enumerate(case.samples):
        if answer := without_thoughts(sample):
            is_answer = number not in case.declined and kind_of(answer, question) == "answer"
            sentences = sentences_of(sample, *answer_span(sample)) if is_answer else []
            indices.append(Index([Segment(number, *sentence) for sentence in sentences]))
    return indices


def _windows(claims: Sequence[Sentence]) -> Iterator[list[Sentence]]:
    window, size = list[Sentence](), 0
    for claim in claims:
        size += len(claim.text.encode()) + (claim.start - window[-1].end if window else 0)
        if window and size > _ANSWER_WINDOW:
            yield window
            window, size = [], len(claim.text.encode())
        window.append(claim)
    yield window


def _joined(segments: Sequence[Segment]) -> str:
    return "".join(("\n" if each.is_field else " ") + each.text for each in segments).strip()


def _spans(terms: Sequence[Term], shift: int) -> list[Span]:
    return [(term.start + shift, term.end + shift) for term in terms]


def _as_claim(claim: Sentence, question: str) -> str:
    return f"{question} {claim.text}" if grounding.is_terse(claim) else claim.text


def _as_pair(segment: Segment, claim: Sentence, question: str) -> tuple[str, str]:
    is_terse = grounding.is_terse(claim) or grounding.is_terse(Sentence(*segment[1:5]))
    lead = f"{question} " * is_terse
    return lead + segment.text, lead + claim.text
