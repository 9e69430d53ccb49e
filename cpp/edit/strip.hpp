// One pass over a strip of the solver's matrix: the part that is compiled per instruction set.
#pragma once

#include "runtime/isa.hpp"

namespace stanchion::edit {

constexpr int kMaxKeys = 32;      // per pass
constexpr int kTileColumns = 32;  // a tile of 16 KiB stays in the L1 cache for all keys of a pass

template <class T>
constexpr int kStripRows = 512 / sizeof(T);

// A number per key and column is stored tile by tile, so that a pass reads them in order.
[[gnu::always_inline]] constexpr int entry_at(int keys, int key, int column) {
  return (column / kTileColumns * keys + key) * kTileColumns + column % kTileColumns;
}

// `c`, `v` and `products` are laid out by `entry_at`, from the strip's first column.
template <class T>
struct StripWork {
  T* entries;   // column by column
  int columns;  // a multiple of kTileColumns

  // First, each update turns every row u into u - c * (the sum of u * v over earlier columns).
  int updates;
  const T *c, *v;

  // Then each key, of which this strip sees kStripRows entries, adds keyᵀ·strip to its products.
  int keys;
  const T* key_entries;
  T* products;
};

template <Isa>
struct Strip {
  static void sweep(const StripWork<float>& work);
  static void sweep(const StripWork<double>& work);
};

}  // namespace stanchion::edit
