#include "edit/plan.hpp"

#include <cmath>
#include <limits>

namespace stanchion::edit {
namespace {

// Removal divides by 1 - kᵀPk. Below this, over half of that number's digits are rounding error.
template <class T>
const double kLeastMargin = std::sqrt(std::numeric_limits<T>::epsilon());

// An entry changes by c times a sum of entries times v. Factors below this leave ample room.
template <class T>
const double kLargestFactor = std::sqrt(std::numeric_limits<T>::max());

// One edit's totals over the columns so far.
struct Totals {
  double a, c_size = 0, v_size = 0;
};

// `f` is the key's product with a tile's columns, and `s` their diagonal, which is brought up to
// date.
template <class T>
void derive(Update<T>& update, const double* f, int stride, double* s, Totals& totals) {
  auto [a, c_size, v_size] = totals;
  for (int column = 0; column < kTileColumns; ++column, f += stride) {
    const double c = *f / a, v = s[column] * *f, next_a = a + *f * v;
    s[column] *= a / next_a;
    a = next_a;
    update.c[column] = static_cast<T>(c);
    update.v[column] = static_cast<T>(v);
    c_size += std::abs(c);
    v_size += std::abs(v);
  }
  totals = {a, c_size, v_size};
}

// Written so that NaN fails.
template <class T>
void check(const Totals& totals, double weight, std::size_t row) {
  const auto [a, c_size, v_size] = totals;
  if (weight < 0 && !(a < -kLeastMargin<T>)) throw Rejected(Rejected::not_definite, row);
  const double limit = kLargestFactor<T>;
  if (!(std::abs(a) < limit && c_size < limit && v_size < limit && c_size * v_size < limit)) {
    throw Rejected(Rejected::overflow, row);
  }
}

}  // namespace

template <class T>
Plan<T> plan_edits(std::vector<double> s, std::vector<double> products, int count, double weight,
                   std::size_t first_row) {
  const int columns = static_cast<int>(s.size());
  const int stride = static_cast<int>(products.size()) / columns;
  Plan<T> plan{std::move(s), count, std::vector<Update<T>>(columns / kTileColumns * count)};
  const auto catch_up = dispatch([]<Isa isa> { return &Tile<isa, T>::catch_up; });

  // The products were taken before any of these edits, so each edit corrects those after it.
  std::vector<double> sums(count * stride);
  std::vector<Totals> totals(count, {weight});
  Update<T>* update = plan.updates.data();
  for (int column = 0; column < columns; column += kTileColumns) {
    double* f = &products[column * stride];
    for (int key = 0; key < count; ++key, ++update) {
      derive(*update, f + key, stride, &plan.s[column], totals[key]);
      if (key + 1 < count) catch_up(*update, f, stride, key + 1, &sums[key * stride]);
    }
  }
  // An edit depends only on those before it, so the first that fails is the cause.
  for (int key = 0; key < count; ++key) check<T>(totals[key], weight, first_row + key);
  return plan;
}

template Plan<float> plan_edits(std::vector<double>, std::vector<double>, int, double, std::size_t);
template Plan<double> plan_edits(std::vector<double>, std::vector<double>, int, double,
                                 std::size_t);

}  // namespace stanchion::edit
