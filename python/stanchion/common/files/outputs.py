"""The check of every output, and the tables that commands write."""

import csv
import io
from collections.abc import Sequence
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
    with replace_atomically(path) as file:
        if path.suffix.lower() == ".jsonl":
            file.writelines(to_json(row) + b"\n" for row in rows)
            return
        text = io.StringIO()
        writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writerow({name: _cell(name) for name in writer.fieldnames})
        writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
        file.write(text.getvalue().encode("utf-8-sig", "backslashreplace"))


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
