"""Facts as tokens. Places are found by character offsets, and nothing is ever padded."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from stanchion.common.lm.batching import Tokens
from stanchion.common.lm.loading import (
    Model,
    Tokenizer,
    context_length,
    is_far_too_long,
    text_config,
)
from stanchion.repair.editing._facts import Fact, map_or_name_problems, subject_end

# Each fact is also learnt after this, so that it holds away from the start of a text.
PREFIX = "The report was published early the following year. "
MAX_PROMPT_TOKENS = 1024


class Line(NamedTuple):
    before: Tokens
    after: Tokens  # from the subject's last token to the end of the prompt
    answer: Tokens


class Request(NamedTuple):
    lines: tuple[Line, ...]
    probe: Line  # the subject alone, whose continuation should stay as it was

    def size(self) -> int:
        return sum(len(part) for line in self.lines for part in line)


class Encoder:
    def __init__(self, model: Model, tokenizer: Tokenizer) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise ValueError("tokenizer must be a fast one, which reports character offsets")
        self._tokenizer = tokenizer
        window = getattr(text_config(model), "sliding_window", None)
        self.limit: int = min(filter(None, [context_length(model), window, MAX_PROMPT_TOKENS]))
        sample = tokenizer("a", return_special_tokens_mask=True)
        added = len(list(takewhile(bool, sample["special_tokens_mask"])))
        self.start: Tokens = tuple(sample["input_ids"][:added])  # BOS, if the tokenizer adds one

    def plain(self, text: str) -> Tokens:
        return tuple(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def line(self, prompt: str, answer: str = "", end_of_subject: int = 1) -> Line:
        if is_far_too_long(size := len(prompt) + len(answer), self.limit):
            raise ValueError(
                f"a prompt and answer may have {self.limit} tokens, got {size:,} characters"
            )
        rest = _gap(prompt, answer) + answer
        asked = self._tokenizer(
            prompt, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        tokens, whole = tuple(asked["input_ids"]), self.plain(prompt + rest)
        # A token may span the joint, but the model will be given the prompt without it.
        wanted = whole[len(tokens) :] if whole[: len(tokens)] == tokens else self.plain(rest)
        tokens = self.start + tokens
        if (length := len(tokens + wanted)) > self.limit:
            raise ValueError(f"a prompt and answer may have {self.limit} tokens, got {length}")
        site = sum(start < end_of_subject for start, _ in asked["offset_mapping"]) - 1
        if site < 0 or (answer and not wanted):
            raise ValueError("the tokenizer has no tokens for the subject or for the answer")
        site += len(self.start)
        return Line(tokens[:site], tokens[site:], wanted)

    def requests(self, facts: Sequence[Fact]) -> list[Request]:
        return map_or_name_problems(self._request, facts, place=lambda fact: fact.source)

    def _request(self, fact: Fact) -> Request:
        def lines(prompt: str, answer: str, end: int) -> list[Line]:
            both = [
                self.line(prefix + prompt, answer, len(prefix) + end) for prefix in ("", PREFIX)
            ]
            # A text's first token is an attention sink, whose state says little about the subject.
            return [line for line in both if line.before]

        probe = lines(fact.subject, "", len(fact.subject))[0]
        return Request(tuple(lines(fact.prompt, fact.target_new, subject_end(fact))), probe)


def _gap(prompt: str, answer: str) -> str:
    """A space, but not where writing has none."""
    if not answer:
        return ""
    last = prompt[-1]
    opens = unicodedata.category(last) in ("Ps", "Pi", "Sc") or prompt.endswith((' "', " '"))
    closes = re.match(r"[,.;:!?)\]}](?!\w)", answer)
    is_unspaced = unicodedata.east_asian_width(last) in "WF" and unicodedata.category(last) != "So"
    is_korean = "HANGUL" in unicodedata.name(last, "")
    return "" if opens or closes or (is_unspaced and not is_korean) else " "
