"""Random MDPs, in which each action has a few successors."""

from typing import Any

import numpy as np
from scipy import sparse


def garnet(states: int, actions: int, successors: int, seed: int) -> dict[str, Any]:
    """The arguments of `MDP`: distinct successors, flat Dirichlet chances, and uniform rewards."""
    rng, rows = np.random.default_rng(seed), states * actions
    targets = rng.integers(states - successors + 1, size=(rows, successors), dtype=np.int32)
    targets.sort()
    targets += np.arange(successors, dtype=np.int32)
    chances = rng.dirichlet(np.ones(successors), rows)
    starts = np.arange(0, targets.size + 1, successors, dtype=np.int32)
    return {
        "transitions": sparse.csr_array((chances.ravel(), targets.ravel(), starts), (rows, states)),
        "rewards": rng.random(rows),
        "states": np.arange(states, dtype=np.int32).repeat(actions),
        "actions": np.tile(np.arange(actions, dtype=np.int32), states),
    }
