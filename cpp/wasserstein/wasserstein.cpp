#include "wasserstein/wasserstein.hpp"

#include <algorithm>
#include <cmath>

#include "runtime/scratch.hpp"
#include "runtime/thread_pool.hpp"

namespace stanchion::wasserstein {
namespace {

// Below this many coordinates, checking them takes less time than waking a thread.
constexpr std::int64_t kCoordinatesPerThread = 1 << 18;

double distance(const Cloud& a, const Cloud& b, int p, Scratch& scratch, Move* plan) {
  return dispatch([&]<Isa isa> {
    return Pair<isa>::distance(a, b, p, scratch.reserve(Pair<isa>::scratch_bytes(a, b)), plan);
  });
}

// Pairs are numbered (1, 0), (2, 0), (2, 1), (3, 0), ...
std::pair<std::size_t, std::size_t> pair_at(std::size_t number) {
  const auto row = static_cast<std::size_t>((1 + std::sqrt(1 + 8.0 * number)) / 2);
  return {row, number - row * (row - 1) / 2};
}

}  // namespace

std::optional<CloudIndex> find_non_finite(std::span<const Group> groups) {
  std::int64_t coordinates = 0;
  for (const Group& group : groups) {
    for (const Cloud& cloud : group.clouds) coordinates += cloud.size * cloud.width;
  }
  const int workers = coordinates < kCoordinatesPerThread ? 1 : num_threads();
  std::vector<std::size_t> first_bad(groups.size());
  parallel_for(groups.size(), workers, [&](std::size_t index, int) {
    const auto& clouds = groups[index].clouds;
    const auto is_finite = dispatch([]<Isa isa> { return &Pair<isa>::is_finite; });
    first_bad[index] = std::find_if_not(clouds.begin(), clouds.end(), is_finite) - clouds.begin();
  });
  for (std::size_t index = 0; index < groups.size(); ++index) {
    if (first_bad[index] < groups[index].clouds.size()) return CloudIndex{index, first_bad[index]};
  }
  return std::nullopt;
}

void fill_distances(std::span<const Group> groups, int p) {
  std::vector<std::size_t> first_pair{0};
  for (const Group& group : groups) {
    const std::size_t count = group.clouds.size();
    for (std::size_t k = 0; k < count; ++k) group.distances[k * count + k] = 0;
    first_pair.push_back(first_pair.back() + count * (count - 1) / 2);
  }
  const int workers = num_threads();
  std::vector<Scratch> scratch(workers);
  parallel_for(first_pair.back(), workers, [&](std::size_t number, int worker) {
    const auto first = std::upper_bound(first_pair.begin(), first_pair.end(), number) - 1;
    const Group& group = groups[first - first_pair.begin()];
    const auto [i, j] = pair_at(number - *first);
    const std::size_t count = group.clouds.size();
    group.distances[i * count + j] = group.distances[j * count + i] =
        distance(group.clouds[j], group.clouds[i], p, scratch[worker], nullptr);
  });
}

void fill_distances(std::span<const PricedPair> pairs, int p, double* distances) {
  const int workers = num_threads();
  std::vector<Scratch> scratch(workers);
  parallel_for(pairs.size(), workers, [&](std::size_t index, int worker) {
    const PricedPair& pair = pairs[index];
    distances[index] = dispatch([&]<Isa isa> {
      std::byte* memory =
          scratch[worker].reserve(Pair<isa>::scratch_bytes(pair.rows, pair.columns));
      return Pair<isa>::distance_from_costs(pair.rows, pair.columns, pair.costs, p, memory);
    });
  });
}

std::vector<Move> optimal_plan(const Cloud& source, const Cloud& target, int p) {
  std::vector<Move> plan(source.size + target.size - 1);
  Scratch scratch;
  // A job of one task, so that it can be interrupted.
  parallel_for(1, 1, [&](std::size_t, int) { distance(source, target, p, scratch, plan.data()); });
  std::erase_if(plan, [](const Move& move) { return move.mass == 0; });
  return plan;
}

}  // namespace stanchion::wasserstein
