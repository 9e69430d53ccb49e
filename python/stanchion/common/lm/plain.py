"""The route for models that cannot run a tree: recurrent layers, ALiBi, a sliding window.

It has the methods of `TreePass`. It still runs a prompt once for all its samples, and stops reading
at the tapped layer; but it reads each answer with its own copy of the prompt.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import pad

from stanchion.common.lm.batching import Tokens, padded
from stanchion.common.lm.loading import cache_argument
from stanchion.common.lm.states import Tap


class PlainPass:
    def __init__(self, tap: Tap) -> None:
        self._tap = tap
        self._cache_argument = cache_argument(tap.model)
        self._cache: Any = None
        self._open = torch.empty(0)
        self._mask: torch.Tensor | None = None

    def read(self, sequences: Sequence[Tokens], lengths: Sequence[int]) -> list[torch.Tensor]:
        # A causal model never sees padding on the right, so it needs no mask.
        tokens = padded(sequences, self._tap.device)["input_ids"]
        states, _ = self._tap.run(stop=True, input_ids=tokens, use_cache=False)
        spans = zip(states, map(len, sequences), lengths, strict=True)
        return [row[end - length : end].clone() for row, end, length in spans]

    def start(self, prompts: Sequence[Tokens]) -> torch.Tensor:
        self._open, mask = padded(prompts, self._tap.device, left=True).values()
        self._mask = mask if len({*map(len, prompts)}) > 1 else None
        return self._run()[1]

    def step(self, parents: Any, tokens: Any) -> tuple[torch.Tensor, torch.Tensor]:
        if parents is not None and (
            torch.is_tensor(parents) or parents != [*range(len(self._open))]
        ):
            self._open = self._open[rows := self._tap.tensor(parents)]
            self._mask = None if self._mask is None else self._mask[rows]
            if self._cache is not None:
                self._cache.reorder_cache(rows)
        self._open = torch.cat([self._open, self._tap.tensor(tokens)[:, None]], dim=1)
        if self._mask is not None:
            self._mask = pad(self._mask, (0, 1), value=1)
        return self._run()

    def _run(self) -> tuple[torch.Tensor, torch.Tensor]:
        name, new = self._cache_argument, slice(0 if self._cache is None else -1, None)
        inputs: dict[str, Any] = {"input_ids": self._open[:, new], "use_cache": name is not None}
        if name is not None and self._cache is not None:
            inputs[name] = self._cache
        if self._mask is not None:
            positions = (self._mask.cumsum(1) - 1).clamp(min=0)
            inputs |= {"attention_mask": self._mask, "position_ids": positions[:, new]}
        states, output = self._tap.run(stop=False, only_last=True, logits_to_keep=1, **inputs)
        cache = None if name is None else output.get(name)
        # Without a cache that can branch, each step runs the whole sequences.
        self._cache = cache if hasattr(cache, "reorder_cache") else None
        return states[:, -1], output.logits[:, -1]
