"""A file of models' replies, so that no question is paid for twice and a stopped run resumes."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from stanchion.common.files.row_log import RowLog
from stanchion.common.files.stored import check_version, digest

_FORMAT_VERSION = 1


class Replies:
    """Without a path, they are kept in memory alone. Questions are stored only as hashes."""

    def __init__(self, path: str | Path | None) -> None:
        self._path = None if path is None else Path(path)
        self._known: dict[str, Any] = {}
        self._log: RowLog | None = None
        self._size: int | None = None

    @contextmanager
    def opened(self) -> Iterator[None]:
        if self._path is None:
            yield
            return
        with RowLog.open(self._path, overwrite=False) as log:
            if self._path.stat().st_size != self._size:
                for row in log.finished_rows():
                    if not {"key", "reply"} <= row.keys():
                        raise ValueError(f"{self._path} is not a cache of replies")
                    check_version(self._path, row.get("format_version"), _FORMAT_VERSION)
                    self._known[row["key"]] = row["reply"]
            self._log = log
            try:
                yield
            finally:
                self._log = None
            self._size = self._path.stat().st_size

    def get(self, question: Any) -> Any:
        return self._known.get(_key(question))

    def put(self, question: Any, reply: Any) -> None:
        self._known[key := _key(question)] = reply
        if self._log is not None:
            self._log.append({"format_version": _FORMAT_VERSION, "key": key, "reply": reply})


def function_identity(function: Any, depth: int = 2) -> list[Any]:
    """Its name, the constants in its code, and the plain values that it or its object holds."""
    owner = function if hasattr(function, "__qualname__") else type(function)
    values = [*getattr(getattr(function, "__self__", function), "__dict__", {}).values()]
    if isinstance(function, partial):
        values += [function.func, *function.args, function.keywords]
    if code := getattr(function, "__code__", None):
        values += [*code.co_names, *code.co_consts, *(function.__defaults__ or ())]
        values += (function.__kwdefaults__ or {}).values()
        values += [cell.cell_contents for cell in function.__closure__ or ()]
    # Not lists: one that records the function's calls would keep changing.
    values += [x for v in values if isinstance(v, dict) for pair in v.items() for x in pair]
    plain = [value for value in values if isinstance(value, str | int | float)]
    inner = [function_identity(v, depth - 1) for v in values if depth and inspect.isroutine(v)]
    return [owner.__module__, owner.__qualname__, *plain, *inner]


def _key(question: Any) -> str:
    return digest(question, 32)
