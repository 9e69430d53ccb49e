#include "edit/plan.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "edit/strip.hpp"

namespace stanchion::edit {
namespace {

// Removal divides by 1 - kᵀPk. Below this, over half of that number's digits are rounding error.
template <class T>
const double kLeastMargin = std::sqrt(std::numeric_limits<T>::epsilon());

// An entry changes by c times a sum of entries times v. Factors below this leave ample room.
template <class T>
const double kLargestFactor = std::sqrt(std::numeric_limits<T>::max());

}  // namespace

template <class T>
Plan<T> plan_edits(std::vector<double> s, const std::vector<double>& products, int columns,
                   double weight, std::size_t first_row) {
  const int keys = static_cast<int>(products.size()) / columns, width = static_cast<int>(s.size());
  Plan<T> plan{std::move(s), keys, std::vector<T>(products.size()),
               std::vector<T>(products.size())};

  // The products were taken before any of these edits. Each edit changes the later keys' products
  // as it changes a row of the matrix, with `sums[edit][later key]` as the running sum.
  double a[kMaxKeys], f[kMaxKeys], sums[kMaxKeys][kMaxKeys];
  double c_size[kMaxKeys] = {}, v_size[kMaxKeys] = {};
  std::fill_n(a, keys, weight);
  for (int k = 0; k < keys; ++k) std::fill_n(sums[k], keys, 0.0);
  for (int column = 0; column < columns; ++column) {
    for (int k = 0; k < keys; ++k) f[k] = products[entry_at(keys, k, column)];
    double diagonal = column < width ? plan.s[column] : 0;
    for (int k = 0; k < keys; ++k) {
      const double c = f[k] / a[k], v = diagonal * f[k], next_a = a[k] + f[k] * v;
      diagonal *= a[k] / next_a;
      a[k] = next_a;
      for (int later = k + 1; later < keys; ++later) {
        const double old = f[later];
        f[later] = old - c * sums[k][later];
        sums[k][later] += old * v;
      }
      plan.c[entry_at(keys, k, column)] = static_cast<T>(c);
      plan.v[entry_at(keys, k, column)] = static_cast<T>(v);
      c_size[k] += std::abs(c);
      v_size[k] += std::abs(v);
    }
    if (column < width) plan.s[column] = diagonal;
  }

  // Written so that NaN fails. An edit depends only on those before it, so the first is the cause.
  for (int k = 0; k < keys; ++k) {
    if (weight < 0 && !(a[k] < -kLeastMargin<T>)) {
      throw Rejected(Rejected::not_definite, first_row + k);
    }
    const double limit = kLargestFactor<T>;
    if (!(std::abs(a[k]) < limit && c_size[k] < limit && v_size[k] < limit &&
          c_size[k] * v_size[k] < limit)) {
      throw Rejected(Rejected::overflow, first_row + k);
    }
  }
  return plan;
}

template Plan<float> plan_edits(std::vector<double>, const std::vector<double>&, int, double,
                                std::size_t);
template Plan<double> plan_edits(std::vector<double>, const std::vector<double>&, int, double,
                                 std::size_t);

}  // namespace stanchion::edit
