// Recursive least squares for model edits: Δ = R Kᵀ (A + K Kᵀ)⁻¹, as keys K and targets R change.
//
// The inverse is kept as U diag(s) Uᵀ, with U unit upper triangular. An edit changes every row of
// U and of Δᵀ by one rule, so both form one matrix [U | Δᵀ], stored in strips of tiles.
//
// An edit needs the product of its key with that matrix before it can change any of it. To read
// memory only once, the change waits as a plan, and is made by the pass that multiplies the next
// key. A plan is checked before it is kept, so a rejected edit has changed nothing.
#pragma once

#include <cstddef>
#include <vector>

#include "edit/plan.hpp"
#include "runtime/scratch.hpp"

namespace stanchion::edit {

template <class T>
class Solver {
 public:
  // `inverse_factor` is L⁻¹, row by row, where A = L Lᵀ.
  Solver(const double* inverse_factor, int in_features, int out_features);

  int in_features() const { return in_features_; }
  int out_features() const { return out_features_; }

  // Adds (weight 1) or removes (weight -1) all the edits or, if it throws, none.
  void edit(const double* keys, const double* targets, std::size_t count, double weight);

  // Writes Δ, row by row.
  void read_delta(T* delta);

  // Writes base + Δ, rounded once. Both are stored row by row, or else column by column.
  void write_sum(const float* base, float* total, bool is_transposed);

 private:
  int strips() const { return width_ / kTileRows<T>; }
  std::size_t entry_count() const;
  // Strips start at the diagonal: `column` is not left of it.
  T* tile(int strip, int column) const;

  void edit_block(const double* keys, const double* targets, int count, double weight,
                  std::size_t first_row);
  // Both carry out the waiting plan, and return the keys' products with the result, as
  // (columns, padded keys). `sweep` does so in one pass, for few keys or none.
  std::vector<double> sweep(const double* keys, int count);
  std::vector<double> multiply_block(const double* keys, int count);

  const int in_features_, out_features_;
  const int width_, columns_;  // of U and of the whole matrix, with padding
  Scratch memory_, partial_products_;
  T* entries_;
  Plan<T> plan_;
  bool backwards_ = false;
};

}  // namespace stanchion::edit
