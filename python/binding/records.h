// What recording and comparing records need of the binding.
#pragma once

#include <freebench/session.h>
#include <pybind11/pybind11.h>

namespace freebench::python {

// Their values are tensors, numbers, texts and None, within lists and dicts: see
// freebench._watch.module_hooks.plain.
void begin_module(Session& session, const std::string& type, const std::string& name,
                  pybind11::handle arguments, pybind11::handle keywords, pybind11::handle parameters);
void end_module(Session& session, pybind11::handle outputs);
void save(Session& session, const std::string& name, pybind11::handle value, bool with_gradients);

void bind_comparison(pybind11::module_& module);

}  // namespace freebench::python
