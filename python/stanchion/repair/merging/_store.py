"""Where a merger keeps its tensors and its record: in memory, or in a folder."""

import hashlib
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from stanchion.common.files.folder import Folder, new_folder, remove_drafts
from stanchion.common.files.locks import write_lock
from stanchion.common.files.stored import naming
from stanchion.repair.merging._shards import Shards, write_shards

_KIND, _FORMAT_VERSION = "merge", 2
_MOST_HELD = 64  # small tensors that wait to be written keep freed memory from being used again
_OWN_FOLDER = re.compile(r"tensors-[0-9a-f]{8}")
_FIELDS = {"kind": str, "digest": str, "tasks": list, "tensors": str, "files": list}


def _folder_at(path: Path) -> Folder:
    return Folder(path, "a merge", _FORMAT_VERSION, _FIELDS, _OWN_FOLDER.pattern)


def read_state(folder: str | Path) -> tuple[str | None, list[str]]:
    """The name of a merge's base, and those of its tasks, without reading a tensor."""
    record = _folder_at(Path(folder)).claim()
    return record.get("base"), record.get("tasks", [])


def _layout(tensors: Shards) -> str:
    return hashlib.sha256(repr(sorted(tensors.shapes.items())).encode()).hexdigest()[:16]


class Store:
    """New tensors go to a new subfolder, and count once the record names it."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self.record: dict[str, Any] = {}
        self.tensors: Mapping[str, Tensor] = {}
        self._read()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """And up to date with what other runs have added."""
        if self._folder is None:
            yield
            return
        with write_lock(self._folder):
            self._read()
            yield

    def replace(self, record: dict[str, Any], tensors: Iterable[tuple[str, Tensor]]) -> None:
        if self._folder is None:
            self.tensors, self.record = dict(tensors), record
            return
        name = f"tensors-{secrets.token_hex(4)}"
        remove_drafts(self._folder)
        with naming(self._folder), new_folder(self._folder / name) as draft:
            files = sorted(set(write_shards(draft, "state", tensors, _MOST_HELD).values()))
        record = record | {
            "kind": _KIND,
            "tensors": name,
            "files": files,
            "layout": _layout(Shards(self._folder / name / file for file in files)),
        }
        _folder_at(self._folder).write(record)
        self._read()
        for older in self._folder.iterdir():
            if older.name != name and _OWN_FOLDER.fullmatch(older.name):
                shutil.rmtree(older, ignore_errors=True)

    def _read(self) -> None:
        if self._folder is not None and (record := _folder_at(self._folder).claim()):
            folder = self._folder / record["tensors"]
            tensors = Shards(folder / name for name in record["files"])
            # A missing tensor would pass for one that no task has changed.
            if record.get("layout") not in (None, _layout(tensors)):
                raise ValueError(f"{folder} holds other tensors than this merge wrote")
            self.tensors, self.record = tensors, record
