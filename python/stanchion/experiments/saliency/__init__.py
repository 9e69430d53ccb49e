"""Objects removed from real photographs, and the released scores of people and 19 models."""

from functools import partial
from typing import Any

from stanchion.common.progress import track
from stanchion.experiments._outcome import Outcome, Setup
from stanchion.experiments.saliency import _photographs, _released
from stanchion.experiments.saliency._report import draw_figure, judge_claims


def run(setup: Setup) -> Outcome:
    found: dict[str, Any] = {}
    if not setup.quick:
        found["released"] = setup.kept("released", partial(_released.analyze, setup))
    seeds = range(1 if setup.quick else 3)
    found["photographs"] = [
        setup.kept(f"photographs {seed}", partial(_photographs.measure, setup, seed))
        for seed in track(seeds, "photographs", unit="seed", progress=True)
    ]
    return Outcome(judge_claims(found), found, draw_figure(found))
