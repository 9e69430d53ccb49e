"""Prompts with the lengths of their answers, and traces that are drawn from them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stanchion.common.files.tables import read_table
from stanchion.experiments._outcome import Setup
from stanchion.serve.scheduling import LengthPredictor, Trace

SOURCES = ("alpaca_eval", "hello_summary", "hello_write")  # chat, summaries and long writing
_FIELDS = ("source", "prompt", "input_tokens", "output_tokens")
_LONGEST_ANSWER = 4096


class _FrozenHistory(LengthPredictor):
    """A trace repeats its prompts, so a predictor that went on learning would know the answers."""

    def learn(self, *_: Any, **__: Any) -> None:
        pass


@dataclass(frozen=True)
class Pool:
    sources: NDArray[np.str_]
    inputs: NDArray[np.int64]
    outputs: NDArray[np.int64]
    prompts: list[str]
    embeddings: NDArray[np.float32]
    seconds_per_embedding: float

    def halves(self, seed: int, sources: Sequence[str] = SOURCES) -> tuple[Any, Any]:
        """The rows of the history, and those that are served."""
        rng = np.random.default_rng(seed)
        rows = [rng.permutation(np.flatnonzero(self.sources == source)) for source in sources]
        return np.concatenate([r[::2] for r in rows]), np.concatenate([r[1::2] for r in rows])

    def predictor(self, history: Any, *, by_meaning: bool, **options: Any) -> LengthPredictor:
        """It is told each prompt's embedding, or else its text."""
        predictor = _FrozenHistory(capacity=len(history), **options)
        for row in np.random.default_rng(0).permutation(history).tolist():
            LengthPredictor.learn(
                predictor, self.told(predictor, row, by_meaning), self.outputs[row]
            )
        return predictor

    def told(self, predictor: LengthPredictor, row: int, by_meaning: bool) -> Any:
        prompt = self.embeddings[row] if by_meaning else self.prompts[row]
        return predictor.features(prompt, input_tokens=int(self.inputs[row]))

    def trace(
        self, served: Any, count: int, gap_variation: float, seed: int, *, by_meaning: bool
    ) -> Trace:
        """Equal shares of the sources. Gaps that vary by 1 times their mean are Poisson's."""
        rng = np.random.default_rng([seed, 1])
        _, kinds, sizes = np.unique(self.sources[served], return_inverse=True, return_counts=True)
        rows = rng.choice(served, count, p=1 / sizes[kinds] / len(sizes))
        arrivals = rng.gamma(gap_variation**-2, size=count).cumsum()
        prompts = [self.embeddings[k] if by_meaning else self.prompts[k] for k in rows]
        return Trace(arrivals, self.inputs[rows], self.outputs[rows], prompts=prompts)


def load(setup: Setup) -> Pool:
    rows = (fields for _, fields in read_table(setup.find("prompts_lengths"), _FIELDS))
    return _pool([[row[f] for f in _FIELDS] for row in rows if row["source"] in SOURCES], "minilm")


def make_up() -> Pool:
    rng = np.random.default_rng(0)
    kinds = [
        ("Tell me about", 30, 450),
        ("Summarise report", 5000, 600),
        ("Write a tale of", 130, 900),
    ]
    rows = [
        [source, f"{words} {k}", *np.ceil(rng.lognormal(np.log(sizes), 0.5))]
        for source, (words, *sizes) in zip(SOURCES, kinds, strict=True)
        for k in range(100)
    ]
    return _pool(rows, "hashed")


def _pool(rows: list[list[Any]], embedder: str) -> Pool:
    sources, prompts, inputs, outputs = zip(*rows, strict=True)
    embed = LengthPredictor(embedder).embed
    started = time.perf_counter()
    embeddings = np.array([embed(prompt) for prompt in prompts])
    seconds = (time.perf_counter() - started) / len(rows)
    lengths = np.minimum(np.array(outputs, np.int64), _LONGEST_ANSWER)
    return Pool(
        np.array(sources), np.array(inputs, np.int64), lengths, [*prompts], embeddings, seconds
    )
