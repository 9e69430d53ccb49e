"""How long an answer may be, from the answers to earlier requests."""

import math
from pathlib import Path
from string import ascii_lowercase
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stanchion._options import check_choice, check_integer, check_number
from stanchion.common.files.stored import load_state, save_state
from stanchion.serve.scheduling._embedders import Embedder, embedder_named, hashed_words
from stanchion.serve.scheduling._regression import FIRST_GUESS, Regression, Terms, terms_of

CAPACITY, SAMPLES = 10_000, 128
MAX_TOKENS = 2**31 - 1
KIND, FORMAT_VERSION = "length history", 2
_ENOUGH_NEIGHBORS = 10
_FEWEST_ALIKE, _MOST_ALIKE = 30, 512


class Features(NamedTuple):
    """All that is kept of an open request."""

    embedding: NDArray[np.float32] | None
    terms: Terms | None


Prompt = str | ArrayLike | Features | None  # text, its embedding, or nothing
Method = Literal["learned", "paper"]
Stored = tuple[dict[str, Any], dict[str, NDArray[Any]]]


class LengthPredictor:
    """Learns from the requests that finish. It keeps lengths, embeddings and weights, but no text.

    Keep one per served model. It is not safe to call from two threads at once.

    Args:
        embedder: "hashed" needs no model; "minilm", or the name of another encoder, runs one; a
            function maps text to a vector; None ignores prompts, and pools all lengths.
        method: For a request with under ten neighbours. "learned" asks a regression on its
            features, and "paper" takes the whole history.
        capacity: How many requests to remember.
        similarity: The least cosine of a neighbour.
        nearest: In place of either method, use this many of the nearest.
    """

    def __init__(
        self,
        embedder: str | Embedder | None = "hashed",
        *,
        method: Method = "learned",
        capacity: int = CAPACITY,
        similarity: float = 0.8,
        nearest: int | None = None,
    ) -> None:
        check_choice("method", method, Method)
        self._capacity = check_integer("capacity", capacity, 1, 10**7)
        self._similarity = check_number("similarity", similarity, "[-1, 1]")
        self._nearest = None if nearest is None else check_integer("nearest", nearest, 1)
        if not (embedder is None or isinstance(embedder, str) or callable(embedder)):
            raise TypeError(f"embedder must be a name, a function or None, got {embedder!r}")
        self._embedder_name = "a function" if callable(embedder) else embedder
        self._embedder = embedder_named(embedder) if isinstance(embedder, str) else embedder
        self._method = method if nearest is None and embedder is not None else "paper"
        self._forget()

    def _forget(self) -> None:
        self._lengths = np.zeros(self._capacity, np.int32)
        self._guesses = np.full(self._capacity, np.inf, np.float32)  # from before each was learnt
        self._embeddings = np.zeros((0, self._capacity), np.float32)  # a column per request
        self._sorted: NDArray[np.int32] | None = None
        self._regression, self._learnt, self._truncated = Regression(), 0, 0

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

    def features(
        self,
        prompt: Prompt,
        *,
        system: str | None = None,
        input_tokens: int | None = None,
        max_tokens: int | None = None,
    ) -> Features:
        """All that is known of a request, which the other methods take in place of its prompt."""
        if isinstance(prompt, Features):
            return prompt
        vector, text = self.embed(prompt), prompt if isinstance(prompt, str) else None
        if vector is None or self._method == "paper":
            return Features(vector, None)
        told = None if text is not None and self._embedder is hashed_words else vector
        return Features(vector, terms_of(text, told, system, input_tokens, max_tokens))

    def predict(self, prompt: Prompt = None, *, longer_than: int = 0) -> NDArray[np.float64]:
        """Up to 128 equally likely lengths, in rising order; none if no answer was that long."""
        vector, terms = self.features(prompt)
        if not self._learnt:
            guess = FIRST_GUESS if terms is None else math.expm1(self._regression.guess(terms))
            return np.array([round(guess)] if longer_than < round(guess) else [], float)
        # One template may ask for any length.
        lengths = None if terms and terms.asks_for_a_length else self._similar(vector)
        if terms and (lengths is None or lengths[-1] <= longer_than):
            lengths = self._guessed_alike(terms)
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
        (vector, terms), place = (known := self.features(prompt)), self._learnt % self._capacity
        if truncated and self._learnt and len(longer := self.predict(known, longer_than=length)):
            # All in turn: always the median would grow into a spike. 37 is coprime with most sizes.
            drawn = int(longer[(len(longer) // 2 + 37 * self._truncated) % len(longer)])
            # A shifted length may lie beyond all that was seen, and would feed on itself.
            length, self._truncated = (
                max(length, min(drawn, int(self._lengths.max()))),
                self._truncated + 1,
            )
        if vector is not None and not len(self._embeddings):
            self._embeddings = np.zeros((len(vector), self._capacity), np.float32)
        self._embeddings[:, place] = 0 if vector is None else vector
        self._guesses[place] = np.inf if terms is None else self._regression.guess(terms)
        if terms is not None:
            self._regression.learn(terms, length)
        self._lengths[place], self._sorted = length, None
        self._learnt += 1

    def save(self, path: str | Path) -> None:
        save_state(path, KIND, FORMAT_VERSION, *self._stored())

    @classmethod
    def load(
        cls,
        path: str | Path,
        *,
        embedder: str | Embedder | None = "hashed",
        model: str | None = None,
    ) -> Self:
        """`embedder` must be the one with which the history was made.

        Args:
            model: Of a gateway's file, whose history to take. By default the first one's.
        """
        details, arrays = load_state(path, KIND, FORMAT_VERSION)
        if details["embedder"] != (name := "a function" if callable(embedder) else embedder):
            raise ValueError(f"{path} was made with the embedder {details['embedder']}, not {name}")
        if model is not None and model not in details.get("models", ()):
            raise ValueError(f"{path} has no history of the model {model}")
        names = details.keys() & {"method", "capacity", "similarity", "nearest"}
        predictor = cls(embedder, **{k: details[k] for k in names})
        predictor._restore(arrays, 0 if model is None else details["models"].index(model))
        return predictor

    def _for_ranking(self, features: Features, generated: int) -> NDArray[np.float64]:
        """A regression's wide lower tail would send many requests ahead that are not short."""
        lengths = self.predict(features, longer_than=generated)
        return lengths[len(lengths) // 2 :][:1] if features.terms else lengths

    def _stored(self, number: int = 0) -> Stored:
        """A file may hold several histories, by their `number`."""
        oldest_first = np.arange(self._learnt - len(self), self._learnt) % self._capacity
        details = {
            "embedder": self._embedder_name,
            "method": self._method,
            "capacity": self._capacity,
            "similarity": self._similarity,
            "nearest": self._nearest,
        }
        arrays = vars(self._regression) | {
            "lengths": self._lengths[oldest_first],
            "guesses": self._guesses[oldest_first],
            "embeddings": self._embeddings.T[oldest_first],
        }
        return details, {f"{name}{number or ''}": array for name, array in arrays.items()}

    def _restore(self, arrays: dict[str, NDArray[Any]], number: int) -> None:
        own = {
            k.rstrip("0123456789"): v
            for k, v in arrays.items()
            if k.lstrip(ascii_lowercase) == f"{number or ''}"
        }
        count, width = own["embeddings"].shape
        self._embeddings = np.zeros((width, self._capacity), np.float32)
        self._embeddings[:, :count] = own["embeddings"].T
        self._lengths[:count], self._learnt = own["lengths"], count
        if "guesses" in own:  # which version 1 lacks
            self._guesses[:count] = own["guesses"]
            self._regression.weights[:], self._regression.variances[:] = (
                own["weights"],
                own["variances"],
            )

    def _guessed_alike(self, terms: Terms) -> NDArray[np.int32] | None:
        """The lengths of requests that had about this guess, each scaled by the rest of the gap."""
        gaps = self._regression.guess(terms) - self._guesses[: len(self)]
        known = int(np.isfinite(gaps).sum())
        if known < min(len(self), _FEWEST_ALIKE):
            return None
        count = min(known, max(_FEWEST_ALIKE, min(known // 4, _MOST_ALIKE)))
        chosen = np.argpartition(abs(gaps), count - 1)[:count]
        scaled = np.expm1(np.log1p(self._lengths[chosen]) + gaps[chosen])
        return np.sort(scaled.round().clip(1, MAX_TOKENS).astype(np.int32))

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
