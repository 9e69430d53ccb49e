// The network simplex for dense transport with uniform weights.
//
// It rounds nothing while it runs. Masses are integers, and costs lie on a grid coarse enough that
// every potential is exact in float64. The masses are also perturbed so that no tree edge is ever
// empty. Each pivot therefore lowers the cost, and the method ends without tolerance or step limit.
#pragma once

#include "runtime/checkpoint.hpp"
#include "wasserstein/coarse.hpp"
#include "wasserstein/costs.hpp"
#include "wasserstein/prices.hpp"
#include "wasserstein/tree.hpp"

namespace stanchion::STANCHION_ISA {

// Column j is node j, and row i is node `stride + i`. The reduced cost of an edge is
// cost + potential[row] - potential[column].
class Simplex {
 public:
  Simplex(int rows, int columns, Arena& arena)
      : costs(allocate_costs(rows, columns, arena)),
        tree_(costs.stride + rows, arena),
        coarse_(rows, columns, arena),
        prices_(rows, columns, arena),
        nodes_(rows + columns),
        unit_(2 * rows + 1) {}

  const CostMatrix costs;

  int nodes() const { return nodes_; }

  // Each row holds `columns` units of mass, and each column takes `rows` of them.
  double total_units() const { return static_cast<double>(costs.rows) * costs.columns; }

  // Clamps the costs to `ceiling` and rounds them to a grid, whose spacing it returns.
  double snap_costs(double ceiling) {
    int exponent;
    __builtin_frexp(ceiling * (2 * nodes_ + 2), &exponent);
    const double lift = __builtin_ldexp(0.75, exponent);
    for (double *at = costs.data, *end = costs.end(); at < end; at += kLanes<double>) {
      store(at, (min(load(at), broadcast(ceiling)) + lift) - lift);
    }
    ceiling_ = ceiling, lift_ = lift;
    return __builtin_ldexp(1.0, exponent - 53);
  }

  // A first plan for the snapped costs, which is often optimal already.
  void start() {
    start_greedily();
    coarse_.improve(costs, ceiling_, tree_);
    tree_.reverse_order(nodes_);
    close_padding();
  }

  // Improves the current plan until it is optimal for the current, snapped costs.
  void optimise() {
    improve([](int, int) { return true; });
  }

  // The same if the costs are lower bounds, of which only those that enter the tree are replaced by
  // their `price`. It gives up after `budget` prices beyond the first tree's, or above the ceiling.
  template <class Price>
  bool optimise_lazily(Price price, std::int64_t budget) {
    budget += nodes_;
    return improve([&](int row, int column) {
      const double cost = price(row, column);
      costs[row][column] = (cost + lift_) - lift_;
      return cost <= ceiling_ && --budget >= 0;
    });
  }

  // Replaces the costs by their reduced costs, no larger than `limit`. Optimal plans stay optimal.
  void reduce_costs(double limit) {
    for (int row = 0; row < costs.rows; ++row) {
      for (int column = 0; column < costs.columns; ++column) {
        const double dual = tree_.potential[column] - tree_.potential[costs.stride + row];
        costs[row][column] = min(costs[row][column] - dual, limit);
      }
    }
  }

  // Calls visit(row, column, units of mass) for each edge of the tree.
  template <class Visit>
  void for_each_edge(Visit visit) const {
    for (int k = 1; k < nodes_; ++k) {
      const int node = tree_.order[k], parent = tree_.parent[node];
      // The perturbation moves a flow by less than half a unit.
      const std::int64_t units = (tree_.flow[node] + costs.rows) / unit_;
      visit(max(node, parent) - costs.stride, min(node, parent), static_cast<double>(units));
    }
  }

 private:
  static constexpr double kFull = -1e308;
  static constexpr std::int64_t kColumnMask = (1 << 29) - 1;

  struct Candidate {
    int row;
    double reduced_cost;
  };

  static CostMatrix allocate_costs(int rows, int columns, Arena& arena) {
    const int stride = round_up(columns, max(kTileColumns, kLanes<double>));
    return {arena.take<double>(static_cast<std::size_t>(rows) * stride), rows, columns, stride};
  }

  // A first plan: each row in turn fills the columns with room that are cheapest beside their
  // price.
  void start_greedily() {
    double* prices = tree_.potential;
    prices_.guess(costs, ceiling_, prices);
    for (int column = costs.columns; column < costs.stride; ++column) prices[column] = kFull;

    // The perturbation: each row holds 1 more, and the last column takes all of that.
    std::int64_t* left = tree_.flow;
    for (int column = 0; column < costs.columns; ++column) left[column] = costs.rows * unit_;
    left[costs.columns - 1] += costs.rows;

    // Every shipment uses up its row or its column, which becomes a child of the other.
    for (int row = 0; row < costs.rows; ++row) left[costs.stride + row] = costs.columns * unit_ + 1;
    for (int row = 0, used_up = 0; used_up + 1 < nodes_; ++used_up) {
      const int node = costs.stride + row, column = nearly_cheapest_column(row);
      const int row_ends = left[node] <= left[column];
      const int child = column + (node - column) * row_ends, parent = node + column - child;
      left[parent] -= left[child];
      tree_.parent[child] = parent;
      tree_.order[used_up] = child;
      tree_.order[used_up + 1] = parent;
      prices[child] = kFull;
      row += row_ends;
    }
  }

  // The column's number replaces the last bits of its cost, so that one minimum finds it.
  int nearly_cheapest_column(int row) const {
    using Bits = Vec<std::int64_t>;
    Vec<double> least = broadcast(kInfinity);
    Bits columns = lane_numbers<std::int64_t>();
    for (int at = 0; at < costs.stride; at += kLanes<double>, columns += kLanes<double>) {
      const Vec<double> value = load(costs[row] + at) - load(tree_.potential + at);
      least = min(least, (Vec<double>)(((Bits)value & ~kColumnMask) | columns));
    }
    return __builtin_bit_cast(std::int64_t, min_lane(least)) & kColumnMask;
  }

  template <class Settle>
  bool improve(Settle settle) {
    if (!set_potentials(settle)) return false;
    // Rows searched per pivot. Of 4, 8, 16 and 32, these were fastest from 8 to 512 points.
    const int block = min(costs.rows, costs.stride <= 256 ? 8 : 4);
    int row = 0;
    for (int clean_rows = 0, blocks = 1; clean_rows < costs.rows; ++blocks) {
      if (blocks % 1024 == 0) checkpoint();
      const Candidate best = most_negative(row, block);
      row = row + block < costs.rows ? row + block : row + block - costs.rows;
      if (best.reduced_cost < 0) {
        const int column = cheapest_column(best.row), node = costs.stride + best.row;
        if (!settle(best.row, column)) return false;
        const double gain =
            costs[best.row][column] + tree_.potential[node] - tree_.potential[column];
        if (gain < 0) tree_.pivot(node, column, gain);
        clean_rows = 0;
      } else {
        clean_rows += block;
      }
    }
    return true;
  }

  void close_padding() {
    for (int column = costs.columns; column < costs.stride; ++column) {
      tree_.potential[column] = -kInfinity;
    }
  }

  template <class Settle>
  bool set_potentials(Settle settle) {
    double* potential = tree_.potential;
    potential[tree_.order[0]] = 0;
    bool is_settled = true;
    for (int k = 1; k < nodes_; ++k) {
      const int node = tree_.order[k], parent = tree_.parent[node];
      const int row = max(node, parent) - costs.stride, column = min(node, parent);
      is_settled &= settle(row, column);
      potential[node] =
          potential[parent] + __builtin_copysign(1.0, parent - node) * costs[row][column];
    }
    return is_settled;
  }

  // The least of `values`, and the least label among the lanes that hold it.
  static Candidate least_lane(Vec<double> values, Vec<double> labels) {
    const double least = min_lane(values);
    return {static_cast<int>(min_lane(values == least ? labels : broadcast(kInfinity))), least};
  }

  int cheapest_column(int row) const {
    const double* entries = costs[row];
    Vec<double> least = broadcast(kInfinity), where{}, columns = lane_numbers<double>();
    for (int column = 0; column < costs.stride; column += kLanes<double>) {
      const Vec<double> value = load(entries + column) - load(tree_.potential + column);
      where = value < least ? columns : where;
      least = min(value, least);
      columns += kLanes<double>;
    }
    return least_lane(least, where).row;
  }

  // The row with the least reduced cost among `count` rows from `row` on, wrapping around.
  Candidate most_negative(int row, int count) const {
    constexpr int kRowsAtOnce = 4;  // they share each load of the columns' potentials
    const double* potential = tree_.potential;
    Vec<double> least{}, where{};
    for (int done = 0; done < count; done += kRowsAtOnce) {
      int rows[kRowsAtOnce];
      Vec<double> row_least[kRowsAtOnce];
      for (int k = 0; k < kRowsAtOnce; ++k) {
        rows[k] = row;
        row = row + 1 < costs.rows ? row + 1 : 0;
        row_least[k] = broadcast(kInfinity);
      }
      for (int column = 0; column < costs.stride; column += kLanes<double>) {
        const Vec<double> offsets = load(potential + column);
        for (int k = 0; k < kRowsAtOnce; ++k) {
          row_least[k] = min(row_least[k], load(costs[rows[k]] + column) - offsets);
        }
      }
      for (int k = 0; k < kRowsAtOnce; ++k) {
        const Vec<double> value = row_least[k] + potential[costs.stride + rows[k]];
        where = value < least ? broadcast<double>(rows[k]) : where;
        least = min(value, least);
      }
    }
    return least_lane(least, where);
  }

  Tree tree_;
  CoarseSimplex coarse_;
  Prices prices_;
  double ceiling_ = 0, lift_ = 0;
  const int nodes_;
  const std::int64_t unit_;  // one unit of mass, in perturbed flow
};

}  // namespace stanchion::STANCHION_ISA
