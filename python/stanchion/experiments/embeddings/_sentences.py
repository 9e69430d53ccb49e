"""Paraphrases, as three sentence models embed them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.preprocessing import normalize

from stanchion.common.files.fields import text_of
from stanchion.common.files.stored import replace_atomically
from stanchion.common.files.tables import read_table, read_texts
from stanchion.common.lm.embedder import SentenceModel
from stanchion.common.progress import track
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


def _embed(name: str, texts: list[str]) -> Any:
    """At unit length, as sentence-transformers has it. Texts of like length share a batch."""
    model = SentenceModel(name, device=None, max_tokens=512)
    order = np.argsort([len(text) for text in texts], kind="stable")
    starts = track(range(0, len(texts), _BATCH), name, unit="batch", progress=True)
    parts = [model([texts[k] for k in order[first : first + _BATCH]]) for first in starts]
    return normalize(np.concatenate(parts))[order.argsort()]
