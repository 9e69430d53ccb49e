"""From questions and answers to tokens, and back."""

import copy
import re
from collections.abc import Iterable
from functools import cache
from itertools import compress

from jinja2 import TemplateError

from stanchion.common.lm.batching import Tokens
from stanchion.common.lm.loading import (
    Model,
    Tokenizer,
    context_length,
    is_far_too_long,
    text_config,
)
from stanchion.common.lm.messages import Conversation, Prompt, TooLongError, as_conversations

Span = tuple[int, int]

_PLACEHOLDER = "\ue000"  # a private-use character, which no template contains


class Prompter:
    """One model's way of being asked: its chat template, or lines of "Question:" and "Answer:"."""

    def __init__(self, model: Model, tokenizer: Tokenizer) -> None:
        if model.config.is_encoder_decoder:
            raise ValueError(f"model must be a causal language model, got {type(model).__name__}")
        if not tokenizer.is_fast:
            raise ValueError("tokenizer must be a fast one, which reports where its tokens lie")
        self.limit = context_length(model)
        self._tokenizer = copy.deepcopy(tokenizer)  # encoding leaves its options set
        self._is_chat = tokenizer.chat_template is not None
        added = tokenizer.added_tokens_decoder
        self._special = {token for token in added if added[token].special}
        names = "|".join(re.escape(added[token].content) for token in self._special)
        self._special_name = re.compile(names or r"(?!)")
        self._lead, self._gap, closing = self._around_an_answer()
        # Some templates start the reasoning themselves, so that a reply only closes it.
        self.opened_thoughts = "<think>" * self._lead.rstrip().endswith("<think>")
        ends = [token for token in self._encode(closing, False) if token in self._special]
        # What a model is taught to write after an answer.
        self.closing = (*ends, tokenizer.eos_token_id)[:1] if self._is_chat else self._line_break()
        self.end_tokens = {*ends[:1], *self._listed_ends(model)}  # many leave out the template's
        self.identity = [tokenizer.chat_template, len(tokenizer), self.answer("Why, in 1901?")[0]]
        self._piece = cache(lambda token: self._decode([token]))

    def require_room(self, what: str, *, tokens: int = 0, characters: int = 0) -> None:
        """Ask with the `characters` before a text is tokenised, and with its `tokens` after."""
        if is_far_too_long(characters, self.limit) or tokens > (self.limit or tokens):
            got = f"{tokens:,}" if tokens else f"{characters:,} characters"
            raise TooLongError(f"{what} must fit the model's {self.limit:,} tokens, got {got}")

    def prompts(self, name: str, prompts: Iterable[Prompt], room: int = 0) -> list[Tokens]:
        """Each must leave `room` for that many more tokens."""
        found = []
        for k, messages in enumerate(as_conversations(name, prompts)):
            self.require_room(f"{name}[{k}]", characters=sum(len(m["content"]) for m in messages))
            found.append(self.prompt(messages))
            self.require_room(f"{name}[{k}]", tokens=len(found[-1]) + room)
        return found

    def prompt(self, messages: Conversation) -> Tokens:
        """A message stays text, even if it spells one of the model's control tokens."""
        if not self._is_chat:
            labels = {"system": "{}\n\n", "user": "Question: {}\n", "assistant": "Answer: {}\n\n"}
            text = "".join(labels[m["role"]].format(m["content"]) for m in messages) + "Answer:"
            opening = self._tokenizer("a")["input_ids"][:1]
            has_bos = opening == [self._tokenizer.bos_token_id]
            return (*(opening if has_bos else []), *self._encode(text, as_text=True))
        # The template writes the BOS token itself, so the tokenizer must add none.
        is_hidden = [self._special_name.search(m["content"]) is not None for m in messages]
        masked = [
            {**message, "content": _PLACEHOLDER} if hide else message
            for message, hide in zip(messages, is_hidden, strict=True)
        ]
        hidden = [message["content"] for message in compress(messages, is_hidden)]
        first, *frames = self._render(masked).rsplit(_PLACEHOLDER, len(hidden))
        tokens = [*self._encode(first, as_text=False)]
        for text, frame in zip(hidden, frames, strict=True):
            tokens += self._encode(text, as_text=True) + self._encode(frame, as_text=False)
        return tuple(tokens)

    def answer(self, text: str) -> tuple[Tokens, list[Span]]:
        """The tokens of `text` where it follows a prompt, and where each lies in it."""
        if not text:
            return (), []
        # A word is split differently at the start of a text, of a line, and after a space.
        as_text = self._special_name.search(text) is not None
        lead = self._lead[-1:] if as_text else self._lead
        encoding = self._tokenizer(
            lead + self._gap + text,
            add_special_tokens=False,
            split_special_tokens=as_text,
            return_offsets_mapping=True,
            verbose=False,
        )
        tokens, lead_tokens = tuple(encoding["input_ids"]), self._encode(lead, as_text)
        first = _shared_length(tokens, lead_tokens)
        shift, spans = len(lead + self._gap), encoding["offset_mapping"][first:]
        return tokens[first:], [(max(s - shift, 0), max(e - shift, 0)) for s, e in spans]

    def last_message(self, messages: Conversation) -> tuple[Span, int]:
        """Where the last message's text lies in the prompt, and where its turn ends."""
        tokens = self.prompt(messages)
        frame = self.prompt([*messages[:-1], {"role": "user", "content": _PLACEHOLDER}])
        start = _shared_length(tokens, frame)
        stop = len(tokens) - _shared_length(tokens[:start:-1], frame[::-1])
        if not self._is_chat:
            return (start, stop), stop
        turn = [{"role": "user", "content": _PLACEHOLDER}]
        opened, closed = (self._encode(self._render(turn, ask=ask), False) for ask in (True, False))
        return (start, stop), len(tokens) - (len(opened) - len(closed))

    def text(self, tokens: Tokens) -> str:
        text = self._decode(tokens)
        return (text if self._is_chat else text.partition("\n")[0]).strip()

    def spans(self, tokens: Tokens, text: str) -> list[Span]:
        """Where each token of an answer, drawn or given, lies in its text."""
        usual_tokens, spans = self.answer(text)
        if usual_tokens == tokens:
            return spans
        ends = [len(self._decode(tokens[: k + 1]).lstrip()) for k in range(len(tokens))]
        return list(zip([0, *ends], ends, strict=False))

    def ends(self, answer: Tokens, token: int) -> bool:
        """Whether `token`, following `answer`, ends it. Without a template, a line break does."""
        if token in self.end_tokens:
            return True
        if self._is_chat:
            return False
        line_was_ended = bool(answer) and "\n" in self._piece(answer[-1])
        return line_was_ended or self._piece(token).lstrip(" \r").startswith("\n")

    def _line_break(self) -> Tokens:
        return self._encode("a\n", as_text=True)[-1:]

    def _around_an_answer(self) -> tuple[str, str, str]:
        """How a prompt ends, any space that the model writes first, and what follows its answer."""
        if not self._is_chat:
            return "Answer:", " ", "\n"
        turns = [{"role": role, "content": _PLACEHOLDER} for role in ("user", "assistant")]
        lead = self._render(turns[:1]).rpartition(_PLACEHOLDER)[2]
        before, _, closing = self._render(turns, ask=False).rpartition(_PLACEHOLDER)
        return lead, " " * (before.endswith(" ") and not lead.endswith(" ")), closing

    def _listed_ends(self, model: Model) -> set[int]:
        tokens: set[int] = set()
        for source in (self._tokenizer, text_config(model), model.generation_config):
            listed = getattr(source, "eos_token_id", None)
            tokens.update([listed] if isinstance(listed, int) else listed or [])
        return tokens

    def _render(self, messages: Conversation, *, ask: bool = True) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=ask, enable_thinking=False
            )
        except TemplateError as error:
            raise ValueError(f"the model's chat template refused the prompt: {error}") from error
        return text

    def _encode(self, text: str, as_text: bool) -> Tokens:
        encoding = self._tokenizer(
            text, add_special_tokens=False, split_special_tokens=as_text, verbose=False
        )
        return tuple(encoding["input_ids"])

    def _decode(self, tokens: Iterable[int]) -> str:
        text: str = self._tokenizer.decode(
            list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return text


def _shared_length(tokens: Tokens, others: Tokens) -> int:
    differences = (k for k, (a, b) in enumerate(zip(tokens, others, strict=False)) if a != b)
    return next(differences, min(len(tokens), len(others)))
