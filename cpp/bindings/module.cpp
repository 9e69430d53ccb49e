#include <pthread.h>

#include "bindings/bindings.hpp"
#include "runtime/isa.hpp"
#include "runtime/thread_pool.hpp"

namespace py = pybind11;

PYBIND11_MODULE(_cpu, module) {
  using namespace stanchion;
  // Python handles signals on its main thread alone. In a forked child, that is the one that
  // forked.
  static auto main_thread =
      py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
  pthread_atfork(nullptr, nullptr, [] { main_thread = PyThread_get_thread_ident(); });
  set_interrupt_poll([] {
    if (PyThread_get_thread_ident() != main_thread) return;
    py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  });
  module.def("num_threads", num_threads);
  module.def("set_num_threads", set_num_threads);
  module.def("instruction_set", [] { return isa_name(active_isa()); });
  bindings::bind_aggregate(module);
  bindings::bind_bellman(module);
  bindings::bind_edit(module);
  bindings::bind_procrustes(module);
  bindings::bind_scheduler(module);
  bindings::bind_wasserstein(module);
}
