#pragma once

#include <cstddef>
#include <vector>

namespace stanchion::aggregate {

// The geometric median as a weighted mean of `count` points, from their squared distances.
std::vector<double> geometric_median_weights(const std::vector<double>& distances,
                                             std::size_t count);

}  // namespace stanchion::aggregate
