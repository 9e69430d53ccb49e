// Mixes, sorts and averages a few vectors of columns at a time, a column per lane.
#include "aggregate/passes.hpp"
#include "runtime/simd.hpp"

namespace stanchion::STANCHION_ISA {
namespace {

using aggregate::Columns;
using aggregate::Combination;

constexpr int kVectors = 4;  // per row and step, so that each index that is read serves several
constexpr int kLongestUnrolled = 32;
constexpr std::size_t kPrefetchBytes = 512;

template <class T>
struct Strip {
  Vec<T> at[kVectors];
};

template <class V>
inline void exchange(V& low, V& high) {
  const V least = min(low, high);
  high = max(high, low);
  low = least;
}

template <int Size>
struct Network {
  constexpr Network() {
    for_each_comparator(Size, [&](Comparator pair) { pairs[length++] = pair; });
  }
  Comparator pairs[Size * Size]{};
  int length = 0;
};

// Sorts in registers. `count` is at most three less than Size.
template <int Size, class T>
void sort_unrolled(Strip<T>* strips, unsigned count) {
  static constexpr Network<Size> kNetwork;
  for (int k = 0; k < kVectors; ++k) {
    Vec<T> values[Size];
#pragma GCC unroll 32
    for (unsigned row = 0; row < Size; ++row) {
      values[row] = row + 3 < Size || row < count ? strips[row].at[k] : broadcast<T>(kInfinity);
    }
    [&]<std::size_t... Pair>(std::index_sequence<Pair...>) __attribute__((always_inline)) {
      (exchange(values[kNetwork.pairs[Pair].low], values[kNetwork.pairs[Pair].high]), ...);
    }(std::make_index_sequence<kNetwork.length>{});
#pragma GCC unroll 32
    for (unsigned row = 0; row < Size; ++row) {
      if (row + 3 < Size || row < count) strips[row].at[k] = values[row];
    }
  }
}

template <int Size = 4, class T>
inline void sort(Strip<T>* strips, const Combination& how) {
  if constexpr (Size <= kLongestUnrolled) {
    return how.count <= Size ? sort_unrolled<Size>(strips, how.count) : sort<Size + 4>(strips, how);
  } else {
    for (const Comparator* pair = how.network; pair != how.network + how.network_length; ++pair) {
      Strip<T>&low = strips[pair->low], &high = strips[pair->high];
      for (int k = 0; k < kVectors; ++k) exchange(low.at[k], high.at[k]);
    }
  }
}

// A power of two, which changes no digit, by which a sum of `count` differences cannot overflow.
template <class T>
T safe_scale(unsigned count) {
  return T(1) / (4u << (31 - __builtin_clz(count)));
}

template <class T>
inline const unsigned short* add_listed(const Strip<T>* strips, const unsigned short* list,
                                        unsigned count, Strip<T>& sum) {
  for (const unsigned short* end = list + count; list != end; ++list) {
    for (int k = 0; k < kVectors; ++k) sum.at[k] += strips[*list].at[k];
  }
  return list;
}

template <bool IsMixed, class T>
bool trimmed_mean(Columns<T> columns, const Combination& combination, T* scratch, T* result) {
  const Combination how = combination;  // a copy, which no store can alias
  Strip<T>*rows = reinterpret_cast<Strip<T>*>(scratch), *sorted = rows + IsMixed * how.count;
  const unsigned kept = how.count - 2 * how.trim;
  const T scale = safe_scale<T>(kept), to_mean = 1 / (scale * kept);
  const T mix_scale = safe_scale<T>(how.count), to_mix = 1 / (mix_scale * max(how.neighbours, 1u));
  Strip<T> zeros{};  // until they meet infinity or NaN
  for (std::size_t first = 0; first < columns.length; first += kVectors * kLanes<T>) {
    Strip<T> centre;
    for (int k = 0; k < kVectors; ++k) {
      const T* from = columns.data + how.rows[how.centre] * columns.stride + first;
      centre.at[k] = load(from + k * kLanes<T>);
    }
    for (unsigned row = 0; row < how.count; ++row) {
      const T* from = columns.data + how.rows[row] * columns.stride + first;
      for (int byte = 0; byte < kVectors * kVectorBytes; byte += 64) {
        __builtin_prefetch(reinterpret_cast<const char*>(from) + kPrefetchBytes + byte);
      }
      for (int k = 0; k < kVectors; ++k) {
        const Vec<T> value = load(from + k * kLanes<T>);
        zeros.at[k] += value * T(0);
        rows[row].at[k] = IsMixed ? value * mix_scale - centre.at[k] * mix_scale : value;
      }
    }
    if constexpr (IsMixed) {
      Strip<T> shared{};
      const unsigned short* list = add_listed(rows, how.mixes, how.shared, shared);
      for (unsigned row = 0; row < how.count; ++row) {
        Strip<T> sum = shared;
        list = add_listed(rows, list, how.neighbours - how.shared, sum);
        for (int k = 0; k < kVectors; ++k) sorted[row].at[k] = sum.at[k];
      }
    }
    sort(sorted, how);
    const Strip<T> middle = sorted[how.count / 2];
    Strip<T> sum{};
    for (unsigned row = how.trim; row < how.count - how.trim; ++row) {
      for (int k = 0; k < kVectors; ++k)
        sum.at[k] += sorted[row].at[k] * scale - middle.at[k] * scale;
    }
    for (int k = 0; k < kVectors; ++k) {
      const Vec<T> mean = middle.at[k] + sum.at[k] * to_mean;
      store(result + first + k * kLanes<T>, IsMixed ? centre.at[k] + mean * to_mix : mean);
    }
  }
  return sum_lanes(zeros.at[0] + zeros.at[1] + zeros.at[2] + zeros.at[3]) == 0;
}

template <class T>
bool weighted_mean(Columns<T> columns, const Combination& how, T* result) {
  bool is_finite = true;
  for (std::size_t first = 0; first < columns.length; first += aggregate::kBlock) {
    const T* centre = columns.data + how.rows[how.centre] * columns.stride + first;
    double sums[aggregate::kBlock] = {};
    for (unsigned row = 0; row < how.count; ++row) {
      const T* from = columns.data + how.rows[row] * columns.stride + first;
      for (std::size_t k = 0; k < aggregate::kBlock; ++k) {
        sums[k] += how.weights[row] * (double(from[k]) - centre[k]);
      }
    }
    for (std::size_t k = 0; k < aggregate::kBlock; ++k) {
      result[first + k] = centre[k] + sums[k];
      is_finite &= sums[k] * 0 == 0;
    }
  }
  return is_finite;
}

template <class T>
bool combine_rows(Columns<T> columns, const Combination& how, T* scratch, T* result) {
  if (how.weights) return weighted_mean(columns, how, result);
  if (how.neighbours) return trimmed_mean<true>(columns, how, scratch, result);
  return trimmed_mean<false>(columns, how, scratch, result);
}

}  // namespace
}  // namespace stanchion::STANCHION_ISA

namespace stanchion::aggregate {

using namespace STANCHION_ISA;

template <>
bool combine<kIsa>(Columns<float> columns, const Combination& how, float* scratch, float* result) {
  return combine_rows(columns, how, scratch, result);
}

template <>
bool combine<kIsa>(Columns<double> columns, const Combination& how, double* scratch,
                   double* result) {
  return combine_rows(columns, how, scratch, result);
}

}  // namespace stanchion::aggregate
