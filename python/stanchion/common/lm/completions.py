"""The bodies of `/chat/completions`, as the servers of this API really write and read them."""

import base64
import io
import json
import re
from collections.abc import Mapping
from typing import Any

from stanchion.common.lm.messages import (
    NO_LIMIT,
    Conversation,
    NoReplyError,
    Reply,
    Sampling,
    without_thoughts,
)

# For each setting, the fields that may express it. The first that a server takes is used.
Dialect = dict[str, str | Mapping[str, Any]]

_UNSHAPED = '{"do_sample": true, "top_k": 0, "min_p": null, "repetition_penalty": 1.0}'
SPELLINGS: dict[str, list[str | Mapping[str, Any]]] = {
    "max_tokens": ["max_tokens", "max_completion_tokens"],
    "temperature": ["temperature"],
    "top_p": ["top_p"],
    "seed": ["seed"],
    # A server's or a checkpoint's own values make a model look certain, so they are switched off.
    # SGLang spells that -1, and `transformers serve` has a field of its own for them all.
    "top_k": [{"top_k": 0}, {"top_k": -1}, {"generation_config": _UNSHAPED}],
    "min_p": [{"min_p": 0}],
    "repetition_penalty": [{"repetition_penalty": 1}],
    "repeat_penalty": [{"repeat_penalty": 1}],
}

# Some servers give no reason, and some have other names for "stop".
_WHOLE = (None, "", "stop", "tool_calls", "function_call", "eos", "eos_token", "stop_sequence")
_LONGEST_SIDE_SENT = 1536
_PIECE = re.compile(r"[\u3040-\u9fff\uac00-\ud7af]{1,3}|\d{1,3}|[^\W\d]+|[^\w\s]+")
_SMALLEST_CONTEXT = 64
_FILLER = " - 1 - 2 - 3 - 4"


def sampling_fields(sampling: Sampling, dialect: Dialect) -> dict[str, Any]:
    fields: dict[str, Any] = {"n": sampling.samples} if sampling.samples > 1 else {}
    for name, spelling in dialect.items():
        fields |= {spelling: getattr(sampling, name)} if isinstance(spelling, str) else spelling
    return {name: value for name, value in fields.items() if name == "seed" or value != NO_LIMIT}


def as_sent(messages: Conversation) -> Conversation:
    """A part that holds a Pillow `image` becomes one with its URL."""

    def part_as_sent(part: Mapping[str, Any]) -> Mapping[str, Any]:
        if part.get("type") != "image":
            return part
        image, file = part["image"].convert("RGB"), io.BytesIO()
        image.thumbnail((_LONGEST_SIDE_SENT,) * 2)
        image.save(file, "JPEG", quality=95)
        url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}

    return [
        {**m, "content": [*map(part_as_sent, parts)]}
        if isinstance(parts := m.get("content"), list)
        else m
        for m in messages
    ]


def read_completion(content: bytes, source: str) -> tuple[list[Reply], int]:
    """The replies, and how many tokens of the prompt the server says that it read, or 0."""
    try:
        body = json.loads(content)
        reasons = [choice.get("finish_reason") for choice in body["choices"]]
        if not (odd := [reason for reason in reasons if reason not in (*_WHOLE, "length")]):
            first, *others = map(_reply, body["choices"])
            return [first, *others], int((body.get("usage") or {}).get("prompt_tokens") or 0)
    except (ValueError, KeyError, TypeError, AttributeError):
        message = f"{source} did not answer with a chat completion"
        raise NoReplyError("the server gave no reply", message, 200) from None
    raise NoReplyError(f"the server broke off its reply ({str(odd[0])[:30]})")


def _reply(choice: Mapping[str, Any]) -> Reply:
    """Reasoning is left out, be it in a field of its own, in a part, or in a block of the text."""
    content = choice["message"].get("content")
    refusal = choice["message"].get("refusal") or _text_of(content, "refusal")
    text = without_thoughts(_text_of(content)) or refusal.strip()
    return Reply(text, choice.get("finish_reason") == "length", bool(refusal))


def _text_of(content: Any, kind: str = "text") -> str:
    parts = content if isinstance(content, list) else [{"type": "text", "text": content or ""}]
    return "".join(part[kind] for part in parts if part.get("type") == kind)


def may_be_cut(messages: Conversation, tokens_read: int) -> bool:
    """Whether the count is below the text's words and marks, or is the size of a usual context."""
    if tokens_read < _SMALLEST_CONTEXT:
        return False
    pieces = sum(1 for m in messages for _ in _PIECE.finditer(_text_of(m.get("content"))))
    is_round = any(abs(tokens_read - size * round(tokens_read / size)) <= 4 for size in (256, 500))
    return tokens_read < pieces or is_round


def lengthened(messages: Conversation) -> Conversation:
    """By a few tokens in its first turn, which is what a server drops first."""
    k = next((k for k, m in enumerate(messages) if m["role"] != "system"), 0)
    content: Any = messages[k].get("content") or ""
    content = content + (
        [{"type": "text", "text": _FILLER}] if isinstance(content, list) else _FILLER
    )
    return [*messages[:k], {**messages[k], "content": content}, *messages[k + 1 :]]
