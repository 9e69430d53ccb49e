"""The base model's tensors, and the place among them of each tensor that a task brings."""

import re
from collections.abc import Collection, Mapping
from functools import cached_property

import torch
from torch import Tensor

from stanchion.repair.merging._architecture import Architecture
from stanchion.repair.merging._checkpoints import (
    Checkpoint,
    Index,
    architecture_of,
    config_of,
    part_of,
    require_unquantised,
    shapes_of,
    tokenizer_of,
)

_BY_TOKEN = re.compile(r"embed|wte|lm_head|shared|predictions\.(decoder|bias)")


class Base:
    """`shapes` also has a head that is tied and not stored, since a task may untie it."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        require_unquantised("the base", tensors)
        self.tensors, self.architecture = tensors, architecture_of(tensors)
        self.stored = dict(sorted(shapes_of(tensors).items()))
        self.shapes = dict(self.stored)
        self.tied = self._tied()
        self.implied = {head: own for head, own in self.tied.items() if head not in self.stored}
        self.shapes |= {head: self.stored[own] for head, own in self.implied.items()}

    def part(self, key: str, index: Index = None) -> Tensor:
        return part_of(self.tensors, self.implied.get(key, key), index)

    def places(self, names: Collection[str], architecture: Architecture | None) -> dict[str, str]:
        """The base's key for each of these names that has one."""
        known = self.architecture or architecture
        rename = known.name if known else str
        own, theirs = (
            {key: _spellings(rename(key)) for key in each} for each in (self.shapes, names)
        )
        options = []
        for ours, other in [(0, 0), (0, 1), (1, 0), (2, 2)]:
            table = {spellings[ours]: key for key, spellings in own.items()}
            options.append({n: table[s[other]] for n, s in theirs.items() if s[other] in table})
        return max(options, key=len)

    @cached_property
    def token_count(self) -> int | None:
        """Of its tokenizer. The embeddings may have spare rows beyond."""
        tokenizer = tokenizer_of(self.tensors)
        return None if tokenizer is None else max(tokenizer.get_vocab().values()) + 1

    def is_by_token(self, key: str) -> bool:
        config = config_of(self.tensors)
        size = (config.get("text_config") or {}).get("vocab_size") or config.get("vocab_size")
        is_sized = size is None or self.shapes[key][:1] == (size,)
        return is_sized and _BY_TOKEN.search(key) is not None

    def is_transposed(self, key: str, *, default: bool = False) -> bool:
        """GPT-2's blocks store their matrices as (in, out)."""
        match = re.fullmatch(r"(.*?)(attn|mlp|crossattention)\.(c_|q_attn)\w*\.weight", key)
        if not match:
            return False
        if kind := config_of(self.tensors).get("model_type"):
            return kind in ("gpt2", "openai-gpt", "imagegpt")
        joint = self.shapes.get(f"{match[1]}attn.c_attn.weight")
        return default if joint is None else joint[0] < joint[1]

    def _tied(self) -> dict[str, str]:
        if not isinstance(self.tensors, Checkpoint):
            first: dict[tuple[int, tuple[int, ...]], str] = {}
            owners = {
                key: first.setdefault((self.tensors[key].data_ptr(), self.stored[key]), key)
                for key in sorted(self.stored, key=lambda key: "lm_head" in key)
                if self.tensors[key].numel()
            }
            return {key: owner for key, owner in owners.items() if key != owner}
        if self.architecture is None:
            return {}
        pairs = self.architecture.tied
        keys, tied = self.places([*pairs, *pairs.values()], None), {}
        for head, own in pairs.items():
            if head not in keys and own in keys:
                tied[next(iter(self.architecture.stored(head)))] = keys[own]
            elif head in keys and own not in keys:
                tied[next(iter(self.architecture.stored(own)))] = keys[head]
            elif head in keys and torch.equal(*(self.tensors[keys[k]] for k in (head, own))):
                tied[keys[head]] = keys[own]
        return tied


def _spellings(key: str) -> tuple[str, str, str]:
    """As it is; without the prefix that a head brings; and without that of a multimodal wrapper."""
    plain = re.sub(r"LayerNorm\.gamma$", "LayerNorm.weight", key)
    plain = re.sub(r"LayerNorm\.beta$", "LayerNorm.bias", plain)
    inner = plain.partition(".")[2] if "lm_head" not in plain else plain
    return plain, inner, re.sub(r"^((language_)?model\.)+", "", plain)
