#include "runtime/simd.hpp"
#include "wasserstein/costs.hpp"
#include "wasserstein/pair.hpp"
#include "wasserstein/simplex.hpp"
#include "wasserstein/sketch.hpp"

namespace stanchion::STANCHION_ISA {
namespace {

using wasserstein::Cloud;
using wasserstein::Move;

// The share of a plan's cost by which the solver's grid may blur it: far inside the 1e-5 and 1e-9
// that are promised.
template <class T>
constexpr double kAccuracy = sizeof(T) == 4 ? 1e-8 : 1e-11;

// Between these, a squared distance summed in T has neither overflowed nor lost to underflow.
template <class T>
constexpr double kSmallestSquare = sizeof(T) == 4 ? 1e-20 : 1e-250;
constexpr double kLargestSquare = 1e290;

template <class T>
Points<T> points_of(const Cloud& cloud) {
  return {static_cast<const T*>(cloud.points), cloud.size, cloud.width};
}

template <class T>
bool all_finite(Points<T> cloud) {
  const T *at = cloud.data, *end = cloud[cloud.size];
  Vec<T> zeros{};  // x - x is NaN unless x is finite
  for (; end - at >= kLanes<T>; at += kLanes<T>) zeros += load(at) - load(at);
  T zero = sum_lanes(zeros);
  for (; at < end; ++at) zero += *at - *at;
  return zero == 0;
}

template <class T>
double largest_magnitude(Points<T> cloud) {
  T largest = 0;
  for (const T* at = cloud.data; at < cloud[cloud.size]; ++at)
    largest = max(largest, max(*at, -*at));
  return largest;
}

// Turns squared distances into costs, and returns the largest.
double raise_to_power(CostMatrix costs, int p) {
  if (p == 1) {
    for (double* at = costs.data; at < costs.end(); ++at) *at = __builtin_sqrt(*at);
  }
  Vec<double> largest{};
  for (double* at = costs.data; at < costs.end(); at += kLanes<double>) {
    largest = max(largest, load(at));
  }
  return max_lane(largest);
}

double root(double cost, int p) { return p == 1 ? cost : __builtin_sqrt(cost); }

// For clouds whose distance is tiny beside their largest cost (near-duplicates, a shared outlier),
// or whose squares leave the range of their type. Continues from the solver's current plan.
template <class T>
double solve_carefully(Points<T> x, Points<T> y, int p, Simplex& solver) {
  // Put the largest coordinate near 2^440: sums of squares still fit, and small ones keep the most.
  int exponent;
  __builtin_frexp(max(largest_magnitude(x), largest_magnitude(y)), &exponent);
  const double scale = __builtin_ldexp(1.0, min(440 - exponent, 1000));
  const auto fill = [&] {
    fill_in_double(x, y, scale, solver.costs);
    return raise_to_power(solver.costs, p);
  };
  const auto plan_cost = [&] {
    double sum = 0;
    solver.for_each_edge([&](int row, int column, double units) {
      const double square = squared_distance(x[row], y[column], x.width, scale);
      sum += units * (p == 1 ? __builtin_sqrt(square) : square);
    });
    return sum;
  };

  // An edge that costs more than a whole plan is in no optimal plan. Clamping such edges changes
  // nothing but the grid, which gets finer; a better plan then allows a lower ceiling.
  double total = plan_cost(), ceiling = kInfinity, spacing = kInfinity;
  const auto is_settled = [&] {
    return total == 0 || spacing * solver.total_units() <= kAccuracy<T> * total;
  };
  while (!is_settled() && 4 * total < ceiling) {
    ceiling = min(fill(), 2 * total);
    spacing = solver.snap_costs(ceiling);
    solver.optimise();
    total = plan_cost();
  }
  if (!is_settled()) {
    // A dear edge is really needed. What the grid hid is left in the reduced costs, where an edge
    // above one spacing per node can be part of no improving cycle.
    fill();
    const double limit = spacing * solver.nodes();
    solver.reduce_costs(limit);
    solver.snap_costs(limit);
    solver.optimise();
    total = plan_cost();
  }
  return root(total / solver.total_units(), p) / scale;
}

// Of the solver's plan, or NaN if its costs cannot show the distance accurately.
template <class T>
double planned_distance(double spacing, int p, const Simplex& solver) {
  double cost = 0;
  solver.for_each_edge(
      [&](int row, int column, double units) { cost += units * solver.costs[row][column]; });
  cost /= solver.total_units();
  const double distance = root(cost, p);
  const bool is_accurate =
      spacing <= kAccuracy<T> * cost && distance * distance >= kSmallestSquare<T>;
  return is_accurate ? distance : __builtin_nan("");
}

// From the solver's costs as they are, or NaN.
template <class T>
double solve_plainly(double largest, int p, Simplex& solver) {
  const bool overflowed = !((p == 1 ? largest * largest : largest) < kLargestSquare);
  const double spacing = solver.snap_costs(overflowed ? 0 : largest);
  solver.start();
  if (overflowed) return __builtin_nan("");
  solver.optimise();
  return planned_distance<T>(spacing, p, solver);
}

Sketch sketch_of(const Cloud& cloud) {
  Arena arena{cloud.sketch};
  return Sketch(cloud.size, cloud.width, arena);
}

// A plan that is optimal for lower bounds, and whose own edges are exact, is optimal.
template <class T>
double solve(const Cloud& a, const Cloud& b, int p, Simplex& solver) {
  const Points<T> x = points_of<T>(a), y = points_of<T>(b);
  double distance = 0;
  bool is_solved = false;
  if (a.sketch && b.sketch) {
    sketch_of(a).fill_bounds(sketch_of(b), solver.costs);
    const double spacing = solver.snap_costs(1.1 * raise_to_power(solver.costs, p));
    solver.start();
    const auto price = [&](int row, int column) {
      const double square = squared_distance(x[row], y[column], x.width);
      return p == 1 ? __builtin_sqrt(square) : square;
    };
    // Beyond this many, the bounds are too loose, and all prices by tiles are cheaper.
    is_solved = solver.optimise_lazily(price, solver.total_units() / 8);
    distance = planned_distance<T>(spacing, p, solver);
  }
  if (!is_solved) {
    fill_by_tiles(x, y, solver.costs);
    distance = solve_plainly<T>(raise_to_power(solver.costs, p), p, solver);
  }
  return __builtin_isnan(distance) ? solve_carefully(x, y, p, solver) : distance;
}

template <class T>
void mean_of_some(const Cloud* clouds, std::size_t count, T* centre) {
  const std::int64_t width = clouds[0].width;
  T taken = 0;
  for (std::int64_t k = 0; k < width; ++k) centre[k] = 0;
  for (const Cloud* cloud = clouds; cloud < clouds + count; ++cloud) {
    // Not the first points, to which language models give huge norms.
    for (int point = cloud->size - 1; point >= 0; point -= 1 + cloud->size / 4) {
      const T *from = points_of<T>(*cloud)[point], share = 1 / ++taken;
      for (std::int64_t k = 0; k < width; ++k) centre[k] += (from[k] - centre[k]) * share;
    }
  }
}

// The larger cloud gives the columns, along which the solver is vectorised.
Simplex solver_for(const Cloud& a, const Cloud& b, Arena& arena) {
  return Simplex(min(a.size, b.size), max(a.size, b.size), arena);
}

}  // namespace
}  // namespace stanchion::STANCHION_ISA

namespace stanchion::wasserstein {

using namespace STANCHION_ISA;

template <>
bool Pair<kIsa>::is_finite(const Cloud& cloud) {
  return cloud.is_double ? all_finite(points_of<double>(cloud))
                         : all_finite(points_of<float>(cloud));
}

template <>
std::size_t Pair<kIsa>::sketch_bytes(const Cloud& cloud) {
  Arena counter;
  if (Sketch::pays(cloud.size, cloud.width)) Sketch(cloud.size, cloud.width, counter);
  return counter.used;
}

template <>
void Pair<kIsa>::find_centre(const Cloud* clouds, std::size_t count, std::byte* centre) {
  if (clouds[0].is_double) return mean_of_some(clouds, count, reinterpret_cast<double*>(centre));
  mean_of_some(clouds, count, reinterpret_cast<float*>(centre));
}

template <>
void Pair<kIsa>::sketch(Cloud& cloud, const std::byte* centre) {
  const auto draw = [&]<class T>(Points<T> points) {
    return sketch_of(cloud).draw(points, reinterpret_cast<const T*>(centre));
  };
  if (!(cloud.is_double ? draw(points_of<double>(cloud)) : draw(points_of<float>(cloud)))) {
    cloud.sketch = nullptr;
  }
}

template <>
std::size_t Pair<kIsa>::scratch_bytes(const Cloud& a, const Cloud& b) {
  Arena counter;
  solver_for(a, b, counter);
  return counter.used;
}

template <>
double Pair<kIsa>::distance(const Cloud& a, const Cloud& b, int p, std::byte* scratch, Move* plan) {
  Arena arena{scratch};
  Simplex solver = solver_for(a, b, arena);
  const bool swapped = a.size > b.size;
  const Cloud &x = swapped ? b : a, &y = swapped ? a : b;
  const double distance = (a.is_double ? solve<double> : solve<float>)(x, y, p, solver);
  if (plan != nullptr) {
    solver.for_each_edge([&](int row, int column, double units) {
      *plan++ = {swapped ? column : row, swapped ? row : column, units / solver.total_units()};
    });
  }
  return distance;
}

template <>
double Pair<kIsa>::distance_from_costs(const Cloud& a, const Cloud& b, const double* costs, int p,
                                       std::byte* scratch) {
  Arena arena{scratch};
  Simplex solver = solver_for(a, b, arena);
  const CostMatrix own = solver.costs;
  __builtin_memset(own.data, 0, (own.end() - own.data) * sizeof(double));
  double largest = 0;
  for (int i = 0; i < a.size; ++i) {
    for (int j = 0; j < b.size; ++j, ++costs) {
      if (!(*costs < kLargestSquare)) return __builtin_nan("");
      (a.size > b.size ? own[j][i] : own[i][j]) = *costs;
      largest = max(largest, *costs);
    }
  }
  return a.is_double ? solve_plainly<double>(largest, p, solver)
                     : solve_plainly<float>(largest, p, solver);
}

}  // namespace stanchion::wasserstein
