"""A causal model that draws answers or reads given ones, and returns their token states."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import torch

from stanchion._arrays import MAX_POINTS
from stanchion.audit.hallucination._answers import Answer
from stanchion.audit.hallucination._scores import DIMENSIONS, projection
from stanchion.common.files.stored import digest
from stanchion.common.lm.batching import Tokens
from stanchion.common.lm.decoding import Drawn
from stanchion.common.lm.fingerprints import fingerprint
from stanchion.common.lm.loading import Model, Tokenizer, input_device, text_config
from stanchion.common.lm.messages import Reply, Sampling, TooLongError, without_thoughts
from stanchion.common.lm.prompter import Prompter
from stanchion.common.lm.runner import TRIAL_TEXT, Runner

_NO_ARRAYS = (np.empty(0, np.float32), np.empty(0, np.float32), None)


class LanguageModel:
    def __init__(self, model: Model, tokenizer: Tokenizer, layer: int | None) -> None:
        if not model.can_generate():
            raise ValueError(f"model must be a causal language model, got {type(model).__name__}")
        self.prompter, self.device = Prompter(model, tokenizer), input_device(model)
        self.layer = text_config(model).num_hidden_layers // 2 if layer is None else layer
        self.runner = Runner(model, self.prompter.answer(TRIAL_TEXT)[0], self.layer)
        self.settings = {
            "model": model.name_or_path,
            "weights": fingerprint(model),
            "tokenizer": digest(self.prompter.identity),
            "dtype": str(model.dtype).removeprefix("torch."),
            "layer": self.layer,
        }
        states = self.runner.read_trial()  # without the first, to which many give a huge norm
        width = states.shape[-1]
        matrix = projection(width, DIMENSIONS) if width > DIMENSIONS else np.eye(width)
        self._projection = torch.tensor(matrix, dtype=torch.float32, device=states.device)
        self.unrelated_distance = float(torch.pdist(self._project(states).cpu()).median())

    def draw(
        self, prompts: Sequence[Tokens], with_greedy: Sequence[bool], sampling: Sampling
    ) -> list[list[Answer]]:
        """For each prompt its samples, followed by its greedy answer."""
        drawn = self.runner.draw(prompts, sampling, self.prompter.ends, with_greedy)
        written = {each.tokens: self.prompter.text(each.tokens) for each in chain(*drawn)}
        opened = self.prompter.opened_thoughts
        texts = {tokens: without_thoughts(opened + text) for tokens, text in written.items()}
        # The states after a reasoning would carry it, so such answers are read again without.
        cut = {tokens for tokens, text in texts.items() if text and text != written[tokens]}
        replies = [[Reply(texts[d.tokens]) for d in row if d.tokens in cut] for row in drawn]
        again = chain(*self.read(prompts, replies))
        whole = [d.states for d in chain(*drawn) if texts[d.tokens] and d.tokens not in cut]
        arrays = iter(self._arrays(whole))

        def answer(each: Drawn) -> Answer:
            if not (text := texts[each.tokens]):
                return Answer("", (), *_NO_ARRAYS, each.truncated)
            found = next(again) if each.tokens in cut else Answer(text, each.tokens, *next(arrays))
            surprisal = each.surprisal / len(each.tokens)
            return replace(found, truncated=each.truncated, surprisal=surprisal)

        return [[*map(answer, row)] for row in drawn]

    def can_read(self, prompt: Tokens, texts: Sequence[str]) -> bool:
        """Whether each text fits the model after the prompt, and makes a cloud of allowed size."""
        try:
            self.prompter.require_room("", characters=max(map(len, texts)))
            longest = max(len(self.prompter.answer(text)[0]) for text in set(texts))
            self.prompter.require_room("", tokens=len(prompt) + longest)
        except TooLongError:
            return False
        return longest <= MAX_POINTS

    def read(self, prompts: Sequence[Tokens], replies: Sequence[list[Reply]]) -> list[list[Answer]]:
        """Each prompt's replies, as the model sees them after that prompt."""
        tokens = {reply.text: self.prompter.answer(reply.text)[0] for r in replies for reply in r}
        distinct = {
            (prompt, tokens[reply.text]): None
            for prompt, group in zip(prompts, replies, strict=True)
            for reply in group
            if tokens[reply.text]
        }
        sequences = [prompt + answer for prompt, answer in distinct]
        longest = max(map(len, sequences), default=0)
        self.prompter.require_room("the prompt and the longest answer", tokens=longest)
        states = self.runner.read(sequences, [len(answer) for _, answer in distinct])
        arrays = dict(zip(distinct, self._arrays(states), strict=True))
        return [
            [
                Answer(
                    text,
                    tokens[text],
                    *arrays.get((prompt, tokens[text]), _NO_ARRAYS),
                    truncated,
                )
                for text, truncated, _ in group
            ]
            for prompt, group in zip(prompts, replies, strict=True)
        ]

    def _project(self, states: torch.Tensor) -> torch.Tensor:
        # In float32: the squares of real states overflow float16.
        with torch.autocast(states.device.type, enabled=False):
            return states.float() @ self._projection.to(states.device)

    def _arrays(
        self, answers: Sequence[torch.Tensor]
    ) -> list[tuple[np.ndarray, np.ndarray, torch.Tensor | None]]:
        """The host, which plans the words' moves, gets all of them at once."""
        if not answers:
            return []
        projected = [*map(self._project, answers)]
        points = torch.cat(projected).cpu().numpy()
        if not np.isfinite(points).all():
            raise ValueError("the model's hidden states are not finite; try float32 or bfloat16")
        clouds = np.split(points, np.cumsum([*map(len, answers)])[:-1])
        last = torch.stack([states[-1] for states in answers]).float().cpu().numpy()
        return [*zip(clouds, last, (p if p.is_cuda else None for p in projected), strict=True)]
