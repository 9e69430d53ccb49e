"""Over many scenes: what an observer's importances follow, and how far two observers agree."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stanchion._arrays import Floats, as_finite
from stanchion._options import check_integer
from stanchion.common.statistics import (
    Estimate,
    percentile_interval,
    ratio_by_group,
    resampled_counts,
)

_CELLS_AT_ONCE = 2**21


@dataclass(frozen=True)
class Agreement:
    """Means over scenes of two or more objects, with bootstrap intervals."""

    top_1: Estimate  # the same most important object; a tie counts as its chance of agreeing
    tau: Estimate  # Kendall's τ-b, over the scenes that are not `constant`
    scenes: int
    single: int  # scenes of one object, which are left out
    tied: int  # scenes in which either observer has several most important objects
    constant: int  # scenes in which either gives all objects one score


def agreement(
    importance: ArrayLike, reference: ArrayLike, scenes: Sequence[Any], *, seed: int = 0
) -> Agreement:
    """Each argument has a value for each object. Larger is more important: negate similarities."""
    from scipy import stats  # slow to load, and every command loads this module

    owners = _owners(scenes)
    both = np.array(
        [
            as_finite(n, v, owners.shape)
            for n, v in (("importance", importance), ("reference", reference))
        ]
    )
    parts = np.split(both[:, owners.argsort()], np.bincount(owners).cumsum()[:-1], axis=1)
    if not (used := [part for part in parts if part.shape[1] > 1]):
        raise ValueError("a scene must have at least two objects")
    tops = [part == part.max(1, keepdims=True) for part in used]
    hits = [top.all(0).sum() / top.sum(1).prod() for top in tops]
    is_varied = np.array([np.ptp(part, axis=1).all() for part in used])
    taus = [
        stats.kendalltau(*p).statistic if ok else 0 for p, ok in zip(used, is_varied, strict=True)
    ]
    numbers = np.arange(len(used))
    return Agreement(
        top_1=ratio_by_group(hits, np.ones(len(used)), numbers, seed=seed),
        tau=ratio_by_group(taus, is_varied, numbers, seed=seed, is_share=False),
        scenes=len(used),
        single=len(parts) - len(used),
        tied=sum(bool((top.sum(1) > 1).any()) for top in tops),
        constant=int((~is_varied).sum()),
    )


def biases(
    importance: ArrayLike,
    scenes: Sequence[Any],
    *,
    area: ArrayLike | None = None,
    distance: ArrayLike | None = None,
    saliency: ArrayLike | None = None,
    is_person: ArrayLike | None = None,
    reference: ArrayLike | None = None,
    resamples: int = 1000,
    seed: int = 0,
) -> dict[str, Estimate]:
    """The "size", "center", "saliency" and "person" biases, as far as their attributes are given.

    Each is a correlation with importance over all objects, with a bootstrap over scenes. With the
    importances of a `reference`, such as people, it is the difference from the reference's bias.
    """
    owners = _owners(scenes)
    given = {"size": area, "center": distance, "saliency": saliency, "person": is_person}
    attributes = {
        bias: as_finite(f"the attribute of {bias}", values, owners.shape)
        * (-1) ** (bias == "center")
        for bias, values in given.items()
        if values is not None
    }
    if not attributes:
        raise ValueError("one of area, distance, saliency and is_person must be given")
    observers = [as_finite("importance", importance, owners.shape)]
    observers += [] if reference is None else [as_finite("reference", reference, owners.shape)]
    check_integer("resamples", resamples, 0)
    counts, found = np.array([*resampled_counts(owners.max() + 1, seed, resamples)]), []
    for part in np.array_split(
        counts, min(len(counts), 1 + len(counts) * len(owners) // _CELLS_AT_ONCE)
    ):
        found.append([_bias(bias, a, observers, part[:, owners]) for bias, a in attributes.items()])
    return {
        bias: percentile_interval(values[0], values[1:])
        for bias, values in zip(attributes, np.hstack(found), strict=True)
    }


def _owners(scenes: Sequence[Any]) -> np.ndarray:
    if np.ndim(scenes) != 1 or not len(scenes):
        raise ValueError("scenes must name each object's scene")
    return np.unique(np.asarray(scenes), return_inverse=True)[1]


def _bias(bias: str, attribute: Floats, observers: list[Floats], weights: Floats) -> Floats:
    """For each row of weights, which say how often each object was drawn."""
    scale: Callable[[Floats, Floats], Floats] = (
        (lambda v, _: v[None]) if bias == "person" else _ranks
    )

    def standard(values: Floats) -> Floats:
        scaled = scale(values, weights)
        centred = scaled - (scaled * weights).sum(1, keepdims=True) / weights.sum(1, keepdims=True)
        norms = np.sqrt((weights * centred**2).sum(1, keepdims=True))
        return np.asarray(centred / np.where(norms > 1e-12 * np.abs(scaled).max(), norms, np.nan))

    weighted = weights * standard(attribute)
    own, *other = [(weighted * standard(values)).sum(1) for values in observers]
    return np.asarray(own - sum(other))


def _ranks(values: Floats, weights: Floats) -> Floats:
    _, places, sizes = np.unique(values, return_inverse=True, return_counts=True)
    totals = np.add.reduceat(weights[:, places.argsort()], sizes.cumsum() - sizes, axis=1)
    return np.asarray((totals.cumsum(1) - totals / 2)[:, places])
