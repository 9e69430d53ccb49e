"""The definition of the Wasserstein matrix, in float64 NumPy and SciPy."""

from itertools import combinations
from math import lcm

import numpy as np

from stanchion._arrays import FloatArray

MAX_REPEATED_POINTS = 600


def matrices(groups: list[list[FloatArray]], p: int) -> list[FloatArray]:
    results: list[FloatArray] = []
    for group, clouds in enumerate(groups):
        for index, cloud in enumerate(clouds):
            if not np.isfinite(cloud).all():
                raise FloatingPointError(group, index)
        matrix = np.zeros((len(clouds), len(clouds)))
        for i, j in combinations(range(len(clouds)), 2):
            matrix[i, j] = matrix[j, i] = _distance(clouds[i], clouds[j], p)
        results.append(matrix)
    return results


def _distance(x: FloatArray, y: FloatArray, p: int) -> float:
    # SciPy loads here, to keep `import stanchion.ops` quick.
    from scipy import optimize, sparse, spatial

    n, m = len(x), len(y)
    costs = spatial.distance.cdist(x, y) ** p
    points = lcm(n, m)
    if points <= MAX_REPEATED_POINTS:
        # Repeated to one size, the clouds have an optimal plan that is a permutation.
        costs = costs.repeat(points // n, axis=0).repeat(points // m, axis=1)
        return float(costs[optimize.linear_sum_assignment(costs)].mean() ** (1 / p))

    row_sums = sparse.kron(sparse.eye(n), np.ones((1, m)))
    column_sums = sparse.kron(np.ones((1, n)), sparse.eye(m))
    # The solver's tolerance is absolute, so the costs are measured in typical costs.
    unit = np.median(costs[costs > 0]) if costs.any() else 1.0
    solution = optimize.linprog(
        costs.ravel() / unit,
        A_eq=sparse.vstack([row_sums, column_sums]),
        b_eq=[m] * n + [n] * m,
        method="highs-ds",
        options={"dual_feasibility_tolerance": 1e-10},
    )
    if not solution.success:
        raise RuntimeError(f"the reference backend's linear program failed: {solution.message}")
    return float((solution.x.round() @ costs.ravel() / (n * m)) ** (1 / p))
