"""A replay's finished passes, kept so that a run that was cut off goes on from them."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stanchion.common.files.locks import write_lock
from stanchion.common.files.stored import load_state, require_identity, save_state

_KIND, _FORMAT_VERSION = "replay checkpoint", 1


class Answer(NamedTuple):
    first_token: float  # seconds from its arrival
    last_token: float
    input_tokens: int
    output_tokens: int
    text_hash: int  # of 48 bits, which a float64 holds exactly


class Passes:
    def __init__(self, path: Path | None, identity: Mapping[str, Any]) -> None:
        self._path, self._identity, self._done = path, identity, dict[str, Any]()
        if path is not None and path.exists():
            details, self._done = load_state(path, _KIND, _FORMAT_VERSION)
            require_identity(path, details, identity)

    async def once(self, name: str, send: Callable[[], Awaitable[list[Answer]]]) -> list[Answer]:
        if name not in self._done:
            self._done[name] = np.array(await send(), np.float64)
            if self._path is not None:
                save_state(self._path, _KIND, _FORMAT_VERSION, self._identity, self._done)
        return [Answer(*row[:2], *map(int, row[2:])) for row in self._done[name].tolist()]


@contextmanager
def kept_passes(path: str | Path | None, identity: Mapping[str, Any]) -> Iterator[Passes]:
    """The file goes when the run ends, so that the next one measures the server anew."""
    if path is None:
        yield Passes(None, identity)
        return
    with write_lock(path := Path(path)):
        yield Passes(path, identity)
        path.resolve().unlink()
