"""The scalar system's cost under a truncated policy, from the Bellman equation on a grid."""

import numpy as np
from scipy import special

from stanchion.experiments.safe_lqr._plants import STD


def exact_cost(gain: float, discount: float) -> float:
    """Extrapolated from two grids."""
    coarse, fine = (_cost_on(cells, gain, discount) for cells in (100, 200))
    return fine + (fine - coarse) / 3


def _cost_on(cells: int, gain: float, discount: float) -> float:
    edges = np.linspace(-1, 1, cells + 1)
    x = (edges[1:, None] + edges[:-1, None]) / 2
    low, high = np.maximum(-0.5, -0.8 - 1.1 * x), np.minimum(0.5, 0.8 - 1.1 * x)
    nodes, weights = np.polynomial.legendre.leggauss(100)
    u = low + (high - low) * (nodes + 1) / 2
    chances = special.softmax(np.log(weights) - ((u + gain * x) / STD) ** 2 / 2, axis=1)
    below = ((edges - (1.1 * x + u)[..., None]) / 0.4 + 0.5).clip(0, 1)
    chain = np.diff(np.einsum("xu,xue->xe", chances, below))
    costs = (chances * (x * x + u * u)).sum(1)
    if discount < 1:
        return float(np.linalg.solve(np.eye(cells) - discount * chain, costs).mean())
    return float(np.linalg.solve((np.eye(cells) - chain + 1).T, np.ones(cells)) @ costs)
