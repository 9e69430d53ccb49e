"""Rows compared by their content."""

import hashlib
from collections.abc import Hashable, Iterable, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np


def require_disjoint(sets: Mapping[str, Iterable[Any]]) -> None:
    """Rows are compared by content. One set may repeat its own."""
    earlier: dict[Hashable, tuple[str, int]] = {}
    for name, rows in sets.items():
        for k, row in enumerate(rows):
            other, place = earlier.setdefault(_content(row), (name, k))
            if other != name:
                raise ValueError(
                    f"{other} and {name} must not overlap, but {other}[{place}] equals {name}[{k}]"
                )


def digest_of(rows: Iterable[Any]) -> str:
    """The same in every process. Only texts, paths, numbers and arrays count, nested or not."""

    def spelled(part: Hashable) -> str:
        if isinstance(part, tuple | frozenset):
            parts = [*map(spelled, part)]
            return f"({','.join(parts if isinstance(part, tuple) else sorted(parts))})"
        return repr(part) if isinstance(part, str | bytes | int | float | PurePath) else "?"

    digest = hashlib.sha256()
    for row in rows:
        digest.update(spelled(_content(row)).encode())
    return digest.hexdigest()[:16]


def _content(value: Any) -> Hashable:
    if isinstance(value, Mapping):
        return frozenset((key, _content(part)) for key, part in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_content, value))
    if hasattr(value, "detach"):  # NumPy has no bfloat16
        value = value.detach().cpu().to_dense()
        value = (value.double() if value.is_floating_point() else value).numpy()
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        if not array.ndim or array.dtype.kind not in "biuf":
            return _content(array.tolist())
        wide = array.astype(np.float64 if array.dtype.kind == "f" else np.int64, order="C")
        return array.shape, hashlib.sha256(wide.data).digest()
    return value if isinstance(value, Hashable) else object()
