"""A file of models' replies, so that no question is paid for twice and a stopped run resumes."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stanchion.common.row_log import RowLog
from stanchion.common.stored import check_version, to_json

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


def function_identity(function: Callable[..., Any]) -> list[Any]:
    """Its name, the constants in its code, and the plain values that it was made with."""
    inner = getattr(function, "func", function)  # a partial
    owner = inner if hasattr(inner, "__qualname__") else type(inner)
    values = [*getattr(function, "args", ()), *getattr(function, "keywords", {}).values()]
    if code := getattr(inner, "__code__", None):
        values += [*code.co_names, *code.co_consts, *(inner.__defaults__ or ())]
        values += [cell.cell_contents for cell in inner.__closure__ or ()]
    plain = [value for value in values if isinstance(value, str | int | float)]
    return [owner.__module__, owner.__qualname__, *plain]


def _key(question: Any) -> str:
    return hashlib.sha256(to_json(question)).hexdigest()[:32]
