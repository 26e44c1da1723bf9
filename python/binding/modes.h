// See freebench._watch.subclasses.
#pragma once

#include <pybind11/pybind11.h>

#include <functional>

namespace freebench::python {

/// Runs `work` with `mode` as the dispatch mode, unless another is active. Python's lock need not be held.
void under_mode(pybind11::handle mode, const std::function<void()>& work);

/// Calls a Python function with the engine's dispatch key turned on again.
pybind11::object call_watched(const pybind11::object& function, const pybind11::tuple& arguments,
                              const pybind11::dict& keywords);

}  // namespace freebench::python
