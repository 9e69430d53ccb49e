"""Embeddings in .npy, safetensors and Parquet files, which may be larger than memory."""

import glob
import json
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import safetensors
from numpy.typing import NDArray

from stanchion.common.files.fields import plain_name
from stanchion.common.files.stored import FULL_DISK, naming, replace_atomically
from stanchion.serve.embeddings._vectors import MOST_COLUMNS, as_rows, spans

_SUFFIXES = (".npy", ".safetensors", ".parquet")
_USUAL_NAMES = ("embedding", "embeddings", "vector", "vectors")
_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "I8": "i1"}
_PARQUET_ROWS = 2048


@dataclass(frozen=True)
class Stored:
    path: Path
    rows: NDArray[Any]
    column: str | None = None  # of a Parquet file


def suffix_of(path: Path) -> str:
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"{path}: the name must end in one of {', '.join(_SUFFIXES)}")
    return path.suffix.lower()


def shards_of(path: Path) -> list[Path]:
    """A file alone, or those in a folder by name, without empty ones and the likes of _SUCCESS."""
    if not path.is_dir():
        return [path]
    # Unlike Path.rglob, this follows linked folders.
    names = sorted(glob.glob("**", root_dir=path, recursive=True), key=_by_numbers)  # noqa: PTH207
    found = [
        path / name
        for name in map(Path, names)
        if name.suffix.lower() in _SUFFIXES
        and not any(part.startswith("_") for part in name.parts)
        and not (path / name).is_dir()
        and not (name.suffix.lower() == ".parquet" and count_rows(path / name) == 0)
    ]
    if not found:
        raise ValueError(f"{path} holds no file with rows that ends in {', '.join(_SUFFIXES)}")
    if len({file.resolve() for file in found}) < len(found):
        raise ValueError(f"{path} must hold each shard once, but links lead to one twice")
    return found


def _by_numbers(name: str) -> list[Any]:
    return [int(part) if k % 2 else part for k, part in enumerate(re.split(r"([0-9]+)", name))]


def model_of(path: str | Path) -> str | None:
    """The model's name in the metadata of a file, or of a folder's shards. No rows are read."""
    named = {name: shard for shard in shards_of(Path(path)) if (name := _model_in(shard))}
    if len(named) > 1:
        said = ", and ".join(f"{shard} says {name}" for name, shard in [*named.items()][:2])
        raise ValueError(f"shards must be of one model, but {said}")
    return next(iter(named), None)


def _model_in(path: Path) -> str | None:
    with suppress(safetensors.SafetensorError, pa.ArrowException, OSError):  # opening names these
        if suffix_of(path) == ".parquet":
            return str((pq.read_schema(path).metadata or {}).get(b"model", b""), "utf-8")
        if suffix_of(path) == ".safetensors":
            with safetensors.safe_open(path, "numpy") as file:
                return str((file.metadata() or {}).get("model", ""))
    return None


def count_rows(path: Path) -> int:
    if suffix_of(path) == ".parquet":
        with suppress(pa.ArrowException):  # opening it then names the fault
            return int(pq.read_metadata(path).num_rows)
    return len(open_embeddings(path).rows)


def open_embeddings(path: Path) -> Stored:
    read = dict(zip(_SUFFIXES, (_from_npy, _from_safetensors, _from_parquet), strict=True))
    suffix = suffix_of(path)
    path.open("rb").close()  # for an error that names the file
    try:
        stored = read[suffix](path)
        as_rows("it", stored.rows)
    except (safetensors.SafetensorError, pa.ArrowException, EOFError, OSError) as error:
        if getattr(error, "errno", None) in FULL_DISK:
            raise
        raise ValueError(f"{path}: the file is damaged or is not {suffix}: {error}") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None
    return stored


def write_embeddings(
    path: Path, blocks: Iterable[NDArray[np.float32]], width: int, source: Stored, model: str | None
) -> None:
    """One row for each of `source`. From Parquet to Parquet, the other columns are kept."""
    shape, metadata = (len(source.rows), width), {"model": model} if model else {}
    with replace_atomically(path) as file:
        if suffix_of(path) == ".parquet":
            _to_parquet(file, blocks, source, metadata)
            return
        if suffix_of(path) == ".npy":
            layout = {"descr": "<f4", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, layout)
        else:
            tensor = {"dtype": "F32", "shape": shape, "data_offsets": [0, 4 * shape[0] * width]}
            header = json.dumps({"__metadata__": metadata, "embeddings": tensor}).encode()
            header += b" " * (-len(header) % 8)
            file.write(len(header).to_bytes(8, "little") + header)
        for block in blocks:
            file.write(np.ascontiguousarray(block, "<f4").data)


def _from_npy(path: Path) -> Stored:
    try:
        return Stored(path, np.lib.format.open_memmap(path, "r"))
    except ValueError as error:
        raise ValueError(f"the file is damaged or is no .npy of numbers: {error}") from None


def _from_safetensors(path: Path) -> Stored:
    with safetensors.safe_open(path, "numpy"), path.open("rb") as file:  # the first checks it
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    matrices = [name for name, entry in header.items() if len(entry.get("shape", ())) == 2]
    entry = header[_only(matrices, "matrix")]
    if entry["dtype"] not in _TYPES:
        raise ValueError(f"the type must be one of {', '.join(_TYPES)}, got {entry['dtype']}")
    start = 8 + size + entry["data_offsets"][0]
    rows: NDArray[Any] = np.memmap(path, _TYPES[entry["dtype"]], "r", start, tuple(entry["shape"]))
    if entry["dtype"] == "BF16":  # the upper half of a float32, which NumPy has no type for
        halves = rows
        rows = _spooled((halves[s].astype(np.uint32) << 16).view("f4") for s in spans(*rows.shape))
    return Stored(path, rows)


def _from_parquet(path: Path) -> Stored:
    file = pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20)
    schema = file.schema_arrow
    lists = [field.name for field in schema if _holds_numbers(field.type)]
    column = _only(lists, "column with lists of numbers")
    for group in map(file.metadata.row_group, range(file.num_row_groups)):
        parts = map(group.column, range(group.num_columns))
        count = sum(p.num_values for p in parts if p.path_in_schema.rsplit(".", 2)[0] == column)
        if count > MOST_COLUMNS * group.num_rows:  # before a small file unpacks to a huge one
            raise ValueError(
                f"a row must have 1 to {MOST_COLUMNS:,} numbers, got {count // group.num_rows:,}"
            )

    def blocks() -> Iterator[NDArray[Any]]:
        done, width = 0, None
        for batch in file.iter_batches(_PARQUET_ROWS, columns=[column]):
            lengths = pc.list_value_length(batch[0]).fill_null(0).to_numpy()
            width = width or max(lengths[0], 1)
            if len(odd := np.flatnonzero(lengths != width)):
                raise ValueError(
                    f"row {done + odd[0]}, counting from 0, has {lengths[odd[0]]} numbers"
                    + f", and the first has {width}" * bool(done + odd[0])
                )
            yield batch[0].flatten().to_numpy(zero_copy_only=False).reshape(-1, width)
            done += len(batch)

    return Stored(path, _spooled(blocks()), column)


def _holds_numbers(kind: Any) -> bool:
    item = getattr(kind, "value_type", None) if pa.types.is_nested(kind) else None
    return item is not None and (pa.types.is_floating(item) or pa.types.is_integer(item))


def _only(names: list[str], what: str) -> str:
    usual = [name for name in names if plain_name(name) in _USUAL_NAMES]
    if len(usual or names) != 1:
        raise ValueError(
            f"there must be one {what}, or one named 'embedding'; got {', '.join(names) or 'none'}"
        )
    return (usual or names)[0]


def _spooled(blocks: Iterable[NDArray[Any]]) -> NDArray[np.float32]:
    """As a mapped temporary file."""
    with naming(Path(tempfile.gettempdir())), tempfile.TemporaryFile() as file:
        width = 0
        for block in blocks:
            width = block.shape[1]
            file.write(block.astype(np.float32).tobytes())
        if not file.tell():
            raise ValueError("there are no rows")
        file.flush()
        return np.memmap(file, np.float32, "r").reshape(-1, width)


def _to_parquet(
    file: IO[bytes], blocks: Iterable[NDArray[np.float32]], source: Stored, metadata: dict[str, str]
) -> None:
    names = [] if source.column is None else pq.read_schema(source.path).names
    kept = [name for name in names if name != source.column]
    writer = None
    for block, others in _with_columns(blocks, source.path, kept):
        values = pa.FixedSizeListArray.from_arrays(block.ravel(), block.shape[1])
        table = pa.table(others | {source.column or "embedding": values}, metadata=metadata)
        writer = writer or pq.ParquetWriter(file, table.schema)
        writer.write_table(table)
    if writer is not None:
        writer.close()


def _with_columns(
    blocks: Iterable[NDArray[np.float32]], path: Path, names: list[str]
) -> Iterator[tuple[NDArray[np.float32], dict[str, Any]]]:
    """The same rows of a Parquet file, streamed: a column of texts can outweigh the embeddings."""
    if not names:
        yield from ((block, {}) for block in blocks)
        return
    file = pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20)
    batches, batch = file.iter_batches(_PARQUET_ROWS, columns=names), None
    for block in blocks:
        while len(block):
            batch = batch or next(batches)
            count = min(len(block), len(batch))
            yield block[:count], {name: batch[name][:count] for name in names}
            block, batch = block[count:], batch[count:]
