// Squared distances between all points of two clouds.
//
// They are sums of squared differences. Norms and a dot product would cancel for near-duplicates,
// and so serve only for the bounds of sketch.hpp.
#pragma once

#include "runtime/checkpoint.hpp"
#include "runtime/simd.hpp"

namespace stanchion::STANCHION_ISA {

// One accumulator per entry of a tile takes half of the vector registers.
constexpr int kTileRows = kVectorRegisters / 8;
constexpr int kTileColumns = 4;
// Coordinates that are summed in their own type. Spans are added up in float64.
template <class T>
constexpr std::int64_t kSpanOf = 4096 / sizeof(T);

template <class T>
struct Points {
  const T* data;
  int size;
  std::int64_t width;

  const T* operator[](int point) const { return data + point * width; }
};

// Rows are padded to whole tiles and whole vectors.
struct CostMatrix {
  double* data;
  int rows, columns, stride;

  double* operator[](int row) const { return data + static_cast<std::int64_t>(row) * stride; }
  double* end() const { return (*this)[rows]; }
};

// Adds coordinates [begin, end) to one tile. Points past a cloud's end repeat its last one.
template <class T>
inline void add_tile(Points<T> x, Points<T> y, int row, int column, std::int64_t begin,
                     std::int64_t end, CostMatrix costs) {
  constexpr int kEntries = kTileRows * kTileColumns;
  const T *xs[kTileRows], *ys[kTileColumns];
  for (int i = 0; i < kTileRows; ++i) xs[i] = x[min(row + i, x.size - 1)];
  for (int j = 0; j < kTileColumns; ++j) ys[j] = y[min(column + j, y.size - 1)];

  Vec<T> sums[kEntries];
#pragma GCC unroll 16
  for (int k = 0; k < kEntries; ++k) sums[k] = Vec<T>{};
  const auto accumulate = [&](auto read) __attribute__((always_inline)) {
#pragma GCC unroll 16
    for (int k = 0; k < kEntries; ++k) {
      const Vec<T> difference = read(xs[k / kTileColumns]) - read(ys[k % kTileColumns]);
      sums[k] += difference * difference;
    }
  };
  std::int64_t at = begin;
  for (; at + kLanes<T> <= end; at += kLanes<T>) {
    accumulate([&](const T* point) { return load(point + at); });
  }
  if (at < end) {
    // The last vector overlaps the one before it; lanes that were already counted become zero.
    const auto is_new = lane_numbers<T>() >= static_cast<T>(kLanes<T> - (end - at));
    accumulate([&](const T* point) { return is_new ? load(point + end - kLanes<T>) : Vec<T>{}; });
  }

  T totals[kEntries];
#pragma GCC unroll 8
  for (int k = 0; k < kEntries; k += kLanes<T>) store(totals + k, sum_each<kLanes<T>>(sums + k));
  for (int i = 0; i < min(kTileRows, x.size - row); ++i) {
    double* entries = costs[row + i] + column;
    for (int j = 0; j < kTileColumns; ++j) entries[j] += totals[i * kTileColumns + j];
  }
}

// One entry, as `add_tile` sums it.
template <class T>
inline double squared_distance(const T* x, const T* y, std::int64_t width) {
  constexpr int kStep = 4 * kLanes<T>;
  double total = 0;
  std::int64_t at = 0;
  while (at + kStep <= width) {
    Vec<T> sums[4] = {};
    for (const std::int64_t end = min(at + kSpanOf<T>, width); at + kStep <= end; at += kStep) {
      for (int k = 0; k < 4; ++k) {
        const Vec<T> difference = load(x + at + k * kLanes<T>) - load(y + at + k * kLanes<T>);
        sums[k] += difference * difference;
      }
    }
    total += sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
  T rest = 0;
  for (; at < width; ++at) rest += (x[at] - y[at]) * (x[at] - y[at]);
  return total + rest;
}

// In float64, on coordinates multiplied by `scale`.
template <class T>
inline double squared_distance(const T* x, const T* y, std::int64_t width, double scale) {
  Vec<double> sums{};
  std::int64_t at = 0;
  for (; at + kLanes<double> <= width; at += kLanes<double>) {
    Vec<double> from{}, to{};
    for (int lane = 0; lane < kLanes<double>; ++lane) from[lane] = x[at + lane];
    for (int lane = 0; lane < kLanes<double>; ++lane) to[lane] = y[at + lane];
    const Vec<double> difference = from * scale - to * scale;
    sums += difference * difference;
  }
  double sum = at > 0 ? sum_lanes(sums) : 0;
  for (; at < width; ++at) {
    const double difference = x[at] * scale - y[at] * scale;
    sum += difference * difference;
  }
  return sum;
}

template <class T>
inline void fill_in_double(Points<T> x, Points<T> y, double scale, CostMatrix costs) {
  for (int row = 0; row < x.size; ++row) {
    if (row % 64 == 63) checkpoint();
    for (int column = 0; column < costs.stride; ++column) {
      costs[row][column] =
          column < y.size ? squared_distance(x[row], y[column], x.width, scale) : 0;
    }
  }
}

// In the clouds' own type, so the squares can overflow or underflow.
template <class T>
inline void fill_by_tiles(Points<T> x, Points<T> y, CostMatrix costs) {
  if (x.width < kLanes<T>) return fill_in_double(x, y, 1.0, costs);
  // A panel of y stays in the L2 cache while x passes by.
  constexpr int kPanel = 64;
  __builtin_memset(costs.data, 0, (costs.end() - costs.data) * sizeof(double));
  for (std::int64_t begin = 0; begin < x.width; begin += kSpanOf<T>) {
    const std::int64_t end = min(begin + kSpanOf<T>, x.width);
    for (int panel = 0; panel < y.size; panel += kPanel) {
      if (begin > 0 || panel > 0) checkpoint();
      for (int row = 0; row < x.size; row += kTileRows) {
        for (int column = panel; column < min(panel + kPanel, y.size); column += kTileColumns) {
          add_tile(x, y, row, column, begin, end, costs);
        }
      }
    }
  }
}

}  // namespace stanchion::STANCHION_ISA
