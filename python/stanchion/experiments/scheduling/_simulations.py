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
OURS, POOLED, PAPERS = "sagesched", "sagesched, pooled history", "sagesched, paper's rule"
CONSTANT = "sagesched, constant guess"
# The policy, and its predictor's options.
_CONTENDERS: dict[str, tuple[Any, dict[str, Any]]] = {
    **{name: (name, {"nearest": 32, "by_meaning": True}) for name in BASELINES},
    OURS: (OURS, {"by_meaning": False}),
    POOLED: (OURS, {"embedder": None, "by_meaning": False}),
    PAPERS: (OURS, {"method": "paper", "by_meaning": True}),
    CONSTANT: (OURS, {"by_meaning": False}),
    "oracle": ("oracle", {"by_meaning": False}),
}
_RECORDED: dict[str, dict[str, Any]] = {
    "RTX4090": {"layers": 32, "kv_tokens": 41_408},
    "RTXPRO6000": {"layers": 32, "kv_tokens": 585_000, "slots": 128},
    "Qwen3-32B_tp2": {
        "layers": 64,
        "kv_tokens": 457_824,
        "slots": 128,
        "hidden_size": 5120,
        "link_speed": 16,
    },
}
_LIKE_TAIL = 1.5  # times our p99, up to which a baseline is a fair alternative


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
        traces = [
            pool.trace(served, count, setting.gap_variation, seed, by_meaning=m)
            for m in (False, True)
        ]
        rate = load * capacity(traces[0], hardware, eviction=eviction)
        for name, (policy, options) in _CONTENDERS.items():
            trace = traces[options["by_meaning"]].at_rate(rate)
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
    gains = {name: 1 - means[name] / means[best] for name in (OURS, POOLED, PAPERS, "oracle")}
    gains["embeddings"] = 1 - means[OURS] / means[POOLED]
    gains["index"] = 1 - means[OURS] / means[CONSTANT]
    gains["oracle over constant"] = 1 - means["oracle"] / means[CONSTANT]
    alike = [name for name in BASELINES if tails[name].mean() <= _LIKE_TAIL * tails[OURS].mean()]
    rival = min(alike or BASELINES, key=lambda name: means[name].mean())
    gains["rival"] = 1 - means[OURS] / means[rival]
    return {
        "mean_ttlt": {name: values.mean() for name, values in means.items()},
        "p99_ttlt": {name: values.mean() for name, values in tails.items()},
        "best_baseline": best,
        "rival": rival,
        "gain": {name: asdict(mean_of_runs(values)) for name, values in gains.items()},
    }


def score_predictor(pool: Pool, seeds: range) -> Row:
    """How well the other prompts' lengths are ranked: by the nearest 32, by ours, by length."""
    found: dict[str, list[float]] = {"spearman": [], "learned": [], "by_length": []}
    for history, served in map(pool.halves, seeds):
        for name, nearest in (("spearman", 32), ("learned", None)):
            predictor = pool.predictor(history, nearest=nearest, by_meaning=bool(nearest))
            guesses = [
                predictor.predict(pool.told(predictor, k, bool(nearest))).mean() for k in served
            ]
            found[name].append(stats.spearmanr(guesses, pool.outputs[served]).statistic)
        found["by_length"].append(
            stats.spearmanr(pool.inputs[served], pool.outputs[served]).statistic
        )
    means = {name: asdict(mean_of_runs(values)) for name, values in found.items()}
    return means | {"seconds_per_embedding": pool.seconds_per_embedding}


def replay_errors(setup: Setup) -> dict[str, float]:
    """Of the simulated mean time to last token, relative to that of a recorded vLLM run."""
    errors = {}
    for gpu, settings in _RECORDED.items():
        path = setup.find(f"vllm_run_{gpu}")
        rows = [fields for _, fields in read_table(path, ["queued_ts", "last_token_ts"])]
        recorded = np.mean([float(row["last_token_ts"]) - float(row["queued_ts"]) for row in rows])
        hardware = Hardware.fit(setup.find(f"profile_{gpu}_dense"), **settings)
        errors[gpu] = float(simulate(path, hardware, policy="fcfs").mean_ttlt / recorded - 1)
    return errors
