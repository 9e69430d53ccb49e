"""The editor: a model, and a ledger of the facts that are written into it."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from stanchion._options import DeviceMap, check_integer, check_number
from stanchion.common.files.fields import Row
from stanchion.common.lm.loading import Model, Tokenizer, load_model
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
from stanchion.repair.editing._grower import Grower, middle_layers
from stanchion.repair.editing._growth import Growth
from stanchion.repair.editing._layer import shows_edits
from stanchion.repair.editing._ledger import Ledger
from stanchion.repair.editing._locator import Locator
from stanchion.repair.editing._regularization import default_regularization
from stanchion.repair.editing._rewriter import Rewriter
from stanchion.repair.editing._targets import Descent, limits_of

_FEW_IN_A_CHAT = 32


class Editor:
    """Writes facts into the MLPs of a Hugging Face causal language model, in place.

    If the model grows, or one layer is rewritten, the weights are always those of adding the whole
    ledger in one call, whatever was added and removed in whichever order. With several rewritten
    layers they are after `replay`, which `remove` and `replace` do themselves. A call that raises
    leaves the model and the ledger as they were.

    Args:
        model: A name, a folder or a loaded model.
        text: Ordinary text, on which the model should stay as it is: a plain text file, a table
            with `text`, or an iterable of strings.
        grow: Whether each subject gets new neurons, which leave all other text alone, or the
            MLPs' own weights are rewritten. By default the model grows if it can, unless `layers`,
            `module` or `regularization` is given.
        layers: Those to edit. By default four around the middle or, to rewrite, seven below it.
        module: The linear map to edit, named within a layer. By default the MLP's last.
        chat: Whether prompts go through the chat template; by default if there is one.
        regularization: λ of a rewrite. Higher values make weaker edits, which harm less. By
            default it is derived from the keys.
        descent: How targets are searched for.
        max_tokens: The most that is read of the text.
        cache: A folder for the text's statistics, True for ~/.cache/stanchion/editing, or False.
    """

    def __init__(
        self,
        model: str | Path | Model,
        *,
        text: _moments.Text,
        tokenizer: str | Path | Tokenizer | None = None,
        device_map: DeviceMap = None,
        grow: bool | None = None,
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
        if shows_edits(locator.model):
            warnings.warn(
                "the model has another editor's edits, which become its base", stacklevel=2
            )
        if regularization is not None:
            regularization = check_number("regularization", regularization, "(0, inf)")
            if grow:
                raise ValueError("regularization is for a rewrite; leave it out, or do not grow")
        max_tokens, growth = check_integer("max_tokens", max_tokens, 2), None
        if grow or (
            grow is None and all(each is None for each in (layers, module, regularization))
        ):
            chosen = middle_layers(locator._network) if layers is None else locator.layers
            with inference(locator.model):
                growth = Growth.find(locator._network, chosen)
            if growth is not None:
                locator._use(chosen)
            elif grow:
                raise ValueError(f"a model grows only in a dense MLP, and {locator.module} is none")
        limits = limits_of(descent, is_chat=locator.chat, grows=growth is not None)
        if growth is not None:
            folder = _moments.cache_folder(cache)
            self._start(Grower.start(locator, growth, limits, text, max_tokens, folder, progress))
        else:
            moments = locator.moments(text, max_tokens=max_tokens, cache=cache, progress=progress)
            scale = regularization or default_regularization(locator, moments)
            self._start(Rewriter.start(locator, moments, scale, limits, is_trial=False))
        self._progress = progress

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
            writer = (
                Grower.resume(locator, ledger, *base.growth)
                if base.growth
                else Rewriter.resume(locator, ledger)
            )
        except ValueError as error:
            raise ValueError(f"{refusal}: {error}") from None
        if writer is None:
            raise ValueError(refusal)
        return cls._of(writer, progress)

    @classmethod
    def _of(cls, writer: Grower | Rewriter, progress: bool = False) -> Self:
        editor = cls.__new__(cls)
        editor._start(writer)
        editor._progress = progress
        return editor

    def _start(self, writer: Grower | Rewriter) -> None:
        self._writer, self._locator, self._ledger = writer, writer.locator, writer.ledger
        self._is_enabled = True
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
    def grows(self) -> bool:
        return isinstance(self._writer, Grower)

    @property
    def regularization(self) -> float | None:
        """λ, or None if the model grows."""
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
        self._prepare(self._unknown(read_facts(facts), may_conflict=True), ())

    def add(self, facts: Facts) -> None:
        """Takes a fact, rows or a table file. No other subject is read again.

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
            replay: Leaves no trace of a rewrite, by reading every other fact. Without it the cost
                does not grow with the ledger, but some of each edit stays until `replay`.
        """
        prompts = read_prompts(facts)
        if absent := [prompt for prompt in prompts if prompt not in self._ledger.entries]:
            raise ValueError(f"no fact in the ledger has the prompt {absent[0]!r}")
        self._update(removed=prompts, replay=replay)

    def replay(self) -> None:
        """Makes the weights batch-equivalent, from the stored targets, by reading every fact."""
        self._update(replay=True)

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
        digest = self._writer.digest()
        if digest != self._ledger.known_digests[-1]:
            self._ledger.known_digests.append(digest)
        self._ledger.save(Path(folder))

    def _round_to(self, dtype: str | None) -> None:
        """For a new editor, whose model will be saved in this narrower type."""
        self._start(self._writer.rounding_to(dtype))

    def _show(self) -> None:
        self._writer.show(edited=self._is_enabled)

    def _unknown(self, facts: list[Fact], *, may_conflict: bool) -> list[Fact]:
        def is_new(fact: Fact) -> bool:
            entry = self._ledger.entries.get(fact.prompt)
            if entry is not None and not may_conflict and not is_same_edit(entry.fact, fact):
                raise ValueError(f"{conflict(entry.fact, fact)} in the ledger; replace that one")
            return entry is None or not is_same_edit(entry.fact, fact)

        marks = map_or_name_problems(is_new, facts, place=lambda fact: fact.source)
        return [fact for fact, mark in zip(facts, marks, strict=True) if mark]

    def _prepare(self, added: Sequence[Fact], removed: Sequence[str]) -> None:
        with self.disabled():
            self._writer.prepare(added, removed, self._progress)

    def _update(
        self, added: Sequence[Fact] = (), removed: Sequence[str] = (), *, replay: bool = False
    ) -> None:
        ledger = self._ledger
        entries, was_equivalent = ledger.entries, ledger.is_batch_equivalent
        count = len(entries) + len(added) - len(removed)
        if self.chat and not self.grows and len(entries) <= _FEW_IN_A_CHAT < count:
            warnings.warn(
                f"a rewrite of over {_FEW_IN_A_CHAT} facts can damage a chat model; "
                "let it grow, or check its replies to other questions",
                stacklevel=3,
            )
        self._prepare(added, removed)
        try:
            with inference(self.model), self._writer.undone_on_error():
                try:
                    ledger.entries = dict(entries)
                    self._writer.update(added, removed, replay=replay, progress=self._progress)
                except BaseException:
                    ledger.entries, ledger.is_batch_equivalent = entries, was_equivalent
                    raise
        finally:
            self._show()
