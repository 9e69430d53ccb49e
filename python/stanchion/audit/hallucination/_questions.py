"""A row that goes into the detector."""

import reprlib
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stanchion.audit.hallucination._scores import MAX_SAMPLES
from stanchion.audit.hallucination.checking.measuring import Case
from stanchion.common.files.fields import (
    Row,
    is_absent,
    key_of,
    plain_name,
    text_of,
    texts_of,
    value_of,
)
from stanchion.common.files.stored import to_json

PROVENANCE = "detector"
MAX_CHARACTERS = 4_000_000  # of one row, checked before any is tokenised


@dataclass(frozen=True)
class Question:
    """`response` and `samples` are as a model reads them. `case` has them as they were written."""

    question: str
    context: str | None
    response: str | None
    samples: list[str] | None
    case: Case

    @classmethod
    def from_row(cls, row: Row) -> "Question":
        response_name, context_name = columns_of(row)
        question, response = text_of(row, "question"), text_of(row, response_name)
        passages = _passages(row, context_name)
        context = "\n\n".join(texts_of({context_name: passages}, context_name) or []) or None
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
        written = _as_written(value_of(row, response_name), response or "")
        listed = value_of(row, "samples")
        if samples is not None and isinstance(listed, list | tuple):
            written_samples = tuple(map(_as_written, listed, samples))
        else:
            written_samples = tuple(samples or ())
        case = Case(question, written, passages if context else (), written_samples)
        return cls(question, context, response, samples, case)


def columns_of(row: Row) -> tuple[str, str]:
    """Where its response and its context are. Beside Ragas's `contexts`, `answer` is a response."""
    if key_of(row, "context") is None and key_of(row, "contexts") is not None:
        is_answer = key_of(row, "response") is None and key_of(row, "answer") is not None
        return "answer" if is_answer else "response", "contexts"
    return "response", "context"


def _passages(row: Row, name: str) -> tuple[str, ...]:
    """An object, or a list of objects, is read as its JSON."""
    value = value_of(row, name)
    if name == "contexts" and isinstance(value, str):  # a cell that spells a list
        value = texts_of(row, name)
    items = value if isinstance(value, list | tuple) else [value]
    items = [to_json(each).decode() if isinstance(each, Mapping) else each for each in items]
    return tuple(_as_written(each, text_of({name: each}, name) or "") for each in items)


def _as_written(value: Any, text: str) -> str:
    """Places count in the user's own characters."""
    return value if isinstance(value, str) else text


def require_two(usable: int, total: int) -> None:
    if usable < 2:
        raise ValueError(
            f"samples must hold at least two non-empty answers, got {usable} of {total}"
        )


def has_samples(row: Row) -> bool:
    """Those that a local model drew in an earlier run do not count: it draws them again."""
    provenance = row.get(PROVENANCE)
    if isinstance(provenance, dict) and provenance.get("samples_from") in ("model", "none"):
        return False
    return any(plain_name(key) == "samples" and not is_absent(row[key]) for key in row)
