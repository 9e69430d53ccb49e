// Batcher's merge exchange: a fixed list of comparisons that sorts any input of one length. It has
// no branches, so each lane of a vector can sort a list of its own.
#pragma once

namespace stanchion {

// Afterwards the smaller value is at `low`.
struct Comparator {
  unsigned low, high;
};

template <class Visit>
constexpr void for_each_comparator(unsigned size, Visit visit) {
  unsigned top = 1;
  while (2 * top < size) top *= 2;
  for (unsigned bit = top; bit > 0; bit /= 2) {
    unsigned distance = bit, wanted = 0;
    for (unsigned span = top; span >= bit; span /= 2) {
      for (unsigned low = 0; low + distance < size; ++low) {
        if ((low & bit) == wanted) visit(Comparator{low, low + distance});
      }
      distance = span - bit;
      wanted = bit;
    }
  }
}

}  // namespace stanchion
