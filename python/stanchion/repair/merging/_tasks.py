"""A fine-tuned model as its changes to the base, and the checks that it is one."""

import re
import warnings
from collections.abc import Collection, Mapping
from pathlib import PurePath
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stanchion.repair.merging._checkpoints import (
    Checkpoint,
    config_of,
    lora_of,
    lora_scale,
    rows_of,
    shapes_of,
    vocabulary_of,
)
from stanchion.repair.merging._components import Components
from stanchion.repair.merging._sketches import Sketch

_LORA_KEY = re.compile(r"(.*?)(?:\.base_layer)?\.(?:lora_(embedding_)?([AB])(?:\.weight)?|(\w+))")
_LARGEST_CHANGE = 0.7  # of the base's norm. An unrelated model's is above 1.


class Change(NamedTuple):
    """In float64: a whole tensor, or LoRA's two factors."""

    factors: tuple[Tensor, ...]
    noise: float = 0.0  # the largest singular value that rounding alone would give

    def whole(self) -> Tensor:
        return self.factors[0] if len(self.factors) == 1 else self.factors[0] @ self.factors[1]

    def components(self, most: int) -> Components:
        if len(self.factors) == 1:
            return Components.of(self.factors[0], most, self.noise)
        return Components.of_product(self.factors[0], self.factors[1], most)


class Task:
    def __init__(
        self, base: Mapping[str, Tensor], tensors: Mapping[str, Tensor], *, check_base: bool
    ) -> None:
        self._base, self._tensors, self._lora = base, tensors, lora_of(tensors)
        self._check_base, self._shapes = check_base, shapes_of(base)
        shapes = shapes_of(tensors)
        if not self._lora and any(".lora_" in key for key in shapes):
            raise ValueError("an adapter needs its configuration; give its folder as a Checkpoint")
        keys = self._adapter_keys(shapes) if self._lora else {key: {"": key} for key in shapes}
        names = _matched(keys, self._shapes)
        self._keys = {names[key]: parts for key, parts in keys.items() if key in names}
        self._require_same_vocabulary()
        self._keys |= self._tied_keys()
        self._require_same_tensors([key for key in keys if key not in names])
        for key, parts in self._keys.items():
            if "" in parts:
                self._require_shape(key, shapes[parts[""]])
        if self._lora and check_base:
            self._require_named_base()
        self.has_changes, self.sketch = False, Sketch(self._shapes)
        self._squares = np.zeros(2)  # of the matrices' changes, and of the base's

    def change(self, key: str, rows: slice | None = None) -> Change | None:
        """Call it once for each of the base's tensors, or for each block of its rows."""
        if key not in self._keys or (change := self._change(key, rows)) is None:
            return None
        if not all(factor.isfinite().all() for factor in change.factors):
            raise ValueError(f"its {key} must be finite")
        self.has_changes = True
        self.sketch.add(key, change.factors, rows)
        return change

    def require_near_base(self) -> None:
        """After all changes were read."""
        changes, base = self._squares
        if self._check_base and base and (distance := (changes / base) ** 0.5) > _LARGEST_CHANGE:
            raise ValueError(
                f"it has another base: its matrices differ from this one's by {distance:.0%}"
            )

    def _tied_keys(self) -> dict[str, dict[str, str]]:
        """A file holds tied weights once, but a state dict holds them under each name."""
        if isinstance(self._base, Checkpoint):
            return {}

        def are_tied(a: Tensor, b: Tensor) -> bool:
            if a.data_ptr() == b.data_ptr():
                return True
            return not self._lora and a.ndim == 2 and torch.equal(a, b) and bool(a.any())

        return {
            key: parts
            for key in self._shapes.keys() - self._keys.keys()
            for other, parts in self._keys.items()
            if self._shapes[key] == self._shapes[other]
            and are_tied(self._base[key], self._base[other])
        }

    def _change(self, key: str, rows: slice | None) -> Change | None:
        names = dict(self._keys[key])
        change = self._difference(key, names.pop(""), rows) if "" in names else None
        if names:
            left, right = self._factors(key, {k: self._tensors[name] for k, name in names.items()})
            left = left[rows] if rows else left
            change = Change((change.whole() + left @ right,) if change else (left, right))
        return change if change and all(factor.any() for factor in change.factors) else None

    def _difference(self, key: str, name: str, rows: slice | None) -> Change | None:
        base, tuned = rows_of(self._base, key, rows), rows_of(self._tensors, name, rows)
        if not base.is_floating_point():
            return None
        if not tuned.is_floating_point():
            raise ValueError(f"its {key} must not be quantised, got {tuned.dtype}")
        # What only saving in a narrower type has changed counts as unchanged.
        is_same = tuned == base.to(tuned.dtype)
        change = tuned.to(torch.float64, copy=True).sub_(base).masked_fill_(is_same, 0)
        if change.ndim != 2 or not (length := base.norm(dtype=torch.float64)).isfinite():  # a mask
            return Change((change,))
        self._squares += np.square([float(change.norm()), float(length)])
        size = float(tuned.masked_fill(is_same, 0).float().norm()) / change.numel() ** 0.5
        noise = 0.3 * torch.finfo(tuned.dtype).eps * size * sum(n**0.5 for n in change.shape)
        return Change((change,), noise)

    def _factors(self, key: str, parts: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        kind = "embedding_" * ("embedding_A" in parts)
        a, b = (parts.get(kind + side) for side in "AB")
        if a is None or b is None or a.ndim != 2 or b.shape[1:] != a.shape[:1]:
            raise ValueError(f"its adapter of {key} must be two matrices")
        module = (
            self._keys[key][kind + "A"].removeprefix("base_model.model.").partition(".lora_")[0]
        )
        left, right = b.double() * lora_scale(self._lora, module, len(a)), a.double()
        if kind or is_stored_transposed(
            self._base, key, default=bool(self._lora.get("fan_in_fan_out"))
        ):
            left, right = right.T, left.T
        self._require_shape(key, (len(left), right.shape[1]))
        return left, right

    @staticmethod
    def _adapter_keys(names: Collection[str]) -> dict[str, dict[str, str]]:
        keys: dict[str, dict[str, str]] = {}
        for name in names:
            if not (match := _LORA_KEY.fullmatch(name.removeprefix("base_model.model."))):
                raise ValueError(f"its {name} is not part of a LoRA adapter")
            module, kind, side, plain = match.groups(default="")
            keys.setdefault(f"{module}.{plain or 'weight'}", {})[kind + side] = name
        return keys

    def _require_shape(self, key: str, shape: tuple[int, ...]) -> None:
        if shape != (expected := self._shapes[key]):
            is_vocabulary = re.search("embed|wte|lm_head|shared", key) and shape[1:] == expected[1:]
            cause = "vocabulary" if is_vocabulary else "base"
            raise ValueError(f"it has another {cause}: {key} has shape {shape}, and not {expected}")

    def _require_same_tensors(self, extra: list[str]) -> None:
        """A head may come or go, but a layer may not."""
        missing = [] if self._lora else [key for key in self._shapes if key not in self._keys]
        kinds = {
            _without_numbers(name)
            for key in self._keys
            for name in (key, *self._keys[key].values())
        }
        layers = [key for key in (*extra, *missing) if _without_numbers(key) in kinds]
        if self._lora and any("lm_head" in key for key in extra):
            raise ValueError("it changes lm_head, which the base lacks or ties to its embeddings")
        is_renamed = all(any(re.search(r"\.\d+\.", k) for k in keys) for keys in (extra, missing))
        if layers or is_renamed or len(self._keys) <= max(len(extra), len(missing)) / 2:
            odd = (layers or extra or missing or ["any tensor"])[0]
            raise ValueError(f"it has another base: only one of the two has {odd}")
        if extra := [key for key in extra if "lm_head" not in key]:
            warnings.warn(
                f"the base lacks {', '.join(extra[:3])}, which cannot be merged", stacklevel=4
            )

    def _require_same_vocabulary(self) -> None:
        if (
            (theirs := vocabulary_of(self._tensors))
            and (ours := vocabulary_of(self._base))
            and theirs != ours
        ):
            token = min(theirs.items() ^ ours.items(), key=lambda item: item[::-1])[0]
            raise ValueError(f"it has another vocabulary: the token {token!r} differs")

    def _require_named_base(self) -> None:
        named = self._lora.get("base_model_name_or_path")
        if named and isinstance(self._base, Checkpoint):
            name = PurePath(named).name.casefold()
            if name not in re.split(r"[/\\]|--", self._base.source.casefold()):
                raise ValueError(
                    f"it has another base: it was trained on {named}, and not on "
                    f"{self._base.source}. If those are one model, pass check_base=False, or "
                    "--no-check-base"
                )


def is_stored_transposed(base: Mapping[str, Tensor], key: str, *, default: bool = False) -> bool:
    """GPT-2's blocks store their matrices as (in, out)."""
    if not (match := re.fullmatch(r"(.*?)(attn|mlp|crossattention)\.(c_|q_attn)\w*\.weight", key)):
        return False
    if kind := config_of(base).get("model_type"):
        return kind in ("gpt2", "openai-gpt", "imagegpt")
    if (joint := f"{match[1]}attn.c_attn.weight") not in base:
        return default
    return base[joint].shape[0] < base[joint].shape[1]


def _matched(keys: Collection[str], own: Collection[str]) -> dict[str, str]:
    """Saving a model with a head puts a prefix, such as "transformer.", before the other names."""

    def spellings(key: str) -> list[str]:
        plain = key.replace("LayerNorm.gamma", "LayerNorm.weight").replace(
            "LayerNorm.beta", "LayerNorm.bias"
        )
        return [plain, plain.partition(".")[2]]

    whole, inner = ({spellings(key)[k]: key for key in own} for k in range(2))
    options = [
        {key: table[name] for key in keys if (name := spellings(key)[k]) in table}
        for k, table in [(0, whole), (1, whole), (0, inner)]
    ]
    return max(options, key=len)


def _without_numbers(key: str) -> str:
    return re.sub(r"\d+", "#", key)
