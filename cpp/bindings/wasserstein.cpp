#include "wasserstein/wasserstein.hpp"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <limits>

#include "bindings/bindings.hpp"

namespace py = pybind11;

namespace stanchion::bindings {
namespace {

using wasserstein::Cloud;
using wasserstein::Group;

// stanchion.ops words the errors that users see; these checks keep memory safe.
Cloud view(const py::array& points) {
  const bool is_double = py::isinstance<py::array_t<double, py::array::c_style>>(points);
  if (!is_double && !py::isinstance<py::array_t<float, py::array::c_style>>(points)) {
    throw py::type_error("a cloud must be a contiguous array of float32 or float64");
  }
  if (points.ndim() != 2 || points.size() == 0 ||
      points.shape(0) > std::numeric_limits<int>::max() / 4) {
    throw py::value_error("a cloud must be a matrix that is neither empty nor huge");
  }
  return {points.data(), static_cast<int>(points.shape(0)), points.shape(1), is_double};
}

Group view(const std::vector<py::array>& arrays) {
  Group group{};
  for (const py::array& points : arrays) {
    const Cloud& cloud = group.clouds.emplace_back(view(points));
    if (cloud.width != group.clouds[0].width || cloud.is_double != group.clouds[0].is_double) {
      throw py::value_error("the clouds of a group must have one width and one type");
    }
  }
  return group;
}

// Raises FloatingPointError(group, cloud), for Python to put into words.
void require_finite(std::span<const Group> groups) {
  std::optional<wasserstein::CloudIndex> bad;
  without_gil([&] { bad = wasserstein::find_non_finite(groups); });
  if (bad) {
    py::set_error(PyExc_FloatingPointError, py::make_tuple(bad->group, bad->cloud));
    throw py::error_already_set();
  }
}

std::vector<py::array_t<double>> matrices(const std::vector<std::vector<py::array>>& arrays,
                                          int p) {
  std::vector<Group> groups;
  std::vector<py::array_t<double>> results;
  for (const auto& clouds : arrays) {
    const std::vector<std::size_t> shape(2, clouds.size());
    groups.emplace_back(view(clouds)).distances = results.emplace_back(shape).mutable_data();
  }
  require_finite(groups);
  without_gil([&] { wasserstein::fill_distances(groups, p); });
  return results;
}

// `costs` holds one matrix after another, and `shapes` the rows and columns of each.
py::array_t<double> from_costs(const py::array_t<double, py::array::c_style>& costs,
                               const py::array_t<std::int32_t, py::array::c_style>& shapes, int p,
                               bool is_double) {
  std::vector<wasserstein::PricedPair> pairs;
  py::ssize_t used = 0;
  for (py::ssize_t k = 0; k < shapes.shape(0); ++k) {
    const int rows = shapes.at(k, 0), columns = shapes.at(k, 1);
    if (std::min(rows, columns) < 1 || py::ssize_t{rows} * columns > costs.size() - used) {
      throw py::value_error("the shapes must be positive, and fit the costs");
    }
    pairs.push_back(
        {{nullptr, rows, 0, is_double}, {nullptr, columns, 0, is_double}, costs.data() + used});
    used += py::ssize_t{rows} * columns;
  }
  py::array_t<double> distances(pairs.size());
  double* results = distances.mutable_data();
  without_gil([&] { wasserstein::fill_distances(pairs, p, results); });
  return distances;
}

py::tuple plan(const py::array& source, const py::array& target, int p) {
  const Group group = view(std::vector{source, target});
  std::vector<wasserstein::Move> moves;
  require_finite({&group, 1});
  without_gil([&] { moves = wasserstein::optimal_plan(group.clouds[0], group.clouds[1], p); });
  py::array_t<std::int64_t> sources(moves.size()), targets(moves.size());
  py::array_t<double> masses(moves.size());
  for (std::size_t k = 0; k < moves.size(); ++k) {
    sources.mutable_at(k) = moves[k].source;
    targets.mutable_at(k) = moves[k].target;
    masses.mutable_at(k) = moves[k].mass;
  }
  return py::make_tuple(sources, targets, masses);
}

}  // namespace

void bind_wasserstein(py::module_& module) {
  module.def("wasserstein_matrices", matrices, py::arg("groups").noconvert(), py::arg("p"));
  module.def("wasserstein_from_costs", from_costs, py::arg("costs").noconvert(),
             py::arg("shapes").noconvert(), py::arg("p"), py::arg("is_double"));
  module.def("wasserstein_plan", plan, py::arg("source").noconvert(), py::arg("target").noconvert(),
             py::arg("p"));
}

}  // namespace stanchion::bindings
