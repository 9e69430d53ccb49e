"""The detector's output rows: the user's own fields, and those that it adds."""

import reprlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from numbers import Real
from typing import Any

from stanchion.audit.hallucination._questions import PROVENANCE, columns_of, has_samples
from stanchion.audit.hallucination._results import Detection
from stanchion.audit.hallucination.checking.checker import Verdict
from stanchion.common.files.fields import (
    Row,
    key_of,
    plain_name,
    texts_of,
    value_of,
)
from stanchion.common.files.stored import check_version, digest

FORMAT_VERSION = 2
ERROR = "detect_error"


# Every signal rises with the risk that the answer is wrong.
SIGNALS = (
    "risk",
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


SCORED = ("question", "context", "response", "samples")
_GAINED = [field.name for field in fields(Detection) if field.name not in SCORED]
VERDICT = [field.name for field in fields(Verdict)]
_ADDED = {*_GAINED, ERROR, PROVENANCE}
# What a report of scored rows reads.
_SHOWN = {
    **dict.fromkeys(["empty_samples", "truncated_samples", "response_truncated"], Real),
    "words": list,
}
_ITEMS: dict[str, dict[str, Any]] = {
    "words": {"text": str, "disagreement": Real},
    "spans": {"start": int, "end": int},
    "sentences": {"start": int, "end": int, "risk": Real, "evidence": dict | None},
}
_SHOWN_OF_A_VERDICT = {"risk": Real, "kind": str, "sentences": list, "spans": list}


def check_row(row: object) -> None:
    """Refuses a row whose own fields the output would overwrite, unless it is an earlier output."""
    if not isinstance(row, Mapping):
        raise TypeError(f"a row must be a mapping with a question, got {reprlib.repr(row)}")
    row = with_own_fields_aside(row)
    taken = [key for key in row if plain_name(key) in _ADDED]
    if taken and not {ERROR, PROVENANCE} <= set(taken):
        raise ValueError(f"the detector writes a field called {taken[0]!r}; rename yours")


def with_own_fields_aside(row: Row) -> dict[str, Any]:
    """A user's own `kind` or labelled `spans` become `input_kind` and `input_spans`."""
    if has_verdict(row):
        return dict(row)
    names = {key: f"input_{name}" for key in row if (name := plain_name(key)) in VERDICT}
    for key, name in names.items():
        if key_of(row, name) is not None:
            raise ValueError(f"the detector writes a field called {key!r}; rename yours")
    return {names.get(key, key): value for key, value in row.items()}


def has_verdict(row: Row) -> bool:
    """Whether it is the detector's output, in format 2 or later."""
    return isinstance(provenance := row.get(PROVENANCE), dict) and "checker" in provenance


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
        shown = _SHOWN | (_SHOWN_OF_A_VERDICT if has_verdict(row) else {"avg_wd": Real})
        odd += [name for name, kind in shown.items() if not isinstance(row.get(name), kind)]
        lists = [] if odd else [name for name in shown if name in _ITEMS]
        odd += [name for name in lists if not all(_fits(item, _ITEMS[name]) for item in row[name])]
    if odd:
        raise ValueError(f"{odd[0]} is not as the detector wrote it; give its output unchanged")


def _fits(item: Any, kinds: Mapping[str, Any]) -> bool:
    return isinstance(item, dict) and all(isinstance(item.get(k), t) for k, t in kinds.items())


def usable_samples(scored: Row) -> int | None:
    samples = texts_of(scored, "samples")
    return sum(map(bool, samples)) if samples else None


def scored_fields_digest(row: Row) -> str:
    return digest([[row[key] for key in row if plain_name(key) == name] for name in _read(row)])


def _read(row: Row) -> list[str]:
    with suppress(ValueError):  # a name that is given twice fails the row when it is scored
        return ["question", *columns_of(row)[::-1], "samples"]
    return [*SCORED]


def carried_fields(row: Row) -> dict[str, Any]:
    """Those that pass from input to output unread, such as labels."""
    skipped = {*SCORED, *_read(row), *_ADDED}
    return {k: v for k, v in with_own_fields_aside(row).items() if plain_name(k) not in skipped}


def as_json(value: Any) -> Any:
    """Unlike `asdict`, it copies no text and gives lists."""
    if isinstance(value, tuple):
        return [*map(as_json, value)]
    return {k: as_json(v) for k, v in vars(value).items()} if is_dataclass(value) else value


def output_row(row: Row, result: Detection | Exception, settings: Row) -> dict[str, Any]:
    output, are_given = with_own_fields_aside(row), has_samples(row)
    if isinstance(result, Exception):
        output |= dict.fromkeys(_GAINED) | {ERROR: str(result)}
    else:
        is_given = {"response": value_of(row, "response") is not None, "samples": are_given}
        spelt = {plain_name(key): key for key in output}
        found = as_json(result).items()
        output |= {spelt.get(name, name): value for name, value in found if not is_given.get(name)}
        output[ERROR] = None
    drawn_by = "model" if settings["server_model"] is None else "server"
    if isinstance(result, Detection) and not result.samples:
        drawn_by = "none"
    output[PROVENANCE] = {
        "format_version": FORMAT_VERSION,
        **settings,
        "samples_from": "input" if are_given else drawn_by,
        "input": scored_fields_digest(row),
    }
    return output
