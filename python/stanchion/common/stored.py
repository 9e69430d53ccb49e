"""Files that are written whole or not at all, and Stanchion's format for stored state."""

import errno
import hashlib
import json
import math
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
import safetensors.numpy
from filelock import FileLock, Timeout
from numpy.typing import NDArray


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """The error of a full disk names no file by itself."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            error.filename = str(path)
        raise


@contextmanager
def replace_atomically(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is complete and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with naming(path), draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def require_empty(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise ValueError(f"{path} holds other files; choose a new or an empty folder")


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder that becomes `path`, which is missing or empty, once it is complete and on disk."""
    require_empty(path)
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    draft.mkdir(parents=True)
    try:
        yield draft
        for written in filter(Path.is_file, draft.rglob("*")):
            with written.open("rb") as file:
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def write_lock(path: Path) -> Iterator[None]:
    """Refuses a second run that would write the same file or folder."""
    # Lock files stay behind, so they are kept out of the user's folder.
    name = f"stanchion-{hashlib.sha256(bytes(path.resolve())).hexdigest()[:16]}.lock"
    try:
        lock = FileLock(Path(tempfile.gettempdir(), name)).acquire(blocking=False)
    except Timeout:
        raise ValueError(f"{path} is being written by another run") from None
    with lock:
        yield


def to_json(value: Any, *, indent: int | None = None) -> bytes:
    """Strict JSON: NaN becomes null; infinity, dates and the like become text."""
    text = json.dumps(_plain(value), ensure_ascii=False, indent=indent, default=str)
    # A lone surrogate has no UTF-8 form, and its backslash form is also its JSON escape.
    return text.encode(errors="backslashreplace")


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


def save_state(
    path: str | Path,
    kind: str,
    format_version: int,
    details: Mapping[str, Any],
    arrays: Mapping[str, NDArray[Any]],
) -> None:
    """One safetensors file, with the JSON `details` in its header."""
    tensors = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    with replace_atomically(Path(path)) as file:
        file.write(safetensors.numpy.save(tensors, state_metadata(kind, format_version, details)))


def state_metadata(kind: str, format_version: int, details: Mapping[str, Any]) -> dict[str, str]:
    header = to_json({"kind": kind, "format_version": format_version, **details})
    return {"stanchion": header.decode()}


def load_state(
    path: str | Path, kind: str, newest_version: int, *, with_arrays: bool = True
) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    """The details and arrays that `save_state` wrote."""
    Path(path).open("rb").close()  # safetensors' own errors name no file
    try:
        with safetensors.safe_open(path, "numpy") as file:
            details = json.loads((file.metadata() or {}).get("stanchion", "{}"))
            if not isinstance(details, dict) or details.get("kind") != kind:
                raise ValueError(f"{path} is not a saved {kind}")
            check_version(path, details.get("format_version"), newest_version)
            names = file.keys() if with_arrays else []
            return details, {name: file.get_tensor(name) for name in names}
    except (safetensors.SafetensorError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is damaged or is not a saved {kind}: {error}") from None


def check_version(source: str | Path, version: object, newest_version: int) -> None:
    if version not in range(1, newest_version + 1):
        raise ValueError(
            f"{source} has format version {version}, and this Stanchion reads up to "
            f"{newest_version}; upgrade Stanchion"
        )
