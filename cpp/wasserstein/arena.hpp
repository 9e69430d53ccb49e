#pragma once

#include "runtime/simd.hpp"

namespace stanchion::STANCHION_ISA {

template <class T>
constexpr T round_up(T value, int multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

// Hands out aligned arrays from scratch memory, each with room for one vector past its end.
// Without memory it only counts the bytes.
struct Arena {
  std::byte* memory = nullptr;
  std::size_t used = 0;

  template <class T>
  T* take(std::size_t count) {
    T* array = memory == nullptr ? nullptr : reinterpret_cast<T*>(memory + used);
    used += (count * sizeof(T) + 127) / 64 * 64;
    return array;
  }
};

}  // namespace stanchion::STANCHION_ISA
