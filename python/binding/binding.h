// What the files of the binding share.
#pragma once

#include <ATen/core/Tensor.h>
#include <freebench/session.h>
#include <pybind11/pybind11.h>

namespace freebench::python {

/// Owns something that holds Python objects, from C++ that may drop it on any thread.
template <class T, class... Arguments>
std::shared_ptr<T> share(Arguments&&... arguments) {
  return {new T(std::forward<Arguments>(arguments)...), [](T* held) {
            const pybind11::gil_scoped_acquire lock;
            delete held;
          }};
}

bool is_tensor(pybind11::handle object);
pybind11::object wrap(const at::Tensor& tensor);

/// Those that some Python code refers to. It looks at every object of the process.
void visit_held_tensors(const std::function<void(const at::Tensor&)>& visit);

/// Undefined for None. Throws pybind11::type_error for anything else but a tensor.
at::Tensor unwrap(pybind11::handle object);

/// Runs `work` with `mode` as the dispatch mode, unless another is active. Python's lock need not be held.
void under_mode(pybind11::handle mode, const std::function<void()>& work);

/// Calls a Python function with the engine's dispatch key turned on again.
pybind11::object call_watched(const pybind11::object& function, const pybind11::tuple& arguments,
                              const pybind11::dict& keywords);

// Their values are tensors, numbers, texts and None, within lists and dicts: see
// freebench._capture.module_hooks.plain.
void begin_module(Session& session, const std::string& type, const std::string& name,
                  pybind11::handle arguments, pybind11::handle keywords, pybind11::handle parameters,
                  bool is_function);
void end_module(Session& session, pybind11::handle outputs);
void save(Session& session, const std::string& name, pybind11::handle value, bool with_gradients);

void bind_agreement(pybind11::module_& module);
void bind_tracing(pybind11::module_& module);
void bind_mutations(pybind11::module_& module);
void bind_files(pybind11::module_& module);
void bind_scope(pybind11::module_& module);
void bind_lowering(pybind11::module_& module);
void bind_opaque(pybind11::module_& module);
void bind_references(pybind11::module_& module);
void bind_verification(pybind11::module_& module);
void bind_comparison(pybind11::module_& module);

/// Tells the engine which of Python's exceptions are interrupts.
void bind_interrupts(pybind11::module_& module);

/// Plans and deviations, as tuples.
void bind_rescue(pybind11::module_& module);

}  // namespace freebench::python
