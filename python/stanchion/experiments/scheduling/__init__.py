"""SageSched against its baselines: over load in the simulator, and once on a real engine."""

from dataclasses import replace
from functools import partial

from stanchion.experiments._outcome import Outcome, Setup
from stanchion.experiments.scheduling import _workload
from stanchion.experiments.scheduling._claims import judge_claims
from stanchion.experiments.scheduling._engine import race_on_transformers
from stanchion.experiments.scheduling._figure import draw_figure
from stanchion.experiments.scheduling._simulations import (
    HIGHEST_LOAD,
    Setting,
    compare,
    gain_of,
    replay_errors,
    score_predictor,
)
from stanchion.serve.scheduling import Hardware

LOADS = (0.7, 0.8, 0.85, 0.9, HIGHEST_LOAD)
SEEDS, REQUESTS = range(5), 2000  # the defaults were chosen on the seeds 100 to 109
QUICK_SEEDS, QUICK_REQUESTS = range(2), 200


def run(setup: Setup) -> Outcome:
    pool = _workload.make_up() if setup.quick else _workload.load(setup)
    seeds, count = (QUICK_SEEDS, QUICK_REQUESTS) if setup.quick else (SEEDS, REQUESTS)
    gpu = Hardware.load("rtx4090-llama3.1-8b")
    mixed = Setting(gpu)
    settings = {
        "mixed": mixed,
        "bursty arrivals": replace(mixed, gap_variation=3),
        "chat alone": replace(mixed, sources=_workload.SOURCES[:1]),
        "ample memory": Setting(replace(gpu, kv_tokens=585_000)),
        "small requests may overtake": Setting(replace(gpu, lookahead=16)),
        "recompute, no swap": replace(mixed, eviction="recompute"),
    }

    def rows(name: str, load: float) -> list[dict[str, object]]:
        simulate = partial(compare, pool, settings[name], load, seeds, count)
        return list(setup.kept(f"{name} at {load}", simulate))

    measurements = {
        "curves": [row for load in LOADS for row in rows("mixed", load)],
        "settings": {name: gain_of(rows(name, HIGHEST_LOAD)) for name in settings},
        "predictor": score_predictor(pool, seeds),
        "error_on_recorded_runs": {} if setup.quick else replay_errors(setup),
        "engine": setup.kept("engine", partial(race_on_transformers, quick=setup.quick)),
    }
    return Outcome(judge_claims(measurements), measurements, draw_figure(measurements))
