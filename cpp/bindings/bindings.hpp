#pragma once

#include <pybind11/pybind11.h>

namespace stanchion::bindings {

void bind_wasserstein(pybind11::module_& module);

}  // namespace stanchion::bindings
