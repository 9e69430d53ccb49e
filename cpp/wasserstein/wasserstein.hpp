// Exact Wasserstein distances within groups of clouds, threaded over pairs.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "wasserstein/pair.hpp"

namespace stanchion::wasserstein {

// Non-empty clouds of one width and type, and the square matrix that receives their distances.
struct Group {
  std::vector<Cloud> clouds;
  double* distances;
};

struct CloudIndex {
  std::size_t group, cloud;
};

// The first cloud that holds NaN or infinity.
std::optional<CloudIndex> find_non_finite(std::span<const Group> groups);

// The clouds must be finite. Each thread holds one cost matrix.
void fill_distances(std::span<const Group> groups, int p);

// A pair whose costs were computed elsewhere. Of its clouds, only the sizes and the type count.
struct PricedPair {
  Cloud rows, columns;
  const double* costs;
};

// See `Pair::distance_from_costs`.
void fill_distances(std::span<const PricedPair> pairs, int p, double* distances);

// The moves of an optimal plan between two finite clouds.
std::vector<Move> optimal_plan(const Cloud& source, const Cloud& target, int p);

}  // namespace stanchion::wasserstein
