"""The check of every output, and the tables that commands write."""

import codecs
import csv
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from stanchion.common.files.fields import Row
from stanchion.common.files.stored import replace_atomically, to_json

TABLES, FIGURES = (".jsonl", ".csv"), (".png", ".svg", ".pdf")


def check_output(
    path: Path, *inputs: Path | None, overwrite: bool, suffixes: Sequence[str] = ()
) -> None:
    """Before long work, whose result would have nowhere to go, or would replace another file."""
    if suffixes and path.suffix.lower() not in suffixes:
        raise ValueError(f"{path}: the name must end in {' or '.join(suffixes)}")
    if path.is_dir():
        raise ValueError(f"{path} must be a regular file, and is a folder")
    for other in filter(None, inputs):
        is_linked = path.exists() and other.exists() and path.samefile(other)
        if is_linked or path.resolve().is_relative_to(other.resolve()):
            raise ValueError(f"{path} must lie apart from the input {other}; choose another name")
    if path.exists() and not overwrite:
        raise ValueError(f"{path} exists; choose another name, or pass --overwrite")


def write_table(path: str | Path, rows: Sequence[Row]) -> None:
    check_output(path := Path(path), overwrite=True, suffixes=TABLES)
    if path.suffix.lower() == ".csv":
        write_csv(path, list(dict.fromkeys(name for row in rows for name in row)), rows)
        return
    with replace_atomically(path) as file:
        file.writelines(to_json(row) + b"\n" for row in rows)


def write_csv(path: Path, names: Sequence[str], rows: Iterable[Row]) -> None:
    with replace_atomically(path) as file:
        text = codecs.getwriter("utf-8-sig")(file, "backslashreplace")
        # Readers drop the spaces that open a cell, unless it has quotes.
        plain, quoted = csv.writer(text), csv.writer(text, quoting=csv.QUOTE_ALL)
        for values in chain([names], ([row.get(name) for name in names] for row in rows)):
            is_spaced = any(isinstance(value, str) and value[:1] == " " for value in values)
            (quoted if is_spaced else plain).writerow(map(_cell, values))


def as_written(text: str) -> str:
    """A name that was read back, without the mark that kept it from being a formula."""
    return text[1:] if text[:1] == "'" and _is_like_a_formula(text[1:]) else text


def _is_like_a_formula(text: str) -> bool:
    return text.lstrip().startswith(("=", "+", "-", "@"))


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    if isinstance(value, dict | list):
        return to_json(value).decode()
    return f"'{value}" if isinstance(value, str) and _is_like_a_formula(value) else value
