"""One interface to a local model, a server or a function, and the choice between them."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from stanchion.common.extras import require_extra
from stanchion.common.lm.messages import Conversation, Outcome, Reply, Request, without_thoughts
from stanchion.common.lm.server import ChatServer

# A model's name or folder, a loaded model or its pair with a tokenizer, a server, a function, or
# a function under the name by which its replies are cached: {"name": function}.
Respondent = str | Path | ChatServer | Callable[[Any], str] | Any

_ROWS_BEFORE_GIVING_UP = 10


class Responder(Protocol):
    _at_once: int  # requests worth a call; more would only risk losing them to an interruption

    @property
    def identity(self) -> list[Any] | None:
        """What decides its replies, for a cache; or None if that is not known."""

    def draw(self, requests: Sequence[Request]) -> list[Outcome]: ...


def _local_model(model: Any, **placement: Any) -> Responder:
    from stanchion.common.lm.loading import load_model
    from stanchion.common.lm.local import LocalModel

    return LocalModel(*load_model(*(model if isinstance(model, tuple) else [model]), **placement))


def responder_of(
    name: str,
    model: Respondent,
    *,
    load: Callable[..., Responder] = _local_model,
    argument: Callable[[Conversation], Any] = lambda messages: messages,
    **placement: Any,
) -> Responder:
    """A local model is made by `load`. A function is called with `argument(messages)`."""
    if isinstance(model, ChatServer):
        return model
    if isinstance(model, str | Path | tuple) or hasattr(model, "generation_config"):
        require_extra("models")
        return load(model, **placement)
    label, function = None, model
    if isinstance(model, Mapping) and len(model) == 1:
        ((label, function),) = model.items()
    if not callable(function):
        raise TypeError(
            f"{name} must be a model, a ChatServer, a function or {{name: function}}, "
            f"got {type(model).__name__}"
        )
    return _Function(
        None if label is None else ["function", label], name, lambda m: function(argument(m))
    )


@dataclass
class _Function:
    identity: list[Any] | None
    name: str
    call: Callable[[Conversation], Any]
    _at_once = 1

    def draw(self, requests: Sequence[Request]) -> list[Outcome]:
        return [[self._reply(messages) for _ in range(s.samples)] for messages, s in requests]

    def _reply(self, messages: Conversation) -> Reply:
        if not isinstance(text := self.call(messages), str | None):
            raise TypeError(f"{self.name}'s function must return text, got {type(text).__name__}")
        return Reply(without_thoughts(text or ""))


class EarlyStop:
    """Stops a run whose first rows all fail for one cause, before it pays for the others."""

    def __init__(self, *, is_on: bool) -> None:
        self._is_on, self._causes = is_on, list[str]()

    def note(self, cause: str | None, rows: int = 1) -> None:
        """None is for a row that did not fail."""
        first = self._causes[0] if self._causes else cause
        self._is_on &= cause is not None and _without_numbers(cause) == _without_numbers(first)
        if self._is_on and cause is not None:
            self._causes += [cause] * rows

    def check(self) -> None:
        if self._is_on and len(self._causes) >= _ROWS_BEFORE_GIVING_UP:
            raise ConnectionError(
                f"stopped, since the first {len(self._causes)} rows all failed: {self._causes[0]}"
            )


def _without_numbers(cause: str | None) -> str:
    """Nor the ids of requests, which hold digits too."""
    return re.sub(r"[\w,-]*\d[\w,-]*", "", cause or "")
