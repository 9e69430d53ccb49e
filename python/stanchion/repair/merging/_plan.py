"""Which rule merges each piece of the base's tensors, and under what name its state is stored."""

import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stanchion.repair.merging._base import Base
from stanchion.repair.merging._checkpoints import Index, blocks
from stanchion.repair.merging._rules import Dropped, Isotropic, Parts, Rule, Shared, Sum, Trimmed


class Piece(NamedTuple):
    place: Index
    rule: Rule
    parts: Parts


@dataclass(frozen=True)
class Plan:
    """`follows` maps a head to the embeddings whose state has been its own too."""

    base: Base
    record: dict[str, Any]
    stored: Mapping[str, Tensor]
    device: torch.device
    follows: Mapping[str, str] = field(default_factory=dict)
    refinement: tuple[int, float] = (0, 0.0)

    def pieces(self, key: str) -> Iterator[Piece]:
        shape, origin = self.base.shapes[key], self.follows.get(key, key)
        is_stacked = len(shape) == 3 and re.search("expert|moe", key) and min(shape) > 1
        if is_stacked and any(f"{key}/sum{k}" in self.stored for k in ("", "/0")):
            warnings.warn(
                "this merge has averaged its experts since it began, which weakens each task; "
                "a new one would not",
                stacklevel=2,
            )
            is_stacked = False
        for expert in range(shape[0]) if is_stacked else [None]:
            mark = "" if expert is None else f"/expert {expert}"
            for index, rule in self._rules(key, key + mark, shape[expert is not None :], expert):
                names = {s: origin + rule.piece.removeprefix(key) + s for s in rule.suffixes}
                parts = {s: self.stored[name] for s, name in names.items() if name in self.stored}
                yield Piece(index, rule, parts)

    def _rules(
        self, key: str, name: str, shape: tuple[int, ...], expert: int | None
    ) -> Iterator[tuple[Index, Rule]]:
        record, method = self.record, self.record["method"]
        weights = [record["details"].get(task, {}).get("weight", 1) for task in record["tasks"]]
        shared = record["tasks"], weights, self.device
        own = self.base.tied.get(key, key)  # so that tied tensors stay equal
        is_matrix = len(shape) == 2 and min(shape) > 1 and not re.search(record["average"], own)
        is_matrix &= not key.endswith("bias") or f"{key}/left" in self.stored
        if method == "ties":
            yield expert, Trimmed(name, *shared, record["density"], shape)
        elif method == "iso-c" and is_matrix:
            yield expert, Isotropic(f"{name}/sum", *shared)
        elif method == "gs3r" and is_matrix:
            rank, is_restored = min(*shape, record["rank"] or shape[0]), record["keep"] == "weights"
            (steps, rate), is_transposed = self.refinement, self.base.is_transposed(key)
            yield expert, Shared(name, *shared, rank, is_restored, is_transposed, steps, rate)
        else:
            divisor = {"sum": 1, "dare": 1, "mean": sum(weights)}.get(method, len(weights))
            parts = [] if expert is not None else blocks(shape)  # embeddings are large
            marks: list[tuple[Index, str]] = [(rows, f"/sum/{rows.start}") for rows in parts]
            is_large = len(parts) > 1 or f"{name}/sum/0" in self.stored
            for index, mark in marks if is_large else [(expert, "/sum")]:
                if method == "dare":
                    seed = own + name.removeprefix(key) + mark
                    yield index, Dropped(name + mark, *shared, 1, record["density"], seed)
                else:
                    yield index, Sum(name + mark, *shared, divisor)
