"""Scores from token states alone."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from stanchion import ops
from stanchion._arrays import (
    HOST,
    Array,
    FloatArray,
    Floats,
    Placement,
    as_doubles,
    checked_clouds,
    library_of,
)
from stanchion._options import check_integer, check_number

DIMENSIONS = 128
MAX_SAMPLES = 256
_PROJECTION_SEED = 2023
_EPSILON = 1e-6  # added to the squared bandwidth
_ALPHA = 1e-6  # added to the similarity matrix's diagonal
_POWER = 0.1


@dataclass(frozen=True, eq=False)
class Scores:
    """The spread of K answers. Higher means less trustworthy.

    Attributes:
        avg_wd: The mean W2 distance between two answers.
        eigen_wd: The spectral complexity of the distances, at most K^9.5. Compare its logarithm.
        distances: The (K, K) matrix of W2 distances.
    """

    avg_wd: float
    eigen_wd: float
    distances: Floats


def score_states(
    clouds: Iterable[Array], *, dimensions: int | None = DIMENSIONS, tol: float = 0.003
) -> Scores:
    """AvgWD and EigenWD of sampled answers, given their tokens' hidden states. Needs no torch.

    Args:
        clouds: One (tokens, width) array or tensor per answer, without prompt, end or padding.
        dimensions: Wider states are randomly projected to this width. None keeps them whole.
        tol: For EigenWD, distances below `tol` times the RMS norm of a token count as 0. Two
            readings of one answer differ by rounding noise, which must not set the bandwidth.
            The norm is capped at ten times the spread within an answer.

    Example:
        >>> scores = score_states([[[0, 0], [2, 0]], [[0, 0], [1, 0], [2, 0]], [[1, 3]]])
        >>> round(scores.avg_wd, 4), round(scores.eigen_wd)
        (2.2829, 8000)
    """
    tol = check_number("tol", tol, "[0, inf)")
    clouds = list(clouds)
    work = Placement.of("clouds", clouds).gpu_or_host
    arrays = checked_clouds("clouds", clouds, work)
    if len(arrays) < 2:
        raise ValueError(f"clouds must hold at least two answers, got {len(arrays)}")
    width = arrays[0].shape[1]
    if dimensions is not None and width > check_integer("dimensions", dimensions, 1):
        matrix = projection(width, dimensions)
        if work.is_gpu:  # where a product in float32 may be made in TF32
            matrix, arrays = work.place(matrix), [as_doubles(cloud) for cloud in arrays]
        else:
            matrix = matrix.astype(arrays[0].dtype)
        with np.errstate(invalid="ignore"):  # the kernel names a cloud that is not finite
            arrays = [cloud @ matrix for cloud in arrays]
    distances = HOST.place(ops.wasserstein_matrix(arrays)).astype(np.float64)
    denoised = np.where(distances < tol * _token_size(arrays), 0, distances)
    return Scores(mean_over_pairs(distances), eigen_wd(denoised), distances)


def _token_size(clouds: list[Array]) -> float:
    """The RMS norm, unless the answers' own spread shows it to be mostly a common offset."""
    library, clouds = library_of(clouds[0]), [as_doubles(cloud) for cloud in clouds]
    norm = float((library.concatenate(clouds) ** 2).sum(1).mean()) ** 0.5
    variances = [((cloud - cloud.mean(0)) ** 2).sum(1).mean() for cloud in clouds]
    spread = float(library.stack(variances).max()) ** 0.5
    return float(min(norm, 10 * spread) if spread else norm)


@lru_cache(maxsize=4)
def projection(width: int, dimensions: int) -> Floats:
    """The random projection of the paper's code."""
    rng = np.random.default_rng(_PROJECTION_SEED)
    return rng.standard_normal((width, dimensions)) / float(np.sqrt(dimensions))


def mean_over_pairs(matrix: Floats) -> float:
    return float(matrix[np.triu_indices_from(matrix, 1)].mean())


def eigen_wd(distances: Floats) -> float:
    positive = distances[distances > 0]
    bandwidth = np.median(positive) if positive.size else 1.0
    similarity = np.exp(-(distances**2) / (2 * (bandwidth**2 + _EPSILON)))
    # The matrix can be indefinite, and its singular values are its eigenvalues' magnitudes.
    singular = np.abs(np.linalg.eigvalsh(similarity) + _ALPHA)
    return float((singular**_POWER).sum() ** (1 / _POWER) / np.linalg.norm(singular))


def eigen_score(last_states: FloatArray) -> float:
    """The baseline of Chen et al. (2024), from one state per answer."""
    states = last_states.astype(np.float64)
    states -= states.mean(axis=1, keepdims=True)
    # einsum, since waking BLAS's threads between two torch calls slows both.
    eigenvalues = np.linalg.eigvalsh(np.einsum("ik,jk->ij", states, states))
    return float(np.log(eigenvalues.clip(min=0) + 0.001).mean())
