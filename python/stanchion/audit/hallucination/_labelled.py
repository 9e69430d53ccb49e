"""Scored rows with labels, as a matrix of signals."""

import json
import math
import operator
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from stanchion._arrays import Floats, Labels
from stanchion.audit.hallucination import _rows, _settings
from stanchion.audit.hallucination._rows import SIGNALS
from stanchion.audit.hallucination.checking.matching import matches_any
from stanchion.common.files.fields import (
    Row,
    key_of,
    number_of,
    plain_name,
    text_of,
    texts_of,
    truth_of,
    value_of,
)
from stanchion.common.files.tables import Source, parse_rows


@dataclass(frozen=True)
class Labelled:
    signals: tuple[str, ...]
    values: Floats  # (rows, signals)
    wrong: Labels
    p_wrong: Floats  # NaN where a row has none
    skipped: int
    settings: dict[str, Any]
    model: str | None  # its name
    sample_counts: list[int]  # each that occurs, of non-empty samples
    sources: list[str]  # each `samples_from` that occurs
    span_counts: list[int]  # sums of `_span_counts`

    def require_each_kind(self, count: int) -> None:
        wrong, right = int(self.wrong.sum()), int((~self.wrong).sum())
        if min(wrong, right) < count:
            raise ValueError(
                f"rows must hold at least {count} wrong and {count} right answers, "
                f"got {wrong} and {right}"
            )


def is_wrong(row: Row) -> bool | None:
    """By `correct`; else by labelled spans; else by matching `response` against `answers`."""
    correct = truth_of(row, "correct")
    if correct is not None:
        return not correct
    if (spans := labelled_spans(row)) is not None:
        return bool(spans)
    response, answers = text_of(row, "response"), texts_of(row, "answers")
    if response is None or not any(answers or []):
        return None
    return not matches_any(response, answers or [], text_of(row, "question") or "")


def labelled_spans(row: Row) -> list[tuple[int, int]] | None:
    """The user's `spans`, which the detector keeps as `input_spans`."""
    name = "input_spans" if key_of(row, "input_spans") or _rows.has_verdict(row) else "spans"
    if (value := value_of(row, name)) is None:
        return None
    response = value_of(row, "response")
    size = math.inf if response is None else len(str(response))
    with suppress(ValueError, TypeError, KeyError):
        items = json.loads(value) if isinstance(value, str) else value
        pairs = [
            (each["start"], each["end"]) if isinstance(each, Mapping) else each for each in items
        ]
        spans = [(operator.index(start), operator.index(end)) for start, end in pairs]
        if all(0 <= start < end <= size for start, end in spans):
            return spans
    raise ValueError(
        f"{name} must be places in the response, such as [[4, 9]], got {reprlib.repr(value)}"
    )


def _span_counts(row: Row) -> tuple[int, ...]:
    """Characters: labelled and marked, labelled, marked, and in the response."""
    if not _rows.has_verdict(row) or (spans := labelled_spans(row)) is None:
        return 0, 0, 0, 0
    labelled = {k for start, end in spans for k in range(start, end)}
    _rows.require_as_written(row)
    marked = {k for span in row["spans"] for k in range(span["start"], span["end"])}
    return len(labelled & marked), len(labelled), len(marked), len(str(value_of(row, "response")))


def collect(rows: Source, signals: Sequence[str] | None) -> Labelled:
    """Rows without a label, or without one of the signals, are skipped and counted.

    By default the signals are those of the detector that most scored rows have.
    """
    if isinstance(signals, str):
        raise TypeError(f"signals must be a list of names, got {signals!r}")
    names = SIGNALS if signals is None else tuple(dict.fromkeys(map(plain_name, signals)))
    if not names:
        raise ValueError("signals must name at least one signal")
    table, labels, settings, model = [], [], None, None
    counts, sources, span_counts = set(), set(), np.zeros(4, int)

    def add(row: Row) -> None:
        nonlocal settings, model
        row = _rows.restored(row)
        model = _rows.provenance_of(row).get("model") or model
        if signals is None and _rows.provenance_of(row):  # in format 1, `risk` is the user's
            row = _rows.with_own_fields_aside(row)
        wrong, values = is_wrong(row), [number_of(row, name) for name in (*names, "p_wrong")]
        if wrong is not None and any(value is not None for value in values):
            settings = _same_settings(row, settings)
            counts.add(_rows.usable_samples(row))
            sources.add(_rows.provenance_of(row).get("samples_from"))
            span_counts[:] += _span_counts(row)
            table.append(values)
            labels.append(wrong)

    total = sum(1 for _ in parse_rows("rows", rows, add, *([name] for name in names)))
    if not table:
        raise ValueError(
            f"rows must have scores and `correct`, `spans` or `answers`; none of the {total} does"
        )

    matrix = np.array(table, dtype=np.float64)
    present = ~np.isnan(matrix[:, :-1])
    chosen = present.mean(axis=0) > 0.5 if signals is None else present.any(axis=0)
    if not (chosen.any() if signals is None else chosen.all()):
        raise ValueError(f"rows must have the signal {names[chosen.argmin()]}, but it is empty")
    kept = present[:, chosen].all(axis=1)
    return Labelled(
        signals=tuple(names[column] for column in np.flatnonzero(chosen)),
        values=matrix[kept, :-1][:, chosen],
        wrong=np.array(labels)[kept],
        p_wrong=matrix[kept, -1],
        skipped=total - int(kept.sum()),
        settings=settings or {},
        model=model,
        sample_counts=sorted(filter(None, counts)),
        sources=sorted(filter(None, sources)),
        span_counts=span_counts.tolist(),
    )


def _same_settings(row: Row, earlier: dict[str, Any] | None) -> dict[str, Any] | None:
    if not (provenance := _rows.provenance_of(row)):
        return earlier
    settings = _settings.signal_settings(provenance)
    if changes := _settings.differences(earlier or {}, settings):
        raise ValueError(f"rows must share their settings, but earlier ones have {changes}")
    return (earlier or {}) | settings
