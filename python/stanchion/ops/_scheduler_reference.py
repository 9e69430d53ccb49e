"""The scheduler's cost model, as it is defined."""

import numpy as np

from stanchion._arrays import FloatArray


def service_costs(input_tokens: FloatArray, output_tokens: FloatArray) -> FloatArray:
    return output_tokens**2 / 2 + input_tokens * output_tokens


def gittins_indices(costs: FloatArray, ages: FloatArray, weights: FloatArray | None) -> FloatArray:
    indices = ages.copy()
    weights = np.ones_like(costs) if weights is None else weights
    for (row, query), age in np.ndenumerate(ages):
        is_left = (costs[row] > age) & (weights[row] > 0)
        left, mass = costs[row, is_left], weights[row, is_left]
        if len(left):
            indices[row, query] = min(
                mass @ (np.minimum(left, stop) - age) / mass[left <= stop].sum() for stop in left
            )
    return indices
