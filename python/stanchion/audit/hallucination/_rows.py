"""The rows that go into the detector, and the rows that come out."""

import hashlib
import reprlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from stanchion.audit.hallucination._answers import require_two
from stanchion.audit.hallucination._results import Detection
from stanchion.audit.hallucination._scores import MAX_SAMPLES
from stanchion.common.fields import Row, key_of, plain_name, text_of, texts_of, value_of
from stanchion.common.stored import to_json

FORMAT_VERSION = 1
ERROR = "detect_error"
PROVENANCE = "detector"
MAX_CHARACTERS = 4_000_000  # of one row, checked before any is tokenised

_FILLED_IF_ABSENT = ("response", "samples")
_GAINED = [field.name for field in fields(Detection) if field.name not in _FILLED_IF_ABSENT]
_ADDED = {*_GAINED, ERROR, PROVENANCE}


@dataclass(frozen=True)
class Question:
    question: str
    context: str | None
    response: str | None
    samples: list[str] | None

    @classmethod
    def from_row(cls, row: Row) -> "Question":
        question, context, response = (text_of(row, n) for n in ("question", "context", "response"))
        samples = texts_of(row, "samples")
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
        return cls(question, context, response, samples)


def check_row(row: object) -> None:
    """Refuses a row whose own fields the output would overwrite, unless it is an earlier output."""
    if not isinstance(row, Mapping):
        raise TypeError(f"a row must be a mapping with a question, got {reprlib.repr(row)}")
    taken = [key for key in row if plain_name(key) in _ADDED]
    if taken and not {ERROR, PROVENANCE} <= set(taken):
        raise ValueError(f"the detector writes a field called {taken[0]!r}; rename yours")


def row_hash(row: Row) -> str:
    return hashlib.sha256(to_json(dict(sorted(row.items(), key=str)))).hexdigest()[:16]


def output_row(row: Row, result: Detection | Exception, settings: Row) -> dict[str, Any]:
    output = dict(row)
    if isinstance(result, Exception):
        output |= dict.fromkeys(_GAINED) | {ERROR: str(result)}
    else:
        for name, value in asdict(result).items():
            if name not in _FILLED_IF_ABSENT or value_of(row, name) is None:
                output[key_of(row, name) or name] = list(value) if type(value) is tuple else value
        output[ERROR] = None
    provenance = {"format_version": FORMAT_VERSION, **settings, "input": row_hash(row)}
    return output | {PROVENANCE: provenance}
