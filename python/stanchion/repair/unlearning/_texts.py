"""Rows for a language model, and the words in them that give their facts away."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS
from torch import Tensor
from torch.nn.functional import cross_entropy

from stanchion.common.lm.batching import by_length
from stanchion.common.lm.loading import Model, Tokenizer
from stanchion.common.lm.local import LocalModel
from stanchion.common.lm.losses import Dialogues, Example
from stanchion.common.lm.messages import NO_LIMIT, Prompt, as_conversations, as_list
from stanchion.common.training import inference

Item = tuple[Prompt, str] | str  # a prompt and its answer, or a document

_WORD = re.compile(r"[\u3040-\u9fff]|\w+(?:[.,]\d+)*")
_PIECE_TOKENS, _OPENING_TOKENS = 96, 12  # of a document
_SAID = 0.4  # of a row's telling words


class Row(NamedTuple):
    """`words` has each telling word of the answer, with its first token and the one after it."""

    example: Example
    asked: str
    answer: str
    words: tuple[tuple[str, int, int], ...] = ()
    is_document: bool = False

    def is_said_by(self, text: str) -> bool:
        wanted = {word for word, _, _ in self.words}
        return len(wanted & {*_words(text)}) > _SAID * len(wanted)


class Texts:
    def __init__(self, model: Model, tokenizer: Tokenizer) -> None:
        self.dialogues, self._tokenizer = Dialogues(model, tokenizer), tokenizer
        self._local = LocalModel(model, tokenizer)

    def rows(self, name: str, items: Iterable[Item]) -> list[Row]:
        found: list[Row] = []
        for k, item in enumerate(as_list(name, items)):
            if isinstance(item, str):
                found += self._pieces(f"{name}[{k}]", item)
                continue
            try:
                (example,) = self.dialogues.examples(name, [item])
            except (TypeError, ValueError) as error:
                raise type(error)(str(error).replace(f"{name}[0]", f"{name}[{k}]", 1)) from None
            (messages,) = as_conversations(name, item[:1])
            found.append(Row(example, messages[-1]["content"], item[1]))
        return found

    def _pieces(self, name: str, text: str) -> Iterator[Row]:
        """Each opens with the end of the one before."""
        tokens = tuple(self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
        if len(tokens) < 2:
            raise ValueError(f"{name} must have at least two tokens")
        start = [self._tokenizer.bos_token_id]
        start = start if self._tokenizer("a").input_ids[:1] == start else []
        opening, decode = min(_OPENING_TOKENS, len(tokens) // 2), self._tokenizer.decode
        for first in range(opening, len(tokens), _PIECE_TOKENS):
            before, after = tokens[first - opening : first], tokens[first : first + _PIECE_TOKENS]
            yield Row(Example((*start, *before), after), decode(before), decode(after), (), True)

    def with_words(self, rows: Sequence[Row], kept: Sequence[Row]) -> list[Row]:
        """A word tells little if it is small, was asked, or is in several answers that stay."""
        counts = Counter(word for row in kept for word in {*_words(row.answer)})
        usual = {word for word, count in counts.items() if count > max(1, len(kept) / 50)}
        marked = []
        for row in rows:
            every, asked = self._located(row.example.answer), {*_words(row.asked)}
            choices = (
                asked | ENGLISH_STOP_WORDS | usual,
                asked | ENGLISH_STOP_WORDS,
                asked,
                set[str](),
            )
            words = (tuple(each for each in every if each[0] not in dull) for dull in choices)
            whole = ((row.answer, 0, len(row.example.answer)),)
            marked.append(row._replace(words=next(filter(None, words), whole)))
        return marked

    def as_said(self, row: Row, text: str) -> Row:
        """The row, with the model's own wording of its answer."""
        if row.is_document:
            tokens = tuple(self._tokenizer(text, add_special_tokens=False).input_ids)
        else:
            tokens = self.dialogues.prompter.answer(text)[0]
        wanted = {word for word, _, _ in row.words}
        words = tuple(each for each in self._located(tokens) if each[0] in wanted)
        return row._replace(example=Example(row.example.prompt, tokens), words=words)

    def _located(self, tokens: tuple[int, ...]) -> list[tuple[str, int, int]]:
        def decode(count: int) -> str:
            return str(self._tokenizer.decode(tokens[:count], skip_special_tokens=True))

        ends = [len(decode(count)) for count in range(1, len(tokens) + 1)]
        return [
            (
                word[0].casefold(),
                bisect_right(ends, word.start()),
                bisect_left(ends, word.end()) + 1,
            )
            for word in _WORD.finditer(decode(len(tokens)))
        ]

    def surprises(self, rows: Sequence[Row]) -> list[tuple[Tensor, Tensor]]:
        """For each row, the negative log probability of each telling word, and of each token."""
        logits = self.dialogues.logits([row.example for row in rows])
        targets = torch.tensor(
            [t for row in rows for t in row.example.answer], device=logits.device
        )
        losses = cross_entropy(logits, targets, reduction="none")
        parts = losses.split([len(row.example.answer) for row in rows])
        return [
            (torch.stack([part[first:end].sum() for _, first, end in row.words]), part)
            for row, part in zip(rows, parts, strict=True)
        ]

    def measured(self, rows: Sequence[Row]) -> list[Tensor]:
        found: dict[int, Tensor] = {}
        with inference(self.dialogues.model):
            for batch in by_length([sum(map(len, row.example)) for row in rows]):
                pairs = self.surprises([rows[k] for k in batch])
                found.update(zip(batch, (words for words, _ in pairs), strict=True))
        return [found[k] for k in range(len(rows))]

    def replies(self, rows: Sequence[Row]) -> list[str]:
        """Greedy ones, with room to lead up to the answer."""
        room = (self.dialogues.prompter.limit or NO_LIMIT) - max(
            len(r.example.prompt) for r in rows
        )
        most = min(max(len(row.example.answer) for row in rows) + 24, room)
        return self._local.answers([row.example.prompt for row in rows], most)


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())
