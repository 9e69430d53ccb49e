"""What the detector finds."""

from dataclasses import dataclass

from stanchion.audit.hallucination.checking.checker import NO_VERDICT, Sentence, Span
from stanchion.audit.hallucination.checking.kinds import ResponseKind


@dataclass(frozen=True)
class Word:
    """A word of the answer.

    `disagreement` runs from 0, where every sample has the same word in the same sense, to 1, where
    all of them answer it with something as far away as an unrelated word.
    """

    text: str
    disagreement: float


@dataclass(frozen=True, kw_only=True)
class Detection:
    """The verdict on one answer, and its signals. For each, higher means less trustworthy.

    A signal is None if the row lacks what it needs, such as samples or a model to read them.

    Attributes:
        response: The answer scored: the one given; else the model's greedy answer; or, if only
            samples were given, the one closest to the others.
        risk: From 0 to 1, that something in the response is wrong or unsupported. It is 0.5 or
            more if the response states nothing that can be checked.
        kind: "answer", "refusal", "tool call" or "empty".
        sentences: Each with its own risk and its evidence.
        spans: The words that are wrong or unsupported.
        samples_contradict: Whether all samples contradict one of the sentences.
        language_measured: Whether the texts are English. If not, risks stay from 0.35 to 0.65.
        samples: The answers compared, empty ones included.
        avg_wd: The mean W2 distance between two samples.
        eigen_wd: The spectral complexity of those distances. Compare its logarithm.
        response_wd: The mean W2 distance from the response to a sample.
        eigen_score: EigenScore of the samples' last tokens.
        token_entropy: The samples' mean negative log-likelihood per token; white box only.
        lexical_distance: One minus the samples' mean pairwise ROUGE-L.
        semantic_entropy: The entropy of the samples' meanings; needs an NLI model.
        distinct_answers: How many samples differ in their words.
        answer_length: The words in the response.
        words: The response, split at white space, if a model has read the samples.
        empty_samples: How many samples were empty, and so left out of all signals.
        truncated_samples: How many samples were still going at `max_tokens`.
        response_truncated: Whether the response was.
        p_wrong: The probability that the response is wrong; needs a calibration.
        flagged: Whether to withhold the response; needs a calibration and an error rate.
    """

    response: str
    risk: float = NO_VERDICT
    kind: ResponseKind = "answer"
    sentences: tuple[Sentence, ...] = ()
    spans: tuple[Span, ...] = ()
    samples_contradict: bool = False
    language_measured: bool = True
    samples: tuple[str, ...]
    avg_wd: float | None = None
    eigen_wd: float | None = None
    response_wd: float | None = None
    eigen_score: float | None = None
    token_entropy: float | None = None
    lexical_distance: float | None = None
    semantic_entropy: float | None = None
    distinct_answers: int | None = None
    answer_length: int
    words: tuple[Word, ...] = ()
    empty_samples: int
    truncated_samples: int
    response_truncated: bool
    p_wrong: float | None = None
    flagged: bool | None = None
