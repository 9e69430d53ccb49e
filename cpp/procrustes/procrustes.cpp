#include "procrustes/procrustes.hpp"

#include <algorithm>
#include <atomic>
#include <vector>

#include "runtime/scratch.hpp"
#include "runtime/thread_pool.hpp"

namespace stanchion::procrustes {

template <class T>
bool solve(const Batch<T>& batch) {
  constexpr std::size_t kEntriesPerTask = 4096, kWidestVector = 8;
  const std::size_t entries = batch.source_width * batch.target_width;
  const std::size_t step = (kEntriesPerTask / entries / kWidestVector + 1) * kWidestVector;
  const int workers = num_threads();
  std::vector<Scratch> scratch(workers);
  std::atomic<bool> is_in_range{true};
  parallel_for((batch.count + step - 1) / step, workers, [&](std::size_t task, int worker) {
    const std::size_t first = task * step;
    Batch<T> part = batch;
    part.source += first * batch.rows * batch.source_width;
    part.target += first * batch.rows * batch.target_width;
    part.maps += first * entries;
    part.count = std::min(step, batch.count - first);
    std::byte* memory = scratch[worker].reserve(kScratchBytes);
    if (!dispatch([&]<Isa isa> { return solve_part<isa>(part, memory); })) is_in_range = false;
  });
  return is_in_range;
}

template bool solve(const Batch<float>&);
template bool solve(const Batch<double>&);

}  // namespace stanchion::procrustes
