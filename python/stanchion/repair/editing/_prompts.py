"""Facts as tokens. Places are found by character offsets, and nothing is ever padded."""

import re
import unicodedata
from bisect import bisect_left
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
from stanchion.common.lm.prompter import Prompter
from stanchion.repair.editing._facts import Fact, map_or_name_problems
from stanchion.repair.editing._wordings import CHAT, PLAIN, Style, Wording

MAX_PROMPT_TOKENS = 1024
LINES_PER_STEP = 3
_PROBES = (
    Wording("Tell me about ", "."),
    Wording("Why does ", " matter?"),
    Wording("Write a story with ", " in it."),
    Wording("Do you like ", "?"),
)


class Line(NamedTuple):
    before: Tokens
    after: Tokens  # from the subject's last token to the end of the prompt
    answer: Tokens


class Request(NamedTuple):
    lines: tuple[Line, ...]
    probes: tuple[Line, ...]  # other mentions of the subject, which should go on as they did

    def size(self) -> int:
        """Of the lines that a step reads."""
        return sum(len(part) for line in self.lines[:LINES_PER_STEP] for part in line)


def style_of(tokenizer: Tokenizer, chat: bool | Style | None) -> Style:
    """By default, through the chat template if there is one."""
    has_template = getattr(tokenizer, "chat_template", None) is not None
    is_chat = has_template if chat is None else chat.is_chat if isinstance(chat, Style) else chat
    if is_chat and not has_template:
        raise ValueError("chat needs a tokenizer that has a chat template")
    return chat if isinstance(chat, Style) else CHAT if is_chat else PLAIN


class Encoder:
    def __init__(self, model: Model, tokenizer: Tokenizer, style: Style = PLAIN) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise ValueError("tokenizer must be a fast one, which reports character offsets")
        self.tokenizer, self.style = tokenizer, style
        self.prompter = Prompter(model, tokenizer) if style.is_chat else None
        window = None if style.is_chat else getattr(text_config(model), "sliding_window", None)
        self.limit: int = min(filter(None, [context_length(model), window, MAX_PROMPT_TOKENS]))
        sample = tokenizer("a", return_special_tokens_mask=True)
        added = len(list(takewhile(bool, sample["special_tokens_mask"])))
        self.start: Tokens = tuple(sample["input_ids"][:added])  # BOS, if the tokenizer adds one

    def plain(self, text: str) -> Tokens:
        return tuple(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def line(
        self, prompt: str, answer: str = "", end_of_subject: int = 1, system: str | None = None
    ) -> Line:
        if is_far_too_long(size := len(prompt) + len(answer), self.limit):
            raise ValueError(
                f"a prompt and answer may have {self.limit} tokens, got {size:,} characters"
            )
        if self.prompter is None:
            line = self._plain_line(prompt, answer, end_of_subject)
        else:
            line = self._chat_line(self.prompter, prompt, answer, end_of_subject, system)
        if (length := sum(map(len, line))) > self.limit:
            raise ValueError(f"a prompt and answer may have {self.limit} tokens, got {length}")
        return line

    def _chat_line(
        self, prompter: Prompter, prompt: str, answer: str, end: int, system: str | None
    ) -> Line:
        messages = [{"role": "user", "content": prompt}]
        try:
            tokens = prompter.prompt(
                [{"role": "system", "content": system}] * bool(system) + messages
            )
        except ValueError:  # some templates take no system message
            tokens = prompter.prompt(messages)
        # Counted from the end, since what stands before the message varies.
        alone, ((start, stop), _) = prompter.prompt(messages), prompter.last_message(messages)
        decode, head = self.tokenizer.decode, prompt[:end]
        found = bisect_left(
            range(stop - 1), True, start, key=lambda k: head in decode(alone[: k + 1])
        )
        site = len(tokens) - len(alone) + found
        return Line(tokens[:site], tokens[site:], prompter.answer(answer)[0])

    def _plain_line(self, prompt: str, answer: str, end_of_subject: int) -> Line:
        rest = _gap(prompt, answer) + answer
        asked = self.tokenizer(
            prompt, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        tokens, whole = tuple(asked["input_ids"]), self.plain(prompt + rest)
        # A token may span the joint, but the model will be given the prompt without it.
        wanted = whole[len(tokens) :] if whole[: len(tokens)] == tokens else self.plain(rest)
        tokens = self.start + tokens
        site = sum(start < end_of_subject for start, _ in asked["offset_mapping"]) - 1
        if site < 0 or (answer and not wanted):
            raise ValueError("the tokenizer has no tokens for the subject or for the answer")
        site += len(self.start)
        return Line(tokens[:site], tokens[site:], wanted)

    def requests(self, facts: Sequence[Fact]) -> list[Request]:
        return map_or_name_problems(self._request, facts, place=lambda fact: fact.source)

    def mentions(self, fact: Fact, answer: str, wordings: Sequence[Wording]) -> tuple[Line, ...]:
        worded = [(*wording.of(fact), wording.system) for wording in wordings]
        found = [self.line(prompt, answer, end, system) for prompt, end, system in worded]
        # A text's first token is an attention sink, whose state says little about the subject.
        return tuple(line for line in found if line.before)

    def _request(self, fact: Fact) -> Request:
        found = self.mentions(fact, fact.target_new, self.style.wordings)
        alone = Fact("{}", fact.subject, "?")
        if self.prompter is None:
            return Request(found, self.mentions(alone, "", self.style.wordings[:2])[:1])
        # An answer that ends its turn cannot run on into nonsense.
        ended = tuple(line._replace(answer=line.answer + self.prompter.closing) for line in found)
        return Request(ended, self.mentions(alone, f"{fact.subject} is a", _PROBES))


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
