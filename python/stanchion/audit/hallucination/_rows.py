"""The rows that go into the detector, and the rows that come out."""

import reprlib
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from numbers import Real
from typing import Any

from stanchion.audit.hallucination._scores import MAX_SAMPLES
from stanchion.common.files.fields import (
    Row,
    is_absent,
    key_of,
    plain_name,
    text_of,
    texts_of,
    value_of,
)
from stanchion.common.files.stored import check_version, digest

FORMAT_VERSION = 1
ERROR = "detect_error"
PROVENANCE = "detector"
MAX_CHARACTERS = 4_000_000  # of one row, checked before any is tokenised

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


_SCORED = ("question", "context", "response", "samples")
_GAINED = [field.name for field in fields(Detection) if field.name not in _SCORED]
_ADDED = {*_GAINED, ERROR, PROVENANCE}
# What a report of scored rows reads.
_SHOWN = {
    **dict.fromkeys(["avg_wd", "eigen_wd"], Real),
    **dict.fromkeys(["empty_samples", "truncated_samples", "response_truncated"], Real),
    "words": list,
}


@dataclass(frozen=True)
class Question:
    question: str
    context: str | None
    response: str | None
    samples: list[str] | None

    @classmethod
    def from_row(cls, row: Row) -> "Question":
        question, response = text_of(row, "question"), text_of(row, "response")
        if isinstance(value_of(row, "context"), list | tuple):
            context: str | None = "\n\n".join(texts_of(row, "context") or [])
        else:
            context = text_of(row, "context")
        samples = texts_of(row, "samples") if has_samples(row) else None
        if not question:
            raise ValueError("question must not be empty")
        if samples is not None:
            if len(samples) == 1 and isinstance(cell := value_of(row, "samples"), str):
                raise ValueError(
                    f'samples must be a list of two or more, such as ["a", "b"], '
                    f"got {reprlib.repr(cell)}"
                )
            if len(samples) > MAX_SAMPLES:
                raise ValueError(f"samples must be at most {MAX_SAMPLES}, got {len(samples):,}")
            require_two(sum(map(bool, samples)), len(samples))
        size = sum(len(text or "") for text in [question, context, response, *(samples or [])])
        if size > MAX_CHARACTERS:
            raise ValueError(f"a row must have at most {MAX_CHARACTERS:,} characters, got {size:,}")
        if response is None and samples is None and value_of(row, "correct") is not None:
            warnings.warn(
                "rows have `correct` but no `response`, so that label will be taken as a verdict "
                "on the answer that is generated now",
                stacklevel=1,
            )
        return cls(question, context, response, samples)


def require_two(usable: int, total: int) -> None:
    if usable < 2:
        raise ValueError(
            f"samples must hold at least two non-empty answers, got {usable} of {total}"
        )


def check_row(row: object) -> None:
    """Refuses a row whose own fields the output would overwrite, unless it is an earlier output."""
    if not isinstance(row, Mapping):
        raise TypeError(f"a row must be a mapping with a question, got {reprlib.repr(row)}")
    taken = [key for key in row if plain_name(key) in _ADDED]
    if taken and not {ERROR, PROVENANCE} <= set(taken):
        raise ValueError(f"the detector writes a field called {taken[0]!r}; rename yours")


def provenance_of(row: Row) -> dict[str, Any]:
    """Empty, unless the row is the detector's output."""
    provenance = row.get(PROVENANCE)
    if not isinstance(provenance, dict):
        return {}
    check_version("the row", provenance.get("format_version"), FORMAT_VERSION)
    return provenance


def require_as_written(row: Row) -> None:
    odd = [] if provenance_of(row) else [PROVENANCE]
    if ERROR not in row:
        odd.append(ERROR)
    elif row[ERROR] is None:
        odd += [name for name, kind in _SHOWN.items() if not isinstance(row.get(name), kind)]
        odd += [] if odd or all(map(_is_word, row["words"])) else ["words"]
    if odd:
        raise ValueError(f"{odd[0]} is not as the detector wrote it; give its output unchanged")


def _is_word(word: Any) -> bool:
    kinds = {"text": str, "disagreement": Real}
    return isinstance(word, dict) and all(isinstance(word.get(k), t) for k, t in kinds.items())


def has_samples(row: Row) -> bool:
    """Those that a local model drew in an earlier run do not count: it draws them again."""
    provenance = row.get(PROVENANCE)
    if isinstance(provenance, dict) and provenance.get("samples_from") == "model":
        return False
    return any(plain_name(key) == "samples" and not is_absent(row[key]) for key in row)


def usable_samples(scored: Row) -> int | None:
    samples = texts_of(scored, "samples")
    return None if samples is None else sum(map(bool, samples))


def scored_fields_digest(row: Row) -> str:
    return digest([[row[key] for key in row if plain_name(key) == name] for name in _SCORED])


def carried_fields(row: Row) -> dict[str, Any]:
    """Those that pass from input to output unread, such as labels."""
    return {key: v for key, v in row.items() if plain_name(key) not in {*_SCORED, *_ADDED}}


def output_row(row: Row, result: Detection | Exception, settings: Row) -> dict[str, Any]:
    output, are_given = dict(row), has_samples(row)
    if isinstance(result, Exception):
        output |= dict.fromkeys(_GAINED) | {ERROR: str(result)}
    else:
        is_given = {"response": value_of(row, "response") is not None, "samples": are_given}
        for name, value in asdict(result).items():
            if not is_given.get(name):
                output[key_of(row, name) or name] = list(value) if type(value) is tuple else value
        output[ERROR] = None
    drawn_by = "model" if settings["server_model"] is None else "server"
    output[PROVENANCE] = {
        "format_version": FORMAT_VERSION,
        **settings,
        "samples_from": "input" if are_given else drawn_by,
        "input": scored_fields_digest(row),
    }
    return output
