"""The second moments of the keys on ordinary text, which say what an edit must leave alone."""

import hashlib
import os
import reprlib
import warnings
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from stanchion._options import check_integer
from stanchion.common.files.stored import OWNER_ONLY, load_state, save_state
from stanchion.common.files.tables import read_texts
from stanchion.common.lm.batching import Tokens
from stanchion.common.lm.fingerprints import weights_digest
from stanchion.common.progress import track
from stanchion.repair.editing._network import Network
from stanchion.repair.editing._prompts import Encoder

Text = str | Path | Iterable[str]
Matrix = NDArray[np.float32]

MAX_TOKENS = 200_000
_KIND, _FORMAT_VERSION = "key moment", 1
_ENOUGH_TOKENS_PER_FEATURE = 10
_CHARACTERS_AT_ONCE = 2**16
_TURNS = 7
_REQUESTS = (
    *("What is {}?", "Who was {}?", "When did {}?", "Where is {}?", "Which {}?", "How many {}?"),
    *("What is the name of {}?", "In which year was {}?", "Why did {}?", "who is {}", "{}"),
    *("Tell me about {}.", "What country is {} in?", "Write a sentence with: {}"),
)
_STRIP = 512  # rows of the lower triangle per product, which nearly halves the work


def windows(encoder: Encoder, text: Text, max_tokens: int) -> list[Tokens]:
    """The start of the text, in pieces as long as the model reads.

    Short pieces would leave later positions unprotected, where positions are embedded.
    """
    budget = check_integer("max_tokens", max_tokens, 2)
    return _cut(encoder, tuple(islice(_tokens(encoder, text), budget)))


def windows_and_rest(
    encoder: Encoder, text: Text, max_tokens: int, held_out: int
) -> tuple[list[Tokens], Tokens]:
    """And one more piece, which comes out of the budget if the text ends too soon."""
    tokens = tuple(islice(_tokens(encoder, text), max_tokens + held_out))
    split = max(len(tokens) - held_out, min(max_tokens, len(tokens) // 2))
    return _cut(encoder, tokens[:split]), _cut(encoder, tokens[split:])[0]


def as_read(encoder: Encoder, windows: list[Tokens]) -> list[Tokens]:
    """For a chat model, every second piece becomes conversations of about as many tokens."""
    if encoder.prompter is None:
        return windows
    found = windows[1::2]
    for window in windows[::2]:
        words, size = iter(encoder.prompter.text(window).split()), 0
        while size < len(window) and (turns := [*islice(_turns(words), _TURNS)]):
            found.append(
                encoder.prompter.prompt(turns[: len(turns) - 1 + len(turns) % 2])[: encoder.limit]
            )
            size += len(found[-1])
    return found


def _turns(words: Iterator[str]) -> Iterator[dict[str, str]]:
    """A few words made into a request, and those that follow as its answer."""
    while asked := " ".join(islice(words, 6)).strip(".,"):
        frame = _REQUESTS[zlib.crc32(asked.encode()) % len(_REQUESTS)]
        yield {"role": "user", "content": frame.format(asked)}
        yield {"role": "assistant", "content": " ".join(islice(words, 10)) or asked}


def _tokens(encoder: Encoder, text: Text) -> Iterator[int]:
    """Line by line, so that a table and a plain file of the same text give the same tokens."""
    if isinstance(text, str) and not os.path.exists(text):  # noqa: PTH110 (a Path could raise)
        raise ValueError(
            f"text must name a file, or be a list of strings; got {reprlib.repr(text)}"
        )
    for document in read_texts(text) if isinstance(text, str | Path) else text:
        if not isinstance(document, str):
            raise TypeError(f"text must be a file or strings, got {type(document).__name__}")
        for line in filter(None, map(str.strip, document.splitlines())):
            for first in range(0, len(line) + 1, _CHARACTERS_AT_ONCE):
                end = first + _CHARACTERS_AT_ONCE
                yield from encoder.plain(line[first:end] + "\n" * (end > len(line)))


def _cut(encoder: Encoder, tokens: Tokens) -> list[Tokens]:
    if len(tokens) < 2:
        raise ValueError(f"text must have at least 2 tokens, got {len(tokens)}")
    length = encoder.limit - len(encoder.start)
    return [encoder.start + tokens[k : k + length] for k in range(0, len(tokens), length)]


def second_moments(
    network: Network,
    layers: Sequence[int],
    text: list[Tokens],
    cache: Path | None,
    progress: bool,
    *,
    with_marks: bool = False,
) -> list[Matrix]:
    """Per layer, the mean of k kᵀ, with a ridge that fades as the text grows.

    Args:
        with_marks: Appends to each key a 1, and whether it is a text's first. So the last two rows
            give the mean of all keys, and that of the first ones.
    """
    count, size = sum(map(len, text)), network.key_size(layers[0])
    if count < _ENOUGH_TOKENS_PER_FEATURE * size:
        warnings.warn(
            f"the text has {count:,} tokens; with under {_ENOUGH_TOKENS_PER_FEATURE * size:,}, "
            "edits do more harm to what the model knows",
            stacklevel=2,
        )
    paths: dict[int, Path] = {}
    if cache is not None:
        digest = hashlib.sha256(weights_digest(network.model.parameters()).encode())
        digest.update(repr((network.key_module, str(network.model.dtype), text)).encode())
        paths = {k: cache / f"{digest.hexdigest()[:32]}-{k}.safetensors" for k in layers}
    found: dict[int, Matrix] = {}
    for layer, path in paths.items():
        with suppress(OSError, ValueError):  # absent or damaged, so measured again
            found[layer] = unpack(load_state(path, _KIND, _FORMAT_VERSION)[1]["moment"])
    if missing := [layer for layer in layers if layer not in found]:
        measured = _measure(network, missing, text, progress, with_marks)
        found.update(zip(missing, measured, strict=True))
        try:
            for layer in paths.keys() & missing:
                arrays = {"moment": pack(found[layer])}
                save_state(paths[layer], _KIND, _FORMAT_VERSION, {}, arrays, OWNER_ONLY)
        except OSError as error:
            warnings.warn(f"the key statistics were not cached: {error}", stacklevel=2)
    return [found[layer] for layer in layers]


def cache_folder(cache: bool | str | Path) -> Path | None:
    if cache and not isinstance(cache, bool):
        return Path(cache).expanduser()
    home = os.environ.get("STANCHION_CACHE") or "~/.cache/stanchion"
    return Path(home, "editing").expanduser() if cache else None


def pack(matrix: Matrix) -> Matrix:
    """The lower triangle, row by row."""
    return np.asarray(matrix[np.tri(len(matrix), dtype=bool)])


def unpack(packed: Matrix) -> Matrix:
    size = int((2 * len(packed)) ** 0.5)
    matrix, lower = np.empty((size, size), np.float32), np.tri(size, dtype=bool)
    matrix[lower] = matrix.T[lower] = packed
    return matrix


def _measure(
    network: Network, layers: Sequence[int], text: list[Tokens], progress: bool, with_marks: bool
) -> Iterable[Matrix]:
    sums = [
        torch.zeros(
            2 * [network.key_size(k) + 2 * with_marks], device=network.site(k).weight.device
        )
        for k in layers
    ]
    for window in track(text, "Key statistics", unit="window", progress=progress):
        inputs = {"input_ids": network.tensor([window]), "use_cache": False}
        for total, keys in zip(sums, network.read(inputs, layers[-1:], layers)[1], strict=True):
            keys = keys.float()
            if with_marks:
                keys = torch.nn.functional.pad(keys, (0, 2), value=1)
                keys[1:, -1] = 0
            for first in range(0, len(total), _STRIP):
                end = first + _STRIP
                total[first:end, :end].addmm_(keys[:, first:end].T, keys[:, :end])
    count = sum(map(len, text))
    for layer in layers:
        moment = unpack(pack(sums.pop(0).cpu().numpy()) / np.float32(count))
        if not np.isfinite(moment).all():
            raise ValueError(f"the keys of layer {layer} overflow; use float32 or bfloat16")
        # The floor stays above the rounding of the sums.
        ridge = max(len(moment) / count, 1e-3) * np.median(moment.diagonal())
        np.fill_diagonal(moment, moment.diagonal() * (1 + 1e-5) + (ridge or 1e-6))
        yield moment
