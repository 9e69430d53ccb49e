// What the CUDA kernels are given. All pointers are to device memory.
//
// A kernel is a function `solve(team, problem, index, shared)`, in which a team of 1 to 32 threads
// solves one item of a problem, with shared memory of its own. Threads cooperate only through the
// team, so the same code also runs on host threads, where the tests check it without a GPU.
#pragma once

#include <cstddef>
#include <cstdint>

#include "scheduler/hull.hpp"

#ifdef __CUDACC__
#define STANCHION_DEVICE __device__ __forceinline__
#else
#define STANCHION_DEVICE inline
#endif

namespace stanchion::gpu {

constexpr int kWarp = 32;

struct Place {
  int device;
  std::uintptr_t stream;
};

struct Shape {
  std::int64_t items;
  int team_size;             // a power of two
  std::size_t shared_bytes;  // per team: a multiple of 8, and at most 48 KiB per warp
};

// Returns without waiting for the kernel. Throws if it cannot be started.
template <class Problem>
void launch(const Problem& problem, Shape shape, Place place);

// Whether this build has code for the device, and a driver to run it.
bool runs_on(int device);

struct Transport {
  static constexpr int kMostPoints = 1024;  // two such clouds fill the shared memory

  struct Pair {
    std::int64_t first_row, rows, first_column, columns;
    std::int64_t offset;  // of its matrix, in `costs` and in `flows`
  };

  static constexpr std::size_t shared_bytes(int rows, int columns) {
    return 24 * static_cast<std::size_t>(rows + columns);
  }

  const Pair* pairs;
  const double* costs;
  std::uint16_t* flows;  // scratch
  double* distances;     // NaN where `accuracy` cannot be proved
  double accuracy;
  int p;
};

struct Polar {
  static constexpr int kMostColumns = 32;

  // An odd stride spreads the columns over the memory banks.
  static constexpr int stride(int height, int width) { return (height + width) | 1; }

  const double* matrices;
  double* factors;
  std::int32_t* out_of_range;  // set if some matrix is not finite, or may have underflowed
  int rows, columns;
  double tolerance;
  bool is_proper;
};

struct Gittins {
  const double *costs, *weights, *ages;  // costs and ages rise along each row; weights may be null
  scheduler::Edge* edges;                // scratch, one per sample
  double* indices;
  std::int64_t samples, queries;
};

struct ServiceCost {
  const double *input_tokens, *output_tokens;
  double* costs;
};

}  // namespace stanchion::gpu
