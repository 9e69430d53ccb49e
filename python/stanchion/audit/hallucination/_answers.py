"""Answers as clouds of token states, and the signals that compare them."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np

from stanchion import _cpu, ops
from stanchion._arrays import HOST, Array, FloatArray, library_of
from stanchion.audit.hallucination import _scores
from stanchion.audit.hallucination._questions import require_two
from stanchion.audit.hallucination._results import Word

Tokens = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Answer:
    """An empty answer has no text and no tokens."""

    text: str
    tokens: Tokens
    cloud: FloatArray  # projected, one row per token
    last_state: FloatArray  # not projected
    resident: Array = None  # the cloud as a tensor, if it was made on a GPU
    truncated: bool = False
    surprisal: float | None = None  # the mean per token, if the model drew the answer itself


def merge_equal(
    samples: Sequence[Answer], response: Answer | None
) -> tuple[list[Answer], Answer | None]:
    """Gives answers with one text one cloud: that of the samples' commonest tokens for it.

    A model can spell a text with different tokens, whose states lie far apart.
    """
    counts = Counter(sample.tokens for sample in samples)
    commonest: dict[str, Answer] = {}
    for sample in sorted(samples, key=lambda sample: -counts[sample.tokens]):
        commonest.setdefault(sample.text, sample)

    def merged(answer: Answer) -> Answer:
        twin = commonest.get(answer.text, answer)
        return replace(twin, truncated=answer.truncated, surprisal=answer.surprisal)

    return [merged(sample) for sample in samples], response and merged(response)


def transport(rows: Sequence[tuple[Sequence[Answer], Answer | None]]) -> list[FloatArray]:
    """For each row of samples and a response, the distances between its distinct answers."""
    groups = [
        [a.cloud if a.resident is None else a.resident for a in _distinct(*row).values()]
        for row in rows
    ]
    if not (matrices := ops.wasserstein_matrices([clouds for clouds in groups if clouds])):
        return [np.zeros((0, 0)) for _ in groups]
    # Together, so that a GPU is awaited once.
    entries = HOST.place(library_of(matrices[0]).concatenate([each.ravel() for each in matrices]))
    sizes = np.array([*map(len, groups)])
    parts = np.split(entries, np.cumsum(sizes**2)[:-1])
    return [part.reshape(size, size) for part, size in zip(parts, sizes, strict=True)]


def _distinct(samples: Sequence[Answer], response: Answer | None) -> dict[Tokens, Answer]:
    """Equal answers share one cloud, so they are exactly 0 apart and are transported once."""
    answers = [*samples, response] if response is not None else samples
    return {answer.tokens: answer for answer in reversed(answers) if answer.tokens}


def compare(
    samples: Sequence[Answer], response: Answer | None, matrix: FloatArray
) -> tuple[Answer, dict[str, Any]]:
    """The response, by default the most central sample, and the signals from the states."""
    usable = [sample for sample in samples if sample.tokens]
    require_two(len(usable), len(samples))
    number = {tokens: k for k, tokens in enumerate(_distinct(samples, response))}
    order = [number[sample.tokens] for sample in usable]
    to_samples = matrix.astype(np.float64)[:, order]
    distances = to_samples[order]
    if response is None:
        response = usable[distances.sum(axis=1).argmin()]
    surprisals = [sample.surprisal for sample in usable if sample.surprisal is not None]
    return response, {
        "avg_wd": _scores.mean_over_pairs(distances),
        "eigen_wd": _scores.eigen_wd(distances),
        "response_wd": float(to_samples[number[response.tokens]].mean())
        if response.tokens
        else None,
        "eigen_score": _scores.eigen_score(np.stack([sample.last_state for sample in usable])),
        "token_entropy": fmean(surprisals) if surprisals else None,
    }


def disputed_words(
    response: Answer, spans: Sequence[tuple[int, int]], samples: Sequence[Answer], unit: float
) -> tuple[Word, ...]:
    """How far each word of the response must travel, on average, to reach a sample.

    Args:
        spans: Where each of the response's tokens lies in its text.
        unit: The distance between unrelated tokens, which counts as complete disagreement.
    """
    if not response.tokens:
        return ()
    usable = [sample for sample in samples if sample.tokens]
    by_token = np.mean([np.minimum(_travel(response, s) / unit, 1) for s in usable], axis=0)
    by_character = np.zeros(len(response.text))
    for (start, end), value in zip(spans, by_token, strict=True):
        by_character[start:end] = np.maximum(by_character[start:end], value)
    words = []
    for match in re.finditer(r"\S+", response.text):
        places = range(*match.span())
        # A full stop that the samples lack says nothing about the word before it.
        letters = [place for place in places if response.text[place].isalnum()] or list(places)
        words.append(Word(match[0], round(float(by_character[letters].max()), 3)))
    return tuple(words)


def _travel(response: Answer, sample: Answer) -> FloatArray:
    """Each token's distance to the nearest of the tokens that the optimal plan sends it to.

    The nearest, since a longer sample takes some mass from every token, however well it agrees.
    """
    if sample.tokens == response.tokens:
        return np.zeros(len(response.tokens))
    sources, targets, _ = _cpu.wasserstein_plan(response.cloud, sample.cloud, 2)
    lengths = np.linalg.norm(response.cloud[sources] - sample.cloud[targets], axis=1)
    nearest = np.full(len(response.tokens), np.inf)
    np.minimum.at(nearest, sources, lengths)
    return nearest
