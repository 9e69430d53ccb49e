// Batcher's merge exchange: a fixed list of comparisons that sorts any input of one length. It has
// no branches, so each lane of a vector can sort a list of its own.
#pragma once

#include <bit>
#include <vector>

#include "runtime/comparator.hpp"

namespace stanchion {

inline std::vector<Comparator> sorting_network(unsigned size) {
  std::vector<Comparator> network;
  const unsigned top = std::bit_ceil(size) / 2;
  for (unsigned bit = top; bit > 0; bit /= 2) {
    unsigned distance = bit, wanted = 0;
    for (unsigned span = top; span >= bit; span /= 2) {
      for (unsigned low = 0; low + distance < size; ++low) {
        if ((low & bit) == wanted) network.push_back({low, low + distance});
      }
      distance = span - bit;
      wanted = bit;
    }
  }
  return network;
}

}  // namespace stanchion
