"""Response times against Bradley-Terry, on simulated labellers and on two studies of people."""

from functools import partial
from typing import Any

from stanchion.common.progress import track
from stanchion.experiments._outcome import Outcome, Setup
from stanchion.experiments.preferences import _simulations, _studies
from stanchion.experiments.preferences._report import draw_figure, judge_claims

SEEDS, QUICK_SEEDS = range(5), range(2)


def run(setup: Setup) -> Outcome:
    seeds, studies = (QUICK_SEEDS, ()) if setup.quick else (SEEDS, _studies.NAMES)
    measurements: dict[str, Any] = {
        "studies": {
            name: setup.kept(name, partial(_studies.measure, setup, name, seeds))
            for name in studies
        },
        "simulations": [
            setup.kept(f"seed {seed}", partial(_simulations.measure, seed, quick=setup.quick))
            for seed in track(seeds, "seeds", unit="seed", progress=True)
        ],
        "seconds": _simulations.seconds(10_000 if setup.quick else 1_000_000),
    }
    return Outcome(judge_claims(measurements), measurements, draw_figure(measurements))
