#include "edit/strip.hpp"
#include "runtime/simd.hpp"

namespace stanchion::STANCHION_ISA {
namespace {

using edit::kMaxKeys;
using edit::kStripRows;
using edit::kTileColumns;

constexpr int kKeysAtOnce = kVectorRegisters / 8;

// Requests the next tile a little at a time, so that memory works while this one is computed. It
// takes the tile's pages in turn: the CPU follows one stream per page, and several run faster.
// Four pages made an edit a fifth faster than one; eight were slower again.
struct Prefetcher {
  static constexpr int kPage = 4096, kPages = 4, kLine = 64;
  const char* tile;
  int requested, lines;

  void step(int count) {
    if (requested >= lines) return;
    for (int k = 0; k < count; ++k) {
      const unsigned line = requested + k;
      __builtin_prefetch(tile + line % kPages * kPage + line / kPages * kLine, 0, 2);
    }
    requested += count;
  }
};

// Makes `Keys` updates per load and store of an entry. `sums` holds each row's running sum of u *
// v.
template <int Keys, class T>
void update_tile(T* tile, const T* c, const T* v, T* sums, Prefetcher& ahead) {
  constexpr int kVectors = Keys == 1 ? 8 : 4;
  for (int row = 0; row < kStripRows<T>; row += kVectors * kLanes<T>) {
    const auto sum_at = [&](int i) {
      return sums + i / kVectors * kStripRows<T> + row + i % kVectors * kLanes<T>;
    };
    Vec<T> g[Keys * kVectors];
#pragma GCC unroll 16
    for (int i = 0; i < Keys * kVectors; ++i) g[i] = load(sum_at(i));
    for (int column = 0; column < kTileColumns; ++column) {
      T* entries = tile + column * kStripRows<T> + row;
      ahead.step(kVectors * kVectorBytes / 128);
      Vec<T> u[kVectors];
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) u[i] = load(entries + i * kLanes<T>);
#pragma GCC unroll 16
      for (int i = 0; i < Keys * kVectors; ++i) {
        const int at = i / kVectors * kTileColumns + column;
        const Vec<T> old = u[i % kVectors];
        u[i % kVectors] = old - c[at] * g[i];
        g[i] += old * v[at];
      }
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) store(entries + i * kLanes<T>, u[i]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < Keys * kVectors; ++i) store(sum_at(i), g[i]);
  }
}

template <int Keys, class T>
void multiply_tile(const T* tile, const T* keys, T* products, Prefetcher& ahead) {
  constexpr int kSums = kVectorRegisters / 2, kColumns = kSums / Keys;
  for (int column = 0; column < kTileColumns; column += kColumns) {
    Vec<T> sums[kSums];
#pragma GCC unroll 16
    for (int i = 0; i < kSums; ++i) sums[i] = Vec<T>{};
#pragma GCC unroll 1
    for (int row = 0; row < kStripRows<T>; row += kLanes<T>) {
      ahead.step(kColumns * kVectorBytes / 128);
#pragma GCC unroll 16
      for (int i = 0; i < kSums; ++i) {
        sums[i] += load(keys + i / kColumns * kStripRows<T> + row) *
                   load(tile + (column + i % kColumns) * kStripRows<T> + row);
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

// Calls step<n>(first) on groups of n keys that together make up `count`.
template <class Step>
void in_groups(int count, Step step) {
  int first = 0;
  for (; first + kKeysAtOnce <= count; first += kKeysAtOnce) {
    step.template operator()<kKeysAtOnce>(first);
  }
  for (; first < count; ++first) step.template operator()<1>(first);
}

template <class T>
void sweep_strip(const edit::StripWork<T>& work) {
  constexpr int kTileEntries = kTileColumns * kStripRows<T>;
  static_assert(kTileEntries * sizeof(T) == Prefetcher::kPages * Prefetcher::kPage);
  alignas(64) T sums[kMaxKeys][kStripRows<T>];
  __builtin_memset(sums, 0, work.updates * sizeof sums[0]);
  T* tile = work.entries;
  for (int column = 0; column < work.columns; column += kTileColumns, tile += kTileEntries) {
    const char* next = reinterpret_cast<const char*>(tile + kTileEntries);
    const bool is_last = column + kTileColumns == work.columns;
    Prefetcher ahead{next, 0, is_last ? 0 : kTileEntries * int{sizeof(T)} / Prefetcher::kLine};
    in_groups(work.updates, [&]<int Keys>(int k) {
      const int at = edit::entry_at(work.updates, k, column);
      update_tile<Keys>(tile, work.c + at, work.v + at, sums[k], ahead);
    });
    in_groups(work.keys, [&]<int Keys>(int k) {
      const T* keys = work.key_entries + k * kStripRows<T>;
      multiply_tile<Keys>(tile, keys, work.products + edit::entry_at(work.keys, k, column), ahead);
    });
  }
}

}  // namespace
}  // namespace stanchion::STANCHION_ISA

namespace stanchion::edit {

template <>
void Strip<STANCHION_ISA::kIsa>::sweep(const StripWork<float>& work) {
  STANCHION_ISA::sweep_strip(work);
}

template <>
void Strip<STANCHION_ISA::kIsa>::sweep(const StripWork<double>& work) {
  STANCHION_ISA::sweep_strip(work);
}

}  // namespace stanchion::edit
