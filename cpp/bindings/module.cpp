#include "bindings/bindings.hpp"
#include "runtime/isa.hpp"
#include "runtime/thread_pool.hpp"

namespace py = pybind11;

PYBIND11_MODULE(_cpu, module) {
  using namespace stanchion;
  set_interrupt_poll([] {
    py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  });
  module.def("num_threads", num_threads);
  module.def("set_num_threads", set_num_threads);
  module.def("instruction_set", [] { return isa_name(active_isa()); });
  bindings::bind_wasserstein(module);
}
