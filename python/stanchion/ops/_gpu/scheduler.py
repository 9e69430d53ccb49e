"""The scheduler's cost model in CUDA, on rows that torch has sorted."""

import torch

from stanchion.ops._gpu.devices import launch_cuda


def service_costs(input_tokens: torch.Tensor, output_tokens: torch.Tensor) -> torch.Tensor:
    costs = torch.empty_like(input_tokens)
    launch_cuda("service_costs", [input_tokens, output_tokens, costs], len(costs))
    return costs


def gittins_indices(
    costs: torch.Tensor, ages: torch.Tensor, weights: torch.Tensor | None
) -> torch.Tensor:
    (costs, by_cost), (ages, by_age) = costs.sort(stable=True), ages.sort()
    weights = None if weights is None else weights.gather(1, by_cost)
    edges, indices = costs.new_empty((*costs.shape, 2)), torch.empty_like(ages)
    launch_cuda("gittins", [costs, weights, ages, edges, indices], *costs.shape, ages.shape[1])
    return ages.scatter_(1, by_age, indices)
