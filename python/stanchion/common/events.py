"""Server-sent events, in which OpenAI-compatible servers stream their replies."""

import json
import re
from typing import Any

DONE = b"[DONE]"
_LONGEST_EVENT = 2**20
_EVENT_END = re.compile(rb"\n\r?\n|\r\r")


class Splitter:
    """Cuts a stream into events. One that is too long comes in pieces."""

    def __init__(self) -> None:
        self._partial = b""

    def feed(self, data: bytes) -> list[bytes]:
        """The events that are now whole. No data ends the stream, and with it the last event."""
        if not data and self._partial:
            data = b"\n\n"
        data, start, found = self._partial + data, 0, []
        for end in _EVENT_END.finditer(data, max(len(self._partial) - 2, 0)):
            found.append(data[start : (start := end.end())])
        if len(data) - start > _LONGEST_EVENT:
            found.append(data[start : (start := len(data))])
        self._partial = data[start:]
        return found


def data_of(event: bytes) -> bytes:
    """Empty for a comment."""
    return b"\n".join(line[5:] for line in event.splitlines() if line[:5] == b"data:").strip()


def event_of(value: Any) -> bytes:
    return b"data: %s\n\n" % (value if value is DONE else json.dumps(value).encode())
