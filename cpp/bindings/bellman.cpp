#include <pybind11/numpy.h>

#include <optional>

#include "bellman/sweeper.hpp"
#include "bindings/bindings.hpp"

namespace py = pybind11;

// The indices are those of an MDP, which checked them once and then made them read-only.
namespace stanchion::bindings {
namespace {

using Doubles = py::array_t<double, py::array::c_style>;
using Indices = py::array_t<std::int32_t, py::array::c_style>;

class Sweeper {
 public:
  Sweeper(const Indices& row_starts, const Indices& successors, const Doubles& probabilities,
          const Doubles& rewards, const Indices& offsets, double discount, Doubles backups,
          Indices best_rows)
      : arrays_(py::make_tuple(row_starts, successors, probabilities, rewards, offsets, backups,
                               best_rows)),
        states_(backups.size()) {
    const py::ssize_t rows = rewards.size();
    if (offsets.size() != states_ + 1 || offsets.at(states_) != rows ||
        row_starts.size() != rows + 1 || row_starts.at(rows) != successors.size() ||
        probabilities.size() != successors.size() || best_rows.size() != states_) {
      throw py::value_error("the sizes must match");
    }
    const bellman::Model model{row_starts.data(), successors.data(), probabilities.data(),
                               rewards.data(),    offsets.data(),    std::size_t(states_)};
    double* const values = backups.mutable_data();
    std::int32_t* const best = best_rows.mutable_data();
    without_gil([&] { sweeper_.emplace(model, discount, values, best); });
  }

  std::size_t sweep(const Doubles& values, double rise) {
    if (values.size() != states_) throw py::value_error("the sizes must match");
    std::size_t evaluated = 0;
    without_gil([&] { evaluated = sweeper_->sweep(values.data(), rise); });
    return evaluated;
  }

 private:
  py::tuple arrays_;  // kept alive for the sweeper's pointers
  py::ssize_t states_;
  std::optional<bellman::Sweeper> sweeper_;
};

}  // namespace

void bind_bellman(py::module_& module) {
  const auto exact = [](const char* name) { return py::arg(name).noconvert(); };
  py::class_<Sweeper>(module, "BellmanSweeper")
      .def(py::init<Indices, Indices, Doubles, Doubles, Indices, double, Doubles, Indices>(),
           exact("row_starts"), exact("successors"), exact("probabilities"), exact("rewards"),
           exact("offsets"), py::arg("discount"), exact("backups"), exact("best_rows"))
      .def("sweep", &Sweeper::sweep, exact("values"), py::arg("rise"));
}

}  // namespace stanchion::bindings
