"""Files that are written whole or not at all, and Stanchion's format for stored state."""

import errno
import hashlib
import json
import math
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

OWNER_ONLY = 0o600
FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """The error of a full disk names no file by itself, or a draft."""
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers give the number only in their message.
        quoted = re.search(r"\(os error (\d+)\)", str(error))
        number = int(quoted[1]) if quoted else getattr(error, "errno", 0)
        if number in FULL_DISK:
            raise OSError(number, os.strerror(number), str(path)) from None
        raise


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")


@contextmanager
def replace_atomically(path: Path, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is complete and on disk."""
    place = path.resolve()  # so that a link stays one
    place.parent.mkdir(parents=True, exist_ok=True)
    draft = draft_of(place)
    try:
        with naming(path), open(draft, "xb", opener=partial(os.open, mode=mode)) as file:
            if place.exists():
                shutil.copymode(place, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(place)
    finally:
        draft.unlink(missing_ok=True)


def to_json(value: Any, *, indent: int | None = None) -> bytes:
    """Strict JSON: NaN becomes null; infinity, dates and the like become text."""
    text = json.dumps(_plain(value), ensure_ascii=False, indent=indent, default=str)
    # A lone surrogate has no UTF-8 form, and its backslash form is also its JSON escape.
    return text.encode(errors="backslashreplace")


def digest(value: Any, length: int = 16) -> str:
    """Of its JSON, and so the same in every version of Python."""
    return hashlib.sha256(to_json(value)).hexdigest()[:length]


def are_one_model(fingerprint: str, other: str) -> bool:
    """Whether two of `lm.fingerprints` agree in the parts that both have. Some have only one."""
    pairs = zip(str(fingerprint).split("-"), str(other).split("-"), strict=False)
    return all(ours == theirs for ours, theirs in pairs if ours and theirs)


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
    mode: int = 0o666,
) -> None:
    """One safetensors file, with the JSON `details` in its header."""
    tensors = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    with replace_atomically(Path(path), mode) as file:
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


def require_identity(path: Path, details: Mapping[str, Any], identity: Mapping[str, Any]) -> None:
    for part, value in identity.items():
        if details[part] != value:
            raise ValueError(
                f"{path} is the checkpoint of another {part}; to begin anew, remove it"
            )


def check_version(source: str | Path, version: object, newest_version: int) -> None:
    if not isinstance(version, int | float):
        raise ValueError(f"{source} must have a number as its format_version, got {version!r}")
    if version not in range(1, newest_version + 1):
        raise ValueError(
            f"{source} has format version {version}, and this Stanchion reads up to "
            f"{newest_version}; upgrade Stanchion"
        )
