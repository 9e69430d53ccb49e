// Lower bounds on squared distances, from points that are rounded to 16 bits.
//
// Products of such integers are exact, and take a quarter of the instructions that differences of
// floats do. Each point knows how far rounding moved it, which bounds the error of its products.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "wasserstein/arena.hpp"
#include "wasserstein/costs.hpp"

namespace stanchion::STANCHION_ISA {

// Each lane holds two 16-bit numbers. Returns the sum of their two products.
inline Vec<int> pair_products(Vec<int> a, Vec<int> b) {
#if defined(__AVX512BW__)
  return (Vec<int>)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  return (Vec<int>)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__x86_64__)
  return (Vec<int>)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
  return (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
}

class Sketch {
 public:
  static bool pays([[maybe_unused]] int size, [[maybe_unused]] std::int64_t width) {
#if defined(__x86_64__)
    return size >= 16 && width >= 64;
#else
    return false;
#endif
  }

  Sketch(int size, std::int64_t width, Arena& arena)
      : size_(size),
        padded_(round_up(size, kBlock)),
        depth_(round_up(width, 2 * kBlock) / 2),
        steps_(arena.take<double>(padded_)),
        squares_(arena.take<double>(padded_)),
        norms_(arena.take<double>(padded_)),
        errors_(arena.take<double>(padded_)),
        centred_(arena.take<float>(2 * depth_)),
        words_(arena.take<int>(padded_ * depth_)) {}

  // False if a point's distance from the centre is out of float's comfortable range.
  template <class T>
  bool draw(Points<T> cloud, const T* centre) {
    for (std::int64_t k = cloud.width; k < 2 * depth_; ++k) centred_[k] = 0;
    __builtin_memset(words_of(padded_ - kBlock), 0, depth_ * kBlock * sizeof(int));
    for (int point = 0; point < size_; ++point) {
      const T* from = cloud[point];
      for (std::int64_t k = 0; k < cloud.width; ++k) centred_[k] = from[k] - centre[k];
      if (!round_point(point)) return false;
    }
    for (int k = size_; k < padded_; ++k) steps_[k] = squares_[k] = norms_[k] = errors_[k] = 0;
    return true;
  }

  // Both must have one centre. The rows of `costs` are this one's points.
  void fill_bounds(const Sketch& other, CostMatrix costs) const {
    for (std::int64_t begin = 0; begin < depth_; begin += kSpan) {
      for (int column = 0; column < other.padded_; column += 2 * kBlock) {
        if (begin > 0 || column >= 256) checkpoint();
        for (int row = 0; row < size_; row += kRows) {
          if (column + kBlock < other.padded_) {
            add_products<2>(other, row, column, begin, costs);
          } else {
            add_products<1>(other, row, column, begin, costs);
          }
        }
      }
    }
  }

 private:
  static constexpr int kBlock = kLanes<int>, kRows = min(kVectorRegisters / 4, kBlock);
  // No span of words is longer than kLength, so no sum of products within it can overflow.
  static constexpr std::int64_t kSpan = 512;
  static constexpr float kLength = 32000;
  // More than all rounding of floats in a squared distance, as a share of the squared norms.
  static constexpr double kSlack = 3e-5;

  // A block of points is stored word by word, with a lane for each point.
  int* words_of(int point) const {
    return words_ + (point - point % kBlock) * depth_ + point % kBlock;
  }

  bool round_point(int point) {
    double square = 0, longest = 0, lost = 0;
    for (std::int64_t begin = 0; begin < depth_; begin += kSpan) {
      Vec<float> sums[2] = {};
      for (std::int64_t at = begin; at < min(begin + kSpan, depth_); at += kBlock) {
        for (int half = 0; half < 2; ++half) {
          const Vec<float> values = load(centred_ + 2 * at + half * kBlock);
          sums[half] += values * values;
        }
      }
      const double sum = sum_lanes(sums[0] + sums[1]);
      square += sum;
      longest = max(longest, sum);
    }
    if (!(1e-15 < square && square < 1e30)) return false;

    const float scale = kLength / __builtin_sqrtf(longest), kRounder = 0x1.8p23f;
    int* words = words_of(point);
    for (std::int64_t begin = 0; begin < depth_; begin += kSpan) {
      Vec<float> misses{};
      for (std::int64_t at = begin; at < min(begin + kSpan, depth_); at += kBlock) {
        Vec<unsigned> halves[2];
        for (int half = 0; half < 2; ++half) {
          const Vec<float> values = load(centred_ + 2 * at + half * kBlock) * scale;
          const Vec<float> lifted = values + kRounder, miss = values - (lifted - kRounder);
          halves[half] = (Vec<unsigned>)lifted;  // whose low bits are the whole number
          misses += miss * miss;
        }
        const Vec<unsigned> both = (halves[0] & 0xffff) | halves[1] << 16;
        for (int lane = 0; lane < kBlock; ++lane) words[(at + lane) * kBlock] = both[lane];
      }
      lost += sum_lanes(misses);
    }
    steps_[point] = 1.0 / scale;
    squares_[point] = square * (1 - kSlack);
    errors_[point] = __builtin_sqrt(lost) * steps_[point];
    norms_[point] = __builtin_sqrt(square) + errors_[point];
    return true;
  }

  template <int Vectors>
  void add_products(const Sketch& y, int row, int column, std::int64_t begin,
                    CostMatrix costs) const {
    const int *xs = words_of(row), *ys = y.words_of(column);
    const std::int64_t end = min(begin + kSpan, depth_);
    Vec<int> sums[kRows * Vectors];
#pragma GCC unroll 16
    for (int k = 0; k < kRows * Vectors; ++k) sums[k] = Vec<int>{};
    for (std::int64_t at = begin; at < end; ++at) {
#pragma GCC unroll 16
      for (int k = 0; k < kRows * Vectors; ++k) {
        sums[k] += pair_products(broadcast(xs[at * kBlock + k / Vectors]),
                                 load(ys + (k % Vectors * depth_ + at) * kBlock));
      }
    }
    int products[kRows][Vectors * kBlock];
#pragma GCC unroll 16
    for (int k = 0; k < kRows * Vectors; ++k)
      store(&products[k / Vectors][k % Vectors * kBlock], sums[k]);

    const double least = end == depth_ ? 0 : -kInfinity;
    const int last_row = min(row + kRows, size_);
    for (int j = column; j < min(column + Vectors * kBlock, costs.stride); j += kLanes<double>) {
      const Vec<double> steps = 2 * load(y.steps_ + j), squares = load(y.squares_ + j);
      const Vec<double> norms = 2 * load(y.norms_ + j), errors = 2 * load(y.errors_ + j);
      for (int i = row; i < last_row; ++i) {
        const Vec<double> before =
            begin > 0 ? load(costs[i] + j)
                      : squares + squares_[i] - norms * errors_[i] - errors * norms_[i];
        const Vec<double> product = load_as<double>(&products[i - row][j - column]);
        store(costs[i] + j, max(before - product * (steps * steps_[i]), broadcast(least)));
      }
    }
  }

  const int size_, padded_;
  const std::int64_t depth_;  // in words of two coordinates
  double *const steps_, *const squares_, *const norms_, *const errors_;
  float* const centred_;
  int* const words_;
};

}  // namespace stanchion::STANCHION_ISA
