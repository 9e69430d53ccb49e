// Distances from differences: those from inner products cancel to noise for near-equal rows.
#include "aggregate/passes.hpp"
#include "runtime/simd.hpp"

namespace stanchion::STANCHION_ISA {
namespace {

using aggregate::Columns;

constexpr std::size_t kTile = 1024;  // columns that are summed in one type
// Rows on each side of a block, whose pairs fill half of the registers.
constexpr int kLeft = 4, kRight = kVectorRegisters / 8;
constexpr int kAhead = kRight / 2;  // rows of the next tile that each block asks memory for
// Outside these bounds, a sum of floats may have lost terms to underflow, or have overflowed.
constexpr double kLeastSum = 1e-25, kGreatestSum = 1e38;

// On the diagonal, `left` and `right` are the same rows, and only the pairs i < j are summed.
template <class Sum, int Left, int Right, bool IsDiagonal, class T>
void sum_squares(const T* const* left, const T* const* right, const T* const* ahead,
                 std::size_t length, double* sums) {
  Vec<Sum> totals[Left * Right];
#pragma GCC unroll 16
  for (int k = 0; k < Left * Right; ++k) totals[k] = Vec<Sum>{};
  for (std::size_t column = 0; column < length; column += kLanes<Sum>) {
    for (int k = 0; Left > 1 && k < kAhead; ++k) __builtin_prefetch(ahead[k] + column, 0, 2);
    Vec<Sum> values[Left];
    for (int i = 0; i < Left; ++i) values[i] = load_as<Sum>(left[i] + column);
#pragma GCC unroll 4
    for (int j = 0; j < Right; ++j) {
      const Vec<Sum> other = IsDiagonal ? values[j] : load_as<Sum>(right[j] + column);
#pragma GCC unroll 4
      for (int i = 0; i < (IsDiagonal ? j : Left); ++i) {
        const Vec<Sum> difference = values[i] - other;
        totals[j * Left + i] += difference * difference;
      }
    }
  }
#pragma GCC unroll 16
  for (int k = 0; k < Left * Right; ++k) sums[k] = sum_lanes(totals[k]);
}

template <class Sum, class T>
double checked(double sum, const T* a, const T* b, std::size_t length) {
  if (sizeof(Sum) == sizeof(double) || (sum > kLeastSum && sum < kGreatestSum)) return sum;
  if (sum == 0 && __builtin_memcmp(a, b, length * sizeof(T)) == 0) return 0;
  sum_squares<double, 1, 1, false>(&a, &b, &a, length, &sum);
  return sum;
}

template <class Sum, class T>
void add_pairs(Columns<T> columns, const unsigned* rows, unsigned count, double* table) {
  for (std::size_t first = 0; first < columns.length; first += kTile) {
    const std::size_t length = min(kTile, columns.length - first);
    const auto row_at = [&](unsigned k) {
      return columns.data + rows[min(k, count - 1)] * columns.stride + first;
    };
    unsigned fetched = 0;
    for (unsigned top = 0; top < count; top += kLeft) {
      for (unsigned side = top, width; side < count; side += width) {
        const T *left[kLeft], *right[kLeft], *ahead[kAhead];
        for (unsigned k = 0; k < kLeft; ++k) left[k] = row_at(top + k), right[k] = row_at(side + k);
        for (const T*& row : ahead) row = row_at(fetched++) + length;
        double sums[kLeft * kLeft];
        width = top == side ? kLeft : kRight;
        if (top == side) {
          sum_squares<Sum, kLeft, kLeft, true>(left, right, ahead, length, sums);
        } else {
          sum_squares<Sum, kLeft, kRight, false>(left, right, ahead, length, sums);
        }
        for (unsigned j = 0; j < width && side + j < count; ++j) {
          for (unsigned i = 0; i < kLeft && top + i < side + j; ++i) {
            table[(top + i) * count + side + j] +=
                checked<Sum>(sums[j * kLeft + i], left[i], right[j], length);
          }
        }
      }
    }
  }
}

}  // namespace
}  // namespace stanchion::STANCHION_ISA

namespace stanchion::aggregate {

using namespace STANCHION_ISA;

template <>
void add_distances<kIsa>(Columns<float> columns, const unsigned* rows, unsigned count,
                         bool is_precise, double* table) {
  if (is_precise) return add_pairs<double>(columns, rows, count, table);
  add_pairs<float>(columns, rows, count, table);
}

template <>
void add_distances<kIsa>(Columns<double> columns, const unsigned* rows, unsigned count, bool,
                         double* table) {
  add_pairs<double>(columns, rows, count, table);
}

}  // namespace stanchion::aggregate
