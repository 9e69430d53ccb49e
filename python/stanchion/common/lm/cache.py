"""A file of models' replies, so that no question is paid for twice and a stopped run resumes."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stanchion.common.files.row_log import RowLog
from stanchion.common.files.stored import OWNER_ONLY, check_version, digest
from stanchion.common.lm.responders import Responder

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
        with RowLog.open(self._path, overwrite=False, mode=OWNER_ONLY) as log:
            if self._path.stat().st_size != self._size:
                for row in log.finished_rows():
                    if not {"key", "reply"} <= row.keys():
                        raise ValueError(f"{self._path} is not a cache of replies")
                    check_version(self._path, row.get("format_version"), _FORMAT_VERSION)
                    self._known[row["key"]] = row["reply"]
            self._path.chmod(OWNER_ONLY)  # now that it is known to be a cache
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


class Cached:
    """One responder's share of the replies, for the `settings` that shape all its requests."""

    def __init__(self, name: str, responder: Responder, replies: Replies, *settings: Any) -> None:
        if responder.identity is None:
            if replies._path is not None:
                warnings.warn(
                    f"{name} is a function without a name, so its replies are not kept in "
                    f"{replies._path}; give it as {{'a name': function}}",
                    stacklevel=4,
                )
            replies = Replies(None)
        self._replies, self._identity = replies, [responder.identity, *settings]

    def get(self, *question: Any) -> Any:
        return self._replies.get([self._identity, *question])

    def put(self, *question: Any, reply: Any) -> None:
        self._replies.put([self._identity, *question], reply)


def _key(question: Any) -> str:
    return digest(question, 32)
