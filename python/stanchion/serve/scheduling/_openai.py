"""What the gateway reads in OpenAI's requests and replies. What it cannot read, it passes on."""

import json
from typing import Any, NamedTuple

from stanchion.common.events import DONE, data_of
from stanchion.serve.scheduling._predictor import MAX_TOKENS

_CHARACTERS_PER_TOKEN = 4


class Demand(NamedTuple):
    input_tokens: int
    prompt: str | None
    max_tokens: int | None


def demand_of(body: dict[str, Any]) -> Demand:
    """The prompt's length is estimated from its characters. The last message stands for a chat."""
    limit = _count(body.get("max_completion_tokens")) or _count(body.get("max_tokens"))
    if isinstance(messages := body.get("messages"), list):
        parts = [_field(message, "content") for message in messages]
    else:
        parts = _as_list(body.get("prompt"))
    texts = [_text(part) for part in parts]
    ids = sum(isinstance(item, int) for part in parts for item in _as_list(part))
    calls = [_field(message, "tool_calls") for message in _as_list(messages)]
    tools = sum(len(json.dumps(part)) for part in (body.get("tools"), *calls) if part)
    tokens = ids + (sum(map(len, texts)) + tools) // _CHARACTERS_PER_TOKEN
    return Demand(tokens, next(filter(None, reversed(texts)), None), limit)


class Tally:
    """Follows one reply, to learn its length."""

    def __init__(self) -> None:
        self._reported: int | None = None
        self._chunks = 0
        self._reasons: list[Any] = []
        self.has_ended = False

    def read_event(self, event: bytes) -> None:
        self.has_ended |= (data := data_of(event)) == DONE
        self.read(data, is_chunk=True)

    def read(self, document: bytes, *, is_chunk: bool = False) -> None:
        try:
            reply = json.loads(document)
        except (ValueError, RecursionError):
            return
        self._reported = (
            _count(_field(_field(reply, "usage"), "completion_tokens")) or self._reported
        )
        for choice in _as_list(_field(reply, "choices")):
            delta = _field(choice, "delta")
            parts = [v for k, v in delta.items() if k != "role"] if isinstance(delta, dict) else []
            self._chunks += is_chunk and any([*parts, _field(choice, "text")])
            if reason := _field(choice, "finish_reason"):
                self._reasons.append(reason)
        self.has_ended |= bool(self._reasons or _field(reply, "error"))

    def outcome(self) -> tuple[int, bool] | None:
        """The tokens per answer, and whether a limit cut it short; None if it did not finish."""
        tokens = self._reported or self._chunks
        if not tokens or not self._reasons or any(r in ("abort", "error") for r in self._reasons):
            return None
        return tokens // len(self._reasons), "length" in self._reasons


def _field(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _text(content: Any) -> str:
    pieces = (_field(piece, "text") or piece for piece in _as_list(content))
    return " ".join(piece for piece in pieces if isinstance(piece, str))


def _count(value: Any) -> int | None:
    return value if type(value) is int and 0 < value <= MAX_TOKENS else None
