"""From the user's files or rows to rows that the detector understands."""

import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from stanchion.audit.hallucination import _batches, _rows
from stanchion.audit.hallucination._conversations import plain, role_of
from stanchion.audit.hallucination._layouts import REQUIRED, RETRIEVED, answer_like, layout_of
from stanchion.common.files.fields import Row, key_of, plain_name, unpacked, value_at, value_of
from stanchion.common.files.tables import NoColumnError, Record, read_table

Columns = Mapping[str, str] | None

_ROLES = ("question", "messages", "response", "context", "samples", "correct", "spans", "answers")
_ROWS_SOUGHT = 1000  # for a named field, before it is taken for a slip


class Log:
    """Files that can be read again and again."""

    def __init__(self, source: str | Path | Sequence[str | Path], columns: Columns) -> None:
        paths = [source] if isinstance(source, str | Path) else source
        self.paths, self._columns = _batches.with_requests([*map(Path, paths)]), _checked(columns)
        self.name = " and ".join(map(str, self.paths))

    def __iter__(self) -> Iterator[Record]:
        return _understood(chain.from_iterable(map(self._records, self.paths)), self._columns)

    def _records(self, path: Path) -> Iterator[Record]:
        named = [self._columns[role] for role in _ROLES[:2] if self._columns.get(role)]
        roots = [[plain_name(n)] for each in named for n in (each, re.split(r"[.\[]", each)[0])]
        try:
            for place, fields in read_table(path, *(roots or REQUIRED)):
                yield Record(f"{path}, {place}", fields)
        except NoColumnError as error:
            hint = "" if named else ". Name yours, as in --column question=prompt"
            raise ValueError(f"{error}{hint}") from None


def rows_of(rows: Iterable[Row], columns: Columns) -> Iterator[Row]:
    def record(number: int, row: object) -> Record:
        if not isinstance(row := plain(row), Mapping):
            raise TypeError(f"a row must be a mapping with a question, got {reprlib.repr(row)}")
        return Record(f"rows[{number}]", dict(row))

    records = (record(number, row) for number, row in enumerate(rows))
    return (fields for _, fields in _understood(records, _checked(columns)))


def _checked(columns: Columns) -> dict[str, str]:
    checked = {plain_name(role): str(path).strip() for role, path in dict(columns or {}).items()}
    for role in checked.keys() - _ROLES:
        raise ValueError(f"a column must be one of {', '.join(_ROLES)}, got {role!r}")
    return checked


def _understood(records: Iterable[Record], columns: dict[str, str]) -> Iterator[Record]:
    for place, fields in _with_the_fields(_batches.joined(records), columns):
        try:
            row = _mapped(_rows.restored(fields), columns)
            _rows.check_row(row)
            if "response" not in columns:
                _require_no_other_answer(row, columns)
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
        yield Record(place, row)


def _with_the_fields(records: Iterator[Record], columns: dict[str, str]) -> Iterator[Record]:
    """Some rows may lack a named field, but not all of the first."""
    unseen, held = {*filter(None, columns.values())}, []
    for record in islice(records, _ROWS_SOUGHT if unseen else 0):
        held.append(record)
        for path in [*unseen]:
            with suppress(KeyError):
                value_at(record.fields, path)
                unseen.remove(path)
        if not unseen:
            break
    if unseen and held:
        place, fields = held[0]
        raise ValueError(f"no row has {min(unseen)}; {place} has {', '.join(map(str, fields))}")
    yield from chain(held, records)


def _mapped(row: dict[str, Any], columns: dict[str, str]) -> dict[str, Any]:
    """A field that had the name already is kept, as `input_response` for example."""
    mapped = dict(row)
    for role, path in columns.items():
        if plain_name(path) == role != "context":
            continue
        if (key := key_of(row, role)) is not None and plain_name(path) != role:
            mapped.setdefault(
                f"input_{role}" if role != "spans" else "other_spans", mapped.pop(key)
            )
        value = None
        with suppress(KeyError):
            value = value_at(row, path) if path else None
        is_lost = role == "response" and path and value_of({role: value}, role) is None
        if role == "context":  # or else the layout's own would be read
            mapped = {
                f"input_{k}" if plain_name(k) in RETRIEVED else k: v for k, v in mapped.items()
            }
        listed = unpacked(value) if role == "context" else value
        mapped[role] = "" if is_lost else listed if isinstance(listed, list) else value
    return mapped


def _require_no_other_answer(row: Row, columns: dict[str, str]) -> None:
    """Or else a fresh answer, or an earlier turn, would be judged in its place."""
    layout = layout_of(row)
    with suppress(ValueError):  # a name that is given twice fails the row when it is scored
        if value_of(row, layout.response) is not None:
            return
    messages = plain(value_at(row, layout.conversation)) if layout.conversation else None
    if (
        isinstance(messages, list | tuple)
        and messages
        and role_of(plain(messages[-1])) == "assistant"
    ):
        return
    known = {*_rows.read_fields(row), *_rows.ADDED, *_ROLES, "input_response"}
    known |= {plain_name(re.split(r"[.\[]", path)[0]) for path in columns.values()}
    for path in answer_like({k: v for k, v in row.items() if plain_name(k) not in known}):
        raise ValueError(
            f"{path} looks like an answer, and the row has no response. To judge it, pass "
            f"--column response={path}; if it is an accepted answer, --column answers={path}; "
            "to pass it over, --column response= (in Python, `columns`)"
        )
