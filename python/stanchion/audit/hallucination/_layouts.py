"""Where a row has its question, response and context, in each of the layouts that are known."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from stanchion.audit.hallucination._conversations import plain, role_of
from stanchion.common.files.fields import Row, is_absent, plain_name, unpacked, value_at

# The columns by which a table is known, of which it needs one set.
REQUIRED = (
    *([name] for name in ("question", "messages", "conversations", "conversation", "user_input")),
    *(["input", name] for name in ("actual_output", "actualoutput")),
    ["custom_id"],
    ["request", "response"],
)
_CONVERSATIONS = ("messages", "conversations", "conversation", "user_input", "input")
_REQUESTS = ("body", "request")
RETRIEVED = ("retrieved_contexts", "retrieval_context", "retrievalcontext")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Za-z][a-z]*")
_ANSWERS = {"answer", "response", "reply", "output", "completion", "prediction", "generation"}
_ANSWERS |= {"responses", "outputs", "completions", "predictions", "generations"}
_ANSWERS |= {"generated", "assistant"}
_ACCEPTED = {"expected", "reference", "ground", "gold", "golden", "correct", "accepted", "true"}
_ACCEPTED |= {"target", "ideal", "right", "has", "is", "num", "n"}


class Layout(NamedTuple):
    """The names of a row's fields. `conversation` is a path, if the row has one."""

    question: str
    response: str
    context: str
    conversation: str | None
    is_log: bool  # of an application, whose prompt is to be repeated as it was


def layout_of(row: Row) -> Layout:
    names = {plain_name(key) for key in row}
    filled = {plain_name(key) for key, value in row.items() if not is_absent(value)}

    def first(*candidates: str) -> str:
        """A table of several layouts has the others' columns too, empty."""
        return next(
            (c for among in (filled, names) for c in candidates if c in among), candidates[0]
        )

    question = first("question", "user_input", "input")
    # DeepEval's `context` is what should have been retrieved.
    context = first(*RETRIEVED, "context", "contexts")
    context = context if context in names else "context"
    is_ragas = bool(names & {"contexts", "retrieved_contexts"})
    response = first("response", "actual_output", "actualoutput", *["answer"] * is_ragas)
    conversation = next(_conversations(row, filled), None)
    if conversation is None and question not in filled:  # so that its fault is named
        conversation = next((name for name in _CONVERSATIONS[:3] if name in names), None)
    is_log = conversation is not None or bool(names & {"user_input", "actual_output"})
    return Layout(question, response, context, conversation, is_log)


def _conversations(row: Row, filled: set[str]) -> Iterator[str]:
    paths = [name for name in _CONVERSATIONS if name in filled]
    paths += [f"{name}.{p}" for name in _REQUESTS if name in filled for p in ("messages", "input")]
    for path in paths:
        with suppress(KeyError):
            value = plain(value_at(row, path))
            is_listed = isinstance(value, list | tuple) and value and role_of(plain(value[0]))
            if is_listed or (isinstance(value, str) and path.endswith(".input")):
                yield path


def answer_like(fields: Row, depth: int = 3) -> Iterator[str]:
    """The paths of fields that may hold what a model answered."""
    for key, value in fields.items():
        words = [word.casefold() for word in _WORD.findall(str(key))]
        words = words[:-1] if words[-1:] in (["text"], ["content"], ["message"]) else words
        if is_absent(value) or isinstance(value, bool) or _ACCEPTED.intersection(words):
            continue
        inner: Any = unpacked(value)
        inner, step = (inner[-1], "[-1]") if isinstance(inner, list) and inner else (inner, "")
        if _ANSWERS.intersection(words[-1:]) or role_of(inner) == "assistant":
            if depth == 3 or not isinstance(inner, int | float):  # such as a count of tokens
                yield str(key)
        elif isinstance(inner, Mapping) and depth:
            yield from (f"{key}{step}.{path}" for path in answer_like(inner, depth - 1))
