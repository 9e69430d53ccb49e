"""Prompts as vectors, whose cosine says how alike two prompts are."""

import zlib
from collections.abc import Callable
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from stanchion.common.extras import require_extra

Embedder = Callable[[str], ArrayLike]

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_HASHED_FEATURES = 64  # the search of the history takes time in proportion
_WORDS_PER_END, _CHARACTERS_PER_END = 32, 512
_MODEL_TOKENS = 128


def embedder_named(name: str) -> Embedder:
    if name == "hashed":
        return hashed_words
    require_extra("models")
    from stanchion.common.lm.embedder import SentenceModel

    # The GPU belongs to the model that is being served.
    model = SentenceModel(
        MINILM if name == "minilm" else name, device="cpu", max_tokens=_MODEL_TOKENS
    )
    return lambda prompt: model([prompt])[0]


def hashed_words(prompt: str) -> ArrayLike:
    """The words and word pairs at both ends of a prompt, where its instructions usually stand."""
    if len(prompt) > 2 * _CHARACTERS_PER_END:
        prompt = f"{prompt[:_CHARACTERS_PER_END]} {prompt[-_CHARACTERS_PER_END:]}"
    words = prompt.casefold().encode(errors="replace").split()
    del words[_WORDS_PER_END:-_WORDS_PER_END]
    pairs = map(b" ".join, pairwise(words))
    codes = np.fromiter(map(zlib.crc32, {*words, *pairs}), np.uint32)
    # A random sign makes the collisions cancel.
    return np.bincount(codes % _HASHED_FEATURES, 1.0 - 2 * (codes >> 31), _HASHED_FEATURES)
