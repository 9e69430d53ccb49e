// Many small orthogonal Procrustes problems, one in each vector lane.
#pragma once

#include <cstddef>

#include "runtime/isa.hpp"

namespace stanchion::procrustes {

constexpr std::size_t kMostColumns = 32;

template <class T>
struct Batch {
  const T *source, *target;  // (count, rows, source_width) and (count, rows, target_width)
  T* maps;                   // (count, source_width, target_width)
  std::size_t count, rows, source_width, target_width;
  bool is_proper;  // needs equal widths
};

// A problem's result has the same bits whatever the others are. Returns false if a cross-covariance
// was not finite, or so small that it may have underflowed; that map is then orthonormal at best.
template <class T>
bool solve(const Batch<T>& batch);

// The same, on one thread. `scratch` is aligned, and holds kScratchBytes.
template <Isa, class T>
bool solve_part(const Batch<T>& batch, std::byte* scratch);

constexpr std::size_t kScratchBytes = 4 * kMostColumns * kMostColumns * 64;

}  // namespace stanchion::procrustes
