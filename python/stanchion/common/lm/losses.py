"""A causal language model's losses on answers, in padded batches."""

import reprlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from stanchion.common.lm.batching import Tokens, by_length, padded
from stanchion.common.lm.loading import Model, Tokenizer, input_device
from stanchion.common.lm.messages import Prompt, as_list
from stanchion.common.lm.prompter import Prompter
from stanchion.common.lm.states import for_this_thread
from stanchion.common.training import inference


class Example(NamedTuple):
    prompt: Tokens
    answer: Tokens


class Dialogues:
    def __init__(self, model: Model, tokenizer: Tokenizer) -> None:
        self.model, self.prompter = model, Prompter(model, tokenizer)

    def examples(
        self, name: str, pairs: Iterable[tuple[Prompt, str]], *, closed: bool = True
    ) -> list[Example]:
        """A `closed` answer includes the token that ends it."""
        rows, answers = as_list(name, pairs), []
        for k, pair in enumerate(rows):
            is_pair = isinstance(pair, tuple | list) and len(pair) == 2
            if not (is_pair and isinstance(pair[1], str) and pair[1].strip()):
                raise TypeError(
                    f"{name}[{k}] must be a prompt and its answer, got {reprlib.repr(pair)}"
                )
            answers.append(self.prompter.answer(pair[1])[0] + self.prompter.closing * closed)
        prompts = self.prompter.prompts(name, [pair[0] for pair in rows])
        for k, (prompt, answer) in enumerate(examples := [*map(Example, prompts, answers)]):
            self.prompter.require_room(f"{name}[{k}]", tokens=len(prompt) + len(answer))
        return examples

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
                losses[rows] = self.losses([examples[k] for k in rows]).cpu().double()
        return losses

    def _run(
        self,
        examples: Sequence[Example],
        to_head: Callable[[Tensor], Tensor],
        options: dict[str, Any],
    ) -> Tensor:
        """The head is a large part of a small model, and is spared the prompts' positions."""
        inputs = padded([p + a[:-1] for p, a in examples], input_device(self.model))
        # Columns count from the end, since prompt tuning puts tokens of its own in front.
        back = inputs["input_ids"].shape[1] + 1
        places = [
            (k, len(p) + n - back) for k, (p, a) in enumerate(examples) for n in range(len(a))
        ]
        rows, columns = map(list, zip(*places, strict=True))
        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(
            for_this_thread(lambda _, given: to_head(given[0][rows, columns])[None])
        ):
            logits: Tensor = self.model(**inputs, use_cache=False, **options).logits[0]
        return logits.float()
