// The scheduler's cost model, a thread per request, on the CPU's own hull.
#pragma once

#include "problems.hpp"

namespace stanchion::gpu {

template <class Team>
STANCHION_DEVICE void solve(Team&, const ServiceCost& problem, std::int64_t index, std::byte*) {
  problem.costs[index] =
      scheduler::service_cost(problem.input_tokens[index], problem.output_tokens[index]);
}

template <class Team>
STANCHION_DEVICE void solve(Team&, const Gittins& problem, std::int64_t request, std::byte*) {
  const std::int64_t first_sample = request * problem.samples;
  const std::int64_t first_query = request * problem.queries;
  scheduler::Hull hull(problem.edges + first_sample);
  std::int64_t sample = first_sample + problem.samples - 1;
  for (std::int64_t query = first_query + problem.queries - 1; query >= first_query; --query) {
    const double age = problem.ages[query];
    for (; sample >= first_sample && problem.costs[sample] > age; --sample) {
      hull.add_sample(problem.costs[sample], problem.weights ? problem.weights[sample] : 1);
    }
    problem.indices[query] = hull.index_at(age);
  }
}

}  // namespace stanchion::gpu
