"""The abstract's claims, judged from the measurements."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stanchion.common.statistics import mean_of_runs
from stanchion.experiments._outcome import Claim
from stanchion.experiments.epidemic._runs import ALL_TO_ALL, MEAN, OURS

_COMPARABLE = 0.02  # of accuracy


def scores(runs: list[dict[str, Any]], name: str = "mean") -> NDArray[np.float64]:
    return np.array([run[name] for run in runs])


def judge_claims(measurements: dict[str, Any]) -> list[Claim]:
    runs, large = measurements["runs"], measurements["large"]
    alone = scores(measurements["references"]["no messages"]).mean()
    ours, plain = (min(scores(r).mean() for r in runs[name].values()) for name in (OURS, MEAN))
    worst = min(scores(r, "worst").mean() for r in runs[OURS].values())
    gaps = {
        attack: mean_of_runs(scores(runs[ALL_TO_ALL][attack]) - scores(seeds))
        for attack, seeds in runs[OURS].items()
    }
    attack, gap = max(gaps.items(), key=lambda item: item[1].value)
    first, *_, last = measurements["messages"]
    return [
        Claim.tested(
            "RPEL tolerates attacks",
            measured=f"under its worst attack, accuracy is {ours:.1%}, and no worst node averages "
            f"under {worst:.1%}; the plain mean gets {plain:.1%}, and nodes alone {alone:.1%}",
            holds=bool(worst > alone and ours > plain),
        ),
        Claim.tested(
            "Its accuracy is comparable with all-to-all communication",
            measured=f"it is at most {100 * gap.value:.1f} points lower ({100 * gap.low:.1f} to "
            f"{100 * gap.high:.1f}), under {attack}",
            holds=gap.value <= _COMPARABLE,
        ),
        Claim.tested(
            "Messages grow as n log n",
            paper="O(n log n), against O(n²)",
            measured=f"with 10% faulty, a node pulls {first['peers']} peers of {first['nodes']:,}, "
            f"and {last['peers']} of {last['nodes']:,}",
            holds=last["peers"] / first["peers"] <= math.log(last["nodes"], first["nodes"]),
        ),
        Claim.tested(
            "It scales to large networks",
            paper="it trains up to 100 nodes",
            measured=f"in one run, {large['plan']['nodes']:,} nodes with 10% faulty reach "
            f"{large['run']['mean']:.1%} under foe, pulling {large['plan']['peers']} peers each",
            holds=bool(large["run"]["mean"] > alone),
        ),
        Claim.not_testable(
            "Convergence is guaranteed with high probability",
            paper="a theorem",
            reason="it is a proof; the planner computes the chance that its premise holds",
        ),
    ]
