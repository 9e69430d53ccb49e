"""GS3R on ten domains of CLINC150, against six other merges."""

from functools import partial
from typing import Any

from stanchion.common.progress import track
from stanchion.experiments._outcome import Outcome, Setup
from stanchion.experiments.merging._report import draw_figure, judge_claims
from stanchion.experiments.merging._runs import Domains

SEEDS, REFINE_STEPS = range(3), 400
QUICK_SEEDS, QUICK_REFINE_STEPS = range(1), 10


def run(setup: Setup) -> Outcome:
    seeds, steps = (QUICK_SEEDS, QUICK_REFINE_STEPS) if setup.quick else (SEEDS, REFINE_STEPS)

    def measure(seed: int) -> dict[str, Any]:
        return Domains(setup, seed).measure(steps)

    shown = track(seeds, "seeds", unit="seed", progress=True)
    measurements = {"runs": [setup.kept(f"seed {seed}", partial(measure, seed)) for seed in shown]}
    return Outcome(judge_claims(measurements), measurements, draw_figure(measurements))
