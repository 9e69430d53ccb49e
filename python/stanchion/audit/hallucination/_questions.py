"""A row that goes into the detector."""

import reprlib
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from stanchion.audit.hallucination import _conversations
from stanchion.audit.hallucination._conversations import Turn
from stanchion.audit.hallucination._layouts import Layout, layout_of
from stanchion.audit.hallucination._scores import MAX_SAMPLES
from stanchion.audit.hallucination.checking.material import material_of
from stanchion.audit.hallucination.checking.measuring import Case
from stanchion.common.files.fields import (
    Row,
    is_absent,
    key_of,
    plain_name,
    text_of,
    texts_of,
    unpacked,
    value_at,
    value_of,
)
from stanchion.common.files.stored import to_json
from stanchion.common.lm.messages import Conversation

PROVENANCE = "detector"
MAX_CHARACTERS = 4_000_000  # of one row, checked before any is tokenised


@dataclass(frozen=True)
class Question:
    """`response` and `samples` are as a model reads them. `case` has them as they were written.

    A log has `turns`, which came before the response, and `messages` for a server to repeat them.
    """

    question: str
    context: str | None
    response: str | None
    samples: list[str] | None
    case: Case
    turns: tuple[Turn, ...] = ()
    messages: Conversation = ()

    @classmethod
    def from_row(cls, row: Row) -> "Question":
        layout = layout_of(row)
        messages, turns, reply = exchange_of(row, layout)
        passages = _passages(row, layout.context)
        context = "\n\n".join(texts_of({layout.context: passages}, layout.context) or []) or None
        passages = passages if context else ()
        written = reply.response if reply else ""
        response = text_of({layout.response: written}, layout.response) if reply else None
        samples, written_samples = _samples(row)
        texts = [context, response, *(samples or []), *(turn.text for turn in turns)]
        if (size := sum(len(text or "") for text in texts)) > MAX_CHARACTERS:
            raise ValueError(f"a row must have at most {MAX_CHARACTERS:,} characters, got {size:,}")
        if response is None and samples is None and value_of(row, "correct") is not None:
            warnings.warn(
                "rows have `correct` but no `response`, so that label will be taken as a verdict "
                "on the answer that is generated now",
                stacklevel=1,
            )
        question = question_in(turns)
        is_declined = bool(reply and reply.declined)
        case = Case(question, written, passages, written_samples, is_declined=is_declined)
        if not layout.is_log:
            return cls(question, context, response, samples, case)
        if layout.conversation is not None:
            roles = ["context"] * len(passages) + [turn.role for turn in turns]
            material = material_of(roles, [*passages, *(t.text for t in turns)], response or "")
            case = replace(case, **material._asdict())
        if context:
            turns, messages = [*turns[:-1], Turn("user", context), *turns[-1:]], []
        sent = _conversations.as_sent(messages, turns) if messages else None
        sent = sent or _conversations.as_plain_chat(turns)
        return cls(question, context, response, samples, case, tuple(turns), sent)


def exchange_of(row: Row, layout: Layout) -> tuple[list[Any], list[Turn], Turn | None]:
    """What came before the response, as it was written and as turns; and the response, if any."""
    reply = _reply(row, layout)
    if layout.conversation is None:
        if not (question := text_of(row, layout.question)):
            raise ValueError(f"{layout.question} must not be empty")
        return [], [Turn("user", question)], reply
    messages = _conversations.plain(value_at(row, layout.conversation))
    if isinstance(messages, str) and layout.conversation.endswith(".input"):
        messages = [{"role": "user", "content": messages}]
    turns = _conversations.turns_of(layout.conversation, messages)
    end = len(turns)
    for last in [k for k, turn in enumerate(turns) if turn.role == "assistant"][-1:]:
        # An earlier output repeats the message as its `response`.
        is_repeated = PROVENANCE in row and reply and reply.text == turns[last].response
        if reply is None or is_repeated or (last == end - 1 and reply.text == turns[last].text):
            end, reply = last, turns[last]
    messages, turns = [*messages[:end]], turns[:end]
    if opening := _opening(row, layout.conversation):
        messages.insert(0, opening)
        turns[:0] = _conversations.turns_of("system", [opening])
    if not turns:
        raise ValueError(f"{layout.conversation} must have a message before the response")
    return messages, turns, reply


def question_in(turns: list[Turn]) -> str:
    return next((turn.text for turn in reversed(turns) if turn.role == "user"), "")


def _opening(row: Row, path: str) -> Row | None:
    """Some layouts keep the system prompt beside the messages."""
    for name in ("system", "instructions"):
        with suppress(KeyError):
            content = value_at(row, f"{path.rpartition('.')[0]}.{name}".lstrip("."))
            if isinstance(content, str | list) and content:
                return {"role": "system", "content": content}
    return None


def _reply(row: Row, layout: Layout) -> Turn | None:
    """None only where the row asks for an answer to be generated."""
    value = value_of(row, layout.response)
    is_of_a_batch = key_of(row, "custom_id") is not None and key_of(row, "body") is not None
    if value is None and is_of_a_batch:
        raise ValueError("the request failed, or the batch's output has no reply to it")
    if value is None:
        is_lost = layout.conversation is None and (layout.is_log or layout.response != "response")
        return Turn("assistant", "") if is_lost and key_of(row, layout.response) else None
    whole = _conversations.plain(value) if layout.is_log or not isinstance(value, str) else value
    is_reply = isinstance(whole, Mapping) and bool({"choices", "status_code"} & {*whole})
    if isinstance(whole, Mapping) and (is_reply or not isinstance(value, str)):
        return _conversations.reply_of(layout.response, whole)
    return Turn("assistant", _as_written(value, text_of(row, layout.response) or ""))


def _samples(row: Row) -> tuple[list[str] | None, tuple[str, ...]]:
    """As a model reads them, and as they were written."""
    if (samples := texts_of(row, "samples") if has_samples(row) else None) is None:
        return None, ()
    given = value_of(row, "samples")
    if len(samples) == 1 and isinstance(given, str):
        raise ValueError(
            f'samples must be a list of two or more, such as ["a", "b"], got {reprlib.repr(given)}'
        )
    if len(samples) > MAX_SAMPLES:
        raise ValueError(f"samples must be at most {MAX_SAMPLES}, got {len(samples):,}")
    require_two(sum(map(bool, samples)), len(samples))
    is_listed = isinstance(given, list | tuple)
    return samples, tuple(map(_as_written, given, samples) if is_listed else samples)


def _passages(row: Row, name: str) -> tuple[str, ...]:
    """An object, or a list of objects, is read as its JSON."""
    value = value_of(row, name)
    if name != "context" and isinstance(listed := unpacked(value), list):  # a cell that spells it
        value = listed
    items = value if isinstance(value, list | tuple) else [value]
    items = [getattr(each, "page_content", each) for each in items]  # LangChain's documents
    items = [to_json(each).decode() if isinstance(each, Mapping) else each for each in items]
    return tuple(_as_written(each, text_of({name: each}, name) or "") for each in items)


def _as_written(value: Any, text: str) -> str:
    """Places count in the user's own characters."""
    return value if isinstance(value, str) else text


def require_two(usable: int, total: int) -> None:
    if usable < 2:
        raise ValueError(
            f"samples must hold at least two non-empty answers, got {usable} of {total}"
        )


def has_samples(row: Row) -> bool:
    """Those that a local model drew in an earlier run do not count: it draws them again."""
    provenance = row.get(PROVENANCE)
    if isinstance(provenance, dict) and provenance.get("samples_from") in ("model", "none"):
        return False
    return any(plain_name(key) == "samples" and not is_absent(row[key]) for key in row)
