"""The route for a GPU: a batch with a row for each prompt, which all of its answers share.

A mask shows each token its prompt and its own answer. In one tree for all prompts, attention would
grow with the square of a GPU's large batches.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from stanchion.common.lm.batching import Tokens, padded
from stanchion.common.lm.loading import cache_argument
from stanchion.common.lm.states import Tap
from stanchion.common.lm.tree import additive_mask

Family = tuple[Tokens, Sequence[Tokens]]  # a prompt and some of its answers

_PROMPT = 0  # what a token belongs to; answers count from 1


def read(tap: Tap, families: Sequence[Family]) -> list[list[Tensor]]:
    """The states of each answer's tokens."""
    tokens, owners, places = [], [], []
    for prompt, answers in families:
        tokens.append((*prompt, *chain(*answers)))
        owners.append(tuple(k for k, part in enumerate([prompt, *answers]) for _ in part))
        later = (range(len(prompt), len(prompt) + len(answer)) for answer in answers)
        places.append((*range(len(prompt)), *chain(*later)))
    # Padding on the right comes after all that is read, so it may count as the prompt's.
    ids, owner, place = (padded(r, tap.device)["input_ids"] for r in (tokens, owners, places))
    sight = ((owner[:, None] == owner[:, :, None]) | (owner[:, None] == _PROMPT)).tril_()
    states, _ = tap.run(
        stop=True,
        input_ids=ids,
        position_ids=place,
        attention_mask=additive_mask(sight[:, None], tap.model.dtype),
        use_cache=False,
    )
    return [
        [*row[len(prompt) : len(own)].split([*map(len, answers)])]
        for row, own, (prompt, answers) in zip(states, tokens, families, strict=True)
    ]


class _RoomyCache(DynamicCache):
    """Has room for all steps from the start, so that none copies what is there."""

    def __init__(self, extra: int) -> None:
        super().__init__()
        self.stores: dict[tuple[int, int], Tensor] = {}
        self.used, self._extra = 0, extra

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        return self._extend((layer_idx, 0), key_states), self._extend((layer_idx, 1), value_states)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.used

    def _extend(self, slot: tuple[int, int], new: Tensor) -> Tensor:
        rows, heads, count, width = new.shape
        if not self.used:
            self.stores[slot] = new.new_empty(rows, heads, count + self._extra, width)
        store = self.stores[slot][:, :, : self.used + count]
        store[:, :, self.used :] = new
        return store


class ForestPass:
    """As `PlainPass`, for `width` sequences of each prompt, which stand together in every step."""

    def __init__(self, tap: Tap, width: int = 1, steps: int = 1) -> None:
        self._tap, self._width, self._extra = tap, width, width * steps
        self._cache = _RoomyCache(self._extra)
        self._cache_argument = cache_argument(tap.model) or "past_key_values"
        self._mask = self._places = torch.empty(0)
        self._last_width = 1

    def start(self, prompts: Sequence[Tokens]) -> Tensor:
        tap, (ids, mask) = self._tap, padded(prompts, self._tap.device, left=True).values()
        places = (mask.cumsum(1) - 1).clamp(min=0)
        is_padded = len({*map(len, prompts)}) > 1
        logits = self._run(ids, places, mask if is_padded else None, 1)[1]
        lanes = torch.arange(self._width, device=tap.device)
        own = torch.arange(self._extra, device=tap.device) % self._width == lanes[:, None]
        parts = mask.bool()[:, None].expand(-1, self._width, -1), own.expand(len(ids), -1, -1)
        self._mask = additive_mask(torch.cat(parts, 2)[:, None], tap.model.dtype)
        self._places = places[:, -1:]
        return logits

    def step(self, parents: Any, tokens: Any) -> tuple[Tensor, Tensor]:
        ids, stores = self._tap.tensor(tokens).view(-1, self._width), self._cache.stores
        if len(ids) < len(self._mask):
            rows = self._tap.tensor(parents)[:: self._width] // self._last_width
            self._mask, self._places = self._mask[rows], self._places[rows]
            for slot, store in stores.items():
                stores[slot] = store.new_empty(len(rows), *store.shape[1:])
                used = slice(self._cache.used)
                stores[slot][:, :, used] = store[rows.to(store.device), :, used]
        self._places, self._last_width = self._places + 1, self._width
        mask = self._mask[..., : self._cache.used + self._width]
        return self._run(ids, self._places.expand_as(ids), mask, 0)

    def _run(
        self, ids: Tensor, places: Tensor, mask: Tensor | None, logits_to_keep: int
    ) -> tuple[Tensor, Tensor]:
        states, output = self._tap.run(
            stop=False,
            only_last=logits_to_keep == 1,
            input_ids=ids,
            position_ids=places,
            attention_mask=mask,
            use_cache=True,
            logits_to_keep=logits_to_keep,
            **{self._cache_argument: self._cache},
        )
        self._cache.used += ids.shape[1]
        return states.flatten(0, 1), output.logits[:, -logits_to_keep:].flatten(0, 1)
