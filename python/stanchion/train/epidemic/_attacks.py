"""What simulated faulty nodes send. They see the honest models of each pull, and tailor a reply."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from stanchion.train.epidemic._rules import Matrix, Peers

Attack = Literal["sign_flip", "foe", "alie", "dissensus"]

ALIE_FACTORS = (0.5, 1.0, 1.5, 2.0, 3.0, 5.0, 10.0)


@np.errstate(over="ignore", invalid="ignore")  # a weak rule lets the models grow without bound
def combine_under_attack(
    attack: Attack, rows: Matrix, drawn: Peers, combine: Callable[[Matrix, Peers], Matrix]
) -> Matrix:
    """The honest nodes' new models.

    The first half of `rows` holds their models, and the second half is overwritten with what each
    is sent. The peers in `drawn` that are not among them are faulty.
    """
    honest = len(drawn)
    models, forged = rows[:honest], rows[honest:]
    is_faulty = drawn >= honest
    peers = np.where(is_faulty, honest + np.arange(honest)[:, None], drawn)
    seen = [np.r_[index, near[near < honest]] for index, near in enumerate(drawn)]
    means = np.array([models[group].mean(0) for group in seen])

    def deliver() -> Matrix:
        np.nan_to_num(forged, copy=False)  # infinity would give the liar away
        return combine(rows, peers)

    if attack == "dissensus":  # cancels what the honest peers pull the plain mean by
        liars = is_faulty.sum(1, keepdims=True)
        forged[:] = models - (means - models) * (drawn.shape[1] + 1 - liars) / np.maximum(liars, 1)
    elif attack != "alie":
        forged[:] = means * (-1 if attack == "sign_flip" else -2)
    else:
        spreads = np.array([models[group].std(0, ddof=int(len(group) > 1)) for group in seen])
        results, harms = np.empty_like(means), np.full(honest, -1.0)
        for factor in ALIE_FACTORS:  # each node gets the one that moves it farthest
            forged[:] = means + factor * spreads
            candidates = deliver()
            distances = np.nan_to_num(np.linalg.norm(candidates - means, axis=1))
            is_worse = distances > harms
            results[is_worse], harms[is_worse] = candidates[is_worse], distances[is_worse]
        return results
    return deliver()
