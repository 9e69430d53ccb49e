#include "procrustes/procrustes.hpp"

#include <pybind11/numpy.h>

#include <algorithm>

#include "bindings/bindings.hpp"
#include "procrustes/product.hpp"

namespace py = pybind11;

// Python words the errors that users see; the checks here keep memory safe.
namespace stanchion::bindings {
namespace {

template <class T>
py::tuple solve_batch(const py::array_t<T, py::array::c_style>& source,
                      const py::array_t<T, py::array::c_style>& target, bool is_proper) {
  if (source.ndim() != 3 || target.ndim() != 3 || source.shape(0) != target.shape(0) ||
      source.shape(1) != target.shape(1)) {
    throw py::value_error("source and target must be batches with equally many rows");
  }
  const std::size_t count = source.shape(0), rows = source.shape(1);
  const std::size_t a = source.shape(2), b = target.shape(2);
  if (std::min(a, b) == 0 || std::max(a, b) > procrustes::kMostColumns || (is_proper && a != b)) {
    throw py::value_error("bad widths");
  }
  py::array_t<T> maps({count, a, b});
  const procrustes::Batch<T> batch{
      source.data(), target.data(), maps.mutable_data(), count, rows, a, b, is_proper};
  bool is_in_range = false;
  without_gil([&] { is_in_range = procrustes::solve(batch); });
  return py::make_tuple(maps, is_in_range);
}

using Floats = py::array_t<float, py::array::c_style>;

py::array_t<double> cross_product(const Floats& x, const Floats& y) {
  if (x.ndim() != 2 || y.ndim() != 2 || x.shape(0) != y.shape(0)) {
    throw py::value_error("x and y must be matrices with equally many rows");
  }
  const std::size_t a = x.shape(1), b = y.shape(1);
  py::array_t<double> product({a, b});
  double* total = product.mutable_data();
  without_gil([&] {
    std::fill_n(total, a * b, 0);
    procrustes::add_product({x.data(), a, a}, {y.data(), b, b}, x.shape(0), total);
  });
  return product;
}

}  // namespace

void bind_procrustes(py::module_& module) {
  const auto bind = [&](auto function) {
    module.def("procrustes", function, py::arg("source").noconvert(), py::arg("target").noconvert(),
               py::arg("proper"));
  };
  bind(solve_batch<float>);
  bind(solve_batch<double>);
  module.def("cross_product", cross_product, py::arg("x").noconvert(), py::arg("y").noconvert());
}

}  // namespace stanchion::bindings
