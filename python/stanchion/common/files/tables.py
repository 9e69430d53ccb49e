"""The table reader behind every command. All formats but JSON are read as a stream."""

import csv
import gzip
import io
import json
import math
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from stanchion.common.files import workbooks
from stanchion.common.files.cells import EITHER, Cell, Marks
from stanchion.common.files.fields import Row, Value, plain_name, text_of

MAX_LINE_CHARACTERS = 2**24
MAX_JSON_CHARACTERS = 2**28
MAX_PARQUET_ROW_BYTES = 2**26
MAX_ROWS_ABOVE_HEADER = 50
_PARQUET_BYTES_AT_ONCE = 2**28
_ENCODING_BYTES = 2**24
_SEPARATORS = ",;\t|"
_FENCE = "```"  # around a table that was copied from Markdown
# XML parsers raise SyntaxError.
_DAMAGE = (EOFError, OSError, RecursionError, SyntaxError, zipfile.BadZipFile, zlib.error)


Source = str | Path | Iterable[Row]  # a data frame too
Layouts = Sequence[Sequence[str]]  # sets of required columns, of which a table must have one


class NoColumnError(ValueError):
    """A table has none of the required sets of columns."""


class Record(NamedTuple):
    place: str  # such as "line 3", for messages
    fields: dict[str, Any]


def read_table(path: str | Path, *required: Sequence[str]) -> Iterator[Record]:
    """The non-empty rows of a file, whose columns must include one of the `required` sets.

    The format follows the file's extension. Empty cells are None. Errors name the file.
    """
    path = Path(path)
    if suffix_of(path) not in _READERS:
        raise ValueError(
            f"{path}: the name must end in one of {', '.join(_READERS)}, or that + .gz"
        )
    has_rows, missing, first_columns = False, [set(names) for names in required], ""
    with _opened(path) as file:
        for record in _READERS[suffix_of(path)](file, required):
            if all(map(_is_blank, record.fields.values())):
                continue
            if all(missing):
                missing = [names - set(map(plain_name, record.fields)) for names in missing]
                first_columns = first_columns or ", ".join(record.fields)
            has_rows = True
            yield record
    if not has_rows:
        raise ValueError(f"{path}: there are no rows")
    if all(missing):
        raise NoColumnError(
            f"{path}: no row has {', '.join(sorted(missing[0]))}; found {first_columns}"
        )


def is_table(path: Path) -> bool:
    return suffix_of(path) in _READERS.keys() - {".txt"}


def parse_rows(
    name: str,
    source: Source,
    parse: Callable[[Row], Value],
    *required: Sequence[str],
) -> Iterator[Value]:
    """`parse` of each row of a file, a data frame or dicts. Its errors get the row's place."""
    if isinstance(source, str | Path):
        rows: Iterable[tuple[str, Row]] = (
            (f"{source}, {place}", fields) for place, fields in read_table(source, *required)
        )
    else:
        listed = source.to_dict("records") if hasattr(source, "to_dict") else source
        rows = ((f"{name}[{k}]", row) for k, row in enumerate(listed))
    for place, row in rows:
        if not isinstance(row, Mapping):
            raise TypeError(f"{place} must be a dict, got {type(row).__name__}")
        try:
            parsed = parse(row)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{place}: {error}") from None
        yield parsed


def read_texts(path: str | Path) -> Iterator[str]:
    """The `text` column of a table. Any other file, and a .txt, is read as lines of plain text."""
    path = Path(path)
    if is_table(path):
        yield from parse_rows("text", path, lambda row: text_of(row, "text") or "", ["text"])
    else:
        with _opened(path) as file, io.TextIOWrapper(file, _encoding_of(file)) as text:
            while line := text.readline(MAX_LINE_CHARACTERS):  # a longer one comes in pieces
                yield text_of({"text": line.removeprefix("\ufeff")}, "text") or ""


def require_no_total(path: Path, columns: Iterable[Sequence[float]]) -> None:
    """Of a table's numbers. A row of sums would be read as one more case, far from the others."""
    filled = [c for c in columns if len(c) > 4 and c[-1] and not math.isnan(c[-1])]
    sums = (math.fsum(value for value in c[:-1] if not math.isnan(value)) for c in filled)
    if filled and all(
        math.isclose(c[-1], total, rel_tol=1e-3) for c, total in zip(filled, sums, strict=True)
    ):
        raise ValueError(f"{path}: the last row is the total of the others; take it out")


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        try:
            yield cast(IO[bytes], file)
        except UnicodeDecodeError:
            raise ValueError(f"{path}: the text is not UTF-8; save it as UTF-8") from None
        except _DAMAGE as error:
            kind = suffix_of(path) or "text"
            raise ValueError(f"{path}: the file is damaged or is not {kind}: {error}") from None
        except ValueError as error:
            raised = NoColumnError if isinstance(error, NoColumnError) else ValueError
            raise raised(f"{path}: {error}") from None


def _is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _encoding_of(file: IO[bytes]) -> str:
    """Of a text as spreadsheets save it. JSON is always UTF-8."""
    from bs4 import UnicodeDammit

    head = file.read(_ENCODING_BYTES) + file.readline(_ENCODING_BYTES)
    file.seek(0)
    whole_units = head + b"\0" * (len(head) % 2)
    found = UnicodeDammit(whole_units, user_encodings=["utf-8", "windows-1252"], is_html=False)
    return found.original_encoding or "utf-8"


def _lines(file: IO[bytes], encoding: str = "utf-8", newline: str | None = None) -> Iterator[str]:
    with io.TextIOWrapper(file, encoding, newline=newline) as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS), ""), 1):
            if len(line) == MAX_LINE_CHARACTERS:
                raise ValueError(f"line {number} is over {MAX_LINE_CHARACTERS:,} characters long")
            yield line.removeprefix("\ufeff")


def _without_repeats(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"the name {name!r} appears twice")
        fields[name] = value
    return fields


_parse_json = json.JSONDecoder(object_pairs_hook=_without_repeats).decode


def _object_record(place: str, value: object) -> Record:
    if not isinstance(value, dict):
        raise ValueError(f"{place} must be a JSON object, got {type(value).__name__}")
    return Record(place, value)


def _json_lines(lines: Iterable[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if line.strip() and not line.startswith(_FENCE):
            try:
                value = _parse_json(line)
            except ValueError as error:
                reason = error.msg if isinstance(error, json.JSONDecodeError) else error
                raise ValueError(f"line {number} is not valid JSON: {reason}") from None
            yield _object_record(f"line {number}", value)


def _read_json_lines(file: IO[bytes], required: Layouts) -> Iterator[Record]:
    is_one_array = cast(io.BufferedReader, file).peek(1).startswith(b"[")
    return _read_json(file, required) if is_one_array else _json_lines(_lines(file))


def _read_json(file: IO[bytes], required: Layouts) -> Iterator[Record]:
    with io.TextIOWrapper(file, encoding="utf-8-sig") as stream:
        text = stream.read(MAX_JSON_CHARACTERS)
    if len(text) == MAX_JSON_CHARACTERS:
        raise ValueError(f"JSON is limited to {MAX_JSON_CHARACTERS:,} characters; use JSON Lines")
    try:
        document = _parse_json(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise ValueError(f"line {error.lineno} is not valid JSON: {error.msg}") from None
        yield from _json_lines(text.split("\n"))  # `datasets` gives JSON Lines this extension
        return
    if isinstance(document, dict) and not _has_columns(document, required):
        lists = [value for value in document.values() if isinstance(value, list)]
        document = lists[0] if len(lists) == 1 else document  # such as {"data": [...]}
    for number, value in enumerate(document if isinstance(document, list) else [document], 1):
        yield _object_record(f"row {number}", value)


def _has_columns(names: Iterable[object], required: Layouts) -> bool:
    present = set(map(plain_name, set(names)))
    return any(present.issuperset(layout) for layout in required)


def _no_header(required: Layouts) -> ValueError:
    return NoColumnError(
        f"none of the first {MAX_ROWS_ABOVE_HEADER} rows is a header with {', '.join(required[0])}"
    )


def _below_header(rows: Iterator[tuple[str, Sequence[Any]]], required: Layouts) -> Iterator[Record]:
    header = next(cells for _, cells in rows if _has_columns(cells, required))
    names = ["" if _is_blank(cell) else str(cell).strip() for cell in header]
    for place, cells in rows:
        if cells in (header, [_FENCE]):  # the header repeats where two files were joined
            continue
        values = [None if _is_blank(cell) else cell for cell in cells]
        if any(value is not None for value in values[len(names) :]):
            raise ValueError(
                f"{place} has {len(values)} cells and the header {len(names)}; "
                "put quotes around text that contains the separator"
            )
        values += [None] * (len(names) - len(values))
        pairs = [
            (name or f"column {number}", value)
            for number, (name, value) in enumerate(zip(names, values, strict=False), 1)
            if name or value is not None
        ]
        yield Record(place, _without_repeats(pairs))


def _find_header(lines: Iterator[str], required: Layouts) -> tuple[int, str, str]:
    """How many lines lie above it, its line, and the separator that gives the required names."""
    for above, line in enumerate(islice(lines, MAX_ROWS_ABOVE_HEADER)):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if _has_columns(cells, required):
                # In a file of one column, commas are part of the text.
                return above, line, separator if len(cells) > 1 else "\x1f"
    raise _no_header(required)


def _read_delimited(file: IO[bytes], required: Layouts) -> Iterator[Record]:
    """A number such as 1.362 is read only when it is asked for, in the light of the whole file."""

    def again() -> Iterator[Row]:
        with _opened(path) as other:
            yield from (fields for _, fields in _delimited(other, required)[1])

    path = Path(file.name).absolute()
    separator, records = _delimited(file, required)
    marks = Marks(again, separator)
    for record in records:
        for column, cell in record.fields.items():
            if cell and len(cell) < 12 and EITHER.fullmatch(text := cell.strip()):
                record.fields[column] = Cell(cell, partial(marks.number, text, column))
        yield record


def _delimited(file: IO[bytes], required: Layouts) -> tuple[str, Iterator[Record]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    lines = _lines(file, _encoding_of(file), newline="")
    above, header, separator = _find_header(lines, required)
    taken: list[str] = []  # the lines of the row being read
    place, size = "", 0

    def take(line: str) -> str:
        nonlocal size
        if (size := len(line) + (size if taken else 0)) > MAX_LINE_CHARACTERS:
            raise ValueError(
                f"the row at {place} is over {MAX_LINE_CHARACTERS:,} characters long, "
                "or has a quote that is not closed"
            )
        taken.append(line)
        return line

    source = map(take, chain([header], lines))
    reader = csv.reader(source, delimiter=separator, skipinitialspace=True, strict=True)

    def rows() -> Iterator[tuple[str, list[str]]]:
        nonlocal place
        while True:
            place = f"line {above + reader.line_num + 1}"
            taken.clear()
            try:
                yield place, next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                # Typed by hand, with quotes as part of the text: "Hamlet" was written by whom?
                cells = taken[0].rstrip("\r\n").split(separator)
                if len(taken) > 1 or any(c.count('"') % 2 or c[:1] == c[-1:] == '"' for c in cells):
                    raise ValueError(
                        f"{place} has a quote that is not closed or doubled"
                    ) from error
                yield place, cells

    return separator, _below_header(rows(), required)


def _read_workbook(file: IO[bytes], required: Layouts) -> Iterator[Record]:
    sheets = [
        sheet
        for sheet in workbooks.visible_sheets(file)
        if any(_has_columns(row, required) for row in islice(sheet.values, MAX_ROWS_ABOVE_HEADER))
    ]
    if not sheets:
        raise _no_header(required)
    if len(sheets) > 1:
        titles = ", ".join(repr(sheet.title) for sheet in sheets)
        raise ValueError(f"the sheets {titles} all have {', '.join(required[0])}; keep one")
    return _below_header(workbooks.rows_of(sheets[0]), required)


def _read_parquet(file: IO[bytes], required: Layouts) -> Iterator[Record]:
    from pyarrow import parquet

    table = parquet.ParquetFile(file, pre_buffer=False, buffer_size=2**20)
    groups = (_parquet_rows(table, k) for k in range(table.num_row_groups))
    for number, fields in enumerate(chain.from_iterable(groups), 1):
        yield Record(f"row {number}", fields)


def _parquet_rows(table: Any, index: int) -> Iterator[dict[str, Any]]:
    def check(size: int, rows: int) -> None:
        if rows and size > rows * MAX_PARQUET_ROW_BYTES:
            raise ValueError(
                f"a row must unpack to at most {MAX_PARQUET_ROW_BYTES:,} bytes, "
                f"got {size // rows:,}"
            )

    group = table.metadata.row_group(index)
    columns = [group.column(k) for k in range(group.num_columns)]
    check(sum(max(c.total_uncompressed_size, c.num_values) for c in columns), group.num_rows)
    # A text is stored once however many rows repeat it, so each might be as long as all of them.
    texts = sum(c.total_uncompressed_size for c in columns if c.physical_type == "BYTE_ARRAY")
    step = min(_PARQUET_BYTES_AT_ONCE // (texts + 1) + 1, 1024)
    for batch in table.iter_batches(step, row_groups=[index], use_threads=False):
        check(batch.nbytes, len(batch))
        yield from batch.to_pylist()


_READERS: dict[str, Callable[[IO[bytes], Layouts], Iterator[Record]]] = {
    ".csv": _read_delimited,
    ".tsv": _read_delimited,
    ".txt": _read_delimited,
    ".json": _read_json,
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".parquet": _read_parquet,
    ".xlsx": _read_workbook,
}
