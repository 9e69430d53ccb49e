"""Facts written into the MLPs' own output maps, by the closed form of one joint solve."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Self

import numpy as np
import torch

from stanchion.common.lm.fingerprints import weights_digest
from stanchion.common.progress import track
from stanchion.repair.editing._facts import Fact, edit_of
from stanchion.repair.editing._layer import Floats, Layer, mark
from stanchion.repair.editing._ledger import Entry, Ledger, rest_digest
from stanchion.repair.editing._locator import Locator, Targets
from stanchion.repair.editing._subjects import Ascent
from stanchion.repair.editing._targets import Limits

# The share of the lower layers' miss that a layer makes up for.
_CARRY = 0.5


class Rewriter:
    """An entry's arrays go by edited layer first and, but for `shifts`, by context next.

    Its `shifts` and `states` come from the unedited model, and never change. Its `keys` and
    `targets` are what the solvers were given.
    """

    def __init__(self, locator: Locator, ledger: Ledger) -> None:
        self.locator, self.ledger = locator, ledger
        self._prepared: dict[tuple[str, str, str], dict[str, Floats]] = {}
        base, sites = ledger.base, map(locator._network.site, locator.layers)
        self._layers = [
            Layer(site, weight, moment, base.regularization or 0, base.rounding)
            for site, weight, moment in zip(sites, base.weights, base.moments, strict=True)
        ]
        if ledger.entries:
            for index, layer in enumerate(self._layers):
                layer.write(layer.restart(*_rows(ledger.entries.values(), index)))

    @classmethod
    def start(
        cls,
        locator: Locator,
        moments: list[Floats],
        scale: float,
        limits: Limits,
        *,
        is_trial: bool,
    ) -> Self:
        """A trial is never saved. Hashing a large model would take longer than it does."""
        edited = _edited_weights(locator)
        ledger = Ledger.start(
            locator,
            moments,
            limits,
            regularization=scale,
            growth=None,
            rest_digest="" if is_trial else rest_digest(locator, edited),
            weights=[
                each.detach().to("cpu", torch.promote_types(each.dtype, torch.float32)).numpy()
                for each in edited
            ],
        )
        ledger.known_digests += [] if is_trial else [weights_digest(edited)]
        return cls(locator, ledger)

    @classmethod
    def resume(cls, locator: Locator, ledger: Ledger) -> Self | None:
        """None, and the model is left alone, if the ledger is not this model's."""
        edited = _edited_weights(locator)
        is_known = weights_digest(edited) in ledger.known_digests
        is_own = is_known and rest_digest(locator, edited) == ledger.base.rest_digest
        return cls(locator, ledger) if is_own else None

    def rounding_to(self, dtype: str | None) -> "Rewriter":
        base = replace(self.ledger.base, rounding=dtype)
        return Rewriter(self.locator, replace(self.ledger, base=base))

    def digest(self) -> str:
        return weights_digest(layer.edited for layer in self._layers)

    def show(self, *, edited: bool) -> None:
        for layer in self._layers:
            layer.show(edited=edited)
        mark(self.locator.model, is_edited=edited and bool(self.ledger.entries))

    def prepare(self, added: Sequence[Fact], removed: Sequence[str], progress: bool) -> None:
        """The model must show its base weights."""
        if pending := [fact for fact in added if edit_of(fact) not in self._prepared]:
            descent = self.ledger.base.descent
            self.keep(pending, self.locator.targets(pending, descent=descent, progress=progress))

    def keep(self, facts: Sequence[Fact], targets: Targets) -> None:
        for fact, shifts, states in zip(facts, targets.shifts, targets.states, strict=True):
            self._prepared[edit_of(fact)] = {"shifts": shifts, "states": states}

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        edited = [layer.edited for layer in self._layers]
        try:
            yield
        except BaseException:
            for layer, weight in zip(self._layers, edited, strict=True):
                layer.edited, layer.solver = weight, None  # rebuilt from the ledger when needed
            raise

    def update(
        self, added: Sequence[Fact], removed: Sequence[str], *, replay: bool, progress: bool
    ) -> None:
        ledger = self.ledger
        if removed:
            self._take_out([ledger.entries.pop(prompt) for prompt in removed])
        if added or removed:
            ledger.is_batch_equivalent = len(self._layers) == 1 or not ledger.entries
        if added:
            entries = [Entry(fact, self._prepared[edit_of(fact)]) for fact in added]
            self._write_upward(entries, replaying=False, progress=progress)
        if replay and not ledger.is_batch_equivalent:
            entries, ledger.entries = list(ledger.entries.values()), {}
            self._write_upward(entries, replaying=True, progress=progress)
            ledger.is_batch_equivalent = True
        for fact in added:
            del self._prepared[edit_of(fact)]

    def _take_out(self, entries: list[Entry]) -> None:
        rest = self.ledger.entries.values()
        for index, layer in enumerate(self._layers):
            if not rest:
                layer.edited, layer.solver = layer.base, None
                continue
            try:
                if len(entries) > len(rest):  # adding the rest is quicker, and loses no digits
                    layer.solver = None
                if layer.solver is not None:
                    layer.solver.remove(*_rows(entries, index))
            except ValueError:  # too few digits would be left
                layer.solver = None
            layer.write(layer.solver or layer.restart(*_rows(rest, index)))

    def _write_upward(self, entries: list[Entry], *, replaying: bool, progress: bool) -> None:
        """Each layer reads the facts' keys through the layers below it, as just edited."""
        requests = self.locator._encoder.requests([entry.fact for entry in entries])
        ascent = Ascent(self.locator._network, requests)
        keys, targets = [], []
        steps = enumerate(zip(self.locator.layers, self._layers, strict=True))
        progress = progress and len(entries) > 1
        for index, (number, layer) in track(
            steps, "Solving", total=len(self._layers), unit="layer", progress=progress
        ):
            layer.show(edited=False)
            found, states = (tensor.numpy() for tensor in ascent.read(number))
            shifts = np.array([[entry.arrays["shifts"][index]] * 2 for entry in entries])
            miss = np.array([entry.arrays["states"][index] for entry in entries]) - shifts - states
            keys.append(found)
            targets.append(shifts + _CARRY * miss if index else shifts)
            solver = layer.solver
            if solver is None or replaying:
                solver = layer.restart(*_rows(self.ledger.entries.values(), index))
            solver.add(np.concatenate(keys[-1]), np.concatenate(targets[-1]))
            layer.write(solver)
            layer.show(edited=True)
        for entry, *rows in zip(entries, np.stack(keys, 1), np.stack(targets, 1), strict=True):
            arrays = entry.arrays | {"keys": rows[0], "targets": rows[1]}
            self.ledger.entries[entry.fact.prompt] = Entry(entry.fact, arrays)


def _rows(entries: Collection[Entry], index: int) -> tuple[Floats, Floats]:
    keys = np.array([row for entry in entries for row in entry.arrays["keys"][index]])
    return keys, np.array([row for entry in entries for row in entry.arrays["targets"][index]])


def _edited_weights(locator: Locator) -> list[torch.Tensor]:
    return [locator._network.site(layer).weight for layer in locator.layers]
