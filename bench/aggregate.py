"""`ops.robust_aggregate` against NumPy, and against ByzFL if it is installed.

ByzFL asks for torchvision, which its rules do not use. `make bench` installs it without.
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

from bench.contest import Contest, Outputs, Result, hold
from stanchion import ops

_BYZFL = find_spec("byzfl")
PACKAGES = ("numpy", "torch", *(["byzfl"] if _BYZFL else []))
NNM, TRIMMED = "nnm_trimmed_mean", "trimmed_mean"
# Rule, rows, columns, faulty rows, peers of each row in a whole round, rounds, and the target.
CASES = [
    (NNM, 16, 1_000_000, 5, 0, 7, 16),
    (TRIMMED, 16, 1_000_000, 5, 0, 7, 20),
    (NNM, 32, 1_000_000, 10, 0, 3, 0),
    (TRIMMED, 32, 1_000_000, 10, 0, 3, 0),
    (NNM, 100, 100_000, 7, 15, 3, 0),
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


def _for_each_node(aggregate: Callable[[Any], Any], problem: Problem) -> Any:
    rows, peers = problem
    if peers is None:
        return aggregate(rows)
    return [aggregate(rows[[index, *near]]) for index, near in enumerate(peers)]


def run(_: Namespace) -> Iterator[Result]:
    return (hold(partial(contest, *case)) for case in CASES)


def contest(
    rule: str,
    count: int,
    columns: int,
    faulty: int,
    peers: int = 0,
    rounds: int = 3,
    target: float = 0,
) -> Contest:
    fresh = partial(make_problem, count, columns, peers)
    plain = {"NumPy": partial(with_numpy, rule, faulty)}
    if _BYZFL:
        plain["ByzFL on NumPy"] = partial(with_byzfl, rule, faulty, np.asarray)
        plain["ByzFL on torch"] = partial(with_byzfl, rule, faulty, torch.from_numpy)

    def errors(outputs: Outputs) -> dict[str, float]:
        exact = with_ours(rule, faulty, fresh(0), "reference")
        return {name: abs(np.asarray(found[0]) - exact).max() for name, found in outputs.items()}

    return Contest(
        job="Aggregation with NNM" if rule == NNM else "Trimmed mean",
        size=f"{count}×{columns:,}" + f", {peers} peers each" * bool(peers),
        make_input=fresh,
        ours=partial(with_ours, rule, faulty),
        peers={name: partial(_for_each_node, aggregate) for name, aggregate in plain.items()},
        rounds=rounds,
        floor=lambda problem: torch.from_numpy(problem[0]).sum(),  # one read of the rows
        errors=errors,
        targets={"NumPy": target} if target else {},
    )
