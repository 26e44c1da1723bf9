#pragma once

#include <pybind11/pybind11.h>

namespace freebench::python {

/// Plans and deviations, as tuples.
void bind_rescue(pybind11::module_& module);

}  // namespace freebench::python
