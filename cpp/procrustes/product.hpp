// xᵀy for many rows of floats, with the same bits for any number of threads.
#pragma once

#include <cstddef>

#include "runtime/isa.hpp"

namespace stanchion::procrustes {

// Row by row, `stride` apart.
struct Rows {
  const float* data;
  std::size_t width, stride;
};

// Adds it to `total`, of (x.width, y.width). If y is x, half is mirrored from the other half.
void add_product(Rows x, Rows y, std::size_t count, double* total);

// A tile's sums, as floats. Its height has room for whole panels.
constexpr std::size_t kTileSide = 256, kTileHeight = 258, kPackedRows = 256;
constexpr std::size_t kTileEntries = kTileHeight * kTileSide;
constexpr std::size_t kPackedEntries = (kTileHeight + kTileSide) * kPackedRows;

// Fills `tile`, whose rows are kTileSide apart. If y is x, only its upper triangle is sure.
template <Isa>
void multiply_tile(Rows x, Rows y, std::size_t count, float* packed, float* tile);

}  // namespace stanchion::procrustes
