"""What the gateway reads in requests of any API. It passes on what it cannot read."""

import json
from typing import Any, NamedTuple

from stanchion.serve.scheduling._predictor import MAX_TOKENS

_CHARACTERS_PER_TOKEN = 4
_LIMITS = (
    "max_completion_tokens",
    "max_tokens",
    "max_output_tokens",
    "max_new_tokens",
    "n_predict",
    "num_predict",
)
_PROMPTS = "input", "prompt", "text", "input_ids", "input_prefix"


class Demand(NamedTuple):
    input_tokens: int
    prompt: str | None
    max_tokens: int | None
    system: str | None
    answers: int  # that the reply should hold


def demand_of(body: dict[str, Any]) -> Demand:
    """The prompt's length is estimated from its characters. The last message stands for a chat."""
    places = body, body.get("sampling_params"), body.get("options")
    limits = (count_in(place, name) for place in places for name in _LIMITS)
    given = as_list(body.get("messages") or next(filter(None, map(body.get, _PROMPTS)), None))
    rules = [body.get("system"), body.get("instructions")]
    rules += [m.get("content") for m in given if field_of(m, "role") in ("system", "developer")]
    parts = [_content(m) for m in given if field_of(m, "role") not in ("system", "developer")]
    texts, system = [_text(part) for part in parts], " ".join(filter(None, map(_text, rules)))
    ids = sum(isinstance(item, int) for part in parts for item in as_list(part))
    calls = [field_of(message, "tool_calls") for message in given]
    tools = sum(len(json.dumps(part)) for part in (body.get("tools"), *calls) if part)
    prompts = sum(isinstance(each, str | list) for each in as_list(body.get("prompt")))
    return Demand(
        ids + (sum(map(len, texts)) + len(system) + tools) // _CHARACTERS_PER_TOKEN,
        next(filter(None, reversed(texts)), None),
        next(filter(None, limits), None),
        system or None,
        (count_in(body, "n") or 1) * max(prompts, 1),
    )


def field_of(value: Any, *path: str) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def count_in(value: Any, *path: str) -> int | None:
    found = field_of(value, *path)
    return found if type(found) is int and 0 < found <= MAX_TOKENS else None


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _content(item: Any) -> Any:
    return (item.get("content") or item.get("output")) if isinstance(item, dict) else item


def _text(content: Any) -> str:
    """A tool's result nests one level deeper."""
    pieces = (
        inner
        for piece in as_list(content)
        for inner in as_list(field_of(piece, "content") or piece)
    )
    texts = (field_of(piece, "text") or piece for piece in pieces)
    return " ".join(text for text in texts if isinstance(text, str))
