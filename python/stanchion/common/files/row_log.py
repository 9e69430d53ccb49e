"""A JSON Lines output that survives a kill: rows are appended in order, each synced to disk.

A row that is done again, after failing, goes to a journal beside the output, and is merged into
its place when the log is closed or next opened.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stanchion.common.files.locks import write_lock
from stanchion.common.files.stored import naming, replace_atomically, to_json


class RowLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._journal = path.with_name(f".{path.name}.redone")

    @classmethod
    @contextmanager
    def open(cls, path: Path, *, overwrite: bool, mode: int = 0o666) -> Iterator["RowLog"]:
        """Holds a lock, so that two runs cannot write one file."""
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} must be a regular file")
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_lock(path):
            log = cls(path)
            if overwrite or not path.exists():
                log._journal.unlink(missing_ok=True)
                path.touch(mode)
                path.write_bytes(b"")
            log.merge_journal()
            try:
                yield log
            finally:
                log.merge_journal()

    def finished_rows(self) -> Iterator[dict[str, Any]]:
        """The rows so far. Read them to the end before appending: that mends a torn last line."""
        with self._path.open("r+b") as file:
            for number, line in enumerate(iter(file.readline, b""), 1):
                row = _parse(line)
                is_whole = line.endswith(b"\n")
                if row is None and not is_whole and line[:2] in (b"{", b'{"'):
                    file.truncate(file.tell() - len(line))
                    return
                if row is None:
                    raise ValueError(
                        f"{self._path}, line {number}, is not a row of an earlier run; "
                        "choose another output, or overwrite this one"
                    )
                yield row
                if not is_whole:
                    file.write(b"\n")

    def append(self, row: Mapping[str, Any]) -> None:
        _append_line(self._path, to_json(row))

    def replace(self, index: int, row: Mapping[str, Any]) -> None:
        """Between merges, calls must come in rising order of `index`."""
        _append_line(self._journal, b"%d %s" % (index, to_json(row)))

    def merge_journal(self) -> None:
        if not self._journal.exists():
            return
        with (
            replace_atomically(self._path) as merged,
            self._path.open("rb") as lines,
            self._journal.open("rb") as journal,
        ):
            entries = (entry.split(b" ", 1) for entry in journal if entry.endswith(b"\n"))
            entry = next(entries, None)
            for index, line in enumerate(lines):
                if entry is not None and int(entry[0]) == index:
                    line, entry = entry[1], next(entries, None)
                merged.write(line)
        self._journal.unlink()


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) else None


def _append_line(path: Path, line: bytes) -> None:
    with naming(path), path.open("ab") as file:
        file.write(line + b"\n")
        file.flush()
        os.fsync(file.fileno())
