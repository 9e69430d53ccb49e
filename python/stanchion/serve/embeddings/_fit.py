"""What a fit leaves behind, which is also what is saved. It holds no single embedding."""

import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any, Self

from stanchion._arrays import as_floats
from stanchion.common.files.stored import load_state, save_state
from stanchion.common.statistics import Estimate
from stanchion.serve.embeddings._diagnosis import (
    Signature,
    require_related,
    warn_if_partly_shuffled,
)
from stanchion.serve.embeddings._documents import Damping, Lengths
from stanchion.serve.embeddings._maps import Fitter, Map, Recipe
from stanchion.serve.embeddings._pairs import Pairs
from stanchion.serve.embeddings._rigidity import Rigidity, measure_rigidity
from stanchion.serve.embeddings._selection import Choice, choose
from stanchion.serve.embeddings._vectors import Vectors, unit_rows

_KIND, _FORMAT_VERSION = "embedding adapter", 2


@dataclass(frozen=True)
class Fit:
    pairs: int
    choice: Choice
    rigidity: Rigidity | None
    signature: Signature
    damping: Damping
    lengths: Lengths | None  # which version 1 lacks

    @classmethod
    def of(
        cls, pairs: Pairs, recipes: Sequence[Recipe], *, try_mlp: bool, try_nothing: bool, seed: int
    ) -> Self:
        count, width = pairs.moments.count, min(pairs.moments.xy.shape)
        rigidity = None
        trained = cache(lambda center: Fitter(pairs.training_moments, center=center))
        if pairs.held_out:
            require_related(pairs.new, pairs.old)
            warn_if_partly_shuffled(pairs, trained(True).fit(Recipe()))
            rigidity = measure_rigidity(pairs, trained(False))
        if count < width:
            warnings.warn(
                f"{count:,} pairs do not determine a map of {width:,} dimensions; use more",
                stacklevel=4,
            )
        choice = choose(
            pairs, recipes, trained, try_mlp=try_mlp, try_nothing=try_nothing, seed=seed
        )
        damping = Damping.of(pairs, choice.map, choice.agreement)
        return cls(count, choice, rigidity, Signature.of(pairs), damping, Lengths.of(pairs))

    def mapped(
        self, name: str, rows: Any, span: slice, *, documents: bool, lengths: bool
    ) -> Vectors:
        found = self.choice.map(unit_rows(name, rows, span))
        found = self.damping(found) if documents else found
        if not lengths:
            return found
        if self.lengths is None:
            raise ValueError("this adapter has no record of the old model's lengths; fit it again")
        return found * self.lengths(as_floats(name, rows[span]))

    def save(self, path: str | Path, options: dict[str, Any]) -> None:
        details = {
            "options": options,
            "pairs": self.pairs,
            "choice": self.choice.name,
            "trials": self.choice.trials,
            "rigidity": self.rigidity and asdict(self.rigidity),
            "lengths": self.lengths and asdict(self.lengths),
            "slope": self.damping.slope,
        }
        arrays = vars(self.choice.map) | vars(self.signature) | {"shifts": self.choice.shifts}
        arrays |= {"shift": self.damping.shift, "spare": self.damping.spare}
        present = {name: array for name, array in arrays.items() if array is not None}
        save_state(path, _KIND, _FORMAT_VERSION, details, present)

    @classmethod
    def load(cls, path: str | Path) -> tuple[Self, dict[str, Any]]:
        details, arrays = load_state(path, _KIND, _FORMAT_VERSION)
        signature = Signature(*(arrays.pop(field.name, None) for field in fields(Signature)))  # type: ignore[arg-type]
        damped = [arrays.pop(name) for name in ("shift", "spare") if name in arrays]
        shifts, rigidity = arrays.pop("shifts"), details["rigidity"]
        if rigidity is not None:
            rigidity["cosine"] = Estimate(**rigidity["cosine"])
            rigidity = Rigidity(**rigidity | {"eigenvalues": tuple(rigidity["eigenvalues"])})
        choice = Choice(details["choice"], details["trials"], Map(**arrays), shifts)
        damping = (
            Damping(details["slope"], *damped)
            if damped
            else Damping.from_shifts(choice.map, shifts)
        )
        lengths = Lengths(**details["lengths"]) if details.get("lengths") else None
        fit = cls(details["pairs"], choice, rigidity, signature, damping, lengths)
        return fit, details["options"]
