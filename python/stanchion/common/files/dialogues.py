"""Files of prompts and answers, of conversations, or of documents."""

from pathlib import Path
from typing import Any, NamedTuple

from stanchion.common.files.fields import Row, text_of, unpacked, value_of
from stanchion.common.files.tables import is_table, parse_rows, read_texts

_PROMPTS, _ANSWERS = ("question", "prompt"), ("answer", "response", "completion")


class Dialogue(NamedTuple):
    """`prompt` is a text or chat messages. A document or a line of plain text has no `answer`."""

    prompt: Any
    answer: str | None
    is_text: bool = False


def read_dialogues(name: str, path: str | Path) -> list[Dialogue]:
    if is_table(path := Path(path)):
        required = ([column] for column in (*_PROMPTS, "messages", "text"))
        return list(parse_rows(name, path, dialogue_of, *required))
    if not (found := [Dialogue(line, None, True) for line in read_texts(path) if line]):
        raise ValueError(f"{path}: there is no text")
    return found


def dialogue_of(row: Row) -> Dialogue:
    answer = next(filter(None, (text_of(row, name) for name in _ANSWERS)), None)
    if (messages := unpacked(value_of(row, "messages"))) is not None:
        if not (isinstance(messages, list) and messages and all(type(m) is dict for m in messages)):
            raise ValueError("messages must be a list of objects with a role and a content")
        turns = [{"role": m.get("role"), "content": text_of(m, "content") or ""} for m in messages]
        if turns[-1]["role"] == "assistant":
            return Dialogue(turns[:-1], turns[-1]["content"] or None)
        return Dialogue(turns, answer)
    for name in (*_PROMPTS, "text"):
        if prompt := text_of(row, name):
            return Dialogue(prompt, answer, name == "text" and answer is None)
    raise ValueError("question is empty")
