"""What a model is asked, and what it replies, wherever it runs."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stanchion._options import check_integer, check_number

Conversation = Sequence[Mapping[str, Any]]
Prompt = str | Conversation

NO_LIMIT = 2**31 - 1  # as `max_tokens`, which a server is then not sent


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How replies are drawn. Nothing else shapes them, and a temperature of 0 is greedy."""

    samples: int = 1
    temperature: float = 0.0
    top_p: float = 1.0
    max_tokens: int = 256
    seed: int = 0

    def __post_init__(self) -> None:
        checked = {
            "samples": check_integer("samples", self.samples, 1),
            "temperature": check_number("temperature", self.temperature, "[0, inf)"),
            "top_p": check_number("top_p", self.top_p, "(0, 1]"),
            "max_tokens": check_integer("max_tokens", self.max_tokens, 1),
            "seed": check_integer("seed", self.seed, 0),
        }
        vars(self).update(checked)  # as plain numbers, which JSON can hold


class Request(NamedTuple):
    """Chat messages, each with a `role` and a `content`, and how to draw the replies to them."""

    messages: Conversation
    sampling: Sampling = Sampling()


class Reply(NamedTuple):
    """A model's answer, without any reasoning before it.

    Attributes:
        truncated: Whether it was still going at `max_tokens`.
        declined: Whether the server marked it as a refusal.
    """

    text: str
    truncated: bool = False
    declined: bool = False


class NoReplyError(ValueError):
    """One request failed, and others may not. `cause` quotes nothing of it or of the reply."""

    def __init__(self, cause: str, message: str | None = None, status: int | None = None) -> None:
        super().__init__(message or cause)
        self.cause, self.status = cause, status


class TooLongError(ValueError):
    """A text does not fit a local model."""


Outcome = list[Reply] | NoReplyError


def answer_span(text: str) -> tuple[int, int]:
    """Where the answer lies, after any reasoning.

    Some chat templates open the block themselves. One that is not closed was cut off.
    """
    start = len(text) - len(rest := text.rpartition("</think>")[2])
    return start, start + len(rest.partition("<think>")[0])


def without_thoughts(text: str) -> str:
    return text[slice(*answer_span(text))].strip()


def as_conversations(name: str, prompts: Iterable[Prompt]) -> list[Conversation]:
    conversations = []
    for k, prompt in enumerate(as_list(name, prompts)):
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not isinstance(messages, Sequence) or not all(
            isinstance(message, Mapping)
            and message.get("role") in ("system", "user", "assistant")
            and isinstance(message.get("content"), str)
            for message in messages
        ):
            raise TypeError(
                f"{name}[{k}] must be text or chat messages, got {reprlib.repr(prompt)}"
            )
        if not messages or messages[-1]["role"] != "user" or not messages[-1]["content"].strip():
            raise ValueError(f"{name}[{k}] must end with a user's text, got {reprlib.repr(prompt)}")
        conversations.append(messages)
    return conversations


def as_list(name: str, values: Iterable[Any]) -> list[Any]:
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list, got {type(values).__name__}")
    if not (found := list(values)):
        raise ValueError(f"{name} must not be empty")
    return found
