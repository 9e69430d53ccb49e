"""Truncated policy gradient on two systems, against Riccati, clipping and a Lagrangian."""

from functools import partial
from itertools import product
from typing import Any

from stanchion.common.progress import track
from stanchion.experiments._outcome import Outcome, Setup
from stanchion.experiments.safe_lqr._plants import PLANTS
from stanchion.experiments.safe_lqr._report import draw_figure, judge_claims
from stanchion.experiments.safe_lqr._runs import Case

DISCOUNTS = {"discounted": 0.9, "average": 1.0}
SEEDS, QUICK_SEEDS, QUICK_CASES = range(3), range(1), [("scalar", "discounted")]


def run(setup: Setup) -> Outcome:
    cases = QUICK_CASES if setup.quick else list(product(PLANTS, DISCOUNTS))
    found: dict[str, Any] = {}
    for plant, criterion in track(cases, "cases", unit="case", progress=True):
        case = Case(PLANTS[plant](), DISCOUNTS[criterion], quick=setup.quick)
        work = partial(case.measure, QUICK_SEEDS if setup.quick else SEEDS)
        found[f"{plant}, {criterion}"] = setup.kept(f"{plant} {criterion}", work)
    return Outcome(judge_claims(found), found, draw_figure(found))
