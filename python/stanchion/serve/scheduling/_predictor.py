"""How long an answer may be, from the answers to similar prompts."""

from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stanchion._options import check_integer, check_number
from stanchion.common.files.stored import load_state, save_state
from stanchion.serve.scheduling._embedders import Embedder, embedder_named

Prompt = str | ArrayLike | None  # text, its embedding, or nothing

CAPACITY, SAMPLES = 10_000, 128
FIRST_GUESS = 256  # with no history, requests then go by the length of their prompts
MAX_TOKENS = 2**31 - 1
_ENOUGH_NEIGHBORS = 10
_KIND, _FORMAT_VERSION = "length history", 1


class LengthPredictor:
    """Remembers the last requests to finish: their lengths and embeddings, but not their text.

    Keep one per served model. It is not safe to call from two threads at once.

    Args:
        embedder: "hashed" needs no model; "minilm", or the name of another encoder, runs one; a
            function maps text to a vector; None ignores prompts, and pools all lengths.
        capacity: How many requests to remember.
        similarity: The least cosine of a neighbour.
        nearest: With under ten neighbours, use this many of the nearest; or all, if None.
    """

    def __init__(
        self,
        embedder: str | Embedder | None = "hashed",
        *,
        capacity: int = CAPACITY,
        similarity: float = 0.8,
        nearest: int | None = None,
    ) -> None:
        self._capacity = check_integer("capacity", capacity, 1, 10**7)
        self._similarity = check_number("similarity", similarity, "[-1, 1]")
        self._nearest = None if nearest is None else check_integer("nearest", nearest, 1)
        if not (embedder is None or isinstance(embedder, str) or callable(embedder)):
            raise TypeError(f"embedder must be a name, a function or None, got {embedder!r}")
        self._embedder_name = "a function" if callable(embedder) else embedder
        self._embedder = embedder_named(embedder) if isinstance(embedder, str) else embedder
        self._lengths = np.zeros(self._capacity, np.int32)
        self._embeddings = np.zeros((0, self._capacity), np.float32)  # a column per request
        self._sorted: NDArray[np.int32] | None = None
        self._learnt = self._truncated = 0

    def __len__(self) -> int:
        return min(self._learnt, self._capacity)

    def embed(self, prompt: Prompt) -> NDArray[np.float32] | None:
        """A unit vector, which the other methods take in place of the text. Any thread may call."""
        if prompt is None or self._embedder is None:
            return None
        vector = np.asarray(
            self._embedder(prompt) if isinstance(prompt, str) else prompt, np.float32
        )
        width = len(self._embeddings) or vector.size or 1
        if vector.shape != (width,) or not np.isfinite(norm := np.linalg.norm(vector)):
            raise ValueError(
                f"an embedding must be {width} finite numbers, got shape {vector.shape}"
            )
        return vector / (norm or np.float32(1))

    def predict(self, prompt: Prompt = None, *, longer_than: int = 0) -> NDArray[np.float64]:
        """Up to 128 equally likely lengths, in rising order; none if no answer was that long."""
        if not self._learnt:
            return np.array([FIRST_GUESS] if longer_than < FIRST_GUESS else [], float)
        lengths = self._similar(self.embed(prompt))
        if lengths is None or lengths[-1] <= longer_than:
            if self._sorted is None:
                self._sorted = np.sort(self._lengths[: len(self)])
            lengths = self._sorted
        longer = lengths[lengths.searchsorted(np.int32(longer_than), "right") :]
        taken = min(len(longer), SAMPLES)
        return longer[np.arange(1, 2 * taken, 2) * len(longer) // max(1, 2 * taken)].astype(float)

    def learn(self, prompt: Prompt, output_tokens: int, *, truncated: bool = False) -> None:
        """Records a finished request.

        Args:
            truncated: A limit cut the answer short. It then counts as one of the longer ones.
        """
        length = check_integer("output_tokens", output_tokens, 0, MAX_TOKENS)
        vector, place = self.embed(prompt), self._learnt % self._capacity
        if truncated and self._learnt and len(longer := self.predict(vector, longer_than=length)):
            # All in turn: always the median would grow into a spike. 37 is coprime with most sizes.
            length = int(longer[(len(longer) // 2 + 37 * self._truncated) % len(longer)])
            self._truncated += 1
        if vector is not None and not len(self._embeddings):
            self._embeddings = np.zeros((len(vector), self._capacity), np.float32)
        self._embeddings[:, place] = 0 if vector is None else vector
        self._lengths[place], self._sorted = length, None
        self._learnt += 1

    def save(self, path: str | Path) -> None:
        oldest_first = np.arange(self._learnt - len(self), self._learnt) % self._capacity
        details = {
            "embedder": self._embedder_name,
            "capacity": self._capacity,
            "similarity": self._similarity,
            "nearest": self._nearest,
        }
        arrays = {
            "lengths": self._lengths[oldest_first],
            "embeddings": self._embeddings.T[oldest_first],
        }
        save_state(path, _KIND, _FORMAT_VERSION, details, arrays)

    @classmethod
    def load(cls, path: str | Path, *, embedder: str | Embedder | None = "hashed") -> Self:
        """`embedder` must be the one with which the history was made."""
        details, arrays = load_state(path, _KIND, _FORMAT_VERSION)
        if details["embedder"] != (name := "a function" if callable(embedder) else embedder):
            raise ValueError(f"{path} was made with the embedder {details['embedder']}, not {name}")
        predictor = cls(embedder, **{k: details[k] for k in ("capacity", "similarity", "nearest")})
        count, width = arrays["embeddings"].shape
        predictor._embeddings = np.zeros((width, predictor._capacity), np.float32)
        predictor._embeddings[:, :count] = arrays["embeddings"].T
        predictor._lengths[:count], predictor._learnt = arrays["lengths"], count
        return predictor

    def _similar(self, vector: NDArray[np.float32] | None) -> NDArray[np.int32] | None:
        if vector is None or not len(self._embeddings):
            return None
        # Not BLAS, whose threads would have to be woken, and would then spin beside the engine's.
        cosines = np.einsum("f,fr->r", vector, self._embeddings[:, : len(self)])
        chosen = np.flatnonzero(cosines >= self._similarity)
        if len(chosen) < _ENOUGH_NEIGHBORS:
            if self._nearest is None or self._nearest >= len(self):
                return None
            chosen = np.argpartition(cosines, -self._nearest)[-self._nearest :]
        return np.sort(self._lengths[chosen])
