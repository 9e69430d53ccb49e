"""Forgetting through the head, a probe and clusters, in an encoder and a decoder."""

from functools import partial
from itertools import product
from typing import Any

from stanchion.common.progress import track
from stanchion.experiments._outcome import Outcome, Setup
from stanchion.experiments.forgetting._report import draw_figure, judge_claims
from stanchion.experiments.forgetting._runs import STRATEGIES, measure


def run(setup: Setup) -> Outcome:
    kinds, seeds = (["encoder"], range(2)) if setup.quick else (["encoder", "decoder"], range(3))
    measurements: dict[str, Any] = {kind: {} for kind in kinds}
    runs = list(product(kinds, seeds, STRATEGIES))
    for kind, seed, strategy in track(runs, "runs", unit="run", progress=True):
        found = setup.kept(
            f"{kind} {strategy} {seed}", partial(measure, setup, kind, strategy, seed)
        )
        for name, scores in found.items():
            measurements[kind].setdefault(name, []).append(scores)
    return Outcome(judge_claims(measurements), measurements, draw_figure(measurements))
