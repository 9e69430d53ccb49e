"""Chat messages and replies, as the common APIs and logs write them."""

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from stanchion.audit.hallucination.checking.kinds import states_nothing
from stanchion.common.files.fields import Row, is_absent, unpacked
from stanchion.common.files.stored import to_json
from stanchion.common.lm.messages import Conversation

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "ai", "model", "bot"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython"], "tool"),
    **dict.fromkeys(["function_response", "function_call_output"], "tool"),
    "function_call": "call",
    "reasoning": "reasoning",
}
_ROLE_FIELDS = ("role", "from", "type")
_CONTENT_FIELDS = ("content", "value", "output", "parts", "text", "arguments")
_SENT_FIELDS = ("role", "content", "name", "tool_calls", "tool_call_id", "function_call")
_SENT_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_SENT_PARTS = ("text", "image_url", "input_audio", "file", "refusal")


class Turn(NamedTuple):
    """`role` is system, user, assistant or tool. `calls` is the JSON of its calls of tools."""

    role: str
    text: str
    calls: str = ""
    declined: bool = False

    @property
    def response(self) -> str:
        """A call stays one after "Let me check"."""
        return self.calls if self.calls and states_nothing(self.text) else self.text


def plain(value: Any) -> Any:
    """The objects of OpenAI's and LangChain's libraries as dicts, and a cell as what it spells."""
    return value.model_dump() if hasattr(value, "model_dump") else unpacked(value)


def role_of(message: Any) -> str | None:
    names = [message.get(field) for field in _ROLE_FIELDS] if isinstance(message, Mapping) else []
    return _ROLES.get(str(next(filter(None, names), "")).strip().casefold())


def turns_of(name: str, messages: Any) -> list[Turn]:
    """One for each message."""
    if not isinstance(messages := plain(messages), list | tuple) or not messages:
        raise ValueError(f"{name} must be a list of messages, got {reprlib.repr(messages)}")
    return [_turn(f"{name}[{k}]", plain(message)) for k, message in enumerate(messages)]


def reply_of(name: str, value: Row) -> Turn:
    """From a message, a completion, or a Batch's result. Of several choices, the first."""
    if value.get("status_code", 200) != 200:
        raise ValueError(f"the request failed with the status {reprlib.repr(value['status_code'])}")
    value = value["body"] if isinstance(value.get("body"), Mapping) else value
    choices, items = unpacked(value.get("choices")), unpacked(value.get("output"))
    if isinstance(choices, list) and choices and isinstance(choices[0], Mapping):
        value = choices[0].get("message") or choices[0]
    elif isinstance(items, list) and items:
        return turns_of(f"{name}.output", items)[-1]
    if not isinstance(value, Mapping) or not {*value} & {"content", "text", "tool_calls"}:
        raise TypeError(f"{name} must be text or a model's reply, got {reprlib.repr(value)}")
    return _turn(name, {**value, "role": "assistant"})


def _turn(name: str, message: Any) -> Turn:
    if (role := role_of(message)) is None:
        raise ValueError(
            f"{name} must be a message with a role such as user or assistant, "
            f"got {reprlib.repr(message)}"
        )
    contents = (message.get(field) for field in _CONTENT_FIELDS)
    content = next((each for each in contents if not is_absent(each)), "")
    if role == "reasoning":
        return Turn("assistant", "")
    if role == "call":
        return Turn("assistant", "", _as_text({"tool_calls": [unpacked(content)]}))
    content = content if isinstance(content, str) else unpacked(content)
    parts = content if isinstance(content, list | tuple) else [content]
    kinds = [part.get("type") if isinstance(part, Mapping) else None for part in parts]
    calls = [part for part, kind in zip(parts, kinds, strict=True) if kind == "tool_use"]
    given = unpacked(message.get("tool_calls")) or message.get("function_call") or []
    calls += given if isinstance(given, list | tuple) else [given]
    role = "tool" if "tool_result" in kinds else role
    refusal = message.get("refusal") if isinstance(message.get("refusal"), str) else None
    text = _joined([*_texts(parts, role == "tool")]) or refusal or ""
    if not text.isascii():
        text = text.encode(errors="replace").decode()  # half of an emoji, where a log was cut
    is_declined = bool(refusal) or "refusal" in kinds
    return Turn(role, text, _as_text({"tool_calls": calls}) if calls else "", is_declined)


def _texts(parts: Sequence[Any], is_result: bool) -> Iterator[str]:
    """Images, sound, files and reasoning have none. A tool may return any JSON."""
    for part in parts:
        if not isinstance(part, Mapping):
            yield _as_text(part)
        elif part.get("type") == "tool_result":
            inner = part.get("content") or ""
            yield from _texts(inner if isinstance(inner, list) else [inner], True)
        elif is_result and part.get("type") not in ("text", "input_text", "image", "image_url"):
            yield _as_text(part)
        elif isinstance(text := part.get("text") or part.get("refusal"), str):
            yield "" if part.get("thought") else text


def _joined(texts: list[str]) -> str:
    """A line ends between two parts, unless a space does."""
    texts = [*filter(None, texts)]
    return "".join(
        "\n" * bool(before and not (before[-1].isspace() or text[0].isspace())) + text
        for before, text in zip(["", *texts], texts, strict=False)
    )


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value).decode()


def as_plain_chat(turns: Sequence[Turn]) -> Conversation:
    """Text in alternating turns, which every template takes. A tool speaks as the user."""
    runs = groupby(turns, lambda turn: "user" if turn.role == "tool" else turn.role)
    return [
        {"role": role, "content": "\n\n".join(filter(None, (t.text or t.calls for t in run)))}
        for role, run in runs
    ]


def as_sent(messages: Sequence[Any], turns: Sequence[Turn]) -> Conversation:
    """OpenAI's own messages go to a server as they are, with their images and calls."""
    messages = [*map(plain, messages)]
    if not all(map(_is_openais, messages)):
        return as_plain_chat(turns)
    return [
        {k: m[k] for k in _SENT_FIELDS if k in m and (k == "content" or m[k] is not None)}
        for m in messages
    ]


def _is_openais(message: Row) -> bool:
    content = message.get("content")
    is_listed = isinstance(content, list) and all(
        isinstance(part, Mapping) and part.get("type") in _SENT_PARTS for part in content
    )
    is_call = content is None and bool(message.get("tool_calls") or message.get("function_call"))
    return message.get("role") in _SENT_ROLES and (isinstance(content, str) or is_listed or is_call)
