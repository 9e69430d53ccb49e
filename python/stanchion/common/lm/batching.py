"""Which sequences share a pass through a model."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

Item = TypeVar("Item")
Tokens = tuple[int, ...]

_PADDED_TOKENS = 2048  # when nothing is trained
# Matrix products are at full speed by here, and attention between unrelated sequences, which the
# mask discards, grows with it.
_TOKENS_PER_PASS = 640


def by_length(lengths: Sequence[int], budget: int = _PADDED_TOKENS) -> Iterator[list[int]]:
    """Batches of row numbers that need little padding."""
    batch: list[int] = []
    for row in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and lengths[row] * (len(batch) + 1) > budget:
            yield batch
            batch = []
        batch.append(row)
    if batch:
        yield batch


def passes(items: Iterable[Item], size: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Runs of items that fill one pass, as a tree."""
    batch: list[Item] = []
    total = 0
    for item in items:
        if batch and total + size(item) > _TOKENS_PER_PASS:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size(item)
    if batch:
        yield batch


def sent(values: Any, device: torch.device) -> Tensor:
    """As a tensor there. The host does not wait for the work that a GPU has before it."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def padded(
    rows: Sequence[Tokens], device: torch.device, *, left: bool = False
) -> dict[str, Tensor]:
    width = max(map(len, rows))

    def tensor(rows: Iterable[Tokens]) -> Tensor:
        gaps = [(row, (0,) * (width - len(row))) for row in rows]
        return sent([gap + row if left else row + gap for row, gap in gaps], device)

    return {"input_ids": tensor(rows), "attention_mask": tensor((1,) * len(row) for row in rows)}
