#include "runtime/simd.hpp"
#include "scheduler/sort.hpp"

namespace stanchion::scheduler {

using namespace STANCHION_ISA;

template <>
void sort_group<kIsa>(double* values, double* companions, const Comparator* network,
                      std::size_t length) {
  for (const Comparator* pair = network; pair != network + length; ++pair) {
    for (int lane = 0; lane < kGroup; lane += kLanes<double>) {
      const std::size_t low = pair->low * kGroup + lane, high = pair->high * kGroup + lane;
      const Vec<double> a = load(values + low), b = load(values + high);
      store(values + low, min(a, b));
      store(values + high, max(b, a));
      if (companions) {
        const Vec<double> of_a = load(companions + low), of_b = load(companions + high);
        store(companions + low, b < a ? of_b : of_a);
        store(companions + high, b < a ? of_a : of_b);
      }
    }
  }
}

}  // namespace stanchion::scheduler
