#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

namespace nb = nanobind;

NB_MODULE(with_nanobind, module) {
  module.def("number", [](double value) { return value; });
  module.def(
      "array",
      [](const nb::ndarray<const double, nb::c_contig, nb::device::cpu>& values) {
        return *values.data();
      },
      nb::arg("values").noconvert());
}
