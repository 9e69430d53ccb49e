// Exact transport by successive shortest paths, a warp per pair.
//
// The CPU's network simplex spends its time on a tree, one node after another. Here each step of
// Dijkstra's search relaxes a whole row of the costs, with a lane per column. Masses are whole
// units and costs lie on a grid, so all comparisons are exact.
#pragma once

#include <cmath>

#include "problems.hpp"

namespace stanchion::gpu {

template <class Team>
class ShortestPaths {
 public:
  // With costs up to 2^50, no path exceeds 2^52, which leaves a key 11 bits for its column.
  static constexpr double kGridSteps = 0x1p50;

  STANCHION_DEVICE ShortestPaths(Team& team, int rows, int columns, const double* costs,
                                 std::uint16_t* flows, std::byte* shared)
      : team_(team),
        n_(rows),
        m_(columns),
        costs_(costs),
        flows_(flows),
        potentials_(reinterpret_cast<std::int64_t*>(shared)),
        distances_(potentials_ + n_ + m_),
        parents_(reinterpret_cast<int*>(distances_ + n_ + m_)),
        units_(parents_ + n_ + m_) {
    int divisor = n_;
    for (int other = m_; other != 0;) {
      const int rest = divisor % other;
      divisor = other, other = rest;
    }
    supply_ = m_ / divisor, demand_ = n_ / divisor;
  }

  STANCHION_DEVICE double total_units() const { return static_cast<double>(supply_) * n_; }

  // Plans with the costs clamped to `ceiling`, and returns what that plan really costs.
  STANCHION_DEVICE double plan(double ceiling) {
    ceiling_ = ceiling, scale_ = kGridSteps / ceiling;
    start();
    for (int source = 0; source < n_; ++source) {
      while (units_[m_ + source] > 0) augment(source, search(source));
    }
    double total = 0;
    for (int k = team_.lane; k < n_ * m_; k += team_.size) {
      if (const int units = flows_[k]) total += units * costs_[k % n_ * m_ + k / n_];
    }
    return team_.sum(total);
  }

 private:
  static constexpr std::int64_t kUnreached = std::int64_t{1} << 52;

  STANCHION_DEVICE std::int64_t cost(int row, int column) const {
    return static_cast<std::int64_t>(fmin(costs_[row * m_ + column], ceiling_) * scale_);
  }

  // A column starts at its least cost, or every row would go for the same central points.
  STANCHION_DEVICE void start() {
    for (int k = team_.lane; k < n_ * m_; k += team_.size) flows_[k] = 0;
    for (int j = team_.lane; j < m_; j += team_.size) {
      std::int64_t least = kUnreached;
      for (int i = 0; i < n_; ++i) least = cost(i, j) < least ? cost(i, j) : least;
      potentials_[j] = least, units_[j] = demand_;
    }
    for (int i = team_.lane; i < n_; i += team_.size) {
      potentials_[m_ + i] = 0, units_[m_ + i] = supply_;
    }
    team_.sync();
  }

  STANCHION_DEVICE void relax(int row, std::int64_t distance) {
    const std::int64_t base = distance - potentials_[m_ + row];
    for (int j = team_.lane; j < m_; j += team_.size) {
      const std::int64_t through = base + cost(row, j) - potentials_[j];
      if (through < distances_[j]) distances_[j] = through, parents_[j] = row;
    }
  }

  // The nearest column that has room. A settled node holds the complement of its distance, which
  // is negative, so that nothing relaxes it again.
  STANCHION_DEVICE int search(int source) {
    for (int j = team_.lane; j < m_; j += team_.size) distances_[j] = kUnreached;
    for (int i = team_.lane; i < n_; i += team_.size) distances_[m_ + i] = i == source ? ~0 : 0;
    relax(source, 0);
    while (true) {
      std::uint64_t key = ~std::uint64_t{0};
      for (int j = team_.lane; j < m_; j += team_.size) {
        const std::uint64_t own = std::uint64_t(distances_[j]) << 11 | (units_[j] == 0) << 10 | j;
        if (distances_[j] >= 0 && own < key) key = own;
      }
      key = team_.min(key);
      const int column = key & 1023;
      const std::int64_t distance = key >> 11;
      if (!(key & 1024)) return reprice(distance), column;
      if ((column & (team_.size - 1)) == team_.lane) distances_[column] = ~distance;
      reach_suppliers(column, distance);
    }
  }

  STANCHION_DEVICE void reach_suppliers(int column, std::int64_t distance) {
    for (int first = 0; first < n_; first += team_.size) {
      const int i = first + team_.lane;
      const bool is_new = i < n_ && distances_[m_ + i] >= 0 && flows_[column * n_ + i] > 0;
      if (is_new) distances_[m_ + i] = ~distance, parents_[m_ + i] = column;
      for (unsigned lanes = team_.ballot(is_new); lanes != 0; lanes &= lanes - 1) {
        relax(first + Team::lowest(lanes), distance);
      }
    }
  }

  STANCHION_DEVICE void reprice(std::int64_t length) {
    for (int j = team_.lane; j < m_; j += team_.size) {
      if (distances_[j] < 0) potentials_[j] -= length - ~distances_[j];
    }
    for (int i = m_ + team_.lane; i < m_ + n_; i += team_.size) {
      if (distances_[i] < 0) potentials_[i] += length - ~distances_[i];
    }
  }

  STANCHION_DEVICE void augment(int source, int sink) {
    if (team_.lane == 0) {
      int units = units_[sink] < units_[m_ + source] ? units_[sink] : units_[m_ + source];
      for (int i = parents_[sink]; i != source; i = parents_[parents_[m_ + i]]) {
        const int held = flows_[parents_[m_ + i] * n_ + i];
        units = held < units ? held : units;
      }
      for (int j = sink;;) {
        const int i = parents_[j];
        flows_[j * n_ + i] += units;
        if (i == source) break;
        j = parents_[m_ + i];
        flows_[j * n_ + i] -= units;
      }
      units_[sink] -= units, units_[m_ + source] -= units;
    }
    team_.sync();
  }

  Team& team_;
  const int n_, m_;
  const double* const costs_;
  std::uint16_t* const flows_;  // by column, so that lanes read a column's suppliers together
  // Of the columns and then the rows. Only the lane that owns a node touches its distance.
  std::int64_t *const potentials_, *const distances_;
  int *const parents_, *const units_;
  int supply_, demand_;
  double ceiling_, scale_;
};

template <class Team>
STANCHION_DEVICE void solve(Team& team, const Transport& problem, std::int64_t index,
                            std::byte* shared) {
  const Transport::Pair pair = problem.pairs[index];
  const int rows = pair.rows, columns = pair.columns;
  const double* costs = problem.costs + pair.offset;
  double ceiling = 0;
  for (int k = team.lane; k < rows * columns; k += team.size) {
    ceiling = costs[k] < 1e290 ? fmax(ceiling, costs[k]) : INFINITY;
  }
  ceiling = team.max(ceiling);

  ShortestPaths<Team> paths(team, rows, columns, costs, problem.flows + pair.offset, shared);
  double distance = ceiling == 0 ? 0 : NAN;
  // An edge that costs more than a whole plan is in no optimal plan. Clamping such edges changes
  // nothing but the grid, which gets finer.
  while (ceiling > 1e-250 && ceiling < 1e290) {
    const double total = paths.plan(ceiling), mean = total / paths.total_units();
    if (total == 0 || 2 * ceiling / paths.kGridSteps <= problem.accuracy * mean) {
      const double root = problem.p == 1 ? mean : sqrt(mean);
      if (total == 0 || root > 1e-125) distance = root;  // or squares may have underflowed
      break;
    }
    if (4 * total >= ceiling) break;
    ceiling = 2 * total;
  }
  if (team.lane == 0) problem.distances[index] = distance;
}

}  // namespace stanchion::gpu
