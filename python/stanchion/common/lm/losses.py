"""A causal language model's losses on answers, and its own answers, in padded batches."""

import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from stanchion.common.lm.server import Conversation, Reply
from stanchion.common.lm.loading import Model, Tokenizer, context_length, is_far_too_long
from stanchion.common.lm.prompter import Prompter, Tokens
from stanchion.common.training import inference

Prompt = str | Conversation
_TOKENS_AT_ONCE = 2048  # when nothing is trained


class Example(NamedTuple):
    prompt: Tokens
    answer: Tokens


def as_conversations(name: str, prompts: Iterable[Prompt]) -> list[Conversation]:
    conversations = []
    for k, prompt in enumerate(_as_list(name, prompts)):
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


def _as_list(name: str, values: Iterable[Any]) -> list[Any]:
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list, got {type(values).__name__}")
    if not (found := list(values)):
        raise ValueError(f"{name} must not be empty")
    return found


def by_length(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Batches of row numbers that need little padding."""
    batch: list[int] = []
    for row in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and lengths[row] * (len(batch) + 1) > _TOKENS_AT_ONCE:
            yield batch
            batch = []
        batch.append(row)
    if batch:
        yield batch


class Dialogues:
    def __init__(self, model: Model, tokenizer: Tokenizer) -> None:
        if getattr(model.config, "is_encoder_decoder", False):
            raise TypeError(f"model must be a causal one, got {type(model).__name__}")
        self.model, self.prompter = model, Prompter(model, tokenizer)

    def prompts(self, name: str, prompts: Iterable[Prompt], room: int = 0) -> list[Tokens]:
        """Each must leave `room` for that many more tokens."""
        limit, tokens = context_length(self.model), []
        for k, messages in enumerate(as_conversations(name, prompts)):
            if is_far_too_long(size := sum(len(m["content"]) for m in messages), limit):
                raise ValueError(
                    f"{name}[{k}] must fit the model's {limit:,} tokens, got {size:,} characters"
                )
            tokens.append(self.prompter.prompt(messages))
        self._require_room(name, (len(prompt) + room for prompt in tokens))
        return tokens

    def examples(
        self, name: str, pairs: Iterable[tuple[Prompt, str]], *, closed: bool = True
    ) -> list[Example]:
        """A `closed` answer includes the token that ends it."""
        rows, answers = _as_list(name, pairs), []
        for k, pair in enumerate(rows):
            is_pair = isinstance(pair, tuple | list) and len(pair) == 2
            if not (is_pair and isinstance(pair[1], str) and pair[1].strip()):
                raise TypeError(
                    f"{name}[{k}] must be a prompt and its answer, got {reprlib.repr(pair)}"
                )
            answers.append(self.prompter.answer(pair[1])[0] + self.prompter.closing * closed)
        examples = list(map(Example, self.prompts(name, [pair[0] for pair in rows]), answers))
        self._require_room(name, (len(prompt) + len(answer) for prompt, answer in examples))
        return examples

    def inputs(self, rows: Sequence[Tokens], *, pad_left: bool = False) -> dict[str, Tensor]:
        width, device = max(map(len, rows)), self.model.device

        def padded(row: Tokens) -> Tokens:
            return (0,) * (width - len(row)) + row if pad_left else row + (0,) * (width - len(row))

        tokens, mask = [padded(row) for row in rows], [padded((1,) * len(row)) for row in rows]
        return {
            "input_ids": torch.tensor(tokens, device=device),
            "attention_mask": torch.tensor(mask, device=device),
        }

    def logits(self, examples: Sequence[Example], **options: Any) -> Tensor:
        """A row for each token of each answer, from the text before it."""
        return self._run(examples, lambda states: states, options)

    def head_inputs(self, examples: Sequence[Example]) -> Tensor:
        """The states from which the head would make those rows."""
        kept: list[Tensor] = []

        def keep(states: Tensor) -> Tensor:
            kept.append(states)
            return states[:0]

        self._run(examples, keep, {})
        return kept[0]

    def losses(self, examples: Sequence[Example]) -> Tensor:
        """Each answer's mean loss per token."""
        logits = self.logits(examples)
        targets = torch.tensor([t for _, answer in examples for t in answer], device=logits.device)
        parts = cross_entropy(logits, targets, reduction="none").split(
            [len(e.answer) for e in examples]
        )
        return torch.stack([part.mean() for part in parts])

    def measured_losses(self, examples: Sequence[Example]) -> Tensor:
        """As `losses`, for any number of examples, without gradients or dropout."""
        losses = torch.empty(len(examples), dtype=torch.float64)
        with inference(self.model):
            for rows in by_length([len(prompt) + len(answer) for prompt, answer in examples]):
                losses[rows] = self.losses([examples[k] for k in rows]).double().cpu()
        return losses

    def generate(self, prompts: Sequence[Tokens], max_tokens: int, **options: Any) -> list[str]:
        """One batch, greedily unless the options say otherwise."""
        return [reply.text for reply in self._generate(prompts, max_tokens, options)]

    def replies(self, prompts: Sequence[Tokens], max_tokens: int) -> list[Reply]:
        """Greedy ones, for any number of prompts."""
        replies: dict[int, Reply] = {}
        for rows in by_length([len(prompt) + max_tokens for prompt in prompts]):
            found = self._generate([prompts[k] for k in rows], max_tokens, {})
            replies.update(zip(rows, found, strict=True))
        return [replies[k] for k in range(len(prompts))]

    def answers(self, prompts: Sequence[Tokens], max_tokens: int) -> list[str]:
        return [reply.text for reply in self.replies(prompts, max_tokens)]

    def _generate(
        self, prompts: Sequence[Tokens], max_tokens: int, options: dict[str, Any]
    ) -> list[Reply]:
        inputs, ends = self.inputs(prompts, pad_left=True), sorted(self.prompter.end_tokens)
        plain = {"do_sample": False, "num_beams": 1, "return_dict_in_generate": False}
        options = plain | {"eos_token_id": ends, "pad_token_id": ends[0]} | options
        with inference(self.model):
            found = self.model.generate(**inputs, max_new_tokens=max_tokens, **options)
        rows = found[:, inputs["input_ids"].shape[1] :].tolist()
        return [Reply(self.prompter.text(row), row[-1] not in ends) for row in rows]

    def _run(
        self,
        examples: Sequence[Example],
        to_head: Callable[[Tensor], Tensor],
        options: dict[str, Any],
    ) -> Tensor:
        """The head is a large part of a small model, and is spared the prompts' positions."""
        inputs = self.inputs([prompt + answer[:-1] for prompt, answer in examples])
        # Columns count from the end, since prompt tuning puts tokens of its own in front.
        back = inputs["input_ids"].shape[1] + 1
        places = [
            (k, len(p) + n - back) for k, (p, a) in enumerate(examples) for n in range(len(a))
        ]
        rows, columns = map(list, zip(*places, strict=True))
        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(
            lambda _, given: to_head(given[0][rows, columns])[None]
        ):
            logits: Tensor = self.model(**inputs, use_cache=False, **options).logits[0]
        return logits.float()

    def _require_room(self, name: str, lengths: Iterable[int]) -> None:
        limit = context_length(self.model)
        for k, length in enumerate(lengths):
            if limit and length > limit:
                raise ValueError(
                    f"{name}[{k}] must fit the model's {limit:,} tokens, got {length:,}"
                )
