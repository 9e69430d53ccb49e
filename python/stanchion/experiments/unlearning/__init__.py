"""ROSU against retraining and six baselines, across gradient coupling, and on TOFU."""

from functools import cache, partial
from typing import Any

from stanchion.common.progress import track
from stanchion.experiments._chat_model import mixed_precision
from stanchion.experiments._outcome import Outcome, Setup
from stanchion.experiments.unlearning import _geometry, _tofu
from stanchion.experiments.unlearning._classifier import GRIDS, SCENARIOS, Problem
from stanchion.experiments.unlearning._report import draw_figure, judge_claims

SEEDS, QUICK_SEEDS, TUNING_SEED = range(5), range(2), 100
TOFU_SEEDS = range(3)


def run(setup: Setup) -> Outcome:
    seeds, problem = QUICK_SEEDS if setup.quick else SEEDS, cache(partial(Problem, setup))

    def tune(scenario: str) -> Any:
        trial = problem(scenario, TUNING_SEED, is_for_tuning=True)
        return {method: trial.best_setting(method, quick=setup.quick) for method in GRIDS}

    def measure(scenario: str, seed: int) -> Any:
        return setup.kept(
            f"{scenario} {seed}", lambda: problem(scenario, seed).measure(settings[scenario])
        )

    def sweep(seed: int) -> Any:
        return setup.kept(f"sweep {seed}", lambda: _geometry.sweep(problem(SCENARIOS[0], seed)))

    shown = track(SCENARIOS, "tuning the baselines", unit="scenario", progress=True)
    settings = {
        scenario: setup.kept(f"settings {scenario}", partial(tune, scenario)) for scenario in shown
    }
    measurements = {
        "settings": settings,
        "classifier": {
            scenario: [measure(scenario, seed) for seed in seeds] for scenario in SCENARIOS
        },
        "sweep": [sweep(seed) for seed in seeds],
        "step_costs": setup.kept("step costs", partial(_geometry.step_costs, quick=setup.quick)),
    }
    if not setup.quick:
        measurements["tofu"] = [measure_tofu(setup, seed) for seed in TOFU_SEEDS]
    return Outcome(judge_claims(measurements), measurements, draw_figure(measurements))


def measure_tofu(setup: Setup, seed: int) -> dict[str, Any]:
    tofu, methods = _tofu.Tofu(setup, seed), _tofu.EVERY_SEED if seed else _tofu.METHODS
    with mixed_precision():
        shown = track(methods, "TOFU", unit="method", progress=True)
        results = {m: setup.kept(f"tofu {m} {seed}", partial(tofu.measure, m)) for m in shown}
    return _tofu.with_quality(results)
