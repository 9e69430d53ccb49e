"""The folder of `stanchion edit`: a model that transformers loads, and the ledger that it follows.

The ledger is saved first, so a kill can only leave the model behind it. The next change mends that.
"""

import json
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stanchion.common.models import load_model
from stanchion.common.progress import track
from stanchion.common.stored import write_lock
from stanchion.repair.editing._editor import Editor
from stanchion.repair.editing._facts import Fact
from stanchion.repair.editing._ledger import FACTS_FILE, stored_facts
from stanchion.repair.editing._prompts import Encoder

_FACTS_PER_STEP = 128
_SECONDS_BETWEEN_SAVES = 60


class EditedFolder:
    def __init__(self, path: Path) -> None:
        self._path, self._ledger = path, path / "ledger"

    @classmethod
    @contextmanager
    def locked(cls, path: Path, *, new: bool = False) -> Iterator["EditedFolder"]:
        with write_lock(path):
            folder = cls(path)
            if new and not folder._ledger.is_dir() and path.exists() and any(path.iterdir()):
                raise ValueError(f"{path} holds other files; choose a new or an empty folder")
            yield folder

    def facts(self) -> list[Fact]:
        if not (self._ledger / FACTS_FILE).is_file():
            raise ValueError(f"{self._path} must be the output of `edit apply`; it has no ledger")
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
        text.stat()  # before the slow loading of the model
        model, tokenizer = load_model(name, device=device, dtype=dtype)
        Encoder(model, tokenizer).requests(facts)  # and before the slow statistics
        if not (self._ledger / FACTS_FILE).exists():
            return Editor(model, tokenizer=tokenizer, text=text, progress=True, **options)
        editor = Editor.load(self._ledger, model, tokenizer=tokenizer, progress=True)
        base = editor._ledger.base
        for option, value in options.items():
            if option == "layers":
                value = tuple(sorted(value))
            if getattr(base, option, value) != value:
                raise ValueError(
                    f"{self._path} was started with the {option} {getattr(base, option)}; "
                    "leave that option out, or choose another folder"
                )
        return editor

    def resume(self, device: str | None) -> Editor:
        self.facts()
        if not (config := self._path / "config.json").is_file():
            raise ValueError(f"{self._path} has no model yet; run `edit apply` again to finish it")
        dtype = json.loads(config.read_bytes()).get("dtype")
        model, tokenizer = load_model(self._path, device=device, dtype=dtype)
        return Editor.load(self._ledger, model, tokenizer=tokenizer, progress=True)

    def write(self, editor: Editor, facts: Sequence[Fact], *, replace: bool = False) -> None:
        """Adds the facts, saving now and then; replays; and saves the ledger and the model."""
        todo = editor._unknown(list(facts), may_conflict=replace)
        editor._locator._encoder.requests(todo)
        # Each step would show progress of its own.
        editor._progress, saved, step = False, time.monotonic(), []
        for fact in track(todo, "Editing", total=len(todo), unit="fact", progress=bool(todo)):
            step.append(fact)
            if len(step) == _FACTS_PER_STEP or fact is todo[-1]:
                editor.replace(step)
                step = []
                if time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
                    editor.save(self._ledger)
                    saved = time.monotonic()
        editor._progress = True
        editor.replay()
        editor.save(self._ledger)
        self._save_model(editor)

    def _save_model(self, editor: Editor) -> None:
        draft = self._path / ".draft"
        shutil.rmtree(draft, ignore_errors=True)
        editor.model.save_pretrained(draft, max_shard_size="1000GB")  # one file, so one rename
        editor.tokenizer.save_pretrained(draft)
        # The configuration goes last, since it marks the model as whole.
        for file in sorted(draft.rglob("*"), key=lambda file: file.name == "config.json"):
            if file.is_file():
                place = self._path / file.relative_to(draft)
                place.parent.mkdir(exist_ok=True)
                file.replace(place)
        shutil.rmtree(draft)
