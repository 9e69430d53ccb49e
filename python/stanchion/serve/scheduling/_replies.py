"""The length of a reply, and whether it came to its end."""

import json
from typing import Any

from stanchion.common.events import DONE, data_of
from stanchion.serve.scheduling._requests import as_list, count_in, field_of

# Where the APIs of OpenAI, Anthropic, llama.cpp, SGLang and Ollama have them.
_COUNTS = (
    *(("usage", "completion_tokens"), ("usage", "output_tokens"), ("tokens_predicted",)),
    *(("meta_info", "completion_tokens"), ("eval_count",)),
)
_REASONS = (
    *(("incomplete_details", "reason"), ("stop_reason",), ("delta", "stop_reason")),
    *(("stop_type",), ("meta_info", "finish_reason", "type"), ("done_reason",)),
)
_CUT = ("length", "max_tokens", "max_output_tokens", "limit")
_LAST_EVENTS = (
    "message_stop",
    "error",
    *(f"response.{end}" for end in ("completed", "incomplete", "failed")),
)


class Tally:
    """Follows one reply, which should hold this many `answers`."""

    def __init__(self, answers: int = 1) -> None:
        self._answers, self._chunks, self._reasons = answers, 0, dict[Any, Any]()
        self._reported: int | None = None
        self.has_ended = False
        self.response_id: str | None = None  # of one that the upstream may have stored

    def read_event(self, event: bytes) -> None:
        self.has_ended |= (data := data_of(event)) == DONE
        self.read(data, is_chunk=True)

    def read(self, document: bytes, *, is_chunk: bool = False) -> None:
        try:
            event = json.loads(document)
        except (ValueError, RecursionError):
            return
        reply = field_of(event, "response") if field_of(event, "response", "id") else event
        self._reported = next(filter(None, (count_in(reply, *p) for p in _COUNTS)), self._reported)
        for place, choice in enumerate(as_list(field_of(reply, "choices"))):
            delta = field_of(choice, "delta")
            parts = [v for k, v in delta.items() if k != "role"] if isinstance(delta, dict) else []
            self._chunks += is_chunk and any([*parts, field_of(choice, "text")])
            if reason := field_of(choice, "finish_reason"):
                self._reasons[count_in(choice, "index") or place] = reason
        is_response = field_of(reply, "object") == "response"
        if is_response and isinstance(name := reply.get("id"), str):
            self.response_id = name
        reasons = [field_of(reply, *path) for path in _REASONS]
        reasons.append(is_response and reply.get("status") == "completed")
        if reason := next(filter(None, reasons), None):
            self._reasons[0] = reason
        if kind := field_of(event, "type"):  # such a stream has a last event of its own
            self.has_ended |= kind in _LAST_EVENTS
        else:
            self.has_ended |= len(self._reasons) >= self._answers or bool(field_of(event, "error"))

    def outcome(self) -> tuple[int, bool] | None:
        """The tokens per answer, and whether a limit cut it short; None if it did not finish."""
        tokens, reasons = self._reported or self._chunks, self._reasons.values()
        is_whole = len(reasons) >= self._answers or (reasons and self.has_ended)
        if not tokens or not is_whole or any(each in ("abort", "error") for each in reasons):
            return None
        return tokens // len(reasons), any(each in _CUT for each in reasons)
