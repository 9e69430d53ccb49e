"""The detector's output rows: the user's own fields, and those that it adds."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import date, time
from numbers import Real
from typing import Any

from stanchion.audit.hallucination._layouts import layout_of
from stanchion.audit.hallucination._questions import (
    PROVENANCE,
    exchange_of,
    has_samples,
    question_in,
)
from stanchion.audit.hallucination._results import Detection
from stanchion.audit.hallucination.checking.checker import Verdict
from stanchion.common.files.fields import (
    Row,
    key_of,
    number_of,
    plain_name,
    texts_of,
    truth_of,
    unpacked,
    value_of,
)
from stanchion.common.files.outputs import as_written
from stanchion.common.files.stored import check_version, digest

FORMAT_VERSION = 2
ERROR, COUNT = "detect_error", "usable_samples"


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
ADDED = {*_GAINED, ERROR, PROVENANCE}
_LISTED = {"sentences", "spans", "words", "samples", PROVENANCE}
_COUNTS = {"distinct_answers", "answer_length", "empty_samples", "truncated_samples"}
_NUMBERS = {*SIGNALS, *_COUNTS, "p_wrong"}
_TRUTHS = {"samples_contradict", "language_measured", "response_truncated", "flagged"}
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


def check_row(row: Row) -> None:
    """Refuses a row whose own fields the output would overwrite, unless it is an earlier output."""
    row = with_own_fields_aside(row)
    taken = [key for key in row if plain_name(key) in ADDED]
    if taken and not {ERROR, PROVENANCE} <= set(taken):
        raise ValueError(f"the detector writes a field called {taken[0]!r}; rename yours")


def restored(row: Row) -> dict[str, Any]:
    """An output that was written as CSV, with its lists, numbers and texts as they were."""
    provenance = row.get(PROVENANCE)
    if not (isinstance(provenance, str) and isinstance(unpacked(provenance), dict)):
        return dict(row)
    found = {k: as_written(v) if isinstance(v, str) else v for k, v in row.items()}
    for name in _LISTED & found.keys():
        found[name] = unpacked(found[name])
    for name in _NUMBERS & found.keys():
        number = number_of(row, name)
        found[name] = int(number) if number is not None and name in _COUNTS else number
    for name in _TRUTHS & found.keys():
        found[name] = truth_of(row, name)
    if found.get("kind") == "empty":
        found[key_of(row, "response") or "response"] = value_of(found, "response") or ""
    return found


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
    """The labels from a report give the count alone."""
    samples = texts_of(scored, "samples")
    return sum(map(bool, samples)) if samples else int(number_of(scored, COUNT) or 0) or None


def scored_fields_digest(row: Row) -> str:
    return digest([[row[k] for k in row if plain_name(k) == name] for name in read_fields(row)])


def read_fields(row: Row) -> list[str]:
    with suppress(ValueError):  # a name that is given twice fails the row when it is scored
        question, response, context, conversation, _ = layout_of(row)
        chat = [conversation.partition(".")[0], "system", "instructions"] if conversation else []
        return [question, context, response, "samples", *chat]
    return [*SCORED]


def carried_fields(row: Row) -> dict[str, Any]:
    """Those that pass from input to output unread, such as labels."""
    skipped = {*SCORED, *read_fields(row), *ADDED}
    return {k: v for k, v in with_own_fields_aside(row).items() if plain_name(k) not in skipped}


def left_over(scored: Row, row: Row) -> list[str]:
    """The fields of an output row that neither the detector nor its input row accounts for."""
    known = {*map(plain_name, with_own_fields_aside(row)), *SCORED, *ADDED, "input_response"}
    return [key for key in with_own_fields_aside(scored) if plain_name(key) not in known]


def refreshed(scored: Row, row: Row) -> dict[str, Any]:
    """With what its input row carries now, and without what that once did."""
    carried, provenance = carried_fields(row), scored[PROVENANCE]
    gone = {*provenance.get("carried", ())} - {*carried, *SCORED, *ADDED}
    kept = {key: value for key, value in scored.items() if key not in gone}
    return kept | carried | {PROVENANCE: provenance | {"carried": [*carried]}}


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
        response, layout = value_of(row, "response"), layout_of(row)
        is_given = {"response": response == result.response, "samples": are_given}
        if isinstance(response, Real | date | time):
            is_given["response"] = True
        elif not is_given["response"] and response is not None:  # such as a whole completion
            output["input_response"] = response
        if value_of(row, "question") is None:
            output[key_of(row, "question") or "question"] = question_in(exchange_of(row, layout)[1])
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
        "carried": [*carried_fields(row)],
    }
    return output
