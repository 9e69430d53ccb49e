#include "wasserstein/wasserstein.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "runtime/checkpoint.hpp"
#include "runtime/scratch.hpp"
#include "runtime/thread_pool.hpp"

namespace stanchion::wasserstein {
namespace {

// Below this many coordinates, checking them takes less time than waking a thread.
constexpr std::int64_t kCoordinatesPerThread = 1 << 18;
constexpr double kWorkToShare = 2e5;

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

// Within another job's task, a job of its own would not learn that that one was stopped.
template <class Task>
void share_out(std::size_t count, int workers, Task task) {
  if (workers > 1) return parallel_for(count, workers, task);
  for (std::size_t index = 0; index < count; ++index) {
    checkpoint();
    task(index, 0);
  }
}

// About the nanoseconds that a group takes.
double work_in(const Group& group) {
  double points = 0;
  for (const Cloud& cloud : group.clouds) points += cloud.size;
  return group.clouds.empty() ? 0 : points * points * (3 + group.clouds[0].width / 256.0);
}

// `scratch` has one for each worker.
void solve_group(const Group& group, int p, Scratch& sketches, std::span<Scratch> scratch) {
  std::vector<Cloud> clouds = group.clouds;
  const std::size_t count = clouds.size();
  const int workers = static_cast<int>(scratch.size());
  for (std::size_t k = 0; k < count; ++k) group.distances[k * count + k] = 0;
  if (count < 2) return;
  dispatch([&]<Isa isa> {
    const std::size_t centre_bytes = (clouds[0].width / 8 + 1) * Scratch::kAlignment;
    std::size_t bytes = centre_bytes;
    for (const Cloud& cloud : clouds) bytes += Pair<isa>::sketch_bytes(cloud);
    if (bytes == centre_bytes) return;
    std::byte *centre = sketches.reserve(bytes), *next = centre + centre_bytes;
    for (Cloud& cloud : clouds) {
      if (const auto own = Pair<isa>::sketch_bytes(cloud))
        cloud.sketch = std::exchange(next, next + own);
    }
    Pair<isa>::find_centre(clouds.data(), count, centre);
    share_out(count, bytes < kCoordinatesPerThread ? 1 : workers, [&](std::size_t k, int) {
      if (clouds[k].sketch) Pair<isa>::sketch(clouds[k], centre);
    });
  });
  share_out(count * (count - 1) / 2, workers, [&](std::size_t number, int worker) {
    const auto [i, j] = pair_at(number);
    group.distances[i * count + j] = group.distances[j * count + i] =
        distance(clouds[j], clouds[i], p, scratch[worker], nullptr);
  });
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
  const int workers = num_threads();
  std::vector<Scratch> scratch(workers), sketches(workers);
  double total = 0;
  for (const Group& group : groups) total += work_in(group);
  // A group stays in one thread's cache, unless the other threads would have to wait for it.
  std::vector<const Group*> whole;
  for (const Group& group : groups) {
    if (workers > 1 && work_in(group) > std::max(total / (3 * workers), kWorkToShare)) {
      solve_group(group, p, sketches[0], scratch);
    } else {
      whole.push_back(&group);
    }
  }
  parallel_for(whole.size(), workers, [&](std::size_t index, int worker) {
    solve_group(*whole[index], p, sketches[worker], {&scratch[worker], 1});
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
