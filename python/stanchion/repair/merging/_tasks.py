"""A fine-tuned model as its changes to the base, and the checks that it is one."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import PurePath
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stanchion.repair.merging._adapters import Adapter, Source
from stanchion.repair.merging._base import Base
from stanchion.repair.merging._checkpoints import (
    Checkpoint,
    Index,
    architecture_of,
    blocks,
    lora_of,
    part_of,
    require_unquantised,
    shapes_of,
    tokenizer_of,
)
from stanchion.repair.merging._sketches import Sketch
from stanchion.repair.merging._vocabulary import added_tokens

_LARGEST_CHANGE = 0.7  # of the base's norm. An unrelated model's is above 1.
_NOT_LEARNED = re.compile(r"position_ids|inv_freq|\.attn\.(masked_)?bias$|masked_bias")


class Change(NamedTuple):
    """A whole tensor in float32 or wider, or LoRA's two factors."""

    factors: tuple[Tensor, ...]
    noise: float = 0.0  # the largest singular value that rounding alone would give

    def whole(self) -> Tensor:
        first, *rest = self.factors
        return first.float() @ rest[0].float() if rest else first


class Task:
    def __init__(
        self, base: Base, tensors: Mapping[str, Tensor], *, check_base: bool, drop_heads: bool
    ) -> None:
        self._base, self._tensors, self._check_base = base, tensors, check_base
        self._shapes, self._dora = shapes_of(tensors), cache(self._dora_factors)
        require_unquantised("it", tensors)
        self.tokens = added_tokens(tensors, base.tensors)
        if isinstance(tensors, Checkpoint) and lora_of(tensors):
            if check_base:
                self._require_named_base()
            self._sources = Adapter(base, tensors).sources()
        elif any(".lora_" in key for key in self._shapes):
            raise ValueError("an adapter needs its configuration; give its folder as a Checkpoint")
        else:
            self._sources = self._whole_sources(drop_heads)
        for key, source in self._sources.items():
            if source.whole:
                self._require_shape(key, self._shapes[source.whole])
        self.unties = any(not self._are_equal(*pair) for pair in base.tied.items())
        self.has_changes, self.sketch = False, Sketch(base.stored)
        self._squares = np.zeros(2)  # of the matrices' changes, and of the base's

    def change(self, key: str, index: Index = None) -> Change | None:
        """Call it once for each of the base's tensors, or for each of their parts."""
        if key not in self._sources or (change := self._change(key, index)) is None:
            return None
        # Both ends are read without a copy, and a NaN shows in them.
        ends = np.array([[*map(float, factor.aminmax())] for factor in change.factors])
        if not np.isfinite(ends).all():
            raise ValueError(f"its {key} must be finite")
        if not ends.any(1).all():
            return None
        self.has_changes = True
        self.sketch.add(self._base.implied.get(key, key), change.factors, index)
        return change

    def tail(self, key: str) -> Tensor | None:
        """The rows beyond the base's tokens, if it has new tokens or another number of rows."""
        if not self._base.is_by_token(key) or (count := self._base.token_count) is None:
            return None
        height, own = self._height(key), self._base.shapes[key][0]
        if self.tokens and (last := self.tokens[-1])["id"] >= height:
            raise ValueError(f"its token {last['content']!r} has no row in {key}")
        if not self.tokens and height == own:
            return None
        if not (rows := self._values(key, slice(min(count, own), height))).isfinite().all():
            raise ValueError(f"its {key} must be finite")
        self.has_changes = True
        return rows

    def require_near_base(self) -> None:
        """After all changes were read."""
        changes, base = self._squares
        if self._check_base and base and (distance := (changes / base) ** 0.5) > _LARGEST_CHANGE:
            raise ValueError(
                f"it has another base: its matrices differ from this one's by {distance:.0%}"
            )

    def _change(self, key: str, index: Index) -> Change | None:
        source = self._sources[key]
        if source.factors and source == Source(factors=source.factors):
            return Change(source.factors(index))
        if not (base := self._base.part(key, index)).is_floating_point():
            return None
        tuned = self._values(key, index, base)
        if not base.ndim:
            return Change((tuned - base,))
        length, rows = float(torch.linalg.vector_norm(base, dtype=tuned.dtype)), len(tuned)
        if not np.isfinite(length):  # a mask
            return Change(((tuned - base).masked_fill_(tuned == base, 0),))
        change = tuned[: len(base)].sub_(base[:rows])
        if len(change) < len(base):
            change = torch.cat([change, change.new_zeros(len(base) - len(change), *base.shape[1:])])
        if self.tokens and self._base.is_by_token(key):  # those rows are in its tail
            first = index.start if isinstance(index, slice) else 0
            start, stop = self.tokens[0]["id"] - first, self.tokens[-1]["id"] + 1 - first
            change[max(start, 0) : max(stop, 0)] = 0
        if change.ndim != 2:
            return Change((change,))
        self._squares += np.square([float(change.norm()), length])
        if source != Source(source.whole) or source.whole is None:
            return Change((change,))
        size = length / change.numel() * float(change.count_nonzero()) ** 0.5
        step = torch.finfo(part_of(self._tensors, source.whole, slice(0, 0)).dtype).eps
        return Change((change,), 0.3 * step * size * sum(n**0.5 for n in change.shape))

    def _height(self, key: str) -> int:
        source = self._sources.get(key, Source())
        if source.whole:
            return self._shapes[source.whole][0]
        numbers = source.tokens[1] if source.tokens else ()
        return max(self._base.shapes[key][0], *(number + 1 for number in numbers), 0)

    def _values(
        self, key: str, index: Index, base: Tensor | None = None, *, directions: bool = False
    ) -> Tensor:
        """The task's own, in float32 or wider. With `directions`, before DoRA scales them."""
        source = self._sources.get(key, Source())
        base = self._base.part(key, index) if base is None else base
        dtype, first = torch.promote_types(base.dtype, torch.float32), 0
        if isinstance(index, slice):
            first, index = index.start, slice(index.start, min(index.stop, self._height(key)))
        if source.whole:
            tuned = part_of(self._tensors, source.whole, index)
            values = tuned.to(dtype, copy=True)
            if tuned.dtype.itemsize <= base.dtype.itemsize and tuned.dtype != base.dtype:
                # What only saving in a narrower type has changed counts as unchanged.
                both = slice(min(len(base), len(tuned))) if base.ndim else ...
                is_same = tuned[both] == base[both].to(tuned.dtype)
                values[both] = torch.where(is_same, base[both], values[both])
        else:
            values = base.to(dtype, copy=True)
            if isinstance(index, slice) and (gap := index.stop - first - len(base)) > 0:
                values = torch.cat([values, values.new_zeros(gap, *base.shape[1:])])
        if source.factors:
            values += Change(source.factors(index)).whole()
        if source.magnitudes and not directions:
            factors = self._dora(key)
            values *= factors[index] if index is not None and len(factors) > 1 else factors
        if source.tokens:
            rows, places = self._tensors[source.tokens[0]], torch.tensor(source.tokens[1]) - first
            is_here = (places >= 0) & (places < len(values))
            values[places[is_here]] = rows[is_here].to(dtype)
        return values

    def _dora_factors(self, key: str) -> Tensor:
        name, axis = self._sources[key].magnitudes or ("", 0)
        lengths = self._values(key, None, directions=True).norm(dim=axis, keepdim=True)
        return torch.div(self._tensors[name].view_as(lengths), lengths)

    def _are_equal(self, key: str, other: str) -> bool:
        if self._sources.get(key) == self._sources.get(other):
            return True
        return self._height(key) == self._height(other) and all(
            torch.allclose(self._values(key, rows), self._values(other, rows), 1e-6, 1e-8)
            for rows in blocks((self._height(key), *self._base.shapes[key][1:]))
        )

    def _whole_sources(self, drop_heads: bool) -> dict[str, Source]:
        base, own = self._base, architecture_of(self._tensors)
        places = base.places(self._shapes, own)
        found = {key: Source(name) for name, key in places.items()}
        pairs = [*base.tied.items()]
        if own is not None:
            keys = base.places([*own.tied, *own.tied.values()], own)
            pairs += [(keys[a], keys[b]) for a, b in own.tied.items() if a in keys and b in keys]
        if not isinstance(base.tensors, Checkpoint):
            pairs += self._copies(found)
        for pair in pairs:
            for key, other in (pair, pair[::-1]):
                if other in found:
                    found.setdefault(key, found[other])
        extra = [n for n in self._shapes if n not in places and not _NOT_LEARNED.search(n)]
        self._require_same_tensors(found, extra, drop_heads)
        return found

    def _copies(self, found: Mapping[str, Source]) -> list[tuple[str, str]]:
        """A file holds tied weights once, but a copy of a state dict holds them under each name."""
        base = self._base
        return [
            (key, other)
            for key in base.stored.keys() - found.keys()
            for other in found
            if len(base.shapes[key]) == 2
            and base.shapes[key] == base.shapes[other]
            and torch.equal(values := base.part(key), base.part(other))
            and values.any()
        ]

    def _require_shape(self, key: str, shape: tuple[int, ...]) -> None:
        if shape == (expected := self._base.shapes[key]):
            return
        is_resized = self._base.is_by_token(key) and shape[1:] == expected[1:]
        count = None if tokenizer_of(self._tensors) is None else self._base.token_count
        if not is_resized or count is None or shape[0] < min(count, expected[0]):
            raise ValueError(
                f"it has another {'vocabulary' if is_resized else 'base'}: {key} has shape "
                f"{shape}, and not {expected}" + "; new tokens need both tokenizers" * is_resized
            )

    def _require_same_tensors(
        self, found: Mapping[str, Source], extra: list[str], drop_heads: bool
    ) -> None:
        """A head may go, but a layer may not."""
        missing = [k for k in self._base.stored if k not in found and not _NOT_LEARNED.search(k)]
        kinds = {_without_numbers(n) for k, source in found.items() for n in (k, source.whole or k)}
        layers = [key for key in (*extra, *missing) if _without_numbers(key) in kinds]
        is_renamed = all(any(re.search(r"\.\d+\.", k) for k in keys) for keys in (extra, missing))
        if layers or is_renamed or len(found) <= max(len(extra), len(missing)) / 2:
            odd = (layers or extra or missing or ["any tensor"])[0]
            raise ValueError(f"it has another base: only one of the two has {odd}")
        embeddings = [s.whole for k, s in found.items() if s.whole and self._base.is_by_token(k)]
        for name in () if drop_heads else extra:
            if not any(torch.equal(self._tensors[name], self._tensors[k]) for k in embeddings):
                raise ValueError(
                    f"the base lacks its {name}; to merge the rest, pass drop_heads=True, or "
                    "--drop-heads"
                )

    def _require_named_base(self) -> None:
        named, base = lora_of(self._tensors).get("base_model_name_or_path"), self._base.tensors
        if named and isinstance(base, Checkpoint):
            name = PurePath(named).name.casefold()
            if name not in re.split(r"[/\\]|--", base.source.casefold()):
                raise ValueError(
                    f"it has another base: it was trained on {named}, and not on {base.source}. "
                    "If those are one model, pass check_base=False, or --no-check-base"
                )


def _without_numbers(key: str) -> str:
    return re.sub(r"\d+", "#", key)
