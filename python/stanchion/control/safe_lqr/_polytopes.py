"""Samples of a Gaussian on polytopes, and their nearest points."""

from typing import Any

import numpy as np
from scipy import optimize

from stanchion._arrays import Floats
from stanchion.control.safe_lqr._normal import Truncated
from stanchion.control.safe_lqr._sets import Polytope, require

_PROPOSALS, _GIBBS_SWEEPS = (16, 64, 256, 1024), 8
_MARGIN = 1e-10  # in deviations, so that rounding leaves a nearest point inside


def sample(
    sets: Polytope, centres: Floats, std: Floats, states: Floats, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    """An action for each row; and the mean of other ones, which is unbiased for the true mean.

    Rows that plain rejection misses get proposals from a half-space that holds their polytope
    and touches it at its likeliest point. Both are exact. In a far corner, or in a sliver, they
    fail too, and Gibbs sampling takes over.
    """
    actions, means = np.empty_like(centres), np.empty_like(centres)

    def tried(rows: Any, noise: Floats) -> Any:
        """Gives the rows that still lack two accepted proposals."""
        points = centres[rows, :, None] + std[:, None] * noise
        is_inside = (sets.matrix[rows] @ points <= sets.bound[rows, :, None]).all(1)
        counts, firsts = is_inside.sum(1), (np.arange(len(rows)), is_inside.argmax(1))
        actions[rows], is_inside[firsts] = points[firsts[0], :, firsts[1]], False
        means[rows] = (points @ is_inside[..., None])[..., 0] / (counts - 1).clip(1)[:, None]
        return rows[counts < 2]

    waiting = tried(np.arange(len(centres)), rng.standard_normal((*centres.shape, _PROPOSALS[0])))
    if not len(waiting):
        return actions, means
    normals, depths = np.zeros_like(centres), np.zeros(len(centres))
    normals[waiting], depths[waiting] = _supports(sets, centres, std, states, waiting)
    for count in _PROPOSALS[1:]:
        noise, normal = (
            rng.standard_normal((len(waiting), len(std), count)),
            normals[waiting, :, None],
        )
        along = Truncated(depths[waiting, None], np.full((1, 1), np.inf)).sample(
            rng, (len(waiting), count)
        )
        waiting = tried(waiting, noise + normal * (along - (normal * noise).sum(1))[:, None])
        if not len(waiting):
            return actions, means
    rows = np.tile(waiting, 2)
    chains = _gibbs(
        Polytope(sets.matrix[rows], sets.bound[rows]), centres[rows], std, states[rows], rng
    )
    actions[waiting], means[waiting] = np.split(chains, 2)
    return actions, means


def _gibbs(
    sets: Polytope, centres: Floats, std: Floats, states: Floats, rng: np.random.Generator
) -> Floats:
    """From the likeliest point, along its corner's edges, where moves are nearly independent."""

    def slack(points: Floats) -> Floats:
        return np.asarray(sets.bound - (sets.matrix @ points[..., None])[..., 0])

    points, matrices = nearest(sets, centres, std, states), sets.matrix * std
    lengths = np.linalg.norm(matrices, axis=-1).clip(1e-150)
    closest = np.where(matrices.any(-1), slack(points) / lengths, np.inf).argsort(1)[:, : len(std)]
    faces = np.take_along_axis(matrices / lengths[..., None], closest[..., None], 1)
    edges = np.linalg.pinv(faces, 1e-8).mT
    edges /= np.linalg.norm(edges, axis=-1, keepdims=True).clip(1e-150)
    lines = np.hstack([edges, np.linalg.svd(faces)[2]]).swapaxes(0, 1)
    for line in [*lines] * _GIBBS_SWEEPS:
        rates, here = (matrices @ line[..., None])[..., 0], ((points - centres) / std * line).sum(1)
        with np.errstate(divide="ignore", invalid="ignore"):
            reach = slack(points).clip(0) / rates
        low = reach.max(1, where=rates < 0, initial=-np.inf)
        high = reach.min(1, where=rates > 0, initial=np.inf)
        moved = (
            points + std * line * (Truncated(here + low, here + high).sample(rng) - here)[:, None]
        )
        points = np.where(sets.contains(moved)[:, None], moved, points)
    return points


def nearest(sets: Polytope, centres: Floats, std: Floats, states: Floats) -> Floats:
    points, rows = centres.copy(), np.flatnonzero(~sets.contains(centres))
    if len(rows):
        normals, depths = _supports(sets, centres, std, states, rows, _MARGIN)
        points[rows] += std * normals * depths[:, None].clip(0)
        require(sets.contains(points), states, "has no interior")
    return points


def _supports(
    sets: Polytope, centres: Floats, std: Floats, states: Floats, rows: Any, margin: float = 0
) -> tuple[Floats, Floats]:
    """The unit normal and depth, in deviations, of the half-space at each nearest point.

    It is a non-negative sum of the constraints, and so holds the polytope even if it is inexact.
    """
    matrices = sets.matrix[rows]
    excess = (matrices @ centres[rows, :, None])[..., 0] - sets.bound[rows]
    lengths = np.linalg.norm(matrices * std, axis=-1)
    is_real = (lengths > 0) & (excess > -np.inf)
    lengths[~is_real] = np.inf
    inward, excess = -matrices * std / lengths[..., None], np.where(is_real, excess, 0) / lengths
    units = excess.max(1, keepdims=True).clip(1)
    excess += margin * units * is_real
    # The least-distance problem, as non-negative least squares (Lawson and Hanson).
    systems = np.concatenate([inward, (excess / units)[..., None]], -1).mT
    target = np.eye(len(std) + 1)[-1]
    weights, misses = map(np.array, zip(*(optimize.nnls(s, target) for s in systems), strict=True))
    require(misses > 1e-9, states[rows], "is empty or has no interior")
    normals, depths = (weights[:, None] @ inward)[:, 0], (weights * excess).sum(1)
    sizes = np.linalg.norm(normals, axis=1)
    is_inside = sizes == 0
    sizes[is_inside] = 1
    return normals / sizes[:, None], np.where(is_inside, -np.inf, depths / sizes)
