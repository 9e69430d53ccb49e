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
    return _SentenceModel(MINILM if name == "minilm" else name)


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


class _SentenceModel:
    """The mean of an encoder's last states."""

    def __init__(self, name: str) -> None:
        from transformers import AutoModel

        from stanchion.common.models import load_model

        # The GPU belongs to the model that is being served.
        self._model, self._tokenizer = load_model(name, device="cpu", auto_class=AutoModel)
        self._model.requires_grad_(False)

    def __call__(self, prompt: str) -> ArrayLike:
        start = prompt[: 20 * _MODEL_TOKENS].encode(errors="replace").decode()
        inputs = self._tokenizer(
            start, truncation=True, max_length=_MODEL_TOKENS, return_tensors="pt"
        )
        return np.asarray(self._model(**inputs).last_hidden_state[0].mean(0).numpy())
