"""What an editor stores: a folder with one file that never changes, and one that is replaced."""

import secrets
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from stanchion.common.files.folder import remove_drafts
from stanchion.common.files.stored import load_state, save_state
from stanchion.common.lm.fingerprints import weights_digest
from stanchion.repair.editing._facts import Fact
from stanchion.repair.editing._locator import Locator
from stanchion.repair.editing._moments import pack
from stanchion.repair.editing._targets import Descent, Limits
from stanchion.repair.editing._wordings import PREFIX, Style, Wording

FACTS_FILE, BASE_FILE = "facts.safetensors", "base.safetensors"
_FACTS_KIND, _BASE_KIND, _FORMAT_VERSION = "edit ledger", "edit ledger's base", 2
_FIRST_STYLE = (False, [Wording(), Wording(PREFIX)])  # that of format 1

Floats = NDArray[np.float32]


class Entry(NamedTuple):
    fact: Fact
    arrays: dict[str, Floats]  # what its writer keeps, in one shape for all facts


@dataclass(frozen=True)
class Base:
    identity: str  # ties the two files together
    module: str
    layers: tuple[int, ...]
    regularization: float | None  # of a rewrite
    growth: tuple[str, int | None] | None  # the setting that sizes the MLPs, and its first value
    descent: Descent
    style: Style
    rounding: str | None  # the type in which the model is saved, if that is narrower than its own
    rest_digest: str  # of the weights that are never edited, and of some tokens
    weights: list[NDArray[Any]]  # those that a rewrite replaces
    moments: list[Floats]  # packed


@dataclass
class Ledger:
    base: Base
    # Of the edited weights at the start and at each save: the models that this ledger resumes on.
    known_digests: list[str]
    entries: dict[str, Entry] = field(default_factory=dict)  # by prompt
    is_batch_equivalent: bool = True

    @classmethod
    def start(cls, locator: Locator, moments: list[Floats], limits: Limits, **own: Any) -> "Ledger":
        """`own` has the other fields of its base."""
        base = Base(
            identity=secrets.token_hex(16),
            module=locator.module,
            layers=locator.layers,
            descent=limits.descent(),
            style=locator._encoder.style,
            rounding=None,
            moments=[*map(pack, moments)],
            **own,
        )
        return cls(base, [])

    def save(self, folder: Path) -> None:
        path, base = folder / FACTS_FILE, self.base
        if path.exists():
            saved, _ = load_state(path, _FACTS_KIND, _FORMAT_VERSION, with_arrays=False)
            if saved["identity"] != base.identity:
                raise ValueError(f"{folder} holds another editor's ledger; choose another folder")
            if saved["known_digests"] != self.known_digests[: len(saved["known_digests"])]:
                raise ValueError(
                    f"{folder} has changes that this editor lacks; load it, or use another folder"
                )
        for name in (BASE_FILE, FACTS_FILE):  # the folder may be shared with other work
            remove_drafts(folder, name)
        if _base_identity(folder / BASE_FILE) != base.identity:
            settings: dict[str, Any] = vars(base) | {"descent": asdict(base.descent)}
            arrays = {
                f"{name}.{layer}": array
                for name in ("weights", "moments")
                for layer, array in zip(base.layers, settings.pop(name), strict=False)
            }
            save_state(folder / BASE_FILE, _BASE_KIND, _FORMAT_VERSION, settings, arrays)
        entries = self.entries.values()
        details = {
            "identity": base.identity,
            "known_digests": self.known_digests,
            "is_batch_equivalent": self.is_batch_equivalent,
            "facts": [{k: v for k, v in vars(e.fact).items() if k != "source"} for e in entries],
        }
        names = {name for entry in entries for name in entry.arrays}
        arrays = {name: np.array([entry.arrays[name] for entry in entries]) for name in names}
        save_state(path, _FACTS_KIND, _FORMAT_VERSION, details, arrays)

    @classmethod
    def load(cls, folder: Path) -> "Ledger":
        details, rows = load_state(_facts_file(folder), _FACTS_KIND, _FORMAT_VERSION)
        settings, arrays = load_state(folder / BASE_FILE, _BASE_KIND, _FORMAT_VERSION)
        if settings["identity"] != details["identity"]:
            raise ValueError(f"the two files in {folder} belong to different ledgers")
        layers, (is_chat, wordings) = tuple(settings["layers"]), settings.get("style", _FIRST_STYLE)
        base = Base(
            settings["identity"],
            settings["module"],
            layers,
            settings["regularization"],
            growth := settings.get("growth"),
            Descent(**settings["descent"]),
            Style(is_chat, tuple(Wording(*each) for each in wordings)),
            settings.get("rounding"),
            settings["rest_digest"],
            [] if growth else [arrays[f"weights.{layer}"] for layer in layers],
            [arrays[f"moments.{layer}"] for layer in layers],
        )
        entries = {
            fact.prompt: Entry(fact, {name: array[k] for name, array in rows.items()})
            for k, fact in enumerate(Fact(**fields) for fields in details["facts"])
        }
        return cls(base, details["known_digests"], entries, details["is_batch_equivalent"])


def rest_digest(locator: Locator, edited: Iterable[torch.Tensor] = ()) -> str:
    left_out = set(map(id, edited))
    rest = (weight for weight in locator.model.parameters() if id(weight) not in left_out)
    tokens = torch.tensor(locator._encoder.start + locator._encoder.plain(PREFIX))
    return weights_digest([tokens, *rest])


def stored_facts(folder: Path) -> list[Fact]:
    details, _ = load_state(_facts_file(folder), _FACTS_KIND, _FORMAT_VERSION, with_arrays=False)
    return [Fact(**fields) for fields in details["facts"]]


def _facts_file(folder: Path) -> Path:
    if not (folder / FACTS_FILE).is_file():
        raise ValueError(f"{folder} is not a saved ledger: it has no {FACTS_FILE}")
    return folder / FACTS_FILE


def _base_identity(path: Path) -> str | None:
    if not path.exists():
        return None
    return str(load_state(path, _BASE_KIND, _FORMAT_VERSION, with_arrays=False)[0]["identity"])
