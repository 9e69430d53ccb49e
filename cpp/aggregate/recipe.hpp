// What a rule decides from the distances alone, before any coordinate is combined.
#pragma once

#include <cstddef>
#include <vector>

namespace stanchion::aggregate {

enum class Rule { nnm_trimmed_mean, trimmed_mean, median, krum, geometric_median };

constexpr std::size_t kMostRows = 1024;  // in a group, and in a table of distances

struct Group {
  std::vector<unsigned> rows;
  unsigned faulty;  // less than half of them
};

// See `Combination`, which views it.
struct Recipe {
  std::vector<unsigned> rows;
  unsigned trim = 0, centre = 0, neighbours = 0, shared = 0;
  std::vector<unsigned short> mixes;
  std::vector<double> weights;
};

inline bool needs_distances(Rule rule) {
  return rule != Rule::trimmed_mean && rule != Rule::median;
}

// `distances` are squared, and between the group's rows: a symmetric matrix without NaN.
Recipe make_recipe(Rule rule, const Group& group, const std::vector<double>& distances);

}  // namespace stanchion::aggregate
