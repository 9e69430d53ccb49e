"""What a fit leaves behind, which is also what is saved. It holds no single embedding."""

import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from stanchion.common.files.stored import load_state, save_state
from stanchion.common.statistics import Estimate
from stanchion.serve.embeddings._diagnosis import (
    Signature,
    require_related,
    warn_if_partly_shuffled,
)
from stanchion.serve.embeddings._maps import Fitter, Map, Recipe
from stanchion.serve.embeddings._pairs import Pairs
from stanchion.serve.embeddings._rigidity import Rigidity, measure_rigidity
from stanchion.serve.embeddings._selection import Choice, choose

_KIND, _FORMAT_VERSION = "embedding adapter", 1


@dataclass(frozen=True)
class Fit:
    pairs: int
    choice: Choice
    rigidity: Rigidity | None
    signature: Signature

    @classmethod
    def of(
        cls, pairs: Pairs, recipes: Sequence[Recipe], *, try_mlp: bool, try_nothing: bool, seed: int
    ) -> Self:
        count, width = pairs.moments.count, min(pairs.moments.xy.shape)
        rigidity = None
        if pairs.held_out:
            require_related(pairs.new, pairs.old)
            plain = Fitter(pairs.training_moments(), center=True).fit(Recipe())
            warn_if_partly_shuffled(pairs, plain)
            rigidity = measure_rigidity(pairs)
        if count < width:
            warnings.warn(
                f"{count:,} pairs do not determine a map of {width:,} dimensions; use more",
                stacklevel=4,
            )
        choice = choose(pairs, recipes, try_mlp=try_mlp, try_nothing=try_nothing, seed=seed)
        return cls(count, choice, rigidity, Signature.of(pairs))

    def save(self, path: str | Path, options: dict[str, Any]) -> None:
        details = {
            "options": options,
            "pairs": self.pairs,
            "choice": self.choice.name,
            "trials": self.choice.trials,
            "rigidity": self.rigidity and asdict(self.rigidity),
        }
        arrays = vars(self.choice.map) | vars(self.signature) | {"shifts": self.choice.shifts}
        present = {name: array for name, array in arrays.items() if array is not None}
        save_state(path, _KIND, _FORMAT_VERSION, details, present)

    @classmethod
    def load(cls, path: str | Path) -> tuple[Self, dict[str, Any]]:
        details, arrays = load_state(path, _KIND, _FORMAT_VERSION)
        signature = Signature(*map(arrays.pop, ("new_directions", "old_directions", "shares")))
        shifts, rigidity = arrays.pop("shifts"), details["rigidity"]
        if rigidity is not None:
            rigidity["cosine"] = Estimate(**rigidity["cosine"])
            rigidity = Rigidity(**rigidity | {"eigenvalues": tuple(rigidity["eigenvalues"])})
        choice = Choice(details["choice"], details["trials"], Map(**arrays), shifts)
        return cls(details["pairs"], choice, rigidity, signature), details["options"]
