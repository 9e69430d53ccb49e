#include "procrustes/product.hpp"

#include <algorithm>
#include <vector>

#include "runtime/scratch.hpp"
#include "runtime/thread_pool.hpp"

namespace stanchion::procrustes {
namespace {

constexpr std::size_t kRowsInFloat = 2048;  // longer sums go on in float64
constexpr std::size_t kTasksPerWorker = 12;

struct Task {
  std::size_t first, top, left;
};

float* floats_in(Scratch& scratch, std::size_t count) {
  return reinterpret_cast<float*>(scratch.reserve(count * sizeof(float)));
}

}  // namespace

void add_product(Rows x, Rows y, std::size_t count, double* total) {
  const bool is_symmetric = x.data == y.data && x.width == y.width;
  const int workers = num_threads();
  const auto multiply = dispatch([]<Isa isa> { return &multiply_tile<isa>; });
  const auto part = [](Rows rows, std::size_t first, std::size_t column) {
    return Rows{rows.data + first * rows.stride + column, std::min(kTileSide, rows.width - column),
                rows.stride};
  };
  std::vector<Scratch> packed(workers);
  Scratch memory;
  std::vector<Task> tasks;

  const auto run_tasks = [&] {
    float* tiles = floats_in(memory, tasks.size() * kTileEntries);
    parallel_for(tasks.size(), workers, [&](std::size_t k, int worker) {
      const auto [first, top, left] = tasks[k];
      multiply(part(x, first, top), part(y, first, left), std::min(kRowsInFloat, count - first),
               floats_in(packed[worker], kPackedEntries), tiles + k * kTileEntries);
    });
    parallel_for(std::min(kTileSide, x.width), workers, [&](std::size_t row, int) {
      for (std::size_t k = 0; k < tasks.size(); ++k) {
        const auto [_, top, left] = tasks[k];
        if (top + row >= x.width) continue;
        const float* from = tiles + k * kTileEntries + row * kTileSide;
        double* to = total + (top + row) * y.width + left;
        const std::size_t end = std::min(kTileSide, y.width - left);
        for (std::size_t j = is_symmetric && top == left ? row : 0; j < end; ++j) to[j] += from[j];
      }
    });
    tasks.clear();
  };
  for (std::size_t first = 0; first < count; first += kRowsInFloat) {
    for (std::size_t top = 0; top < x.width; top += kTileSide) {
      for (std::size_t left = is_symmetric ? top : 0; left < y.width; left += kTileSide) {
        tasks.push_back({first, top, left});
        if (tasks.size() == kTasksPerWorker * workers) run_tasks();
      }
    }
  }
  if (!tasks.empty()) run_tasks();
  for (std::size_t top = 0; is_symmetric && top < x.width; top += 8) {
    for (std::size_t j = top; j < x.width; ++j) {
      for (std::size_t i = top; i < std::min(top + 8, j); ++i)
        total[j * x.width + i] = total[i * x.width + j];
    }
  }
}

}  // namespace stanchion::procrustes
