// The two passes over the coordinates.
#pragma once

#include <cstddef>

#include "runtime/comparator.hpp"
#include "runtime/isa.hpp"

namespace stanchion::aggregate {

constexpr std::size_t kBlock = 64;  // columns; the floats in four of the widest vectors

// Some columns of all rows: a multiple of kBlock.
template <class T>
struct Columns {
  const T* data;
  std::size_t stride, length;
};

// Adds the squared distance between rows[i] and rows[j] to table[i * count + j], for i < j. Short
// runs of floats are summed as floats, unless `is_precise`.
template <Isa, class T>
void add_distances(Columns<T> columns, const unsigned* rows, unsigned count, bool is_precise,
                   double* table);

// The mean of `rows` by `weights`, if there are any. Or else their trimmed mean, after each has
// been replaced by the mean of its `neighbours`, if it has any.
struct Combination {
  const unsigned* rows;
  unsigned count, trim;
  unsigned
      centre;  // sums are taken relative to this row, so that near-equal ones keep their digits
  unsigned neighbours, shared;
  const unsigned short* mixes;  // the `shared` neighbours of all rows, then each row's others
  const double* weights;
  const Comparator* network;  // sorts `count` values
  std::size_t network_length;
};

// `scratch` is aligned, and holds 2 * count * kBlock values. Returns whether all it read was
// finite.
template <Isa, class T>
bool combine(Columns<T> columns, const Combination& combination, T* scratch, T* result);

}  // namespace stanchion::aggregate
