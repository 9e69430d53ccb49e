"""The abstract's claims, judged from the measurements."""

import math
from typing import Any

import numpy as np

from stanchion.experiments._outcome import Claim
from stanchion.experiments.editing._runs import ALPHA_EDIT, BATCH, ONE_BY_ONE, OURS, Point

_ROUNDING = 1e-3  # of the gap between two sets of weights
_FLAT = 0.1  # growth by a lower power of the number of edits counts as none


def judge_claims(measurements: dict[str, Any]) -> list[Claim]:
    curves, long_run = measurements["curves"], measurements["long_run"]
    ours, batch = curves[OURS][-1], curves[BATCH][-1]
    count, gap = ours["facts"], curves[OURS][0]["gap_to_batch"]

    def forgets(name: str) -> Claim:
        last = curves[name][-1]
        return Claim.tested(
            f"Sequential editing falls behind batch editing: {name}",
            measured=f"after {last['facts']:,} edits, {_summary(last)}; batch: {_summary(batch)}",
            holds=last["facts"] < count or last["efficacy"]["high"] < batch["efficacy"]["low"],
        )

    powers = {name: _power(curves[name]) for name in (OURS, ONE_BY_ONE, ALPHA_EDIT)}
    sizes, counts = np.array(long_run["ours"]), long_run["counts"]
    late = np.log(sizes[:, -1] / sizes[:, -3]) / math.log(counts[-1] / counts[-3])
    return [
        forgets(ONE_BY_ONE),
        forgets(ALPHA_EDIT),
        Claim.not_testable(
            "Batch editing supports tens of thousands of edits",
            reason=f"that needs a larger model; this one was given {count:,}",
        ),
        Claim.tested(
            "Batch-equivalent sequential editing closes the gap",
            measured=f"replayed weights are within {gap:.0e} of one call's; after {count:,} edits, "
            f"{_summary(ours)}",
            holds=gap < _ROUNDING and ours["efficacy"]["high"] >= batch["efficacy"]["value"],
        ),
        Claim.tested(
            "The perturbation keeps growing under existing methods",
            paper="linear or logarithmic growth",
            measured="over the last step, it grows as the number of edits to the power "
            f"{powers[ONE_BY_ONE]:.2f} ({ONE_BY_ONE}) and {powers[ALPHA_EDIT]:.2f} ({ALPHA_EDIT})",
            holds=min(powers[ONE_BY_ONE], powers[ALPHA_EDIT]) > _FLAT,
        ),
        Claim.tested(
            "The batch-equivalent perturbation does not grow: on the model",
            paper="time-invariant growth",
            measured=f"the power is {powers[OURS]:.2f} at {count:,} edits",
            holds=powers[OURS] <= _FLAT,
        ),
        Claim.tested(
            "The batch-equivalent perturbation does not grow: with far more edits than features",
            paper="time-invariant growth",
            measured=f"on made-up keys of {long_run['features']} features, the power is "
            f"{late.min():.2f} to {late.max():.2f} from {counts[-3]:,} to {counts[-1]:,} edits",
            holds=bool(late.max() <= _FLAT),
        ),
    ]


def _summary(point: Point) -> str:
    efficacy = "efficacy {value:.1%} ({low:.1%} to {high:.1%})".format(**point["efficacy"])
    return f"{efficacy} and perplexity {float(point['perplexity']):.3g}"


def _power(curve: list[Point]) -> float:
    if len(curve) < 2:  # it collapsed at once
        return math.inf
    before, last = curve[-2:]
    growth = float(last["perturbation"]) / float(before["perturbation"])
    return math.log(growth) / math.log(last["facts"] / before["facts"])
