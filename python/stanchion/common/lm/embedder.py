"""Texts as vectors, whose cosine says how alike two texts are."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModel

from stanchion.common.lm.loading import load_model

_TEXTS_AT_ONCE = 64


class SentenceModel:
    """The mean of an encoder's last states, over a text's first `max_tokens` tokens."""

    def __init__(self, name: str | Path, *, device: str | None, max_tokens: int = 256) -> None:
        self._model, self._tokenizer = load_model(name, device=device, auto_class=AutoModel)
        self._max_tokens = max_tokens

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> NDArray[np.float32]:
        starts = [text[: 20 * self._max_tokens].encode(errors="replace").decode() for text in texts]
        means = []
        for first in range(0, len(starts), _TEXTS_AT_ONCE):
            inputs = self._tokenizer(
                starts[first : first + _TEXTS_AT_ONCE],
                padding=len(starts) > 1,
                truncation=True,
                max_length=self._max_tokens,
                return_tensors="pt",
            ).to(self._model.device)
            mask, states = (
                inputs["attention_mask"][..., None],
                self._model(**inputs).last_hidden_state,
            )
            means.append((mask * states.float()).sum(1) / mask.sum(1))
        return torch.cat(means).cpu().numpy()
