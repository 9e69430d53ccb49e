"""The route for models that cannot run a tree: recurrent layers, ALiBi, a sliding window.

It has the methods of `TreePass`. It still runs a prompt once for all its samples, and stops reading
at the tapped layer; but it reads each answer with its own copy of the prompt.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from stanchion.audit.hallucination._tap import Tap
from stanchion.common.lm.loading import cache_argument
from stanchion.common.lm.prompter import Tokens

_TOKENS_PER_READ = 4096


class PlainPass:
    def __init__(self, tap: Tap) -> None:
        self._tap = tap
        self._cache_argument = cache_argument(tap.model)
        self._cache: Any = None
        self._open = torch.empty(0)

    def read(self, sequences: Sequence[Tokens], lengths: Sequence[int]) -> list[torch.Tensor]:
        size = max(1, _TOKENS_PER_READ // max(map(len, sequences)))
        results = []
        for first in range(0, len(sequences), size):
            batch = sequences[first : first + size]
            # A causal model never sees padding on the right, so it needs no mask.
            tokens = pad_sequence([self._tap.tensor(s) for s in batch], batch_first=True)
            states, _ = self._tap.run(stop=True, only_last=False, input_ids=tokens, use_cache=False)
            for row, sequence, length in zip(states, batch, lengths[first:], strict=False):
                results.append(row[len(sequence) - length : len(sequence)].clone())
        return results

    def start(self, prompts: Sequence[Tokens]) -> torch.Tensor:
        (prompt,) = prompts
        self._open = self._tap.tensor([prompt])
        return self._run()[1]

    def step(self, parents: list[int], tokens: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        rows = self._tap.tensor(parents)
        self._open = torch.cat([self._open[rows], self._tap.tensor(tokens)[:, None]], dim=1)
        if self._cache is not None:
            self._cache.reorder_cache(rows)
        return self._run()

    def _run(self) -> tuple[torch.Tensor, torch.Tensor]:
        name = self._cache_argument
        inputs: dict[str, Any] = {"input_ids": self._open, "use_cache": name is not None}
        if name is not None and self._cache is not None:
            inputs |= {"input_ids": self._open[:, -1:], name: self._cache}
        states, output = self._tap.run(stop=False, only_last=True, logits_to_keep=1, **inputs)
        cache = None if name is None else output.get(name)
        # Without a cache that can branch, each step runs the whole sequences.
        self._cache = cache if hasattr(cache, "reorder_cache") else None
        return states[:, -1], output.logits[:, -1]
