"""One small linear map, with far more edits than its keys have features."""

from typing import Any

import numpy as np

from stanchion import ops

FEATURES, OUTPUTS, REGULARIZATION = 64, 16, 32.0
COUNTS = (10, 30, 100, 300, 1000, 3000, 10_000)
SEEDS = (0, 1, 2)


def perturbation_curves() -> dict[str, Any]:
    """tr(ΔCΔᵀ) at each count, per seed, for fixed random keys and targets. Here C is I."""
    ours, one_by_one = zip(*map(_run, SEEDS), strict=True)
    return {"features": FEATURES, "counts": COUNTS, "ours": ours, "one_by_one": one_by_one}


def _run(seed: int) -> tuple[list[float], list[float]]:
    rng = np.random.default_rng(seed)
    keys = rng.normal(size=(COUNTS[-1], FEATURES))
    # A part that the keys predict, and a part of each edit's own.
    targets = keys @ rng.normal(size=(FEATURES, OUTPUTS)) / FEATURES**0.5 / 2
    targets += rng.normal(size=targets.shape)
    solver = ops.EditSolver(REGULARIZATION * np.eye(FEATURES), OUTPUTS)
    delta = np.zeros((OUTPUTS, FEATURES))
    ours, one_by_one = [], []
    for count, (key, target) in enumerate(zip(keys, targets, strict=True), 1):
        solver.add(key[None], target[None])
        delta += np.outer(target - delta @ key, key) / (REGULARIZATION + key @ key)
        if count in COUNTS:
            ours.append(float(np.sum(solver.delta**2)))
            one_by_one.append(float(np.sum(delta**2)))
    return ours, one_by_one
