"""LiteLLM's generic guardrail API. It sends a call's prompt and its reply in two requests."""

import json
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, NamedTuple

from stanchion.audit.hallucination._guard import Check
from stanchion.audit.hallucination._replies import WITHHELD, Body
from stanchion.common.relaying import RefusalError

UNSEEN = Check(
    flagged=True, error="its prompt is unknown; the guardrail's mode must be [pre_call, post_call]"
)
_KEPT_CALLS, _KEPT_CHARACTERS = 10_000, 2**26


class Exchange(NamedTuple):
    messages: list[Any] | None
    replies: list[Any]
    context: Any


class Calls:
    """The latest calls' prompts. A stream is sent several times, so they stay until pushed out."""

    def __init__(self) -> None:
        self._prompts, self._size = OrderedDict[str, str](), 0

    def exchange_of(self, body: Body) -> Exchange | None:
        """None for a prompt, which is kept."""
        texts, name = body.get("texts") or [], str(body.get("litellm_call_id") or "")[:200]
        if body.get("input_type") not in ("request", "response") or not isinstance(texts, list):
            raise RefusalError(400, "invalid", "the body needs an input_type, and a list of texts")
        messages = body.get("structured_messages")
        if body["input_type"] == "request":
            if name:
                self._keep(name, messages or [{"role": "user", "content": t} for t in texts])
            return None
        if not texts:  # calls of tools alone
            return None
        messages = json.loads(self._prompts[name]) if name in self._prompts else messages
        options = body.get("additional_provider_specific_params")
        context = options.get("context") if isinstance(options, dict) else None
        calls = body.get("tool_calls") if len(texts) == 1 else None
        replies = [{"content": text, "tool_calls": calls} for text in texts]
        return Exchange(messages or None, replies, context)

    def _keep(self, name: str, messages: Any) -> None:
        self._size -= len(self._prompts.pop(name, ""))
        self._prompts[name] = json.dumps(messages)
        self._size += len(self._prompts[name])
        while len(self._prompts) > _KEPT_CALLS or self._size > _KEPT_CHARACTERS:
            self._size -= len(self._prompts.popitem(last=False)[1])


def action_on(checks: Iterable[Check]) -> Body:
    """The API has no place for a note, so a flagged answer is blocked."""
    for check in checks:
        if check.flagged:
            cause = f"Its risk is {check.risk:.2f}." if check.error is None else f"({check.error})"
            return {"action": "BLOCKED", "blocked_reason": f"{WITHHELD} {cause}"}
    return {"action": "NONE"}
