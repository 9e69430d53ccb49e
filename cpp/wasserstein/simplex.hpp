// The network simplex for dense transport with uniform weights.
//
// It rounds nothing while it runs. Masses are integers, and costs lie on a grid coarse enough that
// every potential is exact in float64. The masses are also perturbed so that no tree edge is ever
// empty. Each pivot therefore lowers the cost, and the method ends without tolerance or step limit.
#pragma once

#include "runtime/checkpoint.hpp"
#include "wasserstein/costs.hpp"
#include "wasserstein/tree.hpp"

namespace stanchion::STANCHION_ISA {

// Column j is node j, and row i is node `stride + i`. The reduced cost of an edge is
// cost + potential[row] - potential[column].
class Simplex {
 public:
  Simplex(int rows, int columns, Arena& arena)
      : costs(allocate_costs(rows, columns, arena)),
        tree_(costs.stride + rows, arena),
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
    for (double* at = costs.data; at < costs.end(); at += kLanes<double>) {
      store(at, (min(load(at), broadcast(ceiling)) + lift) - lift);
    }
    return __builtin_ldexp(1.0, exponent - 53);
  }

  // A first plan: each row in turn fills the cheapest columns that have room. Columns are compared
  // after subtracting their mean cost, or every row would go for the same central points.
  void start_greedily() {
    double* offset = tree_.potential;
    for (int column = 0; column < costs.stride; column += kLanes<double>) {
      Vec<double> sums{};
      for (int row = 0; row < costs.rows; ++row) sums += load(costs[row] + column);
      store(offset + column, sums / static_cast<double>(costs.rows));
    }
    close_padding();

    // The perturbation: each row holds 1 more, and the last column takes all of that.
    std::int64_t* left = tree_.flow;
    for (int column = 0; column < costs.columns; ++column) left[column] = costs.rows * unit_;
    left[costs.columns - 1] += costs.rows;

    // Every shipment uses up its row or its column, which becomes a child of the other.
    int used_up = 0;
    for (int row = 0; row < costs.rows; ++row) {
      const int node = costs.stride + row;
      left[node] = costs.columns * unit_ + 1;
      while (true) {
        const int column = cheapest_column(row);
        const bool row_ends = left[node] <= left[column];
        const int child = row_ends ? node : column, parent = row_ends ? column : node;
        left[parent] -= left[child];
        tree_.parent[child] = parent;
        tree_.order[used_up++] = child;
        tree_.order[used_up] = parent;
        if (row_ends) break;
        offset[column] = -kInfinity;
      }
    }
    tree_.index(nodes_);
  }

  // Improves the current plan until it is optimal for the current, snapped costs.
  void optimise() {
    set_potentials();
    // Rows searched per pivot. Of 4, 8, 16 and 32, these were fastest from 8 to 512 points.
    const int block = min(costs.rows, costs.stride <= 256 ? 8 : 4);
    int row = 0;
    for (int clean_rows = 0, blocks = 1; clean_rows < costs.rows; ++blocks) {
      if (blocks % 1024 == 0) checkpoint();
      const Candidate best = most_negative(row, block);
      row = row + block < costs.rows ? row + block : row + block - costs.rows;
      if (best.reduced_cost < 0) {
        tree_.pivot(costs.stride + best.row, cheapest_column(best.row), best.reduced_cost);
        clean_rows = 0;
      } else {
        clean_rows += block;
      }
    }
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
  struct Candidate {
    int row;
    double reduced_cost;
  };

  static CostMatrix allocate_costs(int rows, int columns, Arena& arena) {
    const int multiple = max(kTileColumns, kLanes<double>);
    const int stride = (columns + multiple - 1) / multiple * multiple;
    return {arena.take<double>(static_cast<std::size_t>(rows) * stride), rows, columns, stride};
  }

  void close_padding() {
    for (int column = costs.columns; column < costs.stride; ++column) {
      tree_.potential[column] = -kInfinity;
    }
  }

  void set_potentials() {
    double* potential = tree_.potential;
    potential[tree_.order[0]] = 0;
    for (int k = 1; k < nodes_; ++k) {
      const int node = tree_.order[k], parent = tree_.parent[node];
      const double cost = costs[max(node, parent) - costs.stride][min(node, parent)];
      potential[node] = potential[parent] + (node < parent ? cost : -cost);
    }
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
  const int nodes_;
  const std::int64_t unit_;  // one unit of mass, in perturbed flow
};

}  // namespace stanchion::STANCHION_ISA
