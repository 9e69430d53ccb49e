// Distances from differences: those from inner products cancel to noise for near-equal rows.
#include "aggregate/passes.hpp"
#include "runtime/simd.hpp"

namespace stanchion::STANCHION_ISA {
namespace {

using aggregate::Columns;

constexpr std::size_t kTile = 1024;                    // columns that are summed in one type
constexpr int kSide = kVectorRegisters == 32 ? 4 : 3;  // rows; their pairs fill the registers
// Outside these bounds, a sum of floats may have lost terms to underflow, or have overflowed.
constexpr double kLeastSum = 1e-25, kGreatestSum = 1e38;

// On the diagonal, `left` and `right` are the same rows, and only the pairs i < j are summed.
template <class Sum, int Side, bool IsDiagonal, class T>
void sum_squares(const T* const* left, const T* const* right, std::size_t length, double* sums) {
  Vec<Sum> totals[Side][Side] = {};
  for (std::size_t column = 0; column < length; column += kLanes<Sum>) {
    Vec<Sum> values[Side];
    for (int i = 0; i < Side; ++i) values[i] = load_as<Sum>(left[i] + column);
    for (int j = 0; j < Side; ++j) {
      const Vec<Sum> other = IsDiagonal ? values[j] : load_as<Sum>(right[j] + column);
      for (int i = 0; i < (IsDiagonal ? j : Side); ++i) {
        const Vec<Sum> difference = values[i] - other;
        totals[i][j] += difference * difference;
      }
    }
  }
#pragma GCC unroll 16
  for (int k = 0; k < Side * Side; ++k) sums[k] = sum_lanes(totals[k / Side][k % Side]);
}

template <class Sum, class T>
double checked(double sum, const T* a, const T* b, std::size_t length) {
  if (sizeof(Sum) == sizeof(double) || (sum > kLeastSum && sum < kGreatestSum)) return sum;
  if (sum == 0 && __builtin_memcmp(a, b, length * sizeof(T)) == 0) return 0;
  sum_squares<double, 1, false>(&a, &b, length, &sum);
  return sum;
}

template <class Sum, class T>
void add_pairs(Columns<T> columns, const unsigned* rows, unsigned count, double* table) {
  for (std::size_t first = 0; first < columns.length; first += kTile) {
    const std::size_t length = min(kTile, columns.length - first);
    for (unsigned top = 0; top < count; top += kSide) {
      for (unsigned side = top; side < count; side += kSide) {
        const T *left[kSide], *right[kSide];
        for (unsigned k = 0; k < kSide; ++k) {
          left[k] = columns.data + rows[min(top + k, count - 1)] * columns.stride + first;
          right[k] = columns.data + rows[min(side + k, count - 1)] * columns.stride + first;
        }
        double sums[kSide * kSide];
        if (top == side) {
          sum_squares<Sum, kSide, true>(left, right, length, sums);
        } else {
          sum_squares<Sum, kSide, false>(left, right, length, sums);
        }
        for (unsigned j = 0; j < kSide && side + j < count; ++j) {
          for (unsigned i = 0; i < kSide && top + i < side + j; ++i) {
            table[(top + i) * count + side + j] +=
                checked<Sum>(sums[i * kSide + j], left[i], right[j], length);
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
