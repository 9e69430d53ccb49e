"""Safetensors files that are read and written a few tensors at a time."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

SHARD_BYTES = 2**25  # a larger tensor has a file of its own


class Shards(Mapping[str, Tensor]):
    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.types: dict[str, str] = {}  # as safetensors names them
        for path in paths:
            with _opened(path) as file:
                for key in file.keys():  # noqa: SIM118
                    self._paths[key] = path
                    self.shapes[key] = tuple((header := file.get_slice(key)).get_shape())
                    self.types[key] = header.get_dtype()

    def __getitem__(self, key: str) -> Tensor:
        # A file that stayed open would keep every page that was read in memory.
        with _opened(self._paths[key]) as file:
            tensor: Tensor = file.get_tensor(key).clone()
        return tensor

    def rows(self, key: str, rows: slice | int) -> Tensor:
        with _opened(self._paths[key]) as file:
            tensor: Tensor = file.get_tensor(key)[rows].clone()
        return tensor

    def digest(self) -> str:
        """Of the files' bytes."""
        digest = hashlib.sha256()
        for path in dict.fromkeys(self._paths.values()):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()[:16]

    def __contains__(self, key: object) -> bool:
        return key in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    path.open("rb").close()  # safetensors' own errors name no file
    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or is not a safetensors file: {error}") from None


def write_shards(
    folder: Path, stem: str, tensors: Iterable[tuple[str, Tensor]], most: float = math.inf
) -> dict[str, str]:
    """Returns the name of each tensor's file. A file takes the `most` tensors."""
    files: dict[str, str] = {}
    held: dict[str, Tensor] = {}
    number = size = 0

    def write() -> None:
        path = folder / f"{stem}-{number + 1:05}.safetensors"
        save_file(held, path, {"format": "pt"})
        files.update(dict.fromkeys(held, path.name))
        held.clear()

    for key, tensor in tensors:
        held[key], size = tensor.contiguous(), size + tensor.nbytes
        if size >= SHARD_BYTES or len(held) >= most:
            write()
            number, size = number + 1, 0
    if held:
        write()
    return files
