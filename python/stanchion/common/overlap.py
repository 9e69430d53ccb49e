"""Sets of rows that must have none in common."""

import hashlib
from collections.abc import Hashable, Iterable, Mapping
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
