#include "scheduler/gittins.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "runtime/scratch.hpp"
#include "runtime/sorting_network.hpp"
#include "runtime/thread_pool.hpp"
#include "scheduler/hull.hpp"
#include "scheduler/sort.hpp"

namespace stanchion::scheduler {
namespace {

// Above this, a group's values leave the cache, and the network's n log² n begins to tell.
constexpr std::size_t kLongestNetwork = 2048;
constexpr std::size_t kValuesPerTask = 1 << 14;

// The rows of up to kGroup requests, each in rising order with its companions.
class SortedGroup {
 public:
  SortedGroup(std::size_t length, const std::vector<Comparator>& network)
      : length_(length), network_(network), stride_(network.empty() ? 1 : kGroup) {}

  // `companion(request, j)` is called only if `has_companions`.
  template <class Companion>
  void sort(const double* rows, int count, bool has_companions, Companion companion) {
    const std::size_t size = length_ * (stride_ == 1 ? count : kGroup);
    values_ = reinterpret_cast<double*>(memory_.reserve(2 * size * sizeof(double)));
    companions_ = has_companions ? values_ + size : nullptr;
    if (stride_ == 1) return sort_each(rows, count, companion);
    for (std::size_t j = 0; j < length_; ++j) {
      for (int lane = 0; lane < kGroup; ++lane) {
        const int request = std::min(lane, count - 1);
        values_[j * kGroup + lane] = rows[request * length_ + j];
        if (has_companions) companions_[j * kGroup + lane] = companion(request, j);
      }
    }
    dispatch(
        [&]<Isa isa> { sort_group<isa>(values_, companions_, network_.data(), network_.size()); });
  }

  double value(int request, std::size_t j) const { return values_[place(request, j)]; }
  double companion(int request, std::size_t j) const {
    return companions_ ? companions_[place(request, j)] : 1;
  }

 private:
  std::size_t place(int request, std::size_t j) const {
    return stride_ == 1 ? request * length_ + j : j * kGroup + request;
  }

  template <class Companion>
  void sort_each(const double* rows, int count, Companion companion) {
    pairs_.resize(length_);
    for (int request = 0; request < count; ++request) {
      for (std::size_t j = 0; j < length_; ++j) {
        pairs_[j] = {rows[request * length_ + j], companions_ ? companion(request, j) : 0};
      }
      std::sort(pairs_.begin(), pairs_.end());
      for (std::size_t j = 0; j < length_; ++j) {
        values_[place(request, j)] = pairs_[j].first;
        if (companions_) companions_[place(request, j)] = pairs_[j].second;
      }
      checkpoint();
    }
  }

  const std::size_t length_;
  const std::vector<Comparator>& network_;
  const std::size_t stride_;
  Scratch memory_;
  double *values_ = nullptr, *companions_ = nullptr;
  std::vector<std::pair<double, double>> pairs_;
};

std::vector<Comparator> network_for(std::size_t length, std::size_t requests) {
  // Building a network takes as long as sorting a few rows.
  if (length > kLongestNetwork || requests < kGroup) return {};
  return sorting_network(length);
}

void solve_request(const IndexProblem& problem, const SortedGroup& costs, const SortedGroup& ages,
                   int request, Edge* edges, double* indices) {
  Hull hull(edges);
  std::size_t sample = problem.samples;
  for (std::size_t query = problem.queries; query-- > 0;) {
    const double age = ages.value(request, query);
    for (; sample > 0 && costs.value(request, sample - 1) > age; --sample) {
      hull.add_sample(costs.value(request, sample - 1), costs.companion(request, sample - 1));
    }
    indices[static_cast<std::size_t>(ages.companion(request, query))] = hull.index_at(age);
  }
}

}  // namespace

void gittins_indices(const IndexProblem& problem) {
  const std::size_t requests = problem.requests, samples = problem.samples;
  const std::size_t queries = problem.queries;
  const auto cost_network = network_for(samples, requests);
  const auto age_network = network_for(queries, requests);
  const bool is_grouped = !cost_network.empty() || !age_network.empty();
  const std::size_t group = is_grouped && std::max(samples, queries) <= kValuesPerTask ? kGroup : 1;
  const std::size_t per_task = group * (1 + kValuesPerTask / (group * (samples + queries + 1)));
  parallel_for((requests + per_task - 1) / per_task, num_threads(), [&](std::size_t task, int) {
    SortedGroup costs(problem.samples, cost_network), ages(problem.queries, age_network);
    std::vector<Edge> edges(problem.samples);
    const std::size_t end = std::min(problem.requests, (task + 1) * per_task);
    for (std::size_t first = task * per_task; first < end; first += group) {
      const int count = std::min(group, end - first);
      costs.sort(
          problem.costs + first * problem.samples, count, problem.weights != nullptr,
          [&](int r, std::size_t j) { return problem.weights[(first + r) * problem.samples + j]; });
      ages.sort(problem.ages + first * problem.queries, count, true,
                [](int, std::size_t j) { return static_cast<double>(j); });
      for (int request = 0; request < count; ++request) {
        double* indices = problem.indices + (first + request) * problem.queries;
        solve_request(problem, costs, ages, request, edges.data(), indices);
      }
    }
  });
}

void service_costs(const double* input_tokens, const double* output_tokens, double* costs,
                   std::size_t count) {
  constexpr std::size_t kPerTask = 16 * kValuesPerTask;
  parallel_for((count + kPerTask - 1) / kPerTask, num_threads(), [&](std::size_t task, int) {
    for (std::size_t k = task * kPerTask; k < std::min(count, (task + 1) * kPerTask); ++k) {
      costs[k] = service_cost(input_tokens[k], output_tokens[k]);
    }
  });
}

}  // namespace stanchion::scheduler
