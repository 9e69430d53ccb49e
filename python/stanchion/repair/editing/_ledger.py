"""What an editor stores: a folder with one file that never changes, and one that is replaced."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stanchion.common.files.folder import remove_drafts
from stanchion.common.files.stored import load_state, save_state
from stanchion.repair.editing._facts import Fact
from stanchion.repair.editing._targets import Descent
from stanchion.repair.editing._wordings import PREFIX, Style, Wording

FACTS_FILE, BASE_FILE = "facts.safetensors", "base.safetensors"
_FACTS_KIND, _BASE_KIND, _FORMAT_VERSION = "edit ledger", "edit ledger's base", 2
_FIRST_STYLE = (False, [Wording(), Wording(PREFIX)])  # that of format 1

Floats = NDArray[np.float32]


class Entry(NamedTuple):
    """Each array goes by edited layer first and, but for `shifts`, by context next."""

    fact: Fact
    shifts: Floats  # these two come from the unedited model, and never change
    states: Floats
    keys: Floats  # these two are what the solvers were given
    targets: Floats


@dataclass(frozen=True)
class Base:
    identity: str  # ties the two files together
    module: str
    layers: tuple[int, ...]
    regularization: float
    descent: Descent
    style: Style
    rounding: str | None  # the type in which the model is saved, if that is narrower than its own
    rest_digest: str  # of the weights that are never edited, and of some tokens
    weights: list[NDArray[Any]]
    moments: list[Floats]  # packed


@dataclass
class Ledger:
    base: Base
    # Of the edited weights at the start and at each save: the models that this ledger resumes on.
    known_digests: list[str]
    entries: dict[str, Entry] = field(default_factory=dict)  # by prompt
    is_batch_equivalent: bool = True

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
                for layer, array in zip(base.layers, settings.pop(name), strict=True)
            }
            save_state(folder / BASE_FILE, _BASE_KIND, _FORMAT_VERSION, settings, arrays)
        entries = self.entries.values()
        details = {
            "identity": base.identity,
            "known_digests": self.known_digests,
            "is_batch_equivalent": self.is_batch_equivalent,
            "facts": [{k: v for k, v in vars(e.fact).items() if k != "source"} for e in entries],
        }
        arrays = {name: np.array([getattr(e, name) for e in entries]) for name in Entry._fields[1:]}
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
            Descent(**settings["descent"]),
            Style(is_chat, tuple(Wording(*each) for each in wordings)),
            settings.get("rounding"),
            settings["rest_digest"],
            [arrays[f"weights.{layer}"] for layer in layers],
            [arrays[f"moments.{layer}"] for layer in layers],
        )
        entries = {
            fact.prompt: Entry(fact, *(rows[name][k] for name in Entry._fields[1:]))
            for k, fact in enumerate(Fact(**fields) for fields in details["facts"])
        }
        return cls(base, details["known_digests"], entries, details["is_batch_equivalent"])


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
