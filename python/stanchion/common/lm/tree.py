"""Many sequences through a transformer as one tree, so that a shared prefix is computed once.

Each node is a token. A pass takes any nodes whose ancestors are done, as one sequence, with a mask
that shows each node its ancestors alone. There is no padding, and no copy of the prompt per sample.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import DynamicCache

from stanchion.common.lm.batching import Tokens
from stanchion.common.lm.loading import cache_argument
from stanchion.common.lm.states import Tap

ROOT = -1
# Nodes per pass. Matrix products are at full speed by here, and attention between unrelated
# nodes, which the mask discards, grows with it.
CHUNK = 384


class TokenTree:
    """Nodes are numbered as they are added, so a parent comes before its children."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.depths: list[int] = []
        self._children: dict[tuple[int, int, Hashable], int] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, parent: int, token: int) -> int:
        self.tokens.append(token)
        self.parents.append(parent)
        self.depths.append(0 if parent == ROOT else self.depths[parent] + 1)
        return len(self) - 1

    def plant(self, tokens: Sequence[int], below: int = ROOT, owner: Hashable = None) -> list[int]:
        """The nodes of `tokens`. Those that the same owner has planted already are reused."""
        path = []
        for token in tokens:
            if (below, token, owner) not in self._children:
                self._children[below, token, owner] = self.add(below, token)
            below = self._children[below, token, owner]
            path.append(below)
        return path

    def sight(self) -> NDArray[np.bool_]:
        """Row k marks node k and its ancestors."""
        sight = np.eye(len(self), dtype=bool)
        for node, parent in enumerate(self.parents):
            if parent != ROOT:
                sight[node] |= sight[parent]
        return sight


def attention_mask(
    sight: NDArray[np.bool_], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """The additive 4-D mask that shows each row of `sight` only the columns that it marks."""
    return additive_mask(torch.as_tensor(sight, device=device)[None, None], dtype)


def additive_mask(sight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.full_like(sight, torch.finfo(dtype).min, dtype=dtype).masked_fill_(sight, 0)


class _NodeCache(DynamicCache):
    """Keeps the keys and values of all nodes, and shows a pass only those that it needs."""

    def __init__(self) -> None:
        super().__init__()
        self._stores: dict[tuple[int, int], torch.Tensor] = {}
        self.first_new = self.total = self.visible_before = 0
        self.visible = torch.empty(0)

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return self._exchange((layer_idx, 0), key_states), self._exchange(
            (layer_idx, 1), value_states
        )

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.visible_before

    def _exchange(self, slot: tuple[int, int], new: torch.Tensor) -> torch.Tensor:
        store, end = self._stores.get(slot), self.first_new + new.shape[2]
        if store is None or store.shape[2] < end:
            grown = new.new_empty(1, new.shape[1], self.total * 3 // 2, new.shape[3])
            if store is not None:
                grown[:, :, : self.first_new] = store[:, :, : self.first_new]
            store = self._stores[slot] = grown
        store[:, :, self.first_new : end] = new
        return store.index_select(2, self.visible.to(store.device))


class TreePass:
    """Use one object for one `read`, or for one `start` and its `step`s."""

    def __init__(self, tap: Tap) -> None:
        self._tap = tap
        self._cache = _NodeCache()
        self._cache_argument = cache_argument(tap.model) or "past_key_values"
        self._tree = TokenTree()
        self._done = 0
        self._last_sight: dict[int, NDArray[np.bool_]] = {}
        self._tips: list[int] = []

    def read(self, sequences: Sequence[Tokens], lengths: Sequence[int]) -> list[torch.Tensor]:
        """The states of each sequence's last `length` tokens."""
        paths = self._plant(sequences)
        states = torch.cat([self._run(None)[0] for _ in range(0, len(self._tree), CHUNK)])
        return [states[path[-length:]] for path, length in zip(paths, lengths, strict=True)]

    def start(self, prompts: Sequence[Tokens]) -> torch.Tensor:
        """The logits that follow each prompt. The prompts become the open sequences."""
        self._tips = [path[-1] for path in self._plant(prompts)]
        return self._run_to_tips()[1]

    def step(self, parents: list[int], tokens: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        """The states of `tokens` and the logits after them, where each extends an open sequence."""
        pairs = zip(parents, tokens, strict=True)
        self._tips = [self._tree.add(self._tips[parent], token) for parent, token in pairs]
        return self._run_to_tips()

    def _plant(self, sequences: Sequence[Tokens]) -> list[list[int]]:
        """Each sequence's nodes. Sorted order puts relatives in one chunk."""
        paths = {sequence: self._tree.plant(sequence) for sequence in sorted(map(tuple, sequences))}
        return [paths[tuple(sequence)] for sequence in sequences]

    def _run_to_tips(self) -> tuple[torch.Tensor, torch.Tensor]:
        tips, rank = np.unique(self._tips, return_inverse=True)
        states, logits = [], []
        for first in range(self._done, len(self._tree), CHUNK):
            wanted = self._tap.tensor(tips[(first <= tips) & (tips < first + CHUNK)] - first)
            chunk_states, output = self._run(wanted)
            states.append(chunk_states[wanted.to(chunk_states.device)])
            logits.append(output.logits[0])
        return torch.cat(states)[rank.tolist()], torch.cat(logits)[rank.tolist()]

    def _run(self, logits_at: torch.Tensor | None) -> tuple[torch.Tensor, Any]:
        """Runs the next chunk; only up to the tapped layer, if no logits are wanted."""
        tap, cache = self._tap, self._cache
        first, end = self._done, min(self._done + CHUNK, len(self._tree))
        sight = self._sight(first, end)
        visible = np.flatnonzero(sight.any(axis=0))
        cache.first_new, cache.total = first, len(self._tree)
        cache.visible, cache.visible_before = tap.tensor(visible), len(visible) - (end - first)
        states, output = tap.run(
            stop=logits_at is None,
            only_last=False,
            input_ids=tap.tensor([self._tree.tokens[first:end]]),
            position_ids=tap.tensor([self._tree.depths[first:end]]),
            attention_mask=attention_mask(sight[:, visible], tap.model.dtype, tap.device),
            use_cache=True,
            # Asked for one logit, Gemma 4 would drop the other tokens on the way up.
            logits_to_keep=0 if logits_at is None else logits_at,
            **{self._cache_argument: cache},
        )
        self._done = end
        return states[0], output

    def _sight(self, first: int, end: int) -> NDArray[np.bool_]:
        """Row k marks node `first + k` and its ancestors."""
        sight = np.zeros((end - first, end), dtype=bool)
        known = self._last_sight
        for node, row in zip(range(first, end), sight, strict=True):
            ancestor = node
            while ancestor != ROOT and ancestor not in known:
                row[ancestor] = True
                ancestor = self._tree.parents[ancestor]
            if ancestor != ROOT:
                row[: len(known[ancestor])] |= known[ancestor]
            known[node] = row
        self._last_sight = dict(zip(range(first, end), sight, strict=True))
        return sight
