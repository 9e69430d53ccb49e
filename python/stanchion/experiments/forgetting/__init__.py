"""Forgetting through the head, a probe and clusters, in an encoder and a decoder."""

from functools import partial
from itertools import product
from typing import Any

from stanchion.common.progress import track
from stanchion.experiments._outcome import Outcome, Setup
from stanchion.experiments.forgetting._report import draw_figure, judge_claims
from stanchion.experiments.forgetting._runs import STRATEGIES, measure

SEEDS = {"encoder": range(3), "decoder": range(1)}  # whose runs take four times as long
QUICK_SEEDS = {"encoder": range(2)}


def run(setup: Setup) -> Outcome:
    seeds = QUICK_SEEDS if setup.quick else SEEDS
    measurements: dict[str, Any] = {kind: {} for kind in seeds}
    runs = [run for kind in seeds for run in product(seeds[kind], [kind], STRATEGIES)]
    for seed, kind, strategy in track(runs, "runs", total=len(runs), unit="run", progress=True):
        found = setup.kept(
            f"{kind} {strategy} {seed}", partial(measure, setup, kind, strategy, seed)
        )
        for name, scores in found.items():
            measurements[kind].setdefault(name, []).append(scores)
    return Outcome(judge_claims(measurements), measurements, draw_figure(measurements))
