"""A LoRA adapter's tensors, each given its place in the base."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from stanchion.repair.merging._base import Base
from stanchion.repair.merging._checkpoints import Checkpoint, Index, lora_of, shapes_of

Factors = tuple[Tensor, Tensor]

_KEY = re.compile(
    r"(?P<module>.*?)(?P<wrapped>(?:\.base_layer)*)\."
    r"(?:lora_(?P<side>(?:embedding_)?[AB])(?:\.weight)?|(?P<magnitude>lora_magnitude_vector)"
    r"(?:\.weight)?|token_adapter\.(?:(?P<tokens>trainable_tokens_delta)|base_layer\.weight)"
    r"|(?P<plain>\w+))"
)


@dataclass(frozen=True)
class Source:
    """How one of a task's tensors is put together, in this order. Texts name its own tensors."""

    whole: str | None = None  # in place of the base's
    factors: Callable[[Index], Factors] | None = None  # whose product is added
    magnitudes: tuple[str, int] | None = None  # DoRA's, and the axis along which they measure
    tokens: tuple[str, tuple[int, ...]] | None = None  # rows that replace these


class Adapter:
    def __init__(self, base: Base, tensors: Checkpoint) -> None:
        self._base, self._tensors, self._config = base, tensors, lora_of(tensors)
        # A layer's experts are read in turn, each from up to two of these.
        self._stack_of, self._restacked = lru_cache(2)(self._stacked), lru_cache(2)(self._restack)

    def sources(self) -> dict[str, Source]:
        """By the base's keys. A tensor that has no place there is an error."""
        parts: dict[str, dict[str, str]] = defaultdict(dict)
        for name in self._tensors:
            if not (match := _KEY.fullmatch(name.removeprefix("base_model.model."))):
                raise ValueError(f"its {name} is not part of a LoRA adapter")
            role = match["side"] or match["magnitude"] or match["tokens"] or "whole"
            parts[self._target(match)][role] = name
        places = self._base.places(parts, None)
        found: dict[str, Source] = {}
        for target, names in parts.items():
            if target in places:
                found[places[target]] = self._source(target, places[target], names)
            else:
                found |= self._stored_apart(target, names)
        return self._with_tied(found, {key: target for target, key in places.items()})

    def _target(self, match: re.Match[str]) -> str:
        """peft wraps a module once for each of its parameters that is adapted, the first inmost."""
        module, known = match["module"], self._base.architecture
        if not match["side"] or not (wanted := self._config.get("target_parameters")):
            return f"{module}.{match['plain'] or 'weight'}"
        own = [name for name in self._base.shapes if name.rpartition(".")[0] == module]
        if known is not None:
            path = known.name(f"{module}.weight").rpartition(".")[0]
            own = [n for n, _ in known.model.named_parameters() if n.rpartition(".")[0] == path]
        chosen = [name for name in own if any(f".{name}".endswith(f".{w}") for w in wanted)]
        depth = match["wrapped"].count(".")
        return chosen[-1 - depth] if depth < len(chosen) else f"{module}.weight"

    def _source(self, target: str, key: str, names: dict[str, str]) -> Source:
        source = Source(names.get("whole"))
        is_transposed = "embedding_A" in names or self._base.is_transposed(
            key, default=bool(self._config.get("fan_in_fan_out"))
        )
        if {"A", "B", "embedding_A", "embedding_B"} & names.keys():
            shape = self._base.shapes[key]
            if len(shape) == 3 and self._config.get("target_parameters"):
                if self._base.architecture and self._base.architecture.is_converted(target):
                    return self._stored_apart(target, names)[key]
                stack = partial(self._stack_of, target, names["A"], names["B"], shape)
                factors = partial(_of_expert, stack)
            else:
                factors = partial(self._matrices, target, key, names, is_transposed)
            source = replace(source, factors=factors)
        if name := names.get("lora_magnitude_vector"):
            source = replace(source, magnitudes=(name, int(not is_transposed)))
        if name := names.get("trainable_tokens_delta"):
            source = replace(source, tokens=(name, self._token_numbers(target)))
        return source

    def _token_numbers(self, target: str) -> tuple[int, ...]:
        numbers: Any = self._config["trainable_token_indices"]
        if isinstance(numbers, dict):
            own = [each for name, each in numbers.items() if target.endswith(f"{name}.weight")]
            numbers = (own or [*numbers.values()])[0]
        return tuple(numbers)

    def _pair(self, target: str, names: dict[str, str], experts: int = 1) -> Factors:
        """B, with the scale in it, and A."""
        kind = "embedding_" * ("embedding_A" in names)
        shapes = [shapes_of(self._tensors).get(names.get(kind + side, ""), ()) for side in "AB"]
        if [*map(len, shapes)] != [2, 2] or shapes[0][0] != shapes[1][1]:
            raise ValueError(f"its adapter of {target} must be two matrices")
        a, b = (self._tensors[names[kind + side]].double() for side in "AB")
        patterns = (self._config.get("alpha_pattern") or {}).items()
        alphas = (
            alpha
            for pattern, alpha in patterns
            if re.fullmatch(rf"(.*\.)?({pattern})(\.weight)?", target)
        )
        rank = len(a) / experts
        divisor = math.sqrt(rank) if self._config.get("use_rslora") else rank
        return b * (next(alphas, self._config["lora_alpha"]) / divisor), a

    def _matrices(
        self, target: str, key: str, names: dict[str, str], is_transposed: bool, rows: Index
    ) -> Factors:
        left, right = self._pair(target, names)
        left, right = (right.T, left.T) if is_transposed else (left, right)
        shape, expected = (len(left), right.shape[1]), self._base.shapes[key]
        if "whole" in names:
            expected = shapes_of(self._tensors)[names["whole"]]
        if shape != expected:
            raise ValueError(f"it has another base: {key} has shape {shape}, and not {expected}")
        return left if rows is None else left[rows], right

    def _stacked(self, target: str, first: str, second: str, shape: tuple[int, ...]) -> Factors:
        """Each expert's two factors, as the loaded model stacks them."""
        b, a = self._pair(target, {"A": first, "B": second}, shape[0])
        left, right = (
            b.unflatten(1, (-1, shape[0])).permute(2, 0, 1),
            a.unflatten(0, (shape[0], -1)),
        )
        known, module = self._base.architecture, target.rpartition(".")[0]
        is_turned = known and getattr(known.model.get_submodule(module), "is_transposed", False)
        fits = [(len(b), a.shape[1]) == each for each in (shape[1:], shape[:0:-1])]
        if not any(fits):
            raise ValueError(f"it has another base: its adapter does not fit {target}")
        return (right.mT, left.mT) if fits[1] and (is_turned or not fits[0]) else (left, right)

    def _stored_apart(self, target: str, names: dict[str, str]) -> dict[str, Source]:
        """For experts that are stacked only in the loaded model."""
        known = self._base.architecture
        if known is not None and target in known and names.keys() == {"A", "B"}:
            places = self._base.places(stored := known.stored(target), None)
            if len(places) == len(stored) and known.model.get_parameter(target).ndim == 3:
                read = partial(self._restacked, target, names["A"], names["B"])
                return {
                    key: Source(factors=partial(_factorised, read, name))
                    for name, key in places.items()
                }
        raise ValueError(
            f"it has another base: its {next(iter(names.values()))} has no place in this one"
        )

    def _restack(self, target: str, a: str, b: str) -> tuple[dict[str, Tensor], int]:
        """The change as it would be saved, and the most that a matrix's rank can be."""
        known = self._base.architecture
        assert known is not None
        shape = tuple(known.model.get_parameter(target).shape)
        left, right = self._stacked(target, a, b, shape)
        return known.stored(target, left.float() @ right.float()), left.shape[2]

    def _with_tied(self, found: dict[str, Source], targets: dict[str, str]) -> dict[str, Source]:
        """A tied tensor follows its partner's own values, but not its factors or a saved copy."""
        copied = self._config.get("modules_to_save") or []
        own = dict(found)
        for pair in self._base.tied.items():
            for key, other in (pair, pair[::-1]):
                module = targets.get(other, "").removesuffix(".weight")
                if other in own and not any(module.endswith(name) for name in copied):
                    theirs, ours = own[other], own.get(key, Source())
                    is_copy = any(targets.get(key, "").endswith(f"{n}.weight") for n in copied)
                    tokens = ours.tokens or (None if is_copy else theirs.tokens)
                    found[key] = replace(ours, whole=ours.whole or theirs.whole, tokens=tokens)
        return found


def _of_expert(stacked: Callable[[], Factors], expert: Index) -> Factors:
    left, right = stacked()
    return left[expert], right[expert]


def _factorised(
    read: Callable[[], tuple[dict[str, Tensor], int]], name: str, index: Index
) -> Factors:
    """Exactly, since as many random mixtures of its columns as its rank span them all."""
    stored, rank = read()
    change = (stored[name] if index is None else stored[name][index]).double()
    mixtures = torch.randn(change.shape[1], 2 * rank, generator=torch.Generator().manual_seed(0))
    basis = torch.linalg.qr(change @ mixtures.double()).Q
    return basis, basis.T @ change
