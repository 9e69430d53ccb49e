"""Folders that are written whole, and those that a `stanchion.json` describes."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stanchion.common.files.stored import (
    check_version,
    draft_of,
    naming,
    replace_atomically,
    to_json,
)

_DRAFT = r"\..+\.[0-9a-f]{8}\.tmp"


@dataclass(frozen=True)
class Folder:
    """Its record has `fields`, which tell it from another kind's.

    `early` matches the names that may be there before the record is.
    """

    path: Path
    kind: str
    version: int
    fields: Mapping[str, type]
    early: str = _DRAFT

    def read(self) -> dict[str, Any]:
        """Empty if there is no record yet."""
        if not (path := self.path / "stanchion.json").is_file():
            return {}
        try:
            record = dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError):
            record = {}
        is_foreign = "kind" in record and "kind" not in self.fields
        if "format_version" in record and not is_foreign:  # a newer one may have other fields
            check_version(path, record["format_version"], self.version)
        types = {"format_version": int, **self.fields}
        if not all(isinstance(record.get(name), each) for name, each in types.items()):
            raise ValueError(f"{path} is damaged or is not that of {self.kind}")
        return record

    def claim(self) -> dict[str, Any]:
        """As `read`, for a run that will write here, and so refuses a folder of other files."""
        if not (record := self.read()):
            require_empty(self.path, but=f"{_DRAFT}|{self.early}")
        return record

    def write(self, record: Mapping[str, Any]) -> None:
        remove_drafts(self.path)
        with replace_atomically(self.path / "stanchion.json") as file:
            file.write(to_json({**record, "format_version": self.version}, indent=2) + b"\n")


def remove_drafts(folder: Path, name: str = "*") -> None:
    """Those of `name` that a kill left behind. No other run may be writing them."""
    for draft in folder.glob(f".{name}.*"):
        if re.fullmatch(_DRAFT, draft.name):
            shutil.rmtree(draft) if draft.is_dir() else draft.unlink()


def require_empty(path: Path, but: str = "") -> None:
    if path.exists() and not (
        path.is_dir() and all(re.fullmatch(but, e.name) for e in path.iterdir())
    ):
        raise ValueError(f"{path} holds other files; choose a new or an empty folder")


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder that becomes `path`, which is missing or empty, once it is complete and on disk."""
    require_empty(path)
    draft = draft_of(place := path.resolve())
    try:
        with naming(path):
            draft.mkdir(parents=True)
            yield draft
            for written in filter(Path.is_file, draft.rglob("*")):
                with written.open("rb") as file:
                    os.fsync(file.fileno())
            draft.replace(place)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
