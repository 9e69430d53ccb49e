#pragma once

#include <cstddef>

namespace stanchion::scheduler {

// Row-major arrays with a row per request. Values are finite and not negative, and a request's
// largest weight is 1.
struct IndexProblem {
  const double* costs;    // (requests, samples), in any order
  const double* weights;  // the same, or null for equal ones
  const double* ages;     // (requests, queries), in any order
  double* indices;        // the same
  std::size_t requests, samples, queries;
};

void gittins_indices(const IndexProblem& problem);

void service_costs(const double* input_tokens, const double* output_tokens, double* costs,
                   std::size_t count);

}  // namespace stanchion::scheduler
