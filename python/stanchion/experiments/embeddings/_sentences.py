"""Paraphrases, as three sentence models embed them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModel

from stanchion.common.fields import text_of
from stanchion.common.models import load_model
from stanchion.common.progress import track
from stanchion.common.stored import replace_atomically
from stanchion.common.tables import read_table, read_texts
from stanchion.experiments._outcome import Setup

OLD, NEW = "all-MiniLM-L6-v2", ("all-MiniLM-L12-v2", "all-mpnet-base-v2")
_BATCH = 64

Vectors = NDArray[np.float32]


@dataclass(frozen=True)
class Embedded:
    gallery: Vectors
    queries: Vectors  # each a paraphrase of the same row of the gallery
    calibration: Vectors  # of sentences that are in neither


def embed_all(setup: Setup, name: str) -> Embedded:
    pairs = [row for _, row in read_table(setup.find("sts_pairs"), ["gallery", "query"])]
    texts = [text_of(row, side) or "" for side in ("gallery", "query") for row in pairs]
    texts += read_texts(setup.find("sts_calibration"))
    path = setup.runs / f"{name}.npy"
    if not path.exists():
        vectors = _embed(f"sentence-transformers/{name}", texts)
        with replace_atomically(path) as file:
            np.save(file, vectors)
    return Embedded(*np.split(np.load(path), [len(pairs), 2 * len(pairs)]))


@torch.no_grad()
def _embed(name: str, texts: list[str]) -> Any:
    """The mean of the last states, at unit length, as sentence-transformers has it."""
    model, tokenizer = load_model(name, auto_class=AutoModel)
    order = np.argsort([len(ids) for ids in tokenizer(texts)["input_ids"]], kind="stable")
    parts, starts = [], range(0, len(texts), _BATCH)
    for first in track(starts, name, total=len(starts), unit="batch", progress=True):
        batch = [texts[k] for k in order[first : first + _BATCH]]
        inputs = tokenizer(batch, padding=True, truncation=True, return_tensors="pt")
        inputs = inputs.to(model.device)
        states = model(**inputs).last_hidden_state.float() * inputs["attention_mask"][..., None]
        parts.append(torch.nn.functional.normalize(states.sum(1)).cpu().numpy())
    return np.concatenate(parts)[order.argsort()]
