"""How nearly one orthogonal map relates two models, and how many pairs it takes to find it."""

import math
from dataclasses import dataclass

import numpy as np

from stanchion.common.statistics import Estimate, mean_of_runs
from stanchion.serve.embeddings._maps import Fitter, Recipe
from stanchion.serve.embeddings._pairs import Pairs

_SINGULAR = 1e-6  # a lower ratio of eigenvalues is float32's rounding


@dataclass(frozen=True)
class Rigidity:
    """Of plain Procrustes on held-out pairs, whichever map was chosen.

    Attributes:
        cosine: Between a mapped new embedding and the old one. 1 is perfectly rigid.
        squared_error: Their mean squared distance.
        noise: ε², the part of that which more pairs would not remove.
        linear_gain: What a free linear map adds to the cosine.
        eigenvalues: The least and the greatest of the new embeddings' second moment.
    """

    cosine: Estimate
    squared_error: float
    noise: float
    linear_gain: float
    eigenvalues: tuple[float, float]
    held_out: int


@dataclass(frozen=True)
class PairsNeeded:
    """`estimate` is of first order. `bound` is None for unequal widths or singular embeddings."""

    estimate: int
    bound: int | None


def measure_rigidity(pairs: Pairs, fitter: Fitter) -> Rigidity:
    """`fitter` has the training moments, not centred."""
    training, count = pairs.training_moments, pairs.held_out
    new, old = pairs.new[:count], pairs.old[:count]
    rigid, free = (
        np.einsum("ij,ij->i", fitted(new), old, dtype=np.float64)
        for fitted in (fitter.fit(Recipe()), fitter.free_map())
    )
    error = max(0.0, float(2 - 2 * rigid.mean()))
    noise = error / (1 + (min(training.xy.shape) - 1) / (2 * training.count))
    least, greatest = np.linalg.eigvalsh(pairs.moments.xx / pairs.moments.count)[[0, -1]]
    groups = np.unique(pairs.hashes[:count] >> 32, return_inverse=True)[1]
    cosine = mean_of_runs(np.bincount(groups, rigid) / np.bincount(groups))
    spectrum = max(0.0, float(least)), float(greatest)
    return Rigidity(cosine, error, noise, float(np.mean(free - rigid)), spectrum, count)


def count_pairs(
    rigidity: Rigidity, widths: tuple[int, int], excess: float, confidence: float
) -> PairsNeeded:
    width, (least, greatest) = min(widths), rigidity.eigenvalues
    estimate = max(width, math.ceil(rigidity.noise * (width - 1) / (2 * excess)))
    if widths[0] != widths[1] or least < _SINGULAR * greatest:
        return PairsNeeded(estimate, None)
    tail = 1 + math.sqrt(-2 * greatest * math.log1p(-confidence) / width)
    bound = math.ceil(4 * rigidity.noise * (tail / least) ** 2 / excess)
    return PairsNeeded(estimate, max(width, bound))
