"""What the detector returns for one question."""

from dataclasses import dataclass

# Every signal rises with the risk that the answer is wrong.
SIGNALS = (
    "avg_wd",
    "eigen_wd",
    "response_wd",
    "eigen_score",
    "token_entropy",
    "lexical_distance",
    "semantic_entropy",
    "distinct_answers",
    "answer_length",
)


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
    """The signals for one answer. For each, higher means less trustworthy.

    Attributes:
        response: The answer scored: the one given; else the model's greedy answer; or, if only
            samples were given, the one closest to the others.
        samples: The answers compared, empty ones included.
        avg_wd: The mean W2 distance between two samples.
        eigen_wd: The spectral complexity of those distances. Compare its logarithm.
        response_wd: The mean W2 distance from the response to a sample; None if it is empty.
        eigen_score: EigenScore of the samples' last tokens.
        token_entropy: The samples' mean negative log-likelihood per token; white box only.
        lexical_distance: One minus the samples' mean pairwise ROUGE-L.
        semantic_entropy: The entropy of the samples' meanings; needs an NLI model.
        distinct_answers: How many samples differ in their words.
        answer_length: The words in the response.
        words: The response, split at white space.
        empty_samples: How many samples were empty, and so left out of all signals.
        truncated_samples: How many samples were still going at `max_tokens`.
        response_truncated: Whether the response was.
        p_wrong: The probability that the response is wrong; needs a calibration.
        flagged: Whether to withhold the response; needs a calibration and an error rate.
    """

    response: str
    samples: tuple[str, ...]
    avg_wd: float
    eigen_wd: float
    response_wd: float | None
    eigen_score: float
    token_entropy: float | None
    lexical_distance: float
    semantic_entropy: float | None
    distinct_answers: int
    answer_length: int
    words: tuple[Word, ...]
    empty_samples: int
    truncated_samples: int
    response_truncated: bool
    p_wrong: float | None = None
    flagged: bool | None = None
