"""The folder of `stanchion edit`: a model that transformers loads, and the ledger that it follows.

The ledger is saved first, so a kill can only leave the model behind it. The next change mends that.
"""

import hashlib
import shutil
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stanchion.common.files.stored import (
    is_draft,
    load_record,
    naming,
    new_folder,
    remove_drafts,
    replace_atomically,
    to_json,
    write_lock,
)
from stanchion.common.lm.loading import load_model
from stanchion.common.progress import track
from stanchion.repair.editing._editor import Editor
from stanchion.repair.editing._facts import Fact
from stanchion.repair.editing._ledger import FACTS_FILE, stored_facts
from stanchion.repair.editing._moments import MAX_TOKENS, windows
from stanchion.repair.editing._prompts import Encoder

_FORMAT_VERSION = 1
_FIELDS = {"dtype": str, "max_tokens": int, "text": str, "model_follows_ledger": bool}
_FACTS_PER_STEP = 64
_SECONDS_BETWEEN_SAVES = 60


class EditedFolder:
    def __init__(self, path: Path) -> None:
        self._path, self._ledger, self._record = path, path / "ledger", path / "stanchion.json"
        self._state: dict[str, Any] = {}
        if self._record.is_file():
            self._state = load_record(self._record, "an edited model", _FORMAT_VERSION, _FIELDS)

    @classmethod
    @contextmanager
    def locked(cls, path: Path) -> Iterator["EditedFolder"]:
        with write_lock(path):
            yield cls(path)

    @property
    def is_model_behind(self) -> bool:
        return not self._state.get("model_follows_ledger")

    def facts(self) -> list[Fact]:
        self._require_ledger()
        if self.is_model_behind:
            warnings.warn(
                f"the model in {self._path} is behind its ledger; run the stopped command again",
                stacklevel=2,
            )
        return stored_facts(self._ledger)

    def start(
        self,
        name: str,
        facts: Sequence[Fact],
        text: Path,
        options: dict[str, Any],
        *,
        device: str | None,
        dtype: str | None,
    ) -> Editor:
        """A new editor, or the one that an earlier run left here."""
        # What can fail quickly comes before the loading of the model, and before the statistics.
        if not self._state and self._path.exists() and not all(map(is_draft, self._path.iterdir())):
            raise ValueError(f"{self._path} holds other files; choose a new or an empty folder")
        text.stat()
        earlier = self._state if (self._ledger / FACTS_FILE).exists() else {}
        model, tokenizer = load_model(name, device=device, dtype=dtype or earlier.get("dtype"))
        if getattr(model, "peft_config", None):
            raise ValueError(f"{name} is an adapter; merge it into its base model first")
        encoder = Encoder(model, tokenizer)
        encoder.requests(facts)
        budget = options.get("max_tokens", earlier.get("max_tokens", MAX_TOKENS))
        self._state = {
            "dtype": str(model.dtype).removeprefix("torch."),
            "max_tokens": budget,
            "text": hashlib.sha256(repr(windows(encoder, text, budget)).encode()).hexdigest()[:16],
        }
        self._path.mkdir(parents=True, exist_ok=True)
        if not earlier:
            return Editor(model, tokenizer=tokenizer, text=text, progress=True, **options)
        editor = Editor.load(self._ledger, model, tokenizer=tokenizer, progress=True)
        settings = earlier | vars(editor._ledger.base)
        for option, value in (self._state | options).items():
            if settings[option] != (tuple(sorted(value)) if option == "layers" else value):
                flag = "max-steps" if option == "descent" else option.replace("_", "-")
                raise ValueError(
                    f"{self._path} was started with another --{flag}; "
                    "choose another folder, or use `edit add`"
                )
        return editor

    def resume(self, device: str | None) -> Editor:
        self._require_ledger()
        if not (self._path / "config.json").is_file():
            raise ValueError(f"{self._path} has no model yet; run `edit apply` again to finish it")
        model, tokenizer = load_model(self._path, device=device, dtype=self._state["dtype"])
        return Editor.load(self._ledger, model, tokenizer=tokenizer, progress=True)

    def write(self, editor: Editor, facts: Sequence[Fact], *, replace: bool = False) -> None:
        """Adds the facts, saving now and then; replays; and saves the ledger and the model."""
        todo = editor._unknown(list(facts), may_conflict=replace)
        editor._locator._encoder.requests(todo)
        # Each step would show progress of its own.
        editor._progress, saved, step = False, time.monotonic(), []
        for fact in track(todo, "Editing", unit="fact", progress=bool(todo)):
            step.append(fact)
            if len(step) == _FACTS_PER_STEP or fact is todo[-1]:
                editor.replace(step)
                step = []
                if time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
                    self._save_ledger(editor)
                    saved = time.monotonic()
        editor._progress = True
        if replace:
            editor.replace(facts)  # those that differ only in their fields for evaluation
        editor.replay()
        self._save_ledger(editor)
        self._save_model(editor)
        self._note(model_follows_ledger=True)

    def _require_ledger(self) -> None:
        if not self._state or not (self._ledger / FACTS_FILE).is_file():
            raise ValueError(f"{self._path} must be the output of `edit apply`; it has no ledger")

    def _note(self, *, model_follows_ledger: bool) -> None:
        self._state |= {
            "format_version": _FORMAT_VERSION,
            "model_follows_ledger": model_follows_ledger,
        }
        with replace_atomically(self._record) as file:
            file.write(to_json(self._state, indent=2) + b"\n")

    def _save_ledger(self, editor: Editor) -> None:
        remove_drafts(self._path)
        self._note(model_follows_ledger=False)
        editor.save(self._ledger)

    def _save_model(self, editor: Editor) -> None:
        staged = self._path / ".draft"
        shutil.rmtree(staged, ignore_errors=True)
        with naming(self._path), new_folder(staged) as draft:
            editor.model.save_pretrained(draft, max_shard_size="1000GB")  # one file, so one rename
            editor.tokenizer.save_pretrained(draft)
        # The configuration goes last, since it marks the model as whole.
        for file in sorted(staged.rglob("*"), key=lambda file: file.name == "config.json"):
            if file.is_file():
                place = self._path / file.relative_to(staged)
                place.parent.mkdir(exist_ok=True)
                file.replace(place)
        shutil.rmtree(staged)
