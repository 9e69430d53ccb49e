// Sorts several requests' samples at once, one per vector lane.
#pragma once

#include <cstddef>

#include "runtime/comparator.hpp"
#include "runtime/isa.hpp"

namespace stanchion::scheduler {

constexpr int kGroup = 8;  // requests; the doubles in the widest vector

// Value j of request r is at [j * kGroup + r]. `companions`, if not null, move with the values.
template <Isa>
void sort_group(double* values, double* companions, const Comparator* network, std::size_t length);

}  // namespace stanchion::scheduler
