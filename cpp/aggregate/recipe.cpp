#include "aggregate/recipe.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>

#include "aggregate/geometric_median.hpp"

namespace stanchion::aggregate {
namespace {

// The geometric median leaves out rows that are a million times farther than the majority.
constexpr double kAbsurdlyFar = 1e12;

// Each row's nearest rows, itself first. Ties go by place in the group.
struct Neighbours {
  Neighbours(const std::vector<double>& distances, unsigned count, unsigned kept) : kept(kept) {
    std::vector<unsigned short> order(count);
    double least = 0;
    for (unsigned row = 0; row < count; ++row) {
      const double* from = &distances[row * count];
      std::iota(order.begin(), order.end(), 0);
      std::sort(order.begin(), order.end(), [&](unsigned a, unsigned b) {
        return std::tuple(a != row, from[a], a) < std::tuple(b != row, from[b], b);
      });
      lists.insert(lists.end(), order.begin(), order.begin() + kept);
      double score = 0;
      for (unsigned k = 0; k < kept; ++k) score += from[order[k]];
      if (row == 0 || score < least) least = score, central = row, radius = from[order[kept - 1]];
    }
  }

  unsigned kept;
  std::vector<unsigned short> lists;
  unsigned central = 0;  // Krum's choice
  double radius = 0;     // squared, from it to its farthest neighbour
};

// The rows that are everybody's neighbours are listed once, and so are summed once.
void list_mixes(const Neighbours& neighbours, Recipe& recipe) {
  const unsigned count = recipe.rows.size();
  std::vector<unsigned> uses(count);
  for (unsigned row : neighbours.lists) ++uses[row];
  for (unsigned row = 0; row < count; ++row) {
    if (uses[row] == count) recipe.mixes.push_back(row);
  }
  recipe.neighbours = neighbours.kept;
  recipe.shared = recipe.mixes.size();
  for (unsigned row : neighbours.lists) {
    if (uses[row] < count) recipe.mixes.push_back(row);
  }
}

Recipe geometric_recipe(const Group& group, const std::vector<double>& distances,
                        const Neighbours& neighbours) {
  const std::size_t count = group.rows.size();
  const double limit = kAbsurdlyFar * neighbours.radius;
  std::vector<unsigned> near;
  for (unsigned row = 0; row < count; ++row) {
    const double distance = distances[neighbours.central * count + row];
    if (distance <= limit && std::isfinite(distance)) near.push_back(row);
  }
  Recipe recipe;
  std::vector<double> among;
  for (unsigned row : near) {
    if (row == neighbours.central) recipe.centre = recipe.rows.size();
    recipe.rows.push_back(group.rows[row]);
    for (unsigned other : near) among.push_back(distances[row * count + other]);
  }
  recipe.weights = geometric_median_weights(among, near.size());
  return recipe;
}

}  // namespace

Recipe make_recipe(Rule rule, const Group& group, const std::vector<double>& distances) {
  const unsigned count = group.rows.size();
  Recipe recipe;
  recipe.rows = group.rows;
  recipe.trim = rule == Rule::median ? (count - 1) / 2 : group.faulty;
  if (!needs_distances(rule)) return recipe;
  const Neighbours neighbours(distances, count, count - group.faulty);
  if (rule == Rule::geometric_median) return geometric_recipe(group, distances, neighbours);
  if (rule == Rule::krum) {
    recipe.rows = {group.rows[neighbours.central]};
    recipe.trim = 0;
  } else {
    recipe.centre = neighbours.central;
    list_mixes(neighbours, recipe);
  }
  return recipe;
}

}  // namespace stanchion::aggregate
