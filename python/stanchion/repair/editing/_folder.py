"""The folder of `stanchion edit`: a model that transformers loads, and the ledger that it follows.

The ledger is saved first, so a kill can only leave the model behind it. The next change mends that.
"""

import hashlib
import shutil
import time
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from stanchion._options import DeviceMap
from stanchion.common.files.folder import Folder, new_folder
from stanchion.common.files.locks import write_lock
from stanchion.common.files.stored import naming
from stanchion.common.lm.saving import load_whole, narrower_type, save_model
from stanchion.common.progress import track
from stanchion.repair.editing._answers import Answer, answers_of, written
from stanchion.repair.editing._editor import Editor
from stanchion.repair.editing._facts import Fact, Facts, read_facts, read_prompts
from stanchion.repair.editing._ledger import FACTS_FILE, stored_facts
from stanchion.repair.editing._locator import Locator
from stanchion.repair.editing._moments import MAX_TOKENS, windows
from stanchion.repair.editing._prompts import Encoder, style_of
from stanchion.repair.editing._targets import Descent, limits_of

_FORMAT_VERSION = 1
_FIELDS = {"dtype": str, "max_tokens": int, "text": str, "model_follows_ledger": bool}
_FACTS_PER_STEP = 64
_SECONDS_BETWEEN_SAVES = 60


class EditedFolder:
    """An edited model on disk, which transformers loads, with the ledger that it follows.

    A change that is stopped goes on when it is made again. Each returns what the model then writes.
    """

    def __init__(
        self,
        path: str | Path,
        *,
        device: str | None = None,
        device_map: DeviceMap = None,
        progress: bool = False,
    ) -> None:
        self._path, self._ledger, self._progress = Path(path), Path(path, "ledger"), progress
        self._folder = Folder(self._path, "an edited model", _FORMAT_VERSION, _FIELDS)
        self._placement: dict[str, Any] = {"device": device, "device_map": device_map}
        self._state: dict[str, Any] = {}

    def apply(
        self,
        model: str | Path,
        facts: Facts,
        *,
        text: str | Path,
        grow: bool | None = None,
        layers: Sequence[int] | None = None,
        module: str | None = None,
        chat: bool | None = None,
        regularization: float | None = None,
        descent: Descent | None = None,
        max_tokens: int | None = None,
        dtype: str | None = None,
    ) -> list[Answer]:
        """Makes the folder a copy of `model` with exactly these facts, whatever it held before.

        It is saved in the checkpoint's type, or in `dtype`. The other options are `Editor`'s.
        """
        chosen = read_facts(facts)
        options: dict[str, Any] = {"grow": grow, "layers": layers, "regularization": regularization}
        options |= {"module": module, "chat": chat, "descent": descent, "max_tokens": max_tokens}
        given = {name: value for name, value in options.items() if value is not None}
        with write_lock(self._path):
            editor = self._start(model, chosen, Path(text), given, dtype)
            gone = {fact.prompt for fact in editor.facts} - {fact.prompt for fact in chosen}
            editor.remove(sorted(gone), replay=False)
            self._write(editor, chosen, replace=True)
        return self._answers(editor, chosen)

    def add(self, facts: Facts, *, replace: bool = False) -> list[Answer]:
        """With `replace`, a fact takes the place of the one with its prompt."""
        chosen = read_facts(facts)
        with write_lock(self._path):
            self._write(editor := self.editor(), chosen, replace=replace)
        return self._answers(editor, chosen)

    def remove(self, facts: str | Path | Iterable[str | Path | Fact]) -> list[Answer]:
        """A string is a prompt, and a Path is a table with `prompt`."""
        items = [facts] if isinstance(facts, str | Path) else facts
        prompts = [prompt for item in items for prompt in read_prompts(item)]
        with write_lock(self._path):
            before = (editor := self.editor()).facts
            # A stopped run may have taken some out of the ledger already.
            taken = {*self._state.get("removing", ())} - {fact.prompt for fact in before}
            editor.remove([prompt for prompt in prompts if prompt not in taken], replay=False)
            self._state["removing"] = sorted({*prompts, *taken})
            self._write(editor, [])
        kept = set(editor.facts)
        return self._answers(editor, [fact for fact in before if fact not in kept])

    def facts(self) -> list[Fact]:
        """Those in the ledger. No model is loaded."""
        self._read()
        if not self._state["model_follows_ledger"]:
            warnings.warn(
                f"the model in {self._path} is behind its ledger; run the stopped command again",
                stacklevel=2,
            )
        return stored_facts(self._ledger)

    def editor(self) -> Editor:
        """The model, loaded with its ledger. Changes to it are not saved here."""
        self._read()
        if not (self._path / "config.json").is_file():
            raise ValueError(f"{self._path} has no model yet; run `edit apply` again to finish it")
        model, tokenizer = load_whole(self._path, dtype=self._state["dtype"], **self._placement)
        return Editor.load(self._ledger, model, tokenizer=tokenizer, progress=self._progress)

    def _start(
        self,
        name: str | Path,
        facts: Sequence[Fact],
        text: Path,
        options: dict[str, Any],
        dtype: str | None,
    ) -> Editor:
        """A new editor, or the one that an earlier run left here."""
        # What can fail quickly comes before the loading of the model, and before the statistics.
        self._state = self._folder.claim()
        text.stat()
        earlier = self._state if (self._ledger / FACTS_FILE).exists() else {}
        model, tokenizer = load_whole(name, dtype=dtype or earlier.get("dtype"), **self._placement)
        if getattr(model, "peft_config", None):
            raise ValueError(f"{name} is an adapter; merge it into its base model first")
        chat = options.get("chat", False if earlier else None)
        Encoder(model, tokenizer, style_of(tokenizer, chat)).requests(facts)
        encoder = Encoder(model, tokenizer)
        budget = options.get("max_tokens", earlier.get("max_tokens", MAX_TOKENS))
        self._state = {
            "dtype": str(model.dtype).removeprefix("torch."),
            "max_tokens": budget,
            "text": hashlib.sha256(repr(windows(encoder, text, budget)).encode()).hexdigest()[:16],
        }
        self._path.mkdir(parents=True, exist_ok=True)
        if not earlier:
            editor = Editor(
                model, tokenizer=tokenizer, text=text, progress=self._progress, **options
            )
            editor._round_to(None if dtype else narrower_type(name, model))
            return editor
        editor = Editor.load(self._ledger, model, tokenizer=tokenizer, progress=self._progress)
        settings = earlier | vars(editor._ledger.base) | {"chat": editor.chat, "grow": editor.grows}
        if "descent" in options:
            limits = limits_of(options["descent"], is_chat=editor.chat, grows=editor.grows)
            options["descent"] = limits.descent()
        for option, value in (self._state | options).items():
            if settings[option] != (tuple(sorted(value)) if option == "layers" else value):
                flag = "max-steps" if option == "descent" else option.replace("_", "-")
                raise ValueError(
                    f"{self._path} was started with another --{flag}; "
                    "choose another folder, or use `edit add`"
                )
        return editor

    def _write(self, editor: Editor, facts: Sequence[Fact], *, replace: bool = False) -> None:
        """Adds the facts, saving now and then; replays; and saves the ledger and the model."""
        pending = editor._unknown(list(facts), may_conflict=replace)
        editor._locator._encoder.requests(pending)
        # Each step would show progress of its own.
        editor._progress, saved, step = False, time.monotonic(), []
        for fact in track(
            pending, "Editing", unit="fact", progress=self._progress and bool(pending)
        ):
            step.append(fact)
            if len(step) == _FACTS_PER_STEP or fact is pending[-1]:
                editor.replace(step, replay=False)
                step = []
                if time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
                    self._save_ledger(editor)
                    saved = time.monotonic()
        editor._progress = self._progress
        if replace:
            editor.replace(
                facts, replay=False
            )  # those that differ only in their fields for evaluation
        editor.replay()
        self._save_ledger(editor)
        self._save_model(editor)
        self._state.pop("removing", None)
        self._folder.write(self._state | {"model_follows_ledger": True})

    def _answers(self, editor: Editor, facts: Sequence[Fact]) -> list[Answer]:
        """Of the model as it was saved, which may round otherwise than the one that was edited."""
        if (dtype := editor._ledger.base.rounding) is None:
            return editor.answers(facts)
        with editor.disabled():
            before = written(editor._locator, facts, "Answers before", self._progress)
        model, tokenizer = load_whole(self._path, dtype=dtype, **self._placement)
        base = editor._ledger.base
        saved = Locator(
            model, tokenizer=tokenizer, layers=base.layers, module=base.module, chat=base.style
        )
        return answers_of(facts, before, written(saved, facts, "Answers after", self._progress))

    def _read(self) -> None:
        self._state = self._folder.read()
        if not self._state or not (self._ledger / FACTS_FILE).is_file():
            raise ValueError(f"{self._path} must be the output of `edit apply`; it has no ledger")

    def _save_ledger(self, editor: Editor) -> None:
        self._folder.write(self._state | {"model_follows_ledger": False})
        editor.save(self._ledger)

    def _save_model(self, editor: Editor) -> None:
        staged = self._path / ".draft"
        shutil.rmtree(staged, ignore_errors=True)
        with naming(self._path), new_folder(staged) as draft:
            save_model(editor.model, editor.tokenizer, draft, editor._ledger.base.rounding)
        # The configuration goes last, since it marks the model as whole.
        for file in sorted(staged.rglob("*"), key=lambda file: file.name == "config.json"):
            if file.is_file():
                place = self._path / file.relative_to(staged)
                place.parent.mkdir(exist_ok=True)
                file.replace(place)
        shutil.rmtree(staged)
