#include "edit/tile.hpp"
#include "runtime/simd.hpp"

namespace stanchion::STANCHION_ISA {
namespace {

using edit::kTileColumns;
using edit::kTileRows;
using edit::Prefetch;

// Requests the next tile a little at a time, so that memory works while this one is computed. It
// takes the tile's pages in turn: the CPU follows one stream per page, and several run faster.
// Four pages made an edit a fifth faster than one; eight were slower again.
inline void prefetch(Prefetch& ahead, int lines) {
  constexpr int kPage = 4096, kPages = 4, kLine = 64;
  static_assert(edit::kTileEntries<float> * sizeof(float) == kPages * kPage);
  if (!ahead.tile || ahead.requested >= kPages * kPage / kLine) return;
  for (int k = 0; k < lines; ++k) {
    const unsigned line = ahead.requested + k;
    const unsigned offset = line % kPages * kPage + line / kPages * kLine;
    __builtin_prefetch(static_cast<const char*>(ahead.tile) + offset, 0, 2);
  }
  ahead.requested += lines;
}

// Makes `Count` updates per load and store of an entry.
template <int Count, bool HasV, class T>
void update_together(T* tile, const edit::Update<T>* updates, T* sums, Prefetch& ahead) {
  constexpr int kVectors = Count == 1 ? 8 : 4;
  for (int row = 0; row < kTileRows<T>; row += kVectors * kLanes<T>) {
    const auto sum_at = [&](int i) {
      return sums + i / kVectors * kTileRows<T> + row + i % kVectors * kLanes<T>;
    };
    Vec<T> g[Count * kVectors];
#pragma GCC unroll 16
    for (int i = 0; i < Count * kVectors; ++i) g[i] = load(sum_at(i));
    for (int column = 0; column < kTileColumns; ++column) {
      T* entries = tile + column * kTileRows<T> + row;
      prefetch(ahead, kVectors * kVectorBytes / 128);
      Vec<T> u[kVectors];
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) u[i] = load(entries + i * kLanes<T>);
#pragma GCC unroll 16
      for (int i = 0; i < Count * kVectors; ++i) {
        const Vec<T> old = u[i % kVectors];
        u[i % kVectors] = old - updates[i / kVectors].c[column] * g[i];
        if constexpr (HasV) g[i] += old * updates[i / kVectors].v[column];
      }
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) store(entries + i * kLanes<T>, u[i]);
    }
#pragma GCC unroll 16
    for (int i = 0; HasV && i < Count * kVectors; ++i) store(sum_at(i), g[i]);
  }
}

// The lanes hold rows, and are summed at the end.
template <int Keys, class T>
void multiply_along_rows(const T* tile, const T* keys, T* products, Prefetch& ahead) {
  constexpr int kSums = kVectorRegisters / 2, kColumns = kSums / Keys;
  for (int column = 0; column < kTileColumns; column += kColumns) {
    Vec<T> sums[kSums];
#pragma GCC unroll 16
    for (int i = 0; i < kSums; ++i) sums[i] = Vec<T>{};
#pragma GCC unroll 1
    for (int row = 0; row < kTileRows<T>; row += kLanes<T>) {
      prefetch(ahead, kColumns * kVectorBytes / 128);
#pragma GCC unroll 16
      for (int i = 0; i < kSums; ++i) {
        sums[i] += load(keys + i / kColumns * kTileRows<T> + row) *
                   load(tile + (column + i % kColumns) * kTileRows<T> + row);
      }
    }
    T totals[kSums];
#pragma GCC unroll 8
    for (int i = 0; i < kSums; i += kLanes<T>) store(totals + i, sum_each<kLanes<T>>(sums + i));
    for (int key = 0; key < Keys; ++key) {
      T* __restrict to = products + key * kTileColumns + column;
      for (int i = 0; i < kColumns; ++i) to[i] += totals[key * kColumns + i];
    }
  }
}

// The lanes hold keys, `Vectors` vectors of them, and nothing is summed across lanes.
template <int Vectors, class T>
void multiply_across_keys(const T* tile, const T* keys, int stride, double* products,
                          Prefetch& ahead) {
  constexpr int kColumns = kVectorRegisters / 4;
  typedef double Wide __attribute__((vector_size(kLanes<T> * sizeof(double)), aligned(8)));
  for (int column = 0; column < kTileColumns; column += kColumns) {
    const T* entries = tile + column * kTileRows<T>;
    Vec<T> sums[kColumns * Vectors];
#pragma GCC unroll 24
    for (int i = 0; i < kColumns * Vectors; ++i) sums[i] = Vec<T>{};
#pragma GCC unroll 1
    for (int row = 0; row < kTileRows<T>; ++row) {
      prefetch(ahead, 1);
#pragma GCC unroll 24
      for (int i = 0; i < kColumns * Vectors; ++i) {
        sums[i] += entries[i / Vectors * kTileRows<T> + row] *
                   load(keys + row * stride + i % Vectors * kLanes<T>);
      }
    }
#pragma GCC unroll 24
    for (int i = 0; i < kColumns * Vectors; ++i) {
      const int at = (column + i / Vectors) * stride + i % Vectors * kLanes<T>;
      *reinterpret_cast<Wide*>(products + at) += __builtin_convertvector(sums[i], Wide);
    }
  }
}

// Calls step<n>(first) on groups of n keys that together make up `count`.
template <class Step>
void in_groups(int count, Step step) {
  constexpr int kAtOnce = kVectorRegisters / 8;
  int first = 0;
  for (; first + kAtOnce <= count; first += kAtOnce) step.template operator()<kAtOnce>(first);
  for (; first < count; ++first) step.template operator()<1>(first);
}

}  // namespace
}  // namespace stanchion::STANCHION_ISA

namespace stanchion::edit {

using namespace STANCHION_ISA;

template <Isa isa, class T>
void Tile<isa, T>::update(const TileUpdates<T>& work, Prefetch& ahead) {
  in_groups(work.count, [&]<int Count>(int k) {
    const auto together =
        work.has_v ? update_together<Count, true, T> : update_together<Count, false, T>;
    together(work.tile, work.updates + k, work.sums + k * kTileRows<T>, ahead);
  });
}

template <Isa isa, class T>
void Tile<isa, T>::multiply_few(const T* tile, const T* keys, int count, T* products,
                                Prefetch& ahead) {
  in_groups(count, [&]<int Keys>(int k) {
    multiply_along_rows<Keys>(tile, keys + k * kTileRows<T>, products + k * kTileColumns, ahead);
  });
}

template <Isa isa, class T>
void Tile<isa, T>::multiply_many(const T* tile, const T* keys, int count, double* products,
                                 Prefetch& ahead) {
  for (int k = 0; k < count; k += 3 * kLanes<T>) {
    const int vectors = (count - k) / kLanes<T>;
    const auto multiply = vectors == 1   ? multiply_across_keys<1, T>
                          : vectors == 2 ? multiply_across_keys<2, T>
                                         : multiply_across_keys<3, T>;
    multiply(tile, keys + k, count, products + k, ahead);
  }
}

template <Isa isa, class T>
void Tile<isa, T>::catch_up(const Update<T>& update, double* products, int keys, int first,
                            double* sums) {
  for (int key = first - first % kLanes<double>; key < keys; key += kLanes<double>) {
    Vec<double> sum = load(sums + key);
    for (int column = 0; column < kTileColumns; ++column) {
      const Vec<double> old = load(products + column * keys + key);
      store(products + column * keys + key, old - double{update.c[column]} * sum);
      sum += old * double{update.v[column]};
    }
    store(sums + key, sum);
  }
}

template struct Tile<kIsa, float>;
template struct Tile<kIsa, double>;

}  // namespace stanchion::edit
