"""TRS and CCS on spoilt points and digits, against plain training, Huber loss and cleanlab."""

from functools import cache, partial
from itertools import product
from typing import Any

from stanchion.common.progress import track
from stanchion.experiments._outcome import Outcome, Setup
from stanchion.experiments.robust_flow._problems import SCENARIOS, make_problem
from stanchion.experiments.robust_flow._report import draw_figure, judge_claims
from stanchion.experiments.robust_flow._runs import measure, methods_for

SEEDS, POINT_STEPS, DIGIT_STEPS = range(5), 1500, 3000
QUICK_SEEDS, QUICK_STEPS = range(1), 80


def run(setup: Setup) -> Outcome:
    problem_of, found = cache(partial(make_problem, setup)), dict[str, Any]()
    runs = list(product(QUICK_SEEDS if setup.quick else SEEDS, SCENARIOS))
    for seed, scenario in track(runs, "problems", unit="problem", progress=True):
        problem = problem_of(scenario, seed)
        steps = QUICK_STEPS if setup.quick else DIGIT_STEPS if "digits" in scenario else POINT_STEPS
        for method in methods_for(problem):
            work = partial(measure, problem, method, steps, seed)
            result = setup.kept(f"{scenario.replace(',', '')} {method} {seed}", work)
            found.setdefault(scenario, {}).setdefault(method, []).append(result)
    figure = draw_figure(found, {scenario: problem_of(scenario, 0) for scenario in SCENARIOS})
    for methods in found.values():
        for first, *_ in methods.values():
            del first["shown"]  # the samples stay with the saved work
    return Outcome(judge_claims(found), found, figure)
