#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <exception>

namespace stanchion::bindings {

void bind_aggregate(pybind11::module_& module);
void bind_bellman(pybind11::module_& module);
void bind_edit(pybind11::module_& module);
void bind_procrustes(pybind11::module_& module);
void bind_scheduler(pybind11::module_& module);
void bind_wasserstein(pybind11::module_& module);

// In place of gil_scoped_release. Python ends a daemon thread that wants the GIL back while the
// interpreter exits, by unwinding it; through a destructor, that would abort the process.
template <class Work>
void without_gil(Work work) {
  std::exception_ptr error;
  PyThreadState* state = PyEval_SaveThread();
  try {
    work();
  } catch (...) {
    error = std::current_exception();
  }
  try {
    PyEval_RestoreThread(state);
  } catch (...) {
    while (true) pause();
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace stanchion::bindings
