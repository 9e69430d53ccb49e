// Vectors as wide as the instruction set being compiled. Include from SIMD_SOURCES only.
//
// Those files keep their code in `namespace stanchion::STANCHION_ISA` and call no function template
// of the standard library: the linker would keep one copy of it, perhaps with instructions that
// the CPU lacks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "runtime/isa.hpp"

namespace stanchion::STANCHION_ISA {

constexpr Isa kIsa = Isa::STANCHION_ISA;
constexpr int kVectorBytes = kIsa == Isa::avx512 ? 64 : kIsa == Isa::avx2 ? 32 : 16;
#if defined(__aarch64__)
constexpr int kVectorRegisters = 32;
#else
constexpr int kVectorRegisters = kIsa == Isa::avx512 ? 32 : 16;
#endif
constexpr double kInfinity = __builtin_inf();

template <class T>
struct VectorOf {
  typedef T type __attribute__((vector_size(kVectorBytes)));
};
template <class T>
using Vec = typename VectorOf<T>::type;
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T>
inline Vec<T> load(const T* from) {
  Vec<T> value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class Wide, class T>
inline Vec<Wide> load_as(const T* from) {
  typedef T Narrow __attribute__((vector_size(kLanes<Wide> * sizeof(T))));
  Narrow value;
  __builtin_memcpy(&value, from, sizeof value);
  return __builtin_convertvector(value, Vec<Wide>);
}

template <class T>
inline void store(T* to, Vec<T> value) {
  // Not memcpy, after which the compiler would read everything else again.
  typedef T Unaligned __attribute__((vector_size(kVectorBytes), aligned(1)));
  *reinterpret_cast<Unaligned*>(to) = value;
}

template <class T>
inline Vec<T> broadcast(T value) {
  return value - Vec<T>{};
}

// 0, 1, 2, ...
template <class T>
inline Vec<T> lane_numbers() {
  Vec<T> numbers{};
  for (int lane = 0; lane < kLanes<T>; ++lane) numbers[lane] = lane;
  return numbers;
}

// For scalars and, lane by lane, for vectors.
template <class V>
constexpr V min(V a, V b) {
  return a < b ? a : b;
}

template <class V>
constexpr V max(V a, V b) {
  return a > b ? a : b;
}

template <class V>
using LaneIndices = std::make_index_sequence<sizeof(V) / sizeof(V{}[0])>;

template <std::size_t Distance, class V, std::size_t... Lane>
inline V swap_lanes(V value, std::index_sequence<Lane...>) {
  return __builtin_shufflevector(value, value, (Lane ^ Distance)...);
}

// Combines all lanes, and leaves the result in each.
template <std::size_t Distance = 1, class V, class Combine>
inline V across_lanes(V value, Combine combine) {
  if constexpr (Distance == LaneIndices<V>::size()) {
    return value;
  } else {
    const V swapped = swap_lanes<Distance>(value, LaneIndices<V>{});
    return across_lanes<2 * Distance>(combine(value, swapped), combine);
  }
}

template <class V>
inline auto min_lane(V value) {
  return across_lanes(value, [](V a, V b) { return min(a, b); })[0];
}

template <class V>
inline auto max_lane(V value) {
  return across_lanes(value, [](V a, V b) { return max(a, b); })[0];
}

template <class V>
inline auto sum_lanes(V value) {
  return across_lanes(value, [](V a, V b) { return a + b; })[0];
}

template <class V, std::size_t... Lane>
inline V add_neighbours(V a, V b, std::index_sequence<Lane...>) {
  return __builtin_shufflevector(a, b, (2 * Lane)...) +
         __builtin_shufflevector(a, b, (2 * Lane + 1)...);
}

// Given as many vectors as there are lanes, lane k of the result is the sum of vector k.
template <int Count, class V>
inline V sum_each(const V* vectors) {
  if constexpr (Count == 1) {
    return vectors[0];
  } else {
    return add_neighbours(sum_each<Count / 2>(vectors), sum_each<Count / 2>(vectors + Count / 2),
                          LaneIndices<V>{});
  }
}

}  // namespace stanchion::STANCHION_ISA
