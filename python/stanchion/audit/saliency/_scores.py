"""How far descriptions move, against how far they move by chance."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import scipy
from numpy.typing import ArrayLike

from stanchion._arrays import Floats, as_finite
from stanchion.audit.saliency import _defaults
from stanchion.common.extras import require_extra
from stanchion.common.statistics import Estimate

Embedder = Callable[[list[str]], ArrayLike]

_ROUNDING = 1e-6


@dataclass(frozen=True)
class Score:
    """The differences have Welch's intervals. They are None without a floor or a control."""

    shift: float
    noise_floor: float | None  # the shift of a second sample of the original's descriptions
    control: float | None  # the shift when as much background is removed
    above_floor: Estimate | None
    above_control: Estimate | None
    # "clear", "within noise", "within control", "no floor" or "no control" (or too few texts)
    verdict: str


def shift(original: ArrayLike, edited: ArrayLike) -> float:
    """One less the mean cosine between two sets of embeddings, each of shape (texts, width).

    >>> round(shift([[1, 0], [0.6, 0.8]], [[0, 1], [0.6, 0.8]]), 9)
    0.4
    """
    return float(_shifts(_units("original", original), _units("edited", edited)).mean())


def from_descriptions(
    original: Sequence[str],
    edited: Mapping[str, Sequence[str]],
    *,
    repeat: Sequence[str] | None = None,
    controls: Mapping[str, Sequence[str]] | None = None,
    embedder: str | Path | Embedder = _defaults.EMBEDDER,
) -> dict[str, Score]:
    """Each object's score, from descriptions that you already have.

    Args:
        edited: By object, the descriptions of the image without it.
        repeat: More descriptions of the original, for the noise floor.
        controls: By object, descriptions of the image without a patch of background.
        embedder: A sentence model, or a function from texts to their vectors.
    """
    embed = embedder_of(embedder)

    def units(name: str, texts: Sequence[str]) -> Floats:
        if isinstance(texts, str) or not len(texts) or not all(isinstance(t, str) for t in texts):
            raise ValueError(f"{name} must be a list of one or more texts")
        if len(vectors := _units("embeddings", embed(list(texts)))) != len(texts):
            raise ValueError(f"embedder must give {len(texts)} vectors, got {len(vectors)}")
        return vectors

    first, scores = units("original", original), {}
    floor = None if repeat is None else _shifts(first, units("repeat", repeat))
    for name, texts in edited.items():
        own, other = _shifts(first, units(f"edited[{name!r}]", texts)), (controls or {}).get(name)
        control = None if other is None else _shifts(first, units(f"controls[{name!r}]", other))
        scores[name] = _score(own, floor, control)
    return scores


def embedder_of(embedder: str | Path | Embedder, device: str | None = None) -> Embedder:
    if callable(embedder):
        return embedder
    require_extra("models")
    from stanchion.common.lm.embedder import SentenceModel

    return SentenceModel(embedder, device=device)


def _units(name: str, vectors: ArrayLike) -> Floats:
    array = as_finite(name, vectors)
    if array.ndim != 2 or not array.size or not array.any(1).all():
        raise ValueError(f"{name} must be rows of non-zero vectors, got shape {array.shape}")
    units: Floats = array / np.linalg.norm(array, axis=1, keepdims=True)
    return units


def _shifts(original: Floats, others: Floats) -> Floats:
    if original.shape[1] != others.shape[1]:
        raise ValueError(f"vectors must be of one width, got {original.shape}, {others.shape}")
    shifts: Floats = 1 - others @ original.mean(0)
    return shifts


def _score(own: Floats, floor: Floats | None, control: Floats | None) -> Score:
    noise, patch = (None if each is None else _excess(own, each) for each in (floor, control))
    verdict = "clear"
    for name, lack, excess in (("control", "control", patch), ("noise", "floor", noise)):
        if excess is None or np.isnan(excess.low):
            verdict = f"no {lack}"
        elif excess.low <= _ROUNDING:
            verdict = f"within {name}"
    floor_mean, control_mean = (None if e is None else float(e.mean()) for e in (floor, control))
    return Score(float(own.mean()), floor_mean, control_mean, noise, patch, verdict)


def _excess(own: Floats, other: Floats) -> Estimate:
    gap = float(own.mean() - other.mean())
    if min(len(own), len(other)) < 2:
        return Estimate(gap, np.nan, np.nan)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of equal texts
        low, high = scipy.stats.ttest_ind(own, other, equal_var=False).confidence_interval()
    return Estimate(gap, float(low), float(high))
