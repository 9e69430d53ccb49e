// The basis of the network simplex: a spanning tree over the rows and columns of the cost matrix.
//
// Nodes are kept in preorder in an array, so a subtree is a range: "is an ancestor" is a
// comparison, and moving a subtree is a copy, with no linked list to follow.
#pragma once

#include "wasserstein/arena.hpp"

namespace stanchion::STANCHION_ISA {

class Tree {
 public:
  Tree(int slots, Arena& arena)
      : parent(arena.take<int>(slots)),
        order(arena.take<int>(slots)),
        flow(arena.take<std::int64_t>(slots)),
        potential(arena.take<double>(slots)),
        slots_(slots),
        position_(arena.take<int>(slots)),
        size_(arena.take<int>(slots)),
        moved_(arena.take<int>(slots)),
        paths_{arena.take<int>(slots), arena.take<int>(slots)} {}

  int* const parent;
  int* const order;          // parents first; in preorder after a pivot
  std::int64_t* const flow;  // on the edge from a node to its parent
  double* const potential;

  // Takes `parent` as set, and `order` as listing each node before its parent. From here on, each
  // comes after its parent.
  void reverse_order(int nodes) {
    for (int k = 0; k < nodes; ++k) moved_[k] = order[nodes - 1 - k];
    copy(moved_, nodes, order);
    unindexed_ = nodes;
  }

  // Sends as much as possible around the cycle that the edge closes, and drops the emptied edge.
  void pivot(int row_node, int column_node, double reduced_cost) {
    if (unindexed_ > 0) index();
    const Path from_row = climb(row_node, column_node, paths_[0]);
    const Path from_column = climb(column_node, row_node, paths_[1]);
    const std::int64_t amount = min(from_row.least_flow, from_column.least_flow);
    const bool on_row_side = from_row.least_flow == amount;
    const Path& cut = on_row_side ? from_row : from_column;
    const Path& kept = on_row_side ? from_column : from_row;

    const int count = size_[cut.nodes[cut.least_at]];
    push(cut, amount, cut.least_at + 1, -count);
    push(kept, amount, 0, count);
    rehang(cut, on_row_side ? column_node : row_node, amount,
           on_row_side ? -reduced_cost : reduced_cost);
  }

 private:
  // Upwards from one end of the entering edge. The edges above nodes 0, 2, 4, ... lose flow.
  struct Path {
    const int* nodes;
    int length, least_at;
    std::int64_t least_flow;
  };

  // May write up to one vector past `to + count`.
  static int* copy(const int* from, int count, int* to) {
    int k = 0;
    do {
      store(to + k, load(from + k));
    } while ((k += kLanes<int>) < count);
    return to + count;
  }

  // Puts `order` into preorder. Many trees are optimal as they come, and never need it.
  void index() {
    for (int slot = 0; slot < slots_ + kLanes<int>; ++slot) position_[slot] = -1;
    for (int k = 0; k < unindexed_; ++k) size_[order[k]] = 1;
    for (int k = unindexed_ - 1; k > 0; --k) size_[parent[order[k]]] += size_[order[k]];
    int* next_free = paths_[0];
    for (int k = 0; k < unindexed_; ++k) {
      const int node = order[k];
      position_[node] = k == 0 ? 0 : next_free[parent[node]];
      if (k > 0) next_free[parent[node]] += size_[node];
      next_free[node] = position_[node] + 1;
      moved_[position_[node]] = node;
    }
    copy(moved_, unindexed_, order);
    unindexed_ = 0;
  }

  Path climb(int node, int other, int* nodes) const {
    Path path{nodes, 0, 0, INT64_MAX};
    const int goal = position_[other];
    const auto is_apex = [&] {
      return static_cast<unsigned>(goal - position_[node]) < static_cast<unsigned>(size_[node]);
    };
    while (!is_apex()) {
      path.least_at = flow[node] < path.least_flow ? path.length : path.least_at;
      path.least_flow = min(flow[node], path.least_flow);
      nodes[path.length++] = node;
      node = parent[node];
      if (is_apex()) break;
      nodes[path.length++] = node;
      node = parent[node];
    }
    return path;
  }

  void push(const Path& path, std::int64_t amount, int resize_from, int growth) {
    for (int k = 0; k < path.length; ++k) {
      flow[path.nodes[k]] -= amount;
      size_[path.nodes[k]] += k >= resize_from ? growth : 0;
      amount = -amount;
    }
  }

  // Cuts the path's emptied edge, and hangs what falls off below `anchor`, by the path's first
  // node.
  void rehang(const Path& path, int anchor, std::int64_t new_flow, double shift) {
    const int top = path.nodes[path.least_at];
    const int count = size_[top], old_start = position_[top];

    // The edges up to the cut turn around. Each node comes next in the new preorder, with all of
    // its old subtree but the part already placed.
    int* end = moved_;
    int new_parent = anchor, placed_start = position_[path.nodes[0]], placed = 0;
    for (int k = 0; k <= path.least_at; ++k) {
      const int node = path.nodes[k], start = position_[node], size = size_[node];
      const int before = placed_start - start;
      end = copy(order + start, before, end);
      end = copy(order + placed_start + placed, size - before - placed, end);
      const std::int64_t old_flow = flow[node];
      flow[node] = new_flow;
      parent[node] = new_parent;
      size_[node] = count - placed;
      new_flow = old_flow;
      new_parent = node;
      placed_start = start;
      placed = size;
    }

    // The nodes between the old place and the new one make way.
    const int after_anchor = position_[anchor] + 1;
    const bool leftwards = after_anchor <= old_start;
    const int first = leftwards ? after_anchor : old_start + count;
    const int last = leftwards ? old_start : after_anchor;
    const int step = leftwards ? count : -count;
    __builtin_memmove(order + first + step, order + first, (last - first) * sizeof(int));
    for (int slot = 0; slot < slots_; slot += kLanes<int>) {
      const Vec<int> at = load(position_ + slot);
      store(position_ + slot, at + ((at >= first) & (at < last) & step));
    }

    const int new_start = leftwards ? after_anchor : after_anchor - count;
    for (int k = 0; k < count; ++k) {
      const int node = moved_[k];
      order[new_start + k] = node;
      position_[node] = new_start + k;
      potential[node] += shift;
    }
  }

  const int slots_;
  int* const position_;  // of a node in `order`
  int* const size_;      // of a node's subtree
  int* const moved_;
  int* const paths_[2];
  int unindexed_ = 0;
};

}  // namespace stanchion::STANCHION_ISA
