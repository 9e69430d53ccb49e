"""Facts written into new neurons: for each subject, one in each layer, silent on all other text."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from stanchion.common.lm.batching import passes
from stanchion.common.lm.fingerprints import weights_digest
from stanchion.common.lm.loading import text_config
from stanchion.common.progress import track
from stanchion.common.training import inference
from stanchion.repair.editing import _moments
from stanchion.repair.editing._facts import Fact, edit_of, subject_end
from stanchion.repair.editing._gates import PEAK, Gates
from stanchion.repair.editing._growth import Growth
from stanchion.repair.editing._layer import Floats
from stanchion.repair.editing._ledger import Entry, Ledger, rest_digest
from stanchion.repair.editing._locator import Locator, spread
from stanchion.repair.editing._network import Network
from stanchion.repair.editing._passes import passes_over
from stanchion.repair.editing._prompts import Line
from stanchion.repair.editing._targets import Limits, find_shifts, limits_of

_TOKENS_PER_FEATURE = 32
_OTHER_SPELLINGS, _DECOYS = 3, 3

Group = tuple[Fact, ...]  # all facts about one subject, in the order of their prompts
Edits = tuple[tuple[str, str, str], ...]


def middle_layers(network: Network) -> tuple[int, ...]:
    """Deep enough to tell names apart, and early enough for later tokens to read a shift."""
    depth = len(network.blocks)
    unread = getattr(text_config(network.model), "num_kv_shared_layers", None) or 0
    last = max(0, min(depth * 2 // 3, depth - unread - 2))
    return spread(network, min(depth // 4, last), last, 4)


class Grower:
    """The weights follow from the set of facts alone, so they are always batch-equivalent.

    An entry has the MLPs' inputs at its subject (`keys`) and at names that nearly spell it
    (`decoys`), and the `shifts` that the subject's facts share. No other subject affects them.
    """

    def __init__(self, locator: Locator, ledger: Ledger, growth: Growth) -> None:
        self.locator, self.ledger, self._growth = locator, ledger, growth
        self._gates = [Gates(_moments.unpack(moment)) for moment in ledger.base.moments]
        self._prepared: dict[Edits, list[dict[str, Floats]]] = {}
        self._write()

    @classmethod
    def start(
        cls,
        locator: Locator,
        growth: Growth,
        limits: Limits,
        text: _moments.Text,
        max_tokens: int,
        cache: Path | None,
        progress: bool,
    ) -> Self:
        network = locator._network.reading(growth.reader(locator.layers[0]))
        enough = min(max_tokens, _TOKENS_PER_FEATURE * network.width)
        windows = _moments.windows(locator._encoder, text, enough)
        with inference(locator.model):
            moments = _moments.second_moments(
                network,
                locator.layers,
                _moments.as_read(locator._encoder, windows),
                cache,
                progress,
                with_marks=True,
            )
        own = {"growth": (growth.setting, growth.own), "rest_digest": rest_digest(locator)}
        ledger = Ledger.start(locator, moments, limits, regularization=None, weights=[], **own)
        ledger.known_digests.append(weights_digest([]))
        return cls(locator, ledger, growth)

    @classmethod
    def resume(cls, locator: Locator, ledger: Ledger, setting: str, own: int | None) -> Self | None:
        """None, and the model is left alone, if the ledger is not this model's."""
        growth = Growth(locator._network, setting, own)
        if weights_digest(growth.new_weights()) not in ledger.known_digests:
            return None
        growth.show(grown=False)
        is_own = rest_digest(locator) == ledger.base.rest_digest
        growth.show(grown=True)
        return cls(locator, ledger, growth) if is_own else None

    def rounding_to(self, dtype: str | None) -> "Grower":
        base = replace(self.ledger.base, rounding=dtype)
        return Grower(self.locator, replace(self.ledger, base=base), self._growth)

    def digest(self) -> str:
        return weights_digest(self._growth.new_weights())

    def show(self, *, edited: bool) -> None:
        self._growth.show(grown=edited)

    def prepare(self, added: Sequence[Fact], removed: Sequence[str], progress: bool) -> None:
        """The model must show its base weights."""
        groups = [g for g in self._changed(added, removed) if _edits(g) not in self._prepared]
        locator, limits = self.locator, self._limits()
        locator._encoder.requests([*chain(*groups)])  # names all that are too long
        shown = track(groups, "Targets", unit="subject", progress=progress and bool(groups))
        asked = ((group, locator._encoder.requests(group)) for group in shown)
        with inference(locator.model):
            for batch in passes(asked, lambda pair: sum(request.size() for request in pair[1])):
                chosen, requests = zip(*batch, strict=True)
                shifts, _ = find_shifts(locator._network, locator.layers, requests, limits)
                self._prepared.update(
                    zip(map(_edits, chosen), self._seen(chosen, shifts), strict=True)
                )

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._write()
            raise

    def update(
        self, added: Sequence[Fact], removed: Sequence[str], *, replay: bool, progress: bool
    ) -> None:
        groups, entries = self._changed(added, removed), self.ledger.entries
        for prompt in removed:
            del entries[prompt]
        entries.update((fact.prompt, Entry(fact, {})) for fact in added)
        for group in groups:
            for fact, arrays in zip(group, self._prepared[_edits(group)], strict=True):
                entries[fact.prompt] = Entry(fact, arrays)
        self._write()
        for group in groups:
            del self._prepared[_edits(group)]

    def _limits(self) -> Limits:
        return limits_of(self.ledger.base.descent, is_chat=self.locator.chat, grows=True)

    def _changed(self, added: Sequence[Fact], removed: Sequence[str]) -> list[Group]:
        """The facts that the touched subjects will have."""
        facts = {prompt: entry.fact for prompt, entry in self.ledger.entries.items()}
        touched = {*map(_name, added), *(_name(facts.pop(prompt)) for prompt in removed)}
        facts.update((fact.prompt, fact) for fact in added)
        return _groups(fact for fact in facts.values() if _name(fact) in touched)

    def _seen(self, groups: Sequence[Group], shifts: Tensor) -> list[list[dict[str, Floats]]]:
        """Each fact's arrays, which rows of zeros fill up to one shape. No decoy is shifted."""
        layers = self.locator.layers
        network = self.locator._network.reading(self._growth.reader(layers[0]))
        parts = [
            (owner, lines)
            for k, group in enumerate(groups)
            for fact in group
            for owner, lines in zip((k, len(groups)), self._lines(fact), strict=True)
        ]
        lines = [Line(x.before, x.after[:1], ()) for _, part in parts for x in part]
        owners = [owner for owner, part in parts for _ in part]
        moves = torch.cat([shifts, torch.zeros_like(shifts[:1])])
        keys = passes_over(network, layers, lines, owners).keys(moves, range(len(lines)))
        found = iter(keys.split([len(part) for _, part in parts]))
        sizes = {"keys": len(self.ledger.base.style.wordings) + _OTHER_SPELLINGS, "decoys": _DECOYS}

        def filled(rows: Tensor, size: int) -> Floats:
            return np.pad(rows.numpy(), [(0, size - len(rows)), (0, 0), (0, 0)])

        return [
            [{k: filled(next(found), n) for k, n in sizes.items()} | {"shifts": own} for _ in group]
            for group, own in zip(groups, shifts.numpy(), strict=True)
        ]

    def _lines(self, fact: Fact) -> tuple[list[Line], list[Line]]:
        """A name has other tokens at the start of a text, after a space, and in small letters."""
        encoder, wordings = self.locator._encoder, self.ledger.base.style.wordings
        end, words = subject_end(fact), fact.subject.split(" ")
        lead = fact.prompt[: end - len(fact.subject)]

        def after_lead(name: str) -> tuple[Line, ...]:
            return encoder.mentions(Fact(lead + name, name, "?"), "", wordings[:2])[:1]

        own = [*encoder.mentions(fact, "", wordings)]
        own += encoder.mentions(Fact("{}", fact.subject, "?"), "", wordings[:2])
        own += after_lead(fact.subject.lower()) if len(words) > 1 else ()  # "apple" is no firm
        places = [
            k for k, word in enumerate(words[:-1]) if word[:1].isupper() or word[:1].isdigit()
        ]
        places = [k for k in places if words[k] != "The"][-_DECOYS:]
        others = (" ".join([*words[:k], _other_word(words[k]), *words[k + 1 :]]) for k in places)
        return own, [line for name in others for line in after_lead(name)]

    def _write(self) -> None:
        """Brings the layers in line with the ledger."""
        entries = self.ledger.entries
        groups = _groups(entry.fact for entry in entries.values())
        arrays = {_edits(g): [entries[fact.prompt].arrays for fact in g] for g in groups}
        saved_as = getattr(torch, self.ledger.base.rounding or "float32")

        def keys_of(index: int, edits: Edits) -> tuple[Floats, Floats]:
            own, decoys = (
                [each[k][:, index] for each in arrays[edits]] for k in ("keys", "decoys")
            )
            return np.vstack(own), np.vstack(decoys)

        self._growth.make_room(len(groups))
        for index, (layer, gates) in enumerate(zip(self.locator.layers, self._gates, strict=True)):
            inputs = gates.rows([*arrays], partial(keys_of, index))
            outputs = np.reshape(
                [own[0]["shifts"][index] for own in arrays.values()], inputs[:, 0].shape
            )
            rows = torch.from_numpy(np.array([*inputs.swapaxes(0, 1), outputs / PEAK]))
            self._growth.write(layer, *rows.to(saved_as))


def _name(fact: Fact) -> str:
    return fact.subject.casefold().removeprefix("the ")


def _groups(facts: Iterable[Fact]) -> list[Group]:
    ordered = sorted(facts, key=lambda fact: (_name(fact), fact.prompt))
    return [tuple(group) for _, group in groupby(ordered, _name)]


def _edits(group: Group) -> Edits:
    return tuple(map(edit_of, group))


def _other_word(word: str) -> str:
    changed = re.sub(r"\d(?=\D*$)", lambda digit: str((int(digit[0]) + 3) % 10), word)
    return changed if changed != word else "Western" if word != "Western" else "Little"
