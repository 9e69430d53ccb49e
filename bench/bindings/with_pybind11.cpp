#include <pybind11/numpy.h>

namespace py = pybind11;

PYBIND11_MODULE(with_pybind11, module) {
  module.def("number", [](double value) { return value; });
  module.def(
      "array", [](const py::array_t<double, py::array::c_style>& values) { return *values.data(); },
      py::arg("values").noconvert());
}
