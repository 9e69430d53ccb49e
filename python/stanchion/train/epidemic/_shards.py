"""Uneven shares of one labelled data set."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stanchion._options import check_integer, check_number


def dirichlet_shards(
    labels: ArrayLike, count: int, *, alpha: float = 1.0, seed: int = 0
) -> list[NDArray[np.intp]]:
    """The row numbers of `count` shards, none of them empty.

    Each class is divided by a draw from Dirichlet(alpha). The lower `alpha`, the fewer classes a
    shard sees.
    """
    classes = np.asarray(labels)
    if classes.ndim != 1:
        raise ValueError(f"labels must have shape (n,), got {classes.shape}")
    count = check_integer("count", count, 1, len(classes))
    concentration = np.full(count, check_number("alpha", alpha, "(0, inf)"))
    rng = np.random.default_rng(check_integer("seed", seed, 0))
    _, sizes = np.unique(classes, return_counts=True)
    owners = np.empty(len(classes), np.intp)
    owners[classes.argsort(kind="stable")] = np.concatenate(
        [rng.choice(count, size, p=rng.dirichlet(concentration)) for size in sizes]
    )
    owners[rng.choice(len(classes), count, replace=False)] = np.arange(count)
    return np.split(owners.argsort(kind="stable"), np.bincount(owners).cumsum()[:-1])
