#include "procrustes/product.hpp"
#include "runtime/simd.hpp"

namespace stanchion::STANCHION_ISA {
namespace {

using procrustes::kPackedRows;
using procrustes::kTileSide;
using procrustes::Rows;

// The sums of one panel of x with one of y take three quarters of the registers.
constexpr std::size_t kHeight = 6, kVectors = kVectorRegisters / 8;
constexpr std::size_t kWidth = kVectors * kLanes<float>;
static_assert(procrustes::kTileHeight % kHeight == 0 && kTileSide % kWidth == 0);

// One panel of columns after another, each row by row. Zeros fill the last.
template <std::size_t Panel>
void pack(Rows rows, std::size_t first, std::size_t count, float* to) {
  const std::size_t whole = rows.width / Panel * Panel;
  for (std::size_t row = 0; row < count; ++row, to += Panel) {
    const float* from = rows.data + (first + row) * rows.stride;
    for (std::size_t at = 0; at < whole; at += Panel) {
      __builtin_memcpy(to + at * count, from + at, Panel * sizeof(float));
    }
    for (std::size_t k = 0; whole < rows.width && k < Panel; ++k) {
      to[whole * count + k] = whole + k < rows.width ? from[whole + k] : 0;
    }
  }
}

// The next rows of both sides, which are asked for a line at a time while these are multiplied.
class Ahead {
 public:
  Ahead(Rows x, Rows y, std::size_t first) : sides_{x, y}, next_(2 * first * kLines) {}

  void fetch() {
    const Rows& side = sides_[next_ / kLines % 2];
    __builtin_prefetch(side.data + next_ / (2 * kLines) * side.stride + next_ % kLines * 16, 0, 2);
    ++next_;
  }

 private:
  static constexpr std::size_t kLines = kTileSide / 16;
  const Rows sides_[2];
  std::size_t next_;
};

void multiply_panels(const float* x, const float* y, std::size_t count, bool is_first, float* tile,
                     Ahead& ahead) {
  constexpr std::size_t kRowsPerFetch = 5 * 64 / kWidth;
  Vec<float> sums[kHeight * kVectors];
#pragma GCC unroll 24
  for (std::size_t k = 0; k < kHeight * kVectors; ++k) sums[k] = Vec<float>{};
  for (std::size_t row = 0; row < count;) {
    ahead.fetch();
#pragma GCC unroll 1
    for (const std::size_t end = min(count, row + kRowsPerFetch); row < end;
         ++row, x += kHeight, y += kWidth) {
#pragma GCC unroll 24
      for (std::size_t k = 0; k < kHeight * kVectors; ++k) {
        sums[k] += x[k / kVectors] * load(y + k % kVectors * kLanes<float>);
      }
    }
  }
#pragma GCC unroll 24
  for (std::size_t k = 0; k < kHeight * kVectors; ++k) {
    float* at = tile + k / kVectors * kTileSide + k % kVectors * kLanes<float>;
    store(at, is_first ? sums[k] : sums[k] + load(at));
  }
}

}  // namespace
}  // namespace stanchion::STANCHION_ISA

namespace stanchion::procrustes {

using namespace STANCHION_ISA;

template <>
void multiply_tile<kIsa>(Rows x, Rows y, std::size_t count, float* packed, float* tile) {
  float *ys = packed, *xs = packed + kTileSide * kPackedRows;
  const bool is_symmetric = x.data == y.data && x.width == y.width;
  for (std::size_t first = 0; first < count; first += kPackedRows) {
    const std::size_t rows = min(kPackedRows, count - first);
    pack<kHeight>(x, first, rows, xs);
    pack<kWidth>(y, first, rows, ys);
    Ahead ahead(x, y, first + rows);
    for (std::size_t i = 0; i < x.width; i += kHeight) {
      for (std::size_t j = is_symmetric ? i / kWidth * kWidth : 0; j < y.width; j += kWidth) {
        multiply_panels(xs + i * rows, ys + j * rows, rows, first == 0, tile + i * kTileSide + j,
                        ahead);
      }
    }
  }
}

}  // namespace stanchion::procrustes
