// Bierman's recursion, on vectors alone: what a block of edits will do to the solver's matrix.
#pragma once

#include <stdexcept>
#include <vector>

#include "edit/tile.hpp"

namespace stanchion::edit {

// The edit in row `row` of a call cannot be made.
struct Rejected : std::runtime_error {
  enum Reason { not_definite, overflow };

  Rejected(Reason reason, std::size_t row) : runtime_error("edit"), reason(reason), row(row) {}

  Reason reason;
  std::size_t row;
};

template <class T>
struct Plan {
  std::vector<double> s;  // the diagonal factor, once the updates are made; zero beside Δᵀ
  int count = 0;
  std::vector<Update<T>> updates = {};  // (tiles, count)
};

// `products` is (s.size(), padded keys), and holds each key times the matrix: Uᵀk, and then Δk - r.
// `weight` is 1 to add and -1 to remove. Rows are reported from `first_row` on.
template <class T>
Plan<T> plan_edits(std::vector<double> s, std::vector<double> products, int count, double weight,
                   std::size_t first_row);

}  // namespace stanchion::edit
