// The `_cuda` module. It links no libtorch, so addresses and the stream arrive as integers.
#include <pybind11/pybind11.h>

#include <algorithm>

#include "problems.hpp"

namespace py = pybind11;

namespace stanchion::gpu {
namespace {

// Converts to whichever pointer a problem wants.
struct Address {
  std::uintptr_t value;

  template <class T>
  operator T*() const {
    return reinterpret_cast<T*>(value);
  }
};

using Integer = std::uintptr_t;

void transport(int device, Integer stream, Integer pairs, Integer costs, Integer flows,
               Integer distances, std::int64_t count, int rows, int columns, int p,
               double accuracy) {
  if (std::max(rows, columns) > Transport::kMostPoints) throw py::value_error("too many points");
  launch(Transport{Address{pairs}, Address{costs}, Address{flows}, Address{distances}, accuracy, p},
         {count, kWarp, Transport::shared_bytes(rows, columns)}, {device, stream});
}

void polar(int device, Integer stream, Integer matrices, Integer factors, Integer out_of_range,
           std::int64_t count, int rows, int columns, double tolerance, bool is_proper) {
  const int height = std::max(rows, columns), width = std::min(rows, columns);
  if (width < 1 || height > Polar::kMostColumns || (is_proper && rows != columns)) {
    throw py::value_error("bad shape of matrices");
  }
  const std::size_t bytes = width * Polar::stride(height, width) * sizeof(double);
  int team_size = 1;
  while (team_size < width / 2) team_size *= 2;
  launch(Polar{Address{matrices}, Address{factors}, Address{out_of_range}, rows, columns, tolerance,
               is_proper},
         {count, team_size, bytes}, {device, stream});
}

void gittins(int device, Integer stream, Integer costs, Integer weights, Integer ages,
             Integer edges, Integer indices, std::int64_t requests, std::int64_t samples,
             std::int64_t queries) {
  launch(Gittins{Address{costs}, Address{weights}, Address{ages}, Address{edges}, Address{indices},
                 samples, queries},
         {requests, 1, 0}, {device, stream});
}

void service_costs(int device, Integer stream, Integer input_tokens, Integer output_tokens,
                   Integer costs, std::int64_t count) {
  launch(ServiceCost{Address{input_tokens}, Address{output_tokens}, Address{costs}}, {count, 1, 0},
         {device, stream});
}

}  // namespace

PYBIND11_MODULE(_cuda, module) {
  module.def("runs_on", runs_on);
  module.def("transport", transport);
  module.def("polar", polar);
  module.def("gittins", gittins);
  module.def("service_costs", service_costs);
}

}  // namespace stanchion::gpu
