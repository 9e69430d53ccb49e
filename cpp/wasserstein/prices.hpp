// A guess at the columns' potentials, from a few of Sinkhorn's steps. It halves the pivots.
//
// Nothing exact depends on it, so a float's bits stand in for its logarithm.
#pragma once

#include "wasserstein/arena.hpp"
#include "wasserstein/costs.hpp"

namespace stanchion::STANCHION_ISA {

class Prices {
 public:
  Prices(int rows, int columns, Arena& arena)
      : pays_(rows >= 8 && std::int64_t{rows} * columns <= kMostEntries),
        rows_(pays_ ? round_up(rows, kLanes<float>) : 0),
        stride_(pays_ ? round_up(columns, kLanes<float>) : 0),
        kernel_(arena.take<float>(rows_ * stride_)),
        row_scales_(arena.take<float>(rows_)),
        scales_(arena.take<float>(stride_)) {}

  // Without steps, they are the columns' mean costs. With none at all, every row would go for the
  // same central points.
  void guess(CostMatrix costs, double largest, double* prices) {
    for (int column = 0; column < costs.stride; column += kLanes<double>) {
      Vec<double> sums{};
      for (int row = 0; row < costs.rows; ++row) sums += load(costs[row] + column);
      store(prices + column, sums / static_cast<double>(costs.rows));
    }
    if (!pays_ || !(largest > 1e-250)) return;
    const double cost_of_a_bit = fill_kernel(costs, largest, prices);
    for (int column = 0; column < stride_; ++column) scales_[column] = column < costs.columns;
    for (int step = 0; step < kSteps; ++step) balance(costs.rows, costs.columns);
    for (int column = 0; column < costs.columns; ++column) {
      prices[column] += cost_of_a_bit * (__builtin_bit_cast(int, scales_[column]) - kOne);
    }
  }

 private:
  static constexpr int kMostEntries = 1 << 22, kOctave = 1 << 23, kOne = 127 * kOctave;

  // The temperature puts a row's mean entry this far below its greatest. Of 4 to 14 steps and 20
  // to 36 octaves, these were fastest at 32 and 128 points.
  static constexpr int kSteps = 6, kOctavesOfSpread = 36;

  // exp(-cost / temperature), with 1 as each row's greatest entry.
  double fill_kernel(CostMatrix costs, double largest, const double* prices) {
    typedef float Narrow __attribute__((vector_size(kLanes<double> * sizeof(float)), aligned(4)));
    const double unit = 1 / largest;
    for (int row = 0; row < costs.rows; ++row) {
      for (int column = 0; column < costs.stride; column += kLanes<double>) {
        const Vec<double> values = (load(costs[row] + column) - load(prices + column)) * unit;
        *reinterpret_cast<Narrow*>(kernel_ + row * stride_ + column) =
            __builtin_convertvector(values, Narrow);
      }
    }
    const int last = stride_ - kLanes<float>;
    const auto is_real = lane_numbers<int>() < costs.columns - last;
    float spread = 1e-6f;
    for (int row = 0; row < costs.rows; ++row) {
      float* entries = kernel_ + row * stride_;
      Vec<float> least = is_real ? load(entries + last) : broadcast(1.0f);
      store(entries + last, least);
      for (int at = 0; at < last; at += kLanes<float>) least = min(least, load(entries + at));
      spread += __builtin_fabsf(row_scales_[row] = min_lane(least));
    }
    const float sharpness = kOctavesOfSpread * static_cast<float>(kOctave) * costs.rows / spread;
    for (int row = 0; row < costs.rows; ++row) {
      const float least = row_scales_[row];
      for (float* at = kernel_ + row * stride_; at < kernel_ + (row + 1) * stride_;
           at += kLanes<float>) {
        const Vec<float> drop = min((load(at) - least) * sharpness, broadcast(40.0f * kOctave));
        store(at, (Vec<float>)(kOne - __builtin_convertvector(drop, Vec<int>)));
      }
    }
    for (int k = costs.rows * stride_; k < rows_ * stride_; k += kLanes<float>)
      store(kernel_ + k, broadcast(1.0f));
    return largest / sharpness;
  }

  void balance(int rows, int columns) {
    constexpr int kCount = kLanes<float>;
    for (int row = 0; row < rows_; row += kCount) {
      Vec<float> sums[kCount];
#pragma GCC unroll 16
      for (int k = 0; k < kCount; ++k) sums[k] = Vec<float>{};
      for (int at = 0; at < stride_; at += kCount) {
        const Vec<float> scales = load(scales_ + at);
#pragma GCC unroll 16
        for (int k = 0; k < kCount; ++k)
          sums[k] += scales * load(kernel_ + (row + k) * stride_ + at);
      }
      const Vec<float> scales = static_cast<float>(columns) / sum_each<kCount>(sums);
      store(row_scales_ + row, lane_numbers<int>() < rows - row ? scales : Vec<float>{});
    }
    for (int at = 0; at < stride_; at += kCount) {
      Vec<float> sums[4] = {};
      for (int row = 0; row < rows; row += 4) {
        for (int k = 0; k < 4; ++k)
          sums[k] += row_scales_[row + k] * load(kernel_ + (row + k) * stride_ + at);
      }
      // Going half as far again speeds up the convergence.
      const auto bits =
          (Vec<int>)(static_cast<float>(rows) / ((sums[0] + sums[1]) + (sums[2] + sums[3])));
      const Vec<int> is_real = lane_numbers<int>() < columns - at;
      const Vec<int> step = ((bits & is_real) - (Vec<int>)load(scales_ + at)) >> 1;
      store(scales_ + at, (Vec<float>)((bits + step) & is_real));
    }
  }

  const bool pays_;
  const int rows_, stride_;
  float *const kernel_, *const row_scales_, *const scales_;
};

}  // namespace stanchion::STANCHION_ISA
