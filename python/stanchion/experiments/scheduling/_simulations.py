"""Every policy on the same traces."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np
from scipy import stats

from stanchion.common.files.tables import read_table
from stanchion.common.statistics import mean_of_runs
from stanchion.experiments._outcome import Setup
from stanchion.experiments.scheduling._workload import SOURCES, Pool
from stanchion.serve.scheduling import Hardware, LengthPredictor, capacity, simulate

Row = dict[str, Any]

HIGHEST_LOAD = 0.95
BASELINES = ("fcfs", "mlfq", "sjf", "trail")
OURS, POOLED, NEAREST = "sagesched", "sagesched, no embeddings", "sagesched, nearest 32"
CONSTANT = "sagesched, constant guess"
# The policy, and its predictor's options.
_CONTENDERS: dict[str, tuple[Any, dict[str, Any]]] = {
    **{name: (name, {"nearest": 32}) for name in BASELINES},
    OURS: (OURS, {}),
    POOLED: (OURS, {"embedder": None}),
    NEAREST: (OURS, {"nearest": 32}),
    CONSTANT: (OURS, {}),
    "oracle": ("oracle", {}),
}
_RECORDED = {"RTX4090": "rtx4090-llama3.1-8b", "RTXPRO6000": "rtxpro6000-llama3.1-8b"}


@dataclass(frozen=True)
class Setting:
    hardware: Hardware
    sources: Sequence[str] = SOURCES
    gap_variation: float = 1
    eviction: Literal["swap", "recompute"] = "swap"


class _Constant(LengthPredictor):
    """Always 256 more tokens. What is left of SageSched is the cost model and the guard."""

    def predict(self, prompt: Any = None, *, longer_than: int = 0) -> Any:
        return np.array([longer_than + 256.0])


def compare(pool: Pool, setting: Setting, load: float, seeds: range, count: int) -> list[Row]:
    rows, hardware, eviction = [], setting.hardware, setting.eviction
    for seed in seeds:
        history, served = pool.halves(seed, setting.sources)
        trace = pool.trace(served, count, setting.gap_variation, seed)
        trace = trace.at_rate(load * capacity(trace, hardware, eviction=eviction))
        for name, (policy, options) in _CONTENDERS.items():
            predictor = _Constant(None) if name == CONSTANT else pool.predictor(history, **options)
            result = simulate(
                trace, hardware, policy=policy, eviction=eviction, predictor=predictor
            )
            times = {key: getattr(result, key) for key in ("mean_ttlt", "p99_ttlt", "mean_ttft")}
            rows.append({"load": load, "seed": seed, "policy": name, **times})
    return rows


def gain_of(rows: Sequence[Row]) -> Row:
    """Means over the seeds, and the share of the best baseline's time that is saved."""
    means, tails = (
        {name: np.array([r[key] for r in rows if r["policy"] == name]) for name in _CONTENDERS}
        for key in ("mean_ttlt", "p99_ttlt")
    )
    best = min(BASELINES, key=lambda name: means[name].mean())
    gains = {name: 1 - means[name] / means[best] for name in (OURS, POOLED, NEAREST, "oracle")}
    gains["embeddings"] = 1 - means[OURS] / means[POOLED]
    gains["index"] = 1 - means[OURS] / means[CONSTANT]
    return {
        "mean_ttlt": {name: values.mean() for name, values in means.items()},
        "p99_ttlt": {name: values.mean() for name, values in tails.items()},
        "best_baseline": best,
        "gain": {name: asdict(mean_of_runs(values)) for name, values in gains.items()},
    }


def score_predictor(pool: Pool, seeds: range) -> Row:
    """How well the nearest 32 of the history rank the other prompts' lengths."""
    correlations = []
    for history, served in map(pool.halves, seeds):
        predictor = pool.predictor(history, nearest=32)
        guesses = [predictor.predict(vector).mean() for vector in pool.embeddings[served]]
        correlations.append(stats.spearmanr(guesses, pool.outputs[served]).statistic)
    return {
        "spearman": asdict(mean_of_runs(correlations)),
        "seconds_per_embedding": pool.seconds_per_embedding,
    }


def replay_errors(setup: Setup) -> dict[str, float]:
    """Of the simulated mean time to last token, relative to that of a recorded vLLM run."""
    errors = {}
    for gpu, preset in _RECORDED.items():
        path = setup.find(f"vllm_run_{gpu}")
        rows = [fields for _, fields in read_table(path, ["queued_ts", "last_token_ts"])]
        recorded = np.mean([float(row["last_token_ts"]) - float(row["queued_ts"]) for row in rows])
        errors[gpu] = float(simulate(path, preset, policy="fcfs").mean_ttlt / recorded - 1)
    return errors
