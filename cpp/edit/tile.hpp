// The work on one tile of the solver's matrix: the part that is compiled per instruction set.
#pragma once

#include "runtime/isa.hpp"

namespace stanchion::edit {

// A tile is stored column by column. Its 16 KiB stay in the L1 cache for all keys of a pass.
constexpr int kTileColumns = 32;
template <class T>
constexpr int kTileRows = 512 / sizeof(T);
template <class T>
constexpr int kTileEntries = kTileRows<T> * kTileColumns;

// Several keys are padded to a multiple of this, which fills the widest vector.
template <class T>
constexpr int kKeyGroup = 64 / sizeof(T);

// One edit in one tile's columns. It turns every row u into u - c * (the sum of u * v over all
// earlier columns).
template <class T>
struct Update {
  T c[kTileColumns], v[kTileColumns];
};

template <class T>
struct TileUpdates {
  T* tile;
  const Update<T>* updates;
  int count;
  T* sums;     // kTileRows per update, carried from tile to tile
  bool has_v;  // in the columns of Δᵀ, v is zero
};

// The next tile, or null, and how many of its cache lines have been asked for.
struct Prefetch {
  const void* tile;
  int requested = 0;
};

template <Isa, class T>
struct Tile {
  static void update(const TileUpdates<T>& work, Prefetch& ahead);

  // Adds `keys` (count, kTileRows) times the tile to `products` (count, kTileColumns).
  static void multiply_few(const T* tile, const T* keys, int count, T* products, Prefetch& ahead);

  // The same with `keys` and `products` transposed, for a multiple of kKeyGroup.
  static void multiply_many(const T* tile, const T* keys, int count, double* products,
                            Prefetch& ahead);

  // An update changes a key's products, (kTileColumns, keys), as it changes a row. This brings
  // those from key `first` on up to date, and may spoil earlier ones. `sums` has one per key.
  static void catch_up(const Update<T>& update, double* products, int keys, int first,
                       double* sums);
};

}  // namespace stanchion::edit
