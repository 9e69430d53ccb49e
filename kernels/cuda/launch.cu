// Teams as parts of a warp, and the launch. tests/gpu/launch_on_host.cpp has the same for threads.
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "procrustes.hpp"
#include "scheduler.hpp"
#include "wasserstein.hpp"

namespace stanchion::gpu {
namespace {

// Every collective call also orders the team's memory accesses, as `sync` does.
struct Lanes {
  const int lane, size;
  const unsigned mask;

  __device__ void sync() const { __syncwarp(mask); }

  __device__ unsigned ballot(bool vote) const {
    sync();
    return (__ballot_sync(mask, vote) & mask) >> lowest(mask);
  }

  __device__ std::uint64_t min(std::uint64_t value) const {
    sync();
    const unsigned own_high = value >> 32, high = __reduce_min_sync(mask, own_high);
    const unsigned low = own_high == high ? static_cast<unsigned>(value) : ~0u;
    return static_cast<std::uint64_t>(high) << 32 | __reduce_min_sync(mask, low);
  }

  __device__ double max(double value) const {
    sync();
    for (int gap = size / 2; gap > 0; gap /= 2) {
      value = fmax(value, __shfl_xor_sync(mask, value, gap));
    }
    return value;
  }

  // Every lane gets the same bits, since addition commutes.
  __device__ double sum(double value) const {
    sync();
    for (int gap = size / 2; gap > 0; gap /= 2) value += __shfl_xor_sync(mask, value, gap);
    return value;
  }

  static __device__ int lowest(unsigned bits) { return __ffs(bits) - 1; }
  static __device__ std::uint64_t bits_of(double value) { return __double_as_longlong(value); }
  static __device__ void raise(std::int32_t* flag) { atomicExch(flag, 1); }
};

// A block is one warp, so that a slow item holds up no others. Asking for 28 blocks per
// multiprocessor, not the most, leaves a thread the registers that it needs.
template <class Problem>
__global__ void __launch_bounds__(kWarp, 28) run(Problem problem, Shape shape) {
  extern __shared__ double shared[];
  const int size = shape.team_size, number = threadIdx.x / size;
  const std::int64_t index = static_cast<std::int64_t>(blockIdx.x) * (kWarp / size) + number;
  if (index >= shape.items) return;
  Lanes team{static_cast<int>(threadIdx.x) % size, size, ~0u >> (kWarp - size) << number * size};
  solve(team, problem, index, reinterpret_cast<std::byte*>(shared) + number * shape.shared_bytes);
}

void check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA failed: ") + cudaGetErrorString(status));
  }
}

}  // namespace

template <class Problem>
void launch(const Problem& problem, Shape shape, Place place) {
  const int teams = kWarp / shape.team_size;
  const std::int64_t blocks = (shape.items + teams - 1) / teams;
  if (blocks == 0) return;
  if (blocks > INT32_MAX) throw std::length_error("too many items for one launch");
  check(cudaSetDevice(place.device));
  const auto stream = reinterpret_cast<cudaStream_t>(place.stream);
  run<<<static_cast<unsigned>(blocks), kWarp, teams * shape.shared_bytes, stream>>>(problem, shape);
  check(cudaGetLastError());
}

template void launch(const Transport&, Shape, Place);
template void launch(const Polar&, Shape, Place);
template void launch(const Gittins&, Shape, Place);
template void launch(const ServiceCost&, Shape, Place);

bool runs_on(int device) {
  cudaFuncAttributes attributes;
  const bool runs = cudaSetDevice(device) == cudaSuccess &&
                    cudaFuncGetAttributes(&attributes, run<ServiceCost>) == cudaSuccess;
  cudaGetLastError();  // clears a failure
  return runs;
}

}  // namespace stanchion::gpu
