"""Embeddings, read a block at a time and scaled to unit length."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from stanchion._arrays import Array, as_floats
from stanchion.common.files.fields import is_absent

Vectors = NDArray[np.floating[Any]]

Block = TypeVar("Block")

MOST_COLUMNS = 8192
_BLOCK_VALUES = 2**22


class RowError(ValueError):
    """Its `args` are the row's number, the name of its array, and its fault."""

    def __str__(self) -> str:
        return "row {} of {}, counting from 0, {}".format(*self.args)


@contextmanager
def rows_from(**files: Path | None) -> Iterator[None]:
    """Names a bad row by the file of its array."""
    try:
        yield
    except RowError as error:
        number, name, fault = error.args
        raise RowError(number, files.get(name) or name, fault) from None


def as_rows(name: str, value: Any) -> NDArray[Any]:
    """An array of any type stays as it is, so that a mapped file is not read yet."""
    is_plain = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    rows: NDArray[Any] = (
        value if is_plain and not np.ma.is_masked(value) else as_floats(name, value)
    )
    require_rows(name, rows)
    return np.asarray(rows)


def require_rows(name: str, rows: Array) -> None:
    if rows.ndim != 2 or not len(rows) or not 1 <= rows.shape[1] <= MOST_COLUMNS:
        raise ValueError(
            f"{name} must have a row per item, and 1 to {MOST_COLUMNS:,} columns; "
            f"got shape {tuple(rows.shape)}"
        )


def as_pairs(new: Any, old: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    new, old = as_rows("new", new), as_rows("old", old)
    if len(new) != len(old):
        raise ValueError(
            "new and old must embed the same items in the same order, but new has "
            f"{len(new):,} rows and old has {len(old):,}"
        )
    return new, old


def as_labels(name: str, value: Any, count: int) -> NDArray[Any]:
    labels = np.asarray(value)
    if labels.shape != (count,):
        raise ValueError(f"{name} must be {count:,} in a row, got shape {labels.shape}")
    if labels.dtype.kind in "Of" and (gaps := [*map(is_absent, labels.tolist())]).count(True):
        raise ValueError(f"{name}[{gaps.index(True)}] is missing")
    return labels.astype(str) if labels.dtype == object else labels


def spans(count: int, width: int) -> Iterator[slice]:
    """Of rows, so that a block with this many columns stays small."""
    step = max(1, _BLOCK_VALUES // width)
    return (slice(first, min(first + step, count)) for first in range(0, count, step))


def one_ahead(make: Callable[[slice], Block], parts: Iterable[slice]) -> Iterator[Block]:
    """Each block is made on another thread, while the one before it is used."""
    first, *others = parts
    block = make(first)
    with ThreadPoolExecutor(1) as pool:
        for part in others:
            coming = pool.submit(make, part)
            yield block
            block = coming.result()
    yield block


def unit_rows(name: str, rows: NDArray[Any], chosen: Any = slice(None)) -> NDArray[np.float32]:
    block = as_floats(name, rows[chosen])
    with np.errstate(all="ignore"):
        squares = np.einsum("ij,ij->i", block, block)
    if not ((squares > 1e-30) & (squares < 1e30)).all():
        largest = np.abs(block).max(1)
        if len(bad := np.flatnonzero(~np.isfinite(largest) | (largest == 0))):
            fault = "is all zeros" if largest[bad[0]] == 0 else "holds NaN or infinity"
            number = np.arange(len(rows))[chosen][bad[0]]
            raise RowError(number, name, fault)
        block = block / largest[:, None]
        squares = np.einsum("ij,ij->i", block, block)
    return np.asarray(block / np.sqrt(squares)[:, None], np.float32)


def log_lengths(rows: NDArray[Any], units: Vectors) -> Vectors:
    """From the rows' products with their `units`, since their squares might overflow."""
    return np.asarray(np.log(np.einsum("ij,ij->i", rows, units, dtype=np.float64)))


def unit_rows_on_gpu(name: str, rows: Array, chosen: slice) -> Array:
    block = rows[chosen].double()
    block = block / block.abs().amax(1, keepdim=True)
    if not block.isfinite().all():
        unit_rows(name, as_floats(name, rows), chosen)  # which names the row
    return block / block.norm(dim=1, keepdim=True)


def spread_rows(name: str, rows: NDArray[Any]) -> NDArray[np.float32]:
    """Some hundreds, from all over."""
    return unit_rows(name, rows, slice(None, None, max(1, len(rows) // 500)))


def rescaled(rows: Vectors, out: Vectors | None = None) -> Vectors:
    """To unit length. A zero row stays zero."""
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    return np.asarray(np.divide(rows, np.maximum(lengths, 1e-30)[:, None], out=out))
