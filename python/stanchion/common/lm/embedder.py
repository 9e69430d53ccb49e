"""Texts as vectors, whose cosine says how alike two texts are."""

import json
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModel
from transformers.utils.hub import cached_file

from stanchion.common.lm.loading import load_model

_TEXTS_AT_ONCE = 64
# Each takes states and their mask, padded on the right. A model that names several joins them.
_POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, _: states[:, 0],
    "max": lambda states, mask: states.masked_fill(mask == 0, -torch.inf).amax(1),
    "mean": lambda states, mask: _weighted(states, mask),
    "mean_sqrt_len_tokens": lambda states, mask: _weighted(states, mask) * mask.sum(1).sqrt(),
    "weightedmean": lambda states, mask: _weighted(states, mask * mask.cumsum(1)),
    "lasttoken": lambda states, mask: _weighted(
        states, mask * (mask.cumsum(1) == mask.sum(1, True))
    ),
}


class SentenceModel:
    """Of a text's first `max_tokens` tokens, as the model's sentence-transformers files say.

    A model without them gets the mean of its last states.
    """

    def __init__(self, name: str | Path, *, device: str | None, max_tokens: int = 256) -> None:
        self._model, self._tokenizer = load_model(name, device=device, auto_class=AutoModel)
        self._name = os.path.expanduser(name)  # noqa: PTH111
        self._max_tokens = min(max_tokens, self._tokenizer.model_max_length)
        self._poolings, self._later = ["mean"], list[Callable[[Tensor], Tensor]]()
        for module in self._settings("modules.json") or []:
            kind, folder = module["type"].rpartition(".")[2], module["path"]
            if kind == "Pooling":
                self._poolings = _poolings(self._settings(f"{folder}/config.json"))
            elif kind == "Dense":
                self._later += self._dense(folder)
            elif kind == "Normalize":
                self._later.append(torch.nn.functional.normalize)
            elif kind != "Transformer":
                raise ValueError(f"{name} has a {kind} module; give the embedder as a function")

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> NDArray[np.float32]:
        starts = [text[: 20 * self._max_tokens].encode(errors="replace").decode() for text in texts]
        parts = []
        for first in range(0, len(starts), _TEXTS_AT_ONCE):
            inputs = self._tokenizer(
                starts[first : first + _TEXTS_AT_ONCE],
                padding=len(starts) > 1,
                padding_side="right",
                truncation=True,
                max_length=self._max_tokens,
                return_tensors="pt",
            ).to(self._model.device)
            states = self._model(**inputs).last_hidden_state.float()
            mask = inputs["attention_mask"][..., None]
            parts.append(torch.cat([_POOLINGS[name](states, mask) for name in self._poolings], 1))
        vectors = torch.cat(parts).cpu()
        for step in self._later:
            vectors = step(vectors)
        return vectors.numpy()

    def _file(self, name: str) -> str | None:
        return cached_file(self._name, name, _raise_exceptions_for_missing_entries=False)

    def _settings(self, name: str) -> Any:
        return (path := self._file(name)) and json.loads(Path(path).read_bytes())

    def _dense(self, folder: str) -> list[Callable[[Tensor], Tensor]]:
        if (path := self._file(f"{folder}/model.safetensors")) is None:
            raise ValueError(f"{self._name} lacks {folder}/model.safetensors")
        weights = {k.removeprefix("linear."): w.float() for k, w in load_file(path).items()}
        activation = self._settings(f"{folder}/config.json")["activation_function"]
        linear = partial(torch.nn.functional.linear, **weights)
        return [linear, getattr(torch.nn, activation.rpartition(".")[2])()]


def _poolings(settings: dict[str, Any]) -> list[str]:
    """Newer files name them, and older ones have a switch for each."""
    if named := settings.get("pooling_mode"):
        return [named] if isinstance(named, str) else named
    switches = ("", "_token", "_tokens")
    return [n for n in _POOLINGS if any(settings.get(f"pooling_mode_{n}{s}") for s in switches)]


def _weighted(states: Tensor, weights: Tensor) -> Tensor:
    return (weights * states).sum(1) / weights.sum(1)
