// Runs the CUDA kernels' device code on the host, in place of kernels/cuda/launch.cu.
//
// With WHOLE_BLOCKS, each block has its 32 threads and its one piece of shared memory, which is
// slow, and is for the sanitizers. Without it, a team is one thread.
#include <algorithm>
#include <atomic>
#include <barrier>
#include <bit>
#include <deque>
#include <stdexcept>
#include <thread>
#include <vector>

#include "procrustes.hpp"
#include "scheduler.hpp"
#include "wasserstein.hpp"

namespace stanchion::gpu {
namespace {

struct Meeting {
  explicit Meeting(int size) : barrier(size) {}
  std::barrier<> barrier;
  std::uint64_t values[2][kWarp];  // in turns, so that a call needs one barrier, as on the device
};

struct Threads {
  const int lane, size;
  Meeting& meeting;
  int turn = 0;

  void sync() {
    if (size > 1) meeting.barrier.arrive_and_wait();
  }

  unsigned ballot(bool vote) { return fold(std::uint64_t{vote} << lane, std::bit_or()); }
  std::uint64_t min(std::uint64_t value) { return fold(value, std::ranges::min); }
  double max(double value) { return fold(value, std::ranges::max); }
  double sum(double value) { return fold(value, std::plus()); }

  static int lowest(unsigned bits) { return std::countr_zero(bits); }
  static std::uint64_t bits_of(double value) { return std::bit_cast<std::uint64_t>(value); }
  static void raise(std::int32_t* flag) {
    std::atomic_ref(*flag).store(1, std::memory_order_relaxed);
  }

  template <class T, class Combine>
  T fold(T value, Combine combine) {
    std::uint64_t* values = meeting.values[turn ^= 1];
    values[lane] = std::bit_cast<std::uint64_t>(value);
    sync();
    T result = std::bit_cast<T>(values[0]);
    for (int k = 1; k < size; ++k) result = combine(result, std::bit_cast<T>(values[k]));
    return result;
  }
};

}  // namespace

template <class Problem>
void launch(const Problem& problem, Shape shape, Place) {
  const int teams = kWarp / shape.team_size;
  if (teams * shape.shared_bytes > 48 << 10) throw std::runtime_error("too much shared memory");
  for (std::int64_t first = 0; first < shape.items; first += teams) {
    std::vector<double> shared(teams * shape.shared_bytes / 8, NAN);  // litter, as on the device
    std::deque<Meeting> meetings;
    std::vector<std::jthread> threads;
    for (int number = 0; number < std::min<std::int64_t>(teams, shape.items - first); ++number) {
      Meeting* meeting = &meetings.emplace_back(shape.team_size);
      const auto run = [&, number, meeting](int lane, int size) {
        Threads team{lane, size, *meeting};
        std::byte* own = reinterpret_cast<std::byte*>(shared.data()) + number * shape.shared_bytes;
        solve(team, problem, first + number, own);
      };
#ifdef WHOLE_BLOCKS
      for (int lane = 0; lane < shape.team_size; ++lane) {
        threads.emplace_back(run, lane, shape.team_size);
      }
#else
      run(0, 1);
#endif
    }
  }
}

template void launch(const Transport&, Shape, Place);
template void launch(const Polar&, Shape, Place);
template void launch(const Gittins&, Shape, Place);
template void launch(const ServiceCost&, Shape, Place);

bool runs_on(int) { return true; }

}  // namespace stanchion::gpu
