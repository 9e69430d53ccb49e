"""A chat reply in the proxy, whole or streamed: its messages, its verdict, and withholding it."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from stanchion.audit.hallucination._guard import Check
from stanchion.audit.hallucination._rows import as_json
from stanchion.common.events import DONE, data_of, event_of

WITHHELD = "This answer was withheld, because it could not be verified."
UNREADABLE = Check(flagged=True, error="the upstream's reply is not a chat completion")
STANDARD = ("id", "object", "created", "model", "choices", "usage", "system_fingerprint")

Body = dict[str, Any]


def parsed(data: bytes) -> Body | None:
    """None unless it is an object, with any `choices` in order."""
    try:
        body = json.loads(data)
    except (ValueError, RecursionError):
        return None
    choices = (body.get("choices") or []) if isinstance(body, dict) else None
    is_sound = isinstance(choices, list) and all(
        isinstance(each, dict)
        and isinstance(each.get("index", 0), int)
        and isinstance(each.get("delta") or each.get("message") or {}, dict)
        for each in choices
    )
    return body if is_sound else None


def verdict_of(checks: Mapping[int, Check], withheld: Collection[int] = ()) -> Body:
    """That on the worst choice. One that is withheld quotes no evidence, which may repeat it."""
    found = {k: as_json(check) for k, check in sorted(checks.items())}
    for k in withheld:
        found[k] |= {"sentences": [], "spans": []}
    worst = max(found.values(), key=lambda each: (each["flagged"], each["risk"] or 0))
    choices = {"choices": [*found.values()]} if len(found) > 1 else {}
    return {**worst, "blocked": bool(withheld), **choices}


def withheld_choice(index: int, field: str) -> Body:
    message = {"role": "assistant", "content": WITHHELD}
    return {"index": index, field: message, "finish_reason": "content_filter", "logprobs": None}


class Stream:
    """Follows a stream, and keeps back its last chunk, to which the verdict is added.

    A chunk of our own would make clients lose the finish reason or the usage of the real last one.
    """

    def __init__(self) -> None:
        self._pieces: dict[int, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
        self._finished: set[int] = set()
        self._frame: Body = {"object": "chat.completion.chunk"}
        self._last: Body | None = None
        self.is_done = self.has_failed = self.is_unreadable = False

    def read(self, event: bytes) -> bytes:
        """What can be passed on now."""
        if (data := data_of(event)) == DONE:
            self.is_done = True
            return b""
        if not data:
            self.is_unreadable |= not event.endswith((b"\n", b"\r"))
            return event
        released, self._last = b"" if self._last is None else event_of(self._last), None
        if (chunk := parsed(data)) is None:
            self.is_unreadable = True
            return released + event
        self.has_failed |= bool(chunk.get("error"))
        self._frame |= {name: chunk[name] for name in ("id", "created", "model") if name in chunk}
        has_text = False
        for choice in chunk.get("choices") or []:
            pieces, delta = self._pieces[index := choice.get("index", 0)], choice.get("delta") or {}
            for name in ("content", "refusal", "tool_calls", "function_call"):
                if piece := delta.get(name):
                    pieces[name].append(piece)
                    has_text = True
            self._finished |= {index} if choice.get("finish_reason") else set()
        if has_text or not self._finished or self.has_failed:
            return released + event
        self._last = chunk
        return released

    @property
    def has_ended(self) -> bool:
        return self.is_done or (bool(self._finished) and self._finished == self._pieces.keys())

    def messages(self) -> dict[int, Body]:
        def joined(pieces: list[Any]) -> Any:
            if all(isinstance(each, str) for each in pieces):
                return "".join(pieces)
            return [part for each in pieces for part in (each if type(each) is list else [each])]

        return {
            index: {"content": None} | {name: joined(own) for name, own in pieces.items()}
            for index, pieces in self._pieces.items()
        }

    def ending(self, verdict: Body, withheld: Collection[int] = ()) -> bytes:
        last = self._last or self._frame | {"choices": [{"index": 0, "delta": {}}]}
        kept = [c for c in last.get("choices") or [] if c.get("index", 0) not in withheld]
        choices = [{"finish_reason": None} | c for c in kept]
        choices += [withheld_choice(index, "delta") for index in withheld]
        last = {name: value for name, value in last.items() if name in STANDARD or not withheld}
        return event_of(last | {"choices": choices, "stanchion": verdict}) + event_of(DONE)


def without(events: Iterable[bytes], withheld: Collection[int]) -> Iterator[bytes]:
    """The events of the other choices."""
    for event in events:
        chunk = parsed(data_of(event)) or {}
        if kept := [c for c in chunk.get("choices") or [] if c.get("index", 0) not in withheld]:
            yield event_of(chunk | {"choices": kept})
