// A matrix whose entries are vectors holds one problem per lane. Include from SIMD_SOURCES only.
#pragma once

#include "runtime/simd.hpp"

namespace stanchion::STANCHION_ISA {

using Lanes = Vec<double>;
constexpr int kProblems = kLanes<double>;

inline Lanes root(Lanes value) {
  for (int lane = 0; lane < kProblems; ++lane) value[lane] = __builtin_sqrt(value[lane]);
  return value;
}

inline Lanes magnitude(Lanes value) { return max(value, -value); }

template <class T>
inline Lanes load_widened(const T* from) {
  typedef T Narrow __attribute__((vector_size(kProblems * sizeof(T))));
  Narrow value;
  __builtin_memcpy(&value, from, sizeof value);
  return [&]<std::size_t... Lane>(std::index_sequence<Lane...>) {
    return Lanes{value[Lane]...};
  }(LaneIndices<Lanes>{});
}

template <int Start, std::size_t... Lane>
inline Lanes every_other(Lanes a, Lanes b, std::index_sequence<Lane...>) {
  return __builtin_shufflevector(a, b, (2 * Lane + Start)...);
}

// to[k][lane] = from[lane][start + k], for k below `length`.
template <class T>
inline void gather(const T* const* from, std::size_t start, std::size_t length, Lanes* to) {
  std::size_t k = 0;
  for (; k + kProblems <= length; k += kProblems) {
    Lanes tile[kProblems], next[kProblems];
#pragma GCC unroll 8
    for (int lane = 0; lane < kProblems; ++lane) tile[lane] = load_widened(from[lane] + start + k);
#pragma GCC unroll 3
    for (int done = 1; done < kProblems; done *= 2) {
#pragma GCC unroll 4
      for (int j = 0; j < kProblems / 2; ++j) {
        next[j] = every_other<0>(tile[2 * j], tile[2 * j + 1], LaneIndices<Lanes>{});
        next[j + kProblems / 2] =
            every_other<1>(tile[2 * j], tile[2 * j + 1], LaneIndices<Lanes>{});
      }
#pragma GCC unroll 8
      for (int j = 0; j < kProblems; ++j) tile[j] = next[j];
    }
#pragma GCC unroll 8
    for (int j = 0; j < kProblems; ++j) to[k + j] = tile[j];
  }
  for (; k < length; ++k) {
    to[k] = [&]<std::size_t... Lane>(std::index_sequence<Lane...>) {
      return Lanes{from[Lane][start + k]...};
    }(LaneIndices<Lanes>{});
  }
}

// out[i * columns + j] += sum over k of left[k * left_step + i] * right[k * right_step + j].
inline void add_products(const Lanes* left, int left_step, const Lanes* right, int right_step,
                         int depth, int rows, int columns, Lanes* out) {
  constexpr int kRows = kVectorRegisters / 8, kColumns = 4;
  for (int top = 0; top < rows; top += kRows) {
    for (int side = 0; side < columns; side += kColumns) {
      Lanes sums[kRows * kColumns] = {};
      // At an edge, this reads a little past the matrices, and drops those sums.
      const Lanes *a = left + top, *b = right + side;
      for (int k = 0; k < depth; ++k, a += left_step, b += right_step) {
#pragma GCC unroll 16
        for (int at = 0; at < kRows * kColumns; ++at)
          sums[at] += a[at / kColumns] * b[at % kColumns];
      }
#pragma GCC unroll 16
      for (int at = 0; at < kRows * kColumns; ++at) {
        const int i = top + at / kColumns, j = side + at % kColumns;
        if (i < rows && j < columns) out[i * columns + j] += sums[at];
      }
    }
  }
}

}  // namespace stanchion::STANCHION_ISA
