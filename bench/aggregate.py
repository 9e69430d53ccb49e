"""`ops.robust_aggregate` against NumPy, and against ByzFL if it is installed.

ByzFL asks for torchvision, which its rules do not use: `pip install --no-deps byzfl` is enough.
"""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from typing import Any

import numpy as np
import torch

from bench import measure
from stanchion import ops

_BYZFL = find_spec("byzfl")
PACKAGES = ("numpy", "torch", *(["byzfl"] if _BYZFL else []))
NNM, TRIMMED = "nnm_trimmed_mean", "trimmed_mean"
# Rule, rows, columns, faulty rows, peers of each row in a whole round, and rounds to time.
CASES = [
    (NNM, 16, 1_000_000, 5, 0, 9),
    (TRIMMED, 16, 1_000_000, 5, 0, 9),
    (NNM, 32, 1_000_000, 10, 0, 3),
    (TRIMMED, 32, 1_000_000, 10, 0, 3),
    (NNM, 100, 100_000, 7, 15, 3),
]

Problem = tuple[Any, Any]  # the rows, and their peers or None


def with_numpy(rule: str, faulty: int, rows: Any) -> Any:
    """Distances from inner products, which is the fastest way and not the most exact."""
    kept = len(rows) - faulty
    if rule == NNM:
        gram = rows @ rows.T
        nearest = np.argsort(gram.diagonal() - 2 * gram, axis=1)[:, :kept]
        mixing = np.zeros_like(gram)
        np.put_along_axis(mixing, nearest, 1 / kept, axis=1)
        rows = mixing @ rows
    return np.sort(rows, axis=0)[faulty:kept].mean(0)  # faster than np.partition


def with_byzfl(rule: str, faulty: int, convert: Callable[[Any], Any], rows: Any) -> Any:
    if _BYZFL and "byzfl" not in sys.modules:  # without running its __init__
        sys.modules["byzfl"] = module_from_spec(_BYZFL)
    rules, rows = import_module("byzfl.aggregators"), convert(rows)
    return rules.TrMean(faulty)(rules.NNM(faulty)(rows) if rule == NNM else rows)


def with_ours(rule: Any, faulty: int, problem: Problem, backend: Any = "auto") -> Any:
    rows, peers = problem
    if peers is None:
        return ops.robust_aggregate(rows, faulty=faulty, rule=rule, backend=backend)
    return ops.robust_aggregate_round(rows, peers, faulty=faulty, rule=rule, backend=backend)


def make_problem(count: int, columns: int, peers: int, seed: int) -> Problem:
    rng = np.random.default_rng(seed)
    rows = rng.standard_normal((count, columns), np.float32)
    rows *= rng.uniform(1, 2, (count, 1)).astype(np.float32)  # or all would be equally far apart
    drawn = [rng.choice(np.delete(np.arange(count), i), peers, False) for i in range(count)]
    return rows, np.array(drawn) if peers else None


def prepare(rule: str, count: int, columns: int, faulty: int, peers: int) -> Callable[[], Any]:
    return partial(with_ours, rule, faulty, make_problem(count, columns, peers, 0))


def _for_each_node(aggregate: Callable[[Any], Any], problem: Problem) -> Any:
    rows, peers = problem
    if peers is None:
        return aggregate(rows)
    return [aggregate(rows[[index, *near]]) for index, near in enumerate(peers)]


def run(_: Namespace) -> Iterator[dict[str, Any]]:
    for rule, count, columns, faulty, peers, rounds in CASES:
        plain = {"numpy": partial(with_numpy, rule, faulty)}
        if _BYZFL:
            plain["byzfl_numpy"] = partial(with_byzfl, rule, faulty, np.asarray)
            plain["byzfl_torch"] = partial(with_byzfl, rule, faulty, torch.from_numpy)
        contenders: dict[str, Callable[[Problem], Any]] = {
            "ours": partial(with_ours, rule, faulty),
            **{name: partial(_for_each_node, aggregate) for name, aggregate in plain.items()},
            "floor": lambda problem: torch.from_numpy(problem[0]).sum(),
        }
        fresh = partial(make_problem, count, columns, peers)
        exact = with_ours(rule, faulty, fresh(0), "reference")
        peak = measure.peak_megabytes(prepare, rule, count, columns, faulty, peers)
        for threads in sorted({1, ops.get_num_threads()}):
            with measure.threads(threads):
                seconds, results = measure.race(contenders, fresh, rounds)
            ratios = {name: float(np.median(s / seconds["ours"])) for name, s in seconds.items()}
            yield {
                "rule": rule,
                "size": f"{count}×{columns:,}" + (f", {peers} peers" if peers else ""),
                "threads": threads,
                "ms": float(np.median(seconds["ours"]) * 1e3),
                "numpy_ms": float(np.median(seconds["numpy"]) * 1e3),
                "speed-up": ratios["numpy"],
                "over_byzfl": min((ratios[name] for name in plain if name != "numpy"), default=""),
                "times_the_floor": 1 / ratios["floor"],  # which is one read of the rows
                "error": float(np.abs(results["ours"][0] - exact).max()),
                "peer_error": max(
                    float(np.abs(np.array(results[n][0]) - exact).max()) for n in plain
                ),
                "peak_MB": peak,
                "quartiles_of_seconds": measure.quartiles(seconds),
            }
