#include "aggregate/geometric_median.hpp"

#include <algorithm>
#include <cmath>

#include "runtime/checkpoint.hpp"

namespace stanchion::aggregate {
namespace {

constexpr int kMaxSteps = 10'000;
constexpr double kTolerance = 1e-11;  // of a step, relative to the harmonic mean distance

std::size_t find_medoid(const std::vector<double>& distances, std::size_t count) {
  std::vector<double> sums(count);
  for (std::size_t k = 0; k < count * count; ++k) sums[k / count] += std::sqrt(distances[k]);
  return std::min_element(sums.begin(), sums.end()) - sums.begin();
}

}  // namespace

// Weiszfeld's iteration crawls near a data point, and only the medoid can be the optimum. So each
// step bounds the other distances by parabolas, as he does, but keeps the medoid's as it is.
std::vector<double> geometric_median_weights(const std::vector<double>& distances,
                                             std::size_t count) {
  const std::size_t medoid = find_medoid(distances, count);
  const double* squares = &distances[medoid * count];
  const double copies = std::count(squares, squares + count, 0.0);
  // With the medoid as origin, the estimate is a sum of the points by `weights`. `products` are its
  // inner products with them, and `length` is its norm.
  std::vector<double> weights(count), products(count), pulls(count);
  double length = 0;
  for (int step = 0; step < kMaxSteps; ++step) {
    double total = 0, force = 0, moved = 0;
    for (std::size_t j = 0; j < count; ++j) {
      const double square = squares[j] - 2 * products[j] + length * length;
      pulls[j] = squares[j] == 0 ? 0 : 1 / std::sqrt(std::max(square, 1e-16 * squares[j]));
      total += pulls[j];
    }
    for (std::size_t j = 0; j < count; ++j) {
      products[j] = 0;
      for (std::size_t k = 0; k < count; ++k) {
        products[j] += pulls[k] * (squares[j] + squares[k] - distances[j * count + k]) / 2;
      }
      force += pulls[j] * products[j];
    }
    force = std::sqrt(force);
    if (!(force > copies)) {
      std::fill(weights.begin(), weights.end(), 0);
      break;
    }
    const double scale = (1 - copies / force) / total;
    for (std::size_t j = 0; j < count; ++j) {
      moved += std::abs(scale * pulls[j] - weights[j]) * std::sqrt(squares[j]);
      weights[j] = scale * pulls[j];
      products[j] *= scale;
    }
    length = scale * force;
    if (moved * total < kTolerance * count) break;
    checkpoint();
  }
  double rest = 1;
  for (double weight : weights) rest -= weight;
  weights[medoid] = rest;
  return weights;
}

}  // namespace stanchion::aggregate
