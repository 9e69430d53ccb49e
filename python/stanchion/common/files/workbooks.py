"""The rows of a workbook's sheets, as they are shown."""

import datetime
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from typing import IO, Any
from xml.etree.ElementTree import iterparse

from stanchion.common.files.cells import Cell, Formula
from stanchion.common.files.formats import shown

MAX_WORKBOOK_BYTES = 2**30  # unpacked. Its texts are read whole.
_FORMATTED = (int, float, datetime.datetime, datetime.date, datetime.time, datetime.timedelta)


def visible_sheets(file: IO[bytes]) -> list[Any]:
    import openpyxl

    with zipfile.ZipFile(file) as archive:  # which never reads past a stated size
        size = sum(part.file_size for part in archive.infolist())
    if size > MAX_WORKBOOK_BYTES:
        raise ValueError(
            f"a workbook must unpack to at most {MAX_WORKBOOK_BYTES:,} bytes, got {size:,}; use CSV"
        )
    try:
        workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
    except KeyError as error:
        raise zipfile.BadZipFile(error) from None
    for sheet in workbook.worksheets:
        sheet.reset_dimensions()  # some writers state a wrong size
    return [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]


def rows_of(sheet: Any) -> Iterator[tuple[str, list[Any]]]:
    """A merged cell fills the rows that it spans, wherever they hold anything else."""
    merged, unsaved = _layout(sheet)
    filling: dict[int, tuple[int, Any]] = {}  # by column: the last row, and the value
    for number, cells in enumerate(sheet.iter_rows(), 1):
        values = defaultdict(lambda: None, enumerate(map(_value, cells))) | unsaved[number]
        if any(value is not None for value in values.values()):
            values |= {k: value for k, (last, value) in filling.items() if number <= last}
        filling |= {column: (last, values[column]) for column, last in merged[number]}
        yield f"row {number}", [values[k] for k in range(max(values, default=-1) + 1)]


def _value(cell: Any) -> Any:
    if type(value := cell.value) not in _FORMATTED:
        return value
    if cell.number_format == "General" and isinstance(value, int | float):
        if float(text := f"{value:.15g}") == value or isinstance(value, int):
            return value
        return Cell(text, lambda: value)
    return Cell(shown(value, cell.number_format), lambda: value)


def _layout(sheet: Any) -> tuple[dict[int, list[tuple[int, int]]], dict[int, dict[int, Formula]]]:
    """By row: the merges that start there, and the formulas with no saved value.

    openpyxl gives neither when it streams.
    """
    from openpyxl.utils.cell import coordinate_to_tuple, range_boundaries

    merged: dict[int, list[tuple[int, int]]] = defaultdict(list)
    unsaved: dict[int, dict[int, Formula]] = defaultdict(dict)
    with sheet._get_source() as source:
        for _, element in iterparse(source):
            tag = element.tag.rpartition("}")[2]
            if tag == "mergeCell":
                column, first, _, last = range_boundaries(element.attrib["ref"])
                merged[first].append((column - 1, last))
            elif tag == "c" and element.find("{*}f") is not None and (place := element.get("r")):
                saved = element.findtext("{*}v")
                if not saved and (saved is None or element.get("t") != "str"):
                    row, column = coordinate_to_tuple(place)
                    unsaved[row][column - 1] = Formula(f"the formula in {place} has no saved value")
            elif tag == "row":
                element.clear()
    return merged, unsaved
