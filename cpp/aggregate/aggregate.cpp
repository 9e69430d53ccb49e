#include "aggregate/aggregate.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>

#include "aggregate/passes.hpp"
#include "runtime/scratch.hpp"
#include "runtime/sorting_network.hpp"
#include "runtime/thread_pool.hpp"

namespace stanchion::aggregate {
namespace {

// Columns per task. Distances are summed piece by piece, so nothing but the width decides their
// bits.
constexpr std::size_t kPiece = 8192;
// Columns that several groups read in turn, while they are in the cache.
constexpr std::size_t kSharedColumns = 1024;
constexpr std::size_t kGroupsPerTask = 64;
constexpr std::size_t kPartialSums = 1 << 19;  // that are held at once, unless threads need more
constexpr std::size_t kListedRows = 1 << 24;   // in the recipes that are held at once

template <class T>
class Aggregation {
 public:
  explicit Aggregation(const Problem<T>& problem)
      : problem_(problem), whole_(problem.columns / kBlock * kBlock) {
    for (std::size_t first = 0; first < whole_; first += kPiece) {
      pieces_.push_back(
          {problem.vectors + first, problem.columns, std::min(kPiece, whole_ - first)});
    }
    if (whole_ == problem.columns) return;
    tail_.resize(problem.rows * kBlock);
    for (std::size_t row = 0; row < problem.rows; ++row) {
      const T* from = problem.vectors + row * problem.columns;
      std::copy(from + whole_, from + problem.columns, &tail_[row * kBlock]);
    }
    pieces_.push_back({tail_.data(), kBlock, kBlock});
  }

  bool run() {
    std::size_t pairs = 0, largest = 1;
    for (const Group& group : problem_.groups) {
      const std::size_t count = group.rows.size();
      pairs += count * count;
      largest = std::max(largest, count);
      if (!networks_.contains(count)) networks_[count] = sorting_network(count);
    }
    // Groups that overlap much share one table of all pairs.
    if (needs_distances(problem_.rule) && problem_.rows <= kMostRows &&
        problem_.rows * problem_.rows <= pairs) {
      std::vector<unsigned> all(problem_.rows);
      std::iota(all.begin(), all.end(), 0);
      table_ = measure(all, num_threads());
    }
    const std::size_t batch = kListedRows / (largest * largest);
    for (std::size_t first = 0; first < problem_.groups.size(); first += batch) {
      std::vector<Recipe> recipes(std::min(batch, problem_.groups.size() - first));
      parallel_for(recipes.size(), num_threads(), [&](std::size_t k, int) {
        const Group& group = problem_.groups[first + k];
        const int workers = recipes.size() == 1 ? num_threads() : 1;
        recipes[k] = make_recipe(problem_.rule, group, distances_in(group, workers));
      });
      combine_all(recipes, largest, problem_.results + first * problem_.columns);
    }
    return is_finite_;
  }

 private:
  std::vector<double> measure(const std::vector<unsigned>& rows, int workers) {
    const std::size_t count = rows.size(), size = count * count;
    const std::size_t wave = std::max<std::size_t>(workers, workers > 1 ? kPartialSums / size : 1);
    std::vector<double> table(size), partial;
    for (std::size_t first = 0; first < pieces_.size(); first += wave) {
      const std::size_t tasks = std::min(wave, pieces_.size() - first);
      partial.assign(tasks * size, 0);
      parallel_for(tasks, workers, [&](std::size_t task, int) {
        dispatch([&]<Isa isa> {
          add_distances<isa>(pieces_[first + task], rows.data(), count,
                             problem_.rule == Rule::geometric_median, &partial[task * size]);
        });
      });
      for (std::size_t task = 0; task < tasks; ++task) {
        for (std::size_t k = 0; k < size; ++k) table[k] += partial[task * size + k];
      }
    }
    for (std::size_t i = 0; i < count; ++i) {
      for (std::size_t j = i + 1; j < count; ++j) {
        double& distance = table[i * count + j];
        if (!std::isfinite(distance)) {
          distance = std::numeric_limits<double>::infinity();
          is_finite_ = false;
        }
        table[j * count + i] = distance;
      }
    }
    return table;
  }

  std::vector<double> distances_in(const Group& group, int workers) {
    if (!needs_distances(problem_.rule)) return {};
    if (table_.empty()) return measure(group.rows, workers);
    std::vector<double> distances;
    for (unsigned row : group.rows) {
      for (unsigned other : group.rows) distances.push_back(table_[row * problem_.rows + other]);
    }
    return distances;
  }

  void combine_all(const std::vector<Recipe>& recipes, std::size_t largest, T* results) {
    const std::size_t batches = (recipes.size() + kGroupsPerTask - 1) / kGroupsPerTask;
    const std::size_t step = recipes.size() == 1 ? kPiece : kSharedColumns;
    const int workers = num_threads();
    std::vector<Scratch> scratch(workers);
    parallel_for(pieces_.size() * batches, workers, [&](std::size_t task, int worker) {
      // Backwards, since the last columns are still in the cache from their distances.
      const std::size_t piece = pieces_.size() - 1 - task / batches;
      const std::size_t first = task % batches * kGroupsPerTask;
      T* memory = reinterpret_cast<T*>(scratch[worker].reserve(2 * largest * kBlock * sizeof(T)));
      const auto [data, stride, length] = pieces_[piece];
      for (std::size_t column = 0; column < length; column += step) {
        const Columns<T> columns{data + column, stride, std::min(step, length - column)};
        for (std::size_t k = first; k < std::min(recipes.size(), first + kGroupsPerTask); ++k) {
          T* result = results + k * problem_.columns;
          if (data == tail_.data()) {
            T padded[kBlock];
            combine_one(columns, recipes[k], memory, padded);
            std::copy_n(padded, problem_.columns - whole_, result + whole_);
          } else {
            combine_one(columns, recipes[k], memory, result + piece * kPiece + column);
          }
          if (recipes.size() > 1 && largest > kBlock) checkpoint();
        }
      }
    });
  }

  void combine_one(Columns<T> columns, const Recipe& recipe, T* scratch, T* result) {
    // A rule that drops rows sorts none, or one.
    const auto found = networks_.find(recipe.rows.size());
    const bool has_network = found != networks_.end();
    const Combination how{recipe.rows.data(),
                          static_cast<unsigned>(recipe.rows.size()),
                          recipe.trim,
                          recipe.centre,
                          recipe.neighbours,
                          recipe.shared,
                          recipe.mixes.data(),
                          recipe.weights.empty() ? nullptr : recipe.weights.data(),
                          has_network ? found->second.data() : nullptr,
                          has_network ? found->second.size() : 0};
    if (!dispatch([&]<Isa isa> { return combine<isa>(columns, how, scratch, result); })) {
      is_finite_ = false;
    }
  }

  const Problem<T>& problem_;
  const std::size_t whole_;  // columns in whole blocks; the others are copied to `tail_`
  std::vector<T> tail_;
  std::vector<Columns<T>> pieces_;
  std::map<std::size_t, std::vector<Comparator>> networks_;
  std::vector<double> table_;
  std::atomic<bool> is_finite_{true};
};

}  // namespace

template <class T>
bool run(const Problem<T>& problem) {
  return Aggregation<T>(problem).run();
}

template bool run(const Problem<float>&);
template bool run(const Problem<double>&);

}  // namespace stanchion::aggregate
