// Apart from comparator.hpp, so that SIMD_SOURCES need no standard container.
#pragma once

#include <vector>

#include "runtime/comparator.hpp"

namespace stanchion {

inline std::vector<Comparator> sorting_network(unsigned size) {
  std::vector<Comparator> network;
  for_each_comparator(size, [&](Comparator pair) { network.push_back(pair); });
  return network;
}

}  // namespace stanchion
