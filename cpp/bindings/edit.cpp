#include <pybind11/numpy.h>

#include <mutex>

#include "bindings/bindings.hpp"
#include "edit/solver.hpp"

namespace py = pybind11;

namespace stanchion::bindings {
namespace {

using Matrix = py::array_t<double, py::array::c_style>;
using Floats = py::array_t<float, py::array::c_style>;

constexpr py::ssize_t kMaxFeatures = 1 << 20;  // keeps the solver's row offsets within an int

// Runs without the GIL. Raises FloatingPointError(is_not_definite, row), for Python to word.
template <class Work>
void run_released(Work work) {
  try {
    without_gil(work);
  } catch (const edit::Rejected& rejected) {
    const bool not_definite = rejected.reason == edit::Rejected::not_definite;
    py::set_error(PyExc_FloatingPointError, py::make_tuple(not_definite, rejected.row));
    throw py::error_already_set();
  }
}

// stanchion.ops words the errors that users see; the checks here keep memory safe.
template <class T>
class SharedSolver {
 public:
  SharedSolver(const Matrix& inverse_factor, int out_features) {
    const py::ssize_t size = inverse_factor.ndim() == 2 ? inverse_factor.shape(0) : 0;
    if (size < 1 || inverse_factor.shape(1) != size || size > kMaxFeatures || out_features < 1 ||
        out_features > kMaxFeatures) {
      throw py::value_error("the factor must be square, and both sizes positive and not huge");
    }
    run_released([&] {
      solver_ = std::make_unique<edit::Solver<T>>(inverse_factor.data(), size, out_features);
    });
  }

  void edit(const Matrix& keys, const Matrix& targets, double weight) {
    if (keys.ndim() != 2 || targets.ndim() != 2 || keys.shape(0) != targets.shape(0) ||
        keys.shape(1) != solver_->in_features() || targets.shape(1) != solver_->out_features()) {
      throw py::value_error("keys and targets must have the solver's widths and one length");
    }
    run_released([&] {
      std::lock_guard lock(mutex_);
      solver_->edit(keys.data(), targets.data(), keys.shape(0), weight);
    });
  }

  py::array_t<T> delta() {
    py::array_t<T> result({solver_->out_features(), solver_->in_features()});
    T* data = result.mutable_data();
    run_released([&] {
      std::lock_guard lock(mutex_);
      solver_->read_delta(data);
    });
    return result;
  }

  void write_sum(const Floats& base, Floats total, bool is_transposed) {
    const py::ssize_t size = py::ssize_t{solver_->out_features()} * solver_->in_features();
    if (base.size() != size || total.size() != size) {
      throw py::value_error("base and total must have the size of delta");
    }
    float* data = total.mutable_data();
    run_released([&] {
      std::lock_guard lock(mutex_);
      solver_->write_sum(base.data(), data, is_transposed);
    });
  }

 private:
  std::mutex mutex_;
  std::unique_ptr<edit::Solver<T>> solver_;
};

template <class T>
void bind_solver(py::module_& module, const char* name) {
  py::class_<SharedSolver<T>>(module, name)
      .def(py::init<const Matrix&, int>(), py::arg("inverse_factor").noconvert(),
           py::arg("out_features"))
      .def("edit", &SharedSolver<T>::edit, py::arg("keys").noconvert(),
           py::arg("targets").noconvert(), py::arg("weight"))
      .def("delta", &SharedSolver<T>::delta)
      .def("write_sum", &SharedSolver<T>::write_sum, py::arg("base").noconvert(),
           py::arg("total").noconvert(), py::arg("is_transposed"));
}

}  // namespace

void bind_edit(py::module_& module) {
  bind_solver<float>(module, "EditSolver32");
  bind_solver<double>(module, "EditSolver64");
}

}  // namespace stanchion::bindings
