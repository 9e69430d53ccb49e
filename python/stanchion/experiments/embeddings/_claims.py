"""The abstract's claims, judged from the measurements."""

from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stanchion.common.statistics import mean_of_runs
from stanchion.experiments._outcome import Claim
from stanchion.experiments.embeddings._faces import NOTHING, PLAIN, RIDGE

_RIGID, _RECOVERY = 0.9, 0.998
_share = "{value:.1%} ({low:.1%} to {high:.1%})".format_map


def recoveries(folds: list[Any], method: str, *, same: bool) -> NDArray[np.float64]:
    """Of the models that saw the most people, by fold and by the number of pairs."""
    chosen = [_largest(rows, same) for rows in folds]
    return np.array(
        [
            np.mean([r["rank1"][method] for r in rows], 0) / np.mean([r["old_rank1"] for r in rows])
            for rows in chosen
        ]
    )


def cosines(folds: list[Any], *, same: bool) -> NDArray[np.float64]:
    """By fold, and by the number of people in training."""
    return np.array(
        [
            [
                np.mean(
                    [r["cosine"] for r in rows if (r["people"], r["is_same_family"]) == (n, same)]
                )
                for n in sorted({row["people"] for row in rows})
            ]
            for rows in folds
        ]
    )


def judge_claims(measurements: dict[str, Any]) -> list[Claim]:
    folds = measurements["folds"]
    within, across = (cosines(folds, same=same) for same in (True, False))
    rigidity, steps = mean_of_runs(within[:, -1]), [*map(mean_of_runs, np.diff(within).T)]
    kept, unadapted = (recoveries(folds, name, same=True)[:, -1] for name in (PLAIN, NOTHING))
    plain, ridge = (recoveries(folds, name, same=False)[:, -1] for name in (PLAIN, RIDGE))
    gain = mean_of_runs(ridge - plain)
    return [
        Claim.tested(
            "Angular-margin models of one family differ by a rotation",
            paper="strong rigidity",
            measured=f"on unseen people, the cosine is {rigidity.value:.2f} ({rigidity.low:.2f} "
            f"to {rigidity.high:.2f}), and {across[:, -1].mean():.2f} across families; {_RIGID} "
            "would count as strong",
            holds=rigidity.value >= _RIGID,
        ),
        Claim.tested(
            "Rigidity is not monotonic in the amount of data",
            paper="over three scales",
            measured="the cosine goes " + ", ".join(f"{value:.2f}" for value in within.mean(0)),
            holds=any(step.low > 0 for step in steps) and any(step.high < 0 for step in steps),
        ),
        Claim.tested(
            "An upgrade within a family keeps 99.8% of Rank-1",
            paper="on 1.6 million images",
            measured=f"{_share(asdict(mean_of_runs(kept)))}; unadapted, {unadapted.mean():.1%}",
            holds=bool(kept.mean() >= _RECOVERY),
        ),
        Claim.tested(
            "A light residual narrows the gap across families",
            paper="substantially",
            measured=f"a rotation keeps {plain.mean():.1%}, and a ridge residual adds "
            + _share(asdict(gain)),
            holds=gain.low > 0,
        ),
        Claim.not_testable(
            "A finite calibration set recovers the rotation",
            paper="a bound",
            reason="the paper's bound was not available; ours is checked in the tests",
        ),
    ]


def _largest(rows: list[Any], same: bool) -> list[Any]:
    most = max(row["people"] for row in rows)
    return [row for row in rows if (row["people"], row["is_same_family"]) == (most, same)]
