// Exact transport between two clouds: the part that is compiled per instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/isa.hpp"

namespace stanchion::wasserstein {

// `size` points of `width` coordinates, row by row.
struct Cloud {
  const void* points;
  int size;
  std::int64_t width;
  bool is_double;
  std::byte* sketch = nullptr;  // around the same centre as those of the clouds that it meets
};

// `mass`, of a total of 1, goes from a point of the first cloud to a point of the second.
struct Move {
  std::int32_t source, target;
  double mass;
};

template <Isa>
struct Pair {
  static bool is_finite(const Cloud& cloud);

  // A cloud's sketch speeds up all its pairs. Zero bytes mean that it would not.
  static std::size_t sketch_bytes(const Cloud& cloud);
  // Writes a point of the clouds' type that lies among them.
  static void find_centre(const Cloud* clouds, std::size_t count, std::byte* centre);
  // Fills `cloud.sketch`, or sets it to null.
  static void sketch(Cloud& cloud, const std::byte* centre);

  static std::size_t scratch_bytes(const Cloud& a, const Cloud& b);

  // W_p for p = 1 or 2, between finite clouds of one width and type. `scratch` is aligned to 64
  // bytes. Unless null, `plan` receives a.size + b.size - 1 moves, of which some may have no mass.
  static double distance(const Cloud& a, const Cloud& b, int p, std::byte* scratch, Move* plan);

  // The same from the pair's costs, with a row per point of `a`; the points are not read. NaN if
  // that is not enough for the promised accuracy.
  static double distance_from_costs(const Cloud& a, const Cloud& b, const double* costs, int p,
                                    std::byte* scratch);
};

}  // namespace stanchion::wasserstein
