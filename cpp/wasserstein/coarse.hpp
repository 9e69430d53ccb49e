// A network simplex on 16-bit costs, which brings a basis close to the optimum for the exact one.
//
// Each node holds the set of edges on its way to the root, as bits. A pivot's cycle is where two
// such sets differ, and re-hanging a subtree adds the cycle to its nodes' sets. That is more
// arithmetic than walking a tree, but it is all in vectors, and has no branch to mispredict.
// Sums may wrap around. That can only make a pivot useless, since the flows stay exact.
#pragma once

#include "wasserstein/costs.hpp"
#include "wasserstein/tree.hpp"

namespace stanchion::STANCHION_ISA {

class CoarseSimplex {
 public:
  CoarseSimplex(int rows, int columns, Arena& arena)
      : rows_(pays(rows, columns) ? rows : 0),
        columns_(pays(rows, columns) ? columns : 1),
        stride_(round_up(columns_, kWide)),
        nodes_(stride_ + round_up(rows_, kWide)),
        edges_(rows_ + columns_ - 1),
        words_(round_up(edges_, kBits) / kBits),
        costs_(arena.take<Word>(rows_ * stride_)),
        potentials_(arena.take<Word>(nodes_)),
        paths_(arena.take<Word>(words_ * nodes_)),
        flows_(arena.take<int>(words_ * kBits)),
        ends_(arena.take<Ends>(edges_)) {}

  // Edges are numbered by their bits. `tree.order` lists each node before its parent, before and
  // after.
  void improve(CostMatrix costs, double largest, Tree& tree) {
    if (rows_ == 0 || !(largest > 1e-250)) return;
    round_costs(costs, largest);
    take(tree, costs.stride);
    const int block = min(rows_, edges_ < 100 ? 40 : 16);  // rows searched per pivot
    int row = 0;
    for (int clean_rows = 0, left = 16 * edges_; clean_rows < rows_ && left > 0; --left) {
      const int last = min(row + block, rows_), key = most_negative(row, last);
      clean_rows = key < 0 ? 0 : clean_rows + last - row;
      if (key < 0) pivot((key & 0xffff) / kWide, key & (kWide - 1), key >> 16);
      row = last < rows_ ? last : 0;
    }
    give(tree, costs.stride);
  }

 private:
  using Word = std::uint16_t;
  using Signed = Vec<std::int16_t>;
  static constexpr int kWide = kLanes<Word>, kBits = 16, kMostWords = 64;
  // A flow is stored above the number of its edge, so that one minimum finds both.
  static constexpr int kEdgeBits = 10, kEdgeMask = (1 << kEdgeBits) - 1;
  static constexpr double kLevels = 1 << 13;

  // Column j is node j, and row i is node `stride_ + i`.
  struct Ends {
    Word column, row;
  };

  // A pivot's work grows with the square of the nodes.
  static bool pays(int rows, int columns) {
    return rows >= 8 && rows + columns <= 10 * kVectorBytes;
  }

  Word& path(int node, int word) const { return paths_[word * nodes_ + node]; }

  void round_costs(CostMatrix costs, double largest) {
    const double scale = kLevels / largest;
    for (int row = 0; row < rows_; ++row) {
      Word* to = costs_ + row * stride_;
      for (int column = 0; column < columns_; column += kLanes<double>) {
        typedef int Whole __attribute__((vector_size(kLanes<double> * sizeof(int))));
        typedef Word Short __attribute__((vector_size(kLanes<double> * sizeof(Word))));
        const Whole whole = __builtin_convertvector(load(costs[row] + column) * scale, Whole);
        const Short levels = __builtin_convertvector(whole, Short);
        __builtin_memcpy(to + column, &levels, sizeof levels);
      }
      store(to + columns_, broadcast<Word>(INT16_MAX));
    }
  }

  void take(const Tree& tree, int first_row) {
    __builtin_memset(paths_, 0, words_ * nodes_ * sizeof(Word));
    __builtin_memset(potentials_, 0, nodes_ * sizeof(Word));
    __builtin_memset(flows_, 0, words_ * kBits * sizeof(int));
    for (int word = 0; word < words_; ++word) hang_rows_[word] = 0;
    for (int edge = 0; edge < edges_; ++edge) {
      const int below = tree.order[edges_ - 1 - edge], above = tree.parent[below];
      const int column = min(below, above), row = max(below, above) - first_row;
      const bool is_row = below > above;
      const int child = is_row ? stride_ + row : column, parent = column + stride_ + row - child;
      const int cost = costs_[row * stride_ + column];
      potentials_[child] = potentials_[parent] + (is_row ? -cost : cost);
      for (int word = 0; word <= edge / kBits; ++word) path(child, word) = path(parent, word);
      path(child, edge / kBits) |= 1 << edge % kBits;
      hang_rows_[edge / kBits] |= is_row << edge % kBits;
      flows_[edge] = static_cast<int>(tree.flow[below]) << kEdgeBits | edge;
      ends_[edge] = {static_cast<Word>(column), static_cast<Word>(stride_ + row)};
    }
  }

  void give(Tree& tree, int first_row) {
    Word* children = potentials_;
    __builtin_memset(children, 0, nodes_ * sizeof(Word));
    int* listed = flows_;
    for (int edge = 0; edge < edges_; ++edge) {
      const int column = ends_[edge].column, row = ends_[edge].row - stride_ + first_row;
      const int child = hang_rows_[edge / kBits] >> edge % kBits & 1 ? row : column;
      ++children[tree.parent[child] = row + column - child];
      tree.flow[child] = flows_[edge] >> kEdgeBits;
      listed[edge] = child;
    }
    int end = 0;
    for (int edge = 0; edge < edges_; ++edge) {
      tree.order[end] = listed[edge];
      end += children[listed[edge]] == 0;
    }
    for (int k = 0; k < edges_; ++k) {
      tree.order[end] = tree.parent[tree.order[k]];
      end += --children[tree.order[end]] == 0;
    }
  }

  // The least reduced cost in these rows, above 16 bits that hold its row and its lane.
  int most_negative(int first, int last) const {
    Signed least{}, where{};
    const auto scan = [&]<int Count>(int row) __attribute__((always_inline)) {
      Signed row_least[Count];
      for (int k = 0; k < Count; ++k)
        row_least[k] = (Signed)(load(costs_ + (row + k) * stride_) - load(potentials_));
      for (int column = kWide; column < stride_; column += kWide) {
        const Vec<Word> offsets = load(potentials_ + column);
        for (int k = 0; k < Count; ++k) {
          row_least[k] =
              min(row_least[k], (Signed)(load(costs_ + (row + k) * stride_ + column) - offsets));
        }
      }
      for (int k = 0; k < Count; ++k) {
        const Signed value = (Signed)((Vec<Word>)row_least[k] + potentials_[stride_ + row + k]);
        where = value < least ? broadcast<std::int16_t>(row + k) : where;
        least = min(value, least);
      }
    };
    int row = first;
    for (; row + 4 <= last; row += 4) scan.template operator()<4>(row);
    for (; row < last; ++row) scan.template operator()<1>(row);
    const Signed lanes = lane_numbers<std::int16_t>();
    const auto values =
        (Vec<unsigned>)(lanes < static_cast<std::int16_t>(columns_) ? least : Signed{});
    const auto labels = (Vec<unsigned>)(where * kWide + lanes);
    return min_lane(min((Vec<int>)(values << 16 | (labels & 0xffff)),
                        (Vec<int>)((values & 0xffff0000) | labels >> 16)));
  }

  // All ones in the lanes of the edges from `first` on whose bits are set.
  static Vec<int> lanes_of(int bits, int first) {
    return (broadcast(bits) & (1 << first << lane_numbers<int>())) != 0;
  }

  void pivot(int row, int lane, int reduced_cost) {
    const int source = stride_ + row;
    const Word wanted = reduced_cost - potentials_[source];
    int column = lane;
    for (int other = lane + kWide; other < columns_; other += kWide) {
      const bool is_it =
          static_cast<Word>(costs_[row * stride_ + other] - potentials_[other]) == wanted;
      column += (other - column) & -is_it;
    }

    int cycle[kMostWords], losing[kMostWords];
    Vec<int> least = broadcast(INT32_MAX);
    for (int word = 0; word < words_; ++word) {
      cycle[word] = path(source, word) ^ path(column, word);
      losing[word] = cycle[word] & ~(path(source, word) ^ hang_rows_[word]);
      for (int at = 0; at < kBits; at += kLanes<int>) {
        least = lanes_of(losing[word], at) ? min(least, load(flows_ + word * kBits + at)) : least;
      }
    }
    const int key = min_lane(least), leaving = key & kEdgeMask, amount = key - leaving;
    const int own_word = leaving / kBits, own_bit = 1 << leaving % kBits;
    const int on_row_side = -((hang_rows_[own_word] & own_bit) != 0);
    const int bottom = column + ((source - column) & on_row_side);
    const int top =
        ends_[leaving].column + ((ends_[leaving].row - ends_[leaving].column) & on_row_side);
    const Word shift = (reduced_cost ^ on_row_side) - on_row_side;

    // The entering edge takes the number of the leaving one, and with it the flow that that had.
    cycle[own_word] ^= own_bit;
    for (int word = 0; word < words_; ++word) {
      hang_rows_[word] ^= path(bottom, word) ^ path(top, word);
      for (int at = 0; at < kBits; at += kLanes<int>) {
        const Vec<int> change = lanes_of(losing[word], at) ? broadcast(-amount) : broadcast(amount);
        const Vec<int> flows = load(flows_ + word * kBits + at);
        store(flows_ + word * kBits + at, lanes_of(cycle[word], at) ? flows + change : flows);
      }
    }
    ends_[leaving] = {static_cast<Word>(column), static_cast<Word>(source)};

    for (int node = 0; node < nodes_; node += kWide) {
      const auto is_cut_off =
          (Vec<Word>)((load(&path(node, own_word)) & static_cast<Word>(own_bit)) != 0);
      store(potentials_ + node, load(potentials_ + node) + (is_cut_off & shift));
      for (int word = 0; word < words_; ++word) {
        const auto twice = (Vec<Word>)broadcast(cycle[word] * 0x10001u);
        store(&path(node, word), load(&path(node, word)) ^ (is_cut_off & twice));
      }
    }
  }

  const int rows_, columns_, stride_, nodes_, edges_, words_;
  Word *const costs_, *const potentials_;
  Word* const paths_;  // word by word, with a lane for each node
  int* const flows_;
  Ends* const ends_;
  int hang_rows_[kMostWords];  // the edges whose lower end is a row
};

}  // namespace stanchion::STANCHION_ISA
