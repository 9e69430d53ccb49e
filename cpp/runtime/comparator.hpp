#pragma once

namespace stanchion {

// Afterwards the smaller value is at `low`. Apart from sorting_network.hpp, so that SIMD_SOURCES
// need no standard container.
struct Comparator {
  unsigned low, high;
};

}  // namespace stanchion
