"""The editor: a model, and a ledger of the facts that are written into it."""

import secrets
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
import torch

from stanchion._options import DeviceMap, check_number
from stanchion.common.files.fields import Row
from stanchion.common.lm.fingerprints import weights_digest
from stanchion.common.lm.loading import Model, Tokenizer, load_model
from stanchion.common.progress import track
from stanchion.common.training import inference
from stanchion.repair.editing import _moments
from stanchion.repair.editing._answers import Answer, answers_of, written
from stanchion.repair.editing._facts import (
    Fact,
    Facts,
    conflict,
    is_same_edit,
    map_or_name_problems,
    read_facts,
    read_prompts,
)
from stanchion.repair.editing._layer import Floats, Layer, shows_edits
from stanchion.repair.editing._ledger import Base, Entry, Ledger
from stanchion.repair.editing._locator import Locator, Targets
from stanchion.repair.editing._regularization import default_regularization
from stanchion.repair.editing._subjects import Ascent
from stanchion.repair.editing._targets import Descent, limits_of
from stanchion.repair.editing._wordings import PREFIX

# The share of the lower layers' miss that a layer makes up for.
_CARRY = 0.5
_FEW_IN_A_CHAT = 32


class Editor:
    """Writes facts into the MLPs of a Hugging Face causal language model, in place.

    With one layer, the weights always equal those of one joint solve over the ledger, whatever was
    added and removed in whichever order. With several, they do after `replay`, which `remove` and
    `replace` do themselves. A call that raises
    leaves the model and the ledger as they were.

    Args:
        model: A name, a folder or a loaded model.
        text: Ordinary text, on which the model should stay as it is: a plain text file, a table
            with `text`, or an iterable of strings.
        layers: Those to edit. By default up to seven, spread over the lower half of the model.
        module: The linear map to edit, named within a layer. By default the MLP's last.
        chat: Whether prompts go through the chat template; by default if there is one.
        regularization: λ. Higher values make weaker edits, which harm less. By default it is
            derived from the keys.
        descent: How targets are searched for.
        max_tokens: How much of the text's start to read.
        cache: A folder for the text's statistics, True for ~/.cache/stanchion/editing, or False.
    """

    def __init__(
        self,
        model: str | Path | Model,
        *,
        text: _moments.Text,
        tokenizer: str | Path | Tokenizer | None = None,
        device_map: DeviceMap = None,
        layers: int | Sequence[int] | None = None,
        module: str | None = None,
        chat: bool | None = None,
        regularization: float | None = None,
        descent: Descent | None = None,
        max_tokens: int = _moments.MAX_TOKENS,
        cache: bool | str | Path = True,
        progress: bool = False,
    ) -> None:
        locator = Locator(
            model,
            tokenizer=tokenizer,
            device_map=device_map,
            layers=layers,
            module=module,
            chat=chat,
        )
        if any(shows_edits(locator._network.site(layer)) for layer in locator.layers):
            warnings.warn(
                "the model has another editor's edits, which become its base", stacklevel=2
            )
        descent = Descent(**limits_of(descent, is_chat=locator.chat)._asdict())
        if regularization is not None:
            regularization = check_number("regularization", regularization, "(0, inf)")
        moments = locator.moments(text, max_tokens=max_tokens, cache=cache, progress=progress)
        scale = regularization or default_regularization(locator, moments)
        base = _base(locator, moments, scale, descent, _rest_digest(locator))
        self._start(locator, Ledger(base, [weights_digest(_edited_weights(locator))]), progress)

    @classmethod
    def load(
        cls,
        folder: str | Path,
        model: str | Path | Model,
        *,
        tokenizer: str | Path | Tokenizer | None = None,
        device_map: DeviceMap = None,
        progress: bool = False,
    ) -> Self:
        """Resumes a saved ledger, on its base model or on that model as it was at any save."""
        ledger = Ledger.load(Path(folder))
        model, tokenizer = load_model(model, tokenizer, device_map=device_map)
        refusal = f"the ledger in {folder} was made for another base model, tokenizer or dtype"
        try:
            base = ledger.base
            locator = Locator(
                model, tokenizer=tokenizer, layers=base.layers, module=base.module, chat=base.style
            )
        except ValueError as error:
            raise ValueError(f"{refusal}: {error}") from None
        is_known = weights_digest(_edited_weights(locator)) in ledger.known_digests
        if not is_known or _rest_digest(locator) != base.rest_digest:
            raise ValueError(refusal)
        editor = cls.__new__(cls)
        editor._start(locator, ledger, progress)
        return editor

    @classmethod
    def _without_digests(cls, locator: Locator, moments: list[Floats], scale: float) -> Self:
        """For trials that are never saved. Hashing a large model would take longer than they do."""
        editor = cls.__new__(cls)
        editor._start(locator, Ledger(_base(locator, moments, scale, Descent(), ""), []), False)
        return editor

    def _start(self, locator: Locator, ledger: Ledger, progress: bool) -> None:
        self._locator, self._ledger, self._progress = locator, ledger, progress
        self._prepared: dict[tuple[str, str, str], tuple[Floats, Floats]] = {}
        self._is_enabled = True
        base, sites = ledger.base, map(locator._network.site, locator.layers)
        self._layers = [
            Layer(site, weight, moment, base.regularization, base.rounding)
            for site, weight, moment in zip(sites, base.weights, base.moments, strict=True)
        ]
        if ledger.entries:
            for index, layer in enumerate(self._layers):
                layer.write(layer.restart(*_rows(ledger.entries.values(), index)))
        self._show()

    @property
    def model(self) -> Model:
        return self._locator.model

    @property
    def tokenizer(self) -> Tokenizer:
        return self._locator.tokenizer

    @property
    def layers(self) -> tuple[int, ...]:
        return self._locator.layers

    @property
    def chat(self) -> bool:
        return self._locator.chat

    @property
    def regularization(self) -> float:
        return self._ledger.base.regularization

    @property
    def facts(self) -> list[Fact]:
        return [entry.fact for entry in self._ledger.entries.values()]

    @property
    def is_batch_equivalent(self) -> bool:
        """Whether the weights are those of adding all of `facts` to a new editor in one call."""
        return self._ledger.is_batch_equivalent

    def prepare(self, facts: Facts) -> None:
        """Finds the targets of facts that will be added later. Many at once cost less each."""
        self._prepare(read_facts(facts))

    def add(self, facts: Facts) -> None:
        """Takes a fact, rows or a table file. The cost does not grow with the ledger.

        Facts that are in the ledger already are skipped, and one that contradicts it is refused.
        """
        self._update(added=self._unknown(read_facts(facts), may_conflict=False))

    def replace(self, facts: Facts, *, replay: bool = True) -> None:
        """Like `add`, but a fact takes the place of the one with its prompt, as after `remove`."""
        chosen = read_facts(facts)
        added = self._unknown(chosen, may_conflict=True)
        removed = [fact.prompt for fact in added if fact.prompt in self._ledger.entries]
        self._update(added, removed, replay=replay and bool(removed))
        entries = self._ledger.entries
        for fact in chosen:  # some may differ only in their fields for evaluation
            entries[fact.prompt] = entries[fact.prompt]._replace(fact=fact)

    def remove(
        self, facts: str | Path | Fact | Row | Iterable[str | Fact | Row], *, replay: bool = True
    ) -> None:
        """Goes by the prompts alone. A string is a prompt; to name a table file, give a Path.

        Args:
            replay: Leaves no trace of them, by reading every other fact. Without it the cost does
                not grow with the ledger, but some of each edit stays until `replay`.
        """
        prompts = read_prompts(facts)
        if absent := [prompt for prompt in prompts if prompt not in self._ledger.entries]:
            raise ValueError(f"no fact in the ledger has the prompt {absent[0]!r}")
        self._update(removed=prompts, replay=replay)

    def replay(self) -> None:
        """Makes the weights batch-equivalent, from the stored targets, by reading every fact."""
        with self._transaction():
            self._replay()

    def _replay(self) -> None:
        if not self.is_batch_equivalent:
            entries, self._ledger.entries = list(self._ledger.entries.values()), {}
            self._write_upward(entries, replaying=True)
            self._ledger.is_batch_equivalent = True

    @contextmanager
    def disabled(self) -> Iterator[None]:
        """Inside, the model has its base weights, bit for bit."""
        was_enabled, self._is_enabled = self._is_enabled, False
        try:
            self._show()
            yield
        finally:
            self._is_enabled = was_enabled
            self._show()

    def answers(self, facts: Facts | None = None) -> list[Answer]:
        """What the model writes for each prompt, without and with the edits. By default of all."""
        chosen = self.facts if facts is None else read_facts(facts)
        with self.disabled():
            before = written(self._locator, chosen, "Answers before", self._progress)
        after = written(self._locator, chosen, "Answers after", self._progress)
        return answers_of(chosen, before, after)

    def save(self, folder: str | Path) -> None:
        """Stores the ledger, but not the model. A kill leaves the previous save or this one."""
        digest = weights_digest(layer.edited for layer in self._layers)
        if digest != self._ledger.known_digests[-1]:
            self._ledger.known_digests.append(digest)
        self._ledger.save(Path(folder))

    def _round_to(self, dtype: str | None) -> None:
        """For a new editor, whose model will be saved in this narrower type."""
        base = replace(self._ledger.base, rounding=dtype)
        self._start(self._locator, replace(self._ledger, base=base), self._progress)

    def _show(self) -> None:
        for layer in self._layers:
            layer.show(edited=self._is_enabled)

    def _unknown(self, facts: list[Fact], *, may_conflict: bool) -> list[Fact]:
        def is_new(fact: Fact) -> bool:
            entry = self._ledger.entries.get(fact.prompt)
            if entry is not None and not may_conflict and not is_same_edit(entry.fact, fact):
                raise ValueError(f"{conflict(entry.fact, fact)} in the ledger; replace that one")
            return entry is None or not is_same_edit(entry.fact, fact)

        marks = map_or_name_problems(is_new, facts, place=lambda fact: fact.source)
        return [fact for fact, mark in zip(facts, marks, strict=True) if mark]

    def _prepare(self, facts: list[Fact]) -> None:
        unknown = self._unknown(facts, may_conflict=True)
        if pending := [fact for fact in unknown if _edit_of(fact) not in self._prepared]:
            with self.disabled():
                descent = self._ledger.base.descent
                found = self._locator.targets(pending, descent=descent, progress=self._progress)
            self._keep(pending, found)

    def _keep(self, facts: list[Fact], targets: Targets) -> None:
        pairs = zip(targets.shifts, targets.states, strict=True)
        self._prepared.update(zip(map(_edit_of, facts), pairs, strict=True))

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        ledger, edited = self._ledger, [layer.edited for layer in self._layers]
        self._ledger = replace(ledger, entries=dict(ledger.entries))
        try:
            with inference(self.model):
                yield
        except BaseException:
            self._ledger = ledger
            for layer, weight in zip(self._layers, edited, strict=True):
                layer.edited, layer.solver = weight, None  # rebuilt from the ledger when needed
            raise
        finally:
            self._show()

    def _update(
        self, added: Sequence[Fact] = (), removed: Sequence[str] = (), *, replay: bool = False
    ) -> None:
        if not added and not removed:
            return
        count = len(self._ledger.entries)
        if self.chat and count <= _FEW_IN_A_CHAT < count + len(added) - len(removed):
            warnings.warn(
                f"over {_FEW_IN_A_CHAT} edits can damage a chat model, as 200 did a small one; "
                "check its replies to other questions",
                stacklevel=3,
            )
        self._prepare(list(added))
        with self._transaction():
            if removed:
                self._take_out([self._ledger.entries.pop(prompt) for prompt in removed])
            self._ledger.is_batch_equivalent = len(self._layers) == 1 or not self._ledger.entries
            if added:
                blank = np.empty(0, np.float32)
                entries = [Entry(f, *self._prepared[_edit_of(f)], blank, blank) for f in added]
                self._write_upward(entries, replaying=False)
            if replay:
                self._replay()
        for fact in added:
            del self._prepared[_edit_of(fact)]

    def _take_out(self, entries: list[Entry]) -> None:
        rest = self._ledger.entries.values()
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

    def _write_upward(self, entries: list[Entry], *, replaying: bool) -> None:
        """Each layer reads the facts' keys through the layers below it, as just edited."""
        requests = self._locator._encoder.requests([entry.fact for entry in entries])
        ascent = Ascent(self._locator._network, requests)
        keys, targets = [], []
        steps = enumerate(zip(self.layers, self._layers, strict=True))
        progress = self._progress and len(entries) > 1
        for index, (number, layer) in track(
            steps, "Solving", total=len(self._layers), unit="layer", progress=progress
        ):
            layer.show(edited=False)
            found, states = (tensor.numpy() for tensor in ascent.read(number))
            shifts = np.array([[entry.shifts[index]] * 2 for entry in entries])
            miss = np.array([entry.states[index] for entry in entries]) - shifts - states
            keys.append(found)
            targets.append(shifts + _CARRY * miss if index else shifts)
            solver = layer.solver
            if solver is None or replaying:
                solver = layer.restart(*_rows(self._ledger.entries.values(), index))
            solver.add(np.concatenate(keys[-1]), np.concatenate(targets[-1]))
            layer.write(solver)
            layer.show(edited=True)
        for entry, *rows in zip(entries, np.stack(keys, 1), np.stack(targets, 1), strict=True):
            self._ledger.entries[entry.fact.prompt] = entry._replace(keys=rows[0], targets=rows[1])


def _edit_of(fact: Fact) -> tuple[str, str, str]:
    return fact.prompt, fact.subject, fact.target_new


def _rows(entries: Collection[Entry], index: int) -> tuple[Floats, Floats]:
    keys = np.array([row for entry in entries for row in entry.keys[index]])
    return keys, np.array([row for entry in entries for row in entry.targets[index]])


def _base(
    locator: Locator,
    moments: list[Floats],
    scale: float,
    descent: Descent,
    digest: str,
) -> Base:
    weights = [
        weight.detach().to("cpu", torch.promote_types(weight.dtype, torch.float32)).numpy()
        for weight in _edited_weights(locator)
    ]
    packed = [_moments.pack(moment) for moment in moments]
    identity = secrets.token_hex(16)
    return Base(
        identity,
        locator.module,
        locator.layers,
        scale,
        descent,
        locator._encoder.style,
        None,
        digest,
        weights,
        packed,
    )


def _edited_weights(locator: Locator) -> list[torch.Tensor]:
    return [locator._network.site(layer).weight for layer in locator.layers]


def _rest_digest(locator: Locator) -> str:
    edited = set(map(id, _edited_weights(locator)))
    rest = (weight for weight in locator.model.parameters() if id(weight) not in edited)
    tokens = torch.tensor(locator._encoder.start + locator._encoder.plain(PREFIX))
    return weights_digest([tokens, *rest])
