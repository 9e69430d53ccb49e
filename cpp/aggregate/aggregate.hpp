// Robust aggregation of groups of rows, which are read where they lie.
#pragma once

#include <cstddef>
#include <vector>

#include "aggregate/recipe.hpp"

namespace stanchion::aggregate {

template <class T>
struct Problem {
  const T* vectors;  // (rows, columns)
  std::size_t rows, columns;
  Rule rule;
  std::vector<Group> groups;
  T* results;  // (groups, columns)
};

// A group's result has the same bits whatever other groups there are. Returns false if it may have
// met a value that is not finite; the results of groups with such rows are then meaningless.
template <class T>
bool run(const Problem<T>& problem);

}  // namespace stanchion::aggregate
