#include "aggregate/aggregate.hpp"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <map>
#include <string>

#include "bindings/bindings.hpp"

namespace py = pybind11;

// Python words the errors that users see; the checks here keep memory safe.
namespace stanchion::bindings {
namespace {

using namespace aggregate;
using Indices = py::array_t<std::int64_t, py::array::c_style>;

// A member of -1 is known to be faulty, and is left out.
std::vector<Group> groups_of(const Indices& members, py::ssize_t rows, py::ssize_t faulty) {
  const auto view = members.unchecked<2>();
  if (faulty < 0 || 2 * faulty >= view.shape(1) || view.shape(1) > py::ssize_t{kMostRows}) {
    throw py::value_error("a group must not be too large, and most of it must be honest");
  }
  std::vector<Group> groups(view.shape(0));
  for (py::ssize_t k = 0; k < view.shape(0); ++k) {
    py::ssize_t unknown = faulty;
    for (py::ssize_t j = 0; j < view.shape(1); ++j) {
      if (view(k, j) >= rows || (view(k, j) < 0 && --unknown < 0))
        throw py::value_error("bad member");
      if (view(k, j) >= 0) groups[k].rows.push_back(view(k, j));
    }
    groups[k].faulty = unknown;
  }
  return groups;
}

Rule rule_of(const std::string& name) {
  static const std::map<std::string, Rule> rules{{"nnm_trimmed_mean", Rule::nnm_trimmed_mean},
                                                 {"trimmed_mean", Rule::trimmed_mean},
                                                 {"median", Rule::median},
                                                 {"krum", Rule::krum},
                                                 {"geometric_median", Rule::geometric_median}};
  return rules.at(name);
}

// For the GPU, which measures and combines, but leaves the decisions between the two to us. Returns
// the rows, the trim, the centre among the rows, who mixes whom, and the weights.
py::tuple recipe_of(const std::vector<unsigned>& rows, unsigned faulty, const std::string& name,
                    const py::array_t<double, py::array::c_style>& distances) {
  const Rule rule = rule_of(name);
  const std::vector<double> table(distances.data(), distances.data() + distances.size());
  if (2 * std::size_t{faulty} >= rows.size() || rows.size() > kMostRows ||
      (needs_distances(rule) && table.size() != rows.size() * rows.size())) {
    throw py::value_error("most rows must be honest, and each pair must have a distance");
  }
  for (std::size_t k = 0; k < table.size(); ++k) {
    if (k % (rows.size() + 1) == 0 ? table[k] != 0 : !(table[k] >= 0)) {
      throw py::value_error("distances must be at least 0, and 0 from a row to itself");
    }
  }
  const Recipe recipe = make_recipe(rule, {rows, faulty}, table);
  const std::size_t count = recipe.neighbours ? rows.size() : 0;
  py::array_t<bool> mixes({count, count});
  std::fill_n(mixes.mutable_data(), mixes.size(), false);
  for (std::size_t row = 0, next = recipe.shared; row < count; ++row) {
    for (unsigned k = 0; k < recipe.neighbours; ++k) {
      mixes.mutable_at(row, recipe.mixes[k < recipe.shared ? k : next++]) = true;
    }
  }
  return py::make_tuple(recipe.rows, recipe.trim, recipe.centre, mixes, recipe.weights);
}

template <class T>
py::tuple aggregate_groups(const py::array_t<T, py::array::c_style>& vectors,
                           const Indices& members, py::ssize_t faulty, const std::string& rule) {
  if (vectors.ndim() != 2 || vectors.shape(0) >> 32) throw py::value_error("bad shape of vectors");
  py::array_t<T> results({members.shape(0), vectors.shape(1)});
  const Problem<T> problem{vectors.data(),
                           static_cast<std::size_t>(vectors.shape(0)),
                           static_cast<std::size_t>(vectors.shape(1)),
                           rule_of(rule),
                           groups_of(members, vectors.shape(0), faulty),
                           results.mutable_data()};
  bool is_finite = false;
  without_gil([&] { is_finite = run(problem); });
  return py::make_tuple(results, is_finite);
}

}  // namespace

void bind_aggregate(py::module_& module) {
  const auto bind = [&](auto function) {
    module.def("aggregate", function, py::arg("vectors").noconvert(),
               py::arg("members").noconvert(), py::arg("faulty"), py::arg("rule"));
  };
  bind(aggregate_groups<float>);
  bind(aggregate_groups<double>);
  module.def("aggregate_recipe", recipe_of);
}

}  // namespace stanchion::bindings
